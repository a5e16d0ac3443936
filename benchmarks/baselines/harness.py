"""The command line and the timing that the baseline scripts share. It has no dependencies."""

import json
import sys
import time
from collections.abc import Callable, Mapping

WARMUP_CALLS = 2  # They include any compilation.
REPLY_PREFIX = "reply: "  # Libraries write to stdout too.


def run_script(benchmark: Callable[..., Mapping[str, object] | None]) -> None:
    """Call `benchmark` with the JSON object on the command line, and print its result as JSON."""
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} JSON_ARGUMENTS")
    print(json.dumps(benchmark(**json.loads(sys.argv[1]))), flush=True)


def measure_rate(function: Callable[[], object], seconds: float, items_per_call: int = 1) -> float:
    """Call `function` for at least `seconds`, and return the items per second."""
    call_count = 0
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < seconds:
        function()
        call_count += 1
    return items_per_call * call_count / elapsed


def serve_measurements(function: Callable[[], object], items_per_call: int = 1) -> None:
    """For each duration on stdin, up to an empty line, print the rate of `function`."""
    for _ in range(WARMUP_CALLS):
        function()
    print(f"{REPLY_PREFIX}ready", flush=True)
    while seconds := sys.stdin.readline().strip():
        print(f"{REPLY_PREFIX}{measure_rate(function, float(seconds), items_per_call)}", flush=True)
