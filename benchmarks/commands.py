"""Times whole commands, including their start-up."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import linear_regression
from typing import NamedTuple

from tests.support.runs import read_json, read_metric_lines

SEEDS = (1, 2, 3, 4, 5)  # No preset was tuned on these.
RUNNERS = ("local", "ray")
# About twice the slowest recorded run of the timed tasks.
TRAINING_TIMEOUT_SECONDS = 100
# After SIGTERM, a run has this long to write its summary.
SHUTDOWN_TIMEOUT_SECONDS = 5


class ScoreResult(NamedTuple):
    """One attempt to reach a score."""

    is_solved: bool
    seconds: float
    env_steps: int
    metric_lines: Sequence[dict] = ()


def time_command(*arguments: object, expected_status: int = 0) -> float:
    """Return the seconds that this interpreter takes with `arguments`."""
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode != expected_status:
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{process.stderr}")
    return seconds


def measure_time_to_score(
    arguments: Sequence[str],
    timeout_seconds: float = TRAINING_TIMEOUT_SECONDS,
    python: str | Path = sys.executable,
    import_directory: Path | None = None,
    has_cold_caches: bool = False,
) -> ScoreResult:
    """Time `python -m qfleet train ARGUMENTS` in a temporary working directory.

    Args:
        arguments: A preset and its overrides.
        timeout_seconds: The run is terminated after this long.
        python: The interpreter, which uses the qfleet that is installed for it.
        import_directory: The `PYTHONPATH`, for an environment's module. Default: none.
        has_cold_caches: Whether to start with empty Numba and Inductor caches.

    Returns:
        The result. Its `seconds` are infinite if the run missed `stop.return`.
    """
    with tempfile.TemporaryDirectory() as directory:
        variables = os.environ | {"PYTHONPATH": str(import_directory or "")}
        if has_cold_caches:
            variables |= {"NUMBA_CACHE_DIR": directory, "TORCHINDUCTOR_CACHE_DIR": directory}
        log_path = Path(directory, "log")
        command = [python, "-m", "qfleet", "train", *arguments, "--out", "run"]
        start_time = time.perf_counter()
        with (
            log_path.open("w") as log,
            subprocess.Popen(
                command, cwd=directory, env=variables, stdout=log, stderr=log
            ) as process,
        ):
            has_exited = _wait_or_terminate(process, timeout_seconds)
        seconds = time.perf_counter() - start_time
        if has_exited and process.returncode:
            raise RuntimeError(f"{command} failed:\n{log_path.read_text()}")
        status = read_json(Path(directory, "run/status.json"))
        status |= read_json(Path(directory, "run/summary.json"))
        lines = read_metric_lines(Path(directory, "run")) if status else []
    is_solved = has_exited and status["status"] == "solved"
    seconds = seconds if is_solved else math.inf
    return ScoreResult(is_solved, seconds, status.get("env_steps", 0), lines)


def fit_step_rate(lines: Sequence[dict], start_seconds: float, end_seconds: float) -> float:
    """Return the steps per second in that time. It is a fit, because steps arrive in segments."""
    lines = [line for line in lines if start_seconds < line["seconds"] < end_seconds]
    seconds = [line["seconds"] for line in lines]
    return linear_regression(seconds, [line["env_steps"] for line in lines]).slope


def _wait_or_terminate(process: subprocess.Popen, timeout_seconds: float) -> bool:
    """Return whether `process` exited by itself. It has ended in either case."""
    try:
        process.wait(timeout_seconds)
        return True
    except subprocess.TimeoutExpired:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        return False
    finally:
        process.kill()
