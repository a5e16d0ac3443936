"""Time to a score of this interpreter's qfleet and of another commit's, in alternation.

Usage: python -m benchmarks.compare_commits OTHER_PYTHON [PRESET...] [--runner local|ray]

OTHER_PYTHON is an interpreter for which the other commit is installed. The whole `qfleet train`
command is timed, and the side that runs first changes with each seed. The ratio is this side's
median over the other's, so below 1 is faster. Each row takes at most 20 minutes.
"""

import argparse
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.commands import (
    RUNNERS,
    SEEDS,
    SHUTDOWN_TIMEOUT_SECONDS,
    TRAINING_TIMEOUT_SECONDS,
    ScoreResult,
    measure_time_to_score,
)
from benchmarks.groups import Group
from benchmarks.tables import format_median_and_range, format_number, print_header, print_row

OVERRIDES_BY_PRESET = {
    "cartpole/apex": [],
    "cartpole/ppo": [],
    "acrobot/apex": [],
    "lunarlander/apex": [],
    "lunarlander/ppo": [],
    "minatar/apex": ["env.id=MinAtar/Breakout-v0", "stop.return=5.8"],
}
WARMUP_TIMEOUT_SECONDS = 60
SECONDS_PER_SIDE = (
    WARMUP_TIMEOUT_SECONDS
    + len(SEEDS) * TRAINING_TIMEOUT_SECONDS
    + (1 + len(SEEDS)) * SHUTDOWN_TIMEOUT_SECONDS
)


def format_results(results: list[ScoreResult]) -> list[str]:
    """Return the cells for seconds, steps and misses."""
    return [
        format_median_and_range([result.seconds for result in results]),
        format_number(median(result.env_steps for result in results)),
        str(sum(not result.is_solved for result in results)),
    ]


def compare_preset(other_python: Path, preset: str, runner: str) -> None:
    arguments = [preset, *OVERRIDES_BY_PRESET[preset], f"runner={runner}"]
    this_results: list[ScoreResult] = []
    other_results: list[ScoreResult] = []
    sides = [(sys.executable, this_results), (other_python, other_results)]
    for python, _ in sides:  # An untimed run fills the bytecode, Numba and file caches.
        measure_time_to_score([*arguments, "stop.seconds=2"], WARMUP_TIMEOUT_SECONDS, python)
    for seed in SEEDS:
        for python, results in sides:
            results.append(measure_time_to_score([*arguments, f"seed={seed}"], python=python))
        sides.reverse()
    this_median = median(result.seconds for result in this_results)
    other_median = median(result.seconds for result in other_results)
    cells = [*format_results(this_results), *format_results(other_results)]
    print_row(f"`{preset}`", runner, *cells, f"{this_median / other_median:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other_python", metavar="OTHER_PYTHON")
    parser.add_argument("presets", nargs="*", metavar="PRESET", choices=OVERRIDES_BY_PRESET)
    parser.add_argument("--runner", action="append", choices=RUNNERS, help="default: both")
    arguments = parser.parse_intermixed_args()
    executable = shutil.which(arguments.other_python)
    if not executable:
        parser.error(f"OTHER_PYTHON={arguments.other_python} is not an executable")
    # Resolving its symbolic link would leave the virtual environment.
    other_python = Path(executable).absolute()
    side_titles = [
        f"{side}: {title}" for side in ("This", "Other") for title in ("seconds", "steps", "misses")
    ]
    print_header("Preset", "Runner", *side_titles, "Ratio")
    for runner in arguments.runner or RUNNERS:
        for preset in arguments.presets or OVERRIDES_BY_PRESET:
            compare = partial(compare_preset, other_python, preset, runner)
            Group(f"{preset} on {runner}", 2 * SECONDS_PER_SIDE, compare).run_function()


if __name__ == "__main__":
    main()
