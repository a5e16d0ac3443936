"""The largest relative value error of untuned presets after 100,000 steps, at any reward scale.

Usage: python -m benchmarks.values [--list] [GROUP...]
"""

from functools import partial

from benchmarks.groups import Group, format_group_name, run_groups
from benchmarks.tables import print_row
from tests.support.value_accuracy import VALUE_TASKS, measure_max_value_error

PRESETS = ("apex", "rainbow")
SEEDS = (1, 2, 3)
SECONDS_PER_RUN = 100
HEADER = ["Preset", "Task", *(f"Seed {seed}" for seed in SEEDS)]


def print_error_row(preset: str, task_name: str) -> None:
    errors = [measure_max_value_error(preset, task_name, seed) for seed in SEEDS]
    print_row(f"`{preset}`", task_name, *(f"{error:.1%}" for error in errors))


GROUPS = [
    Group(
        format_group_name(preset, task_name),
        len(SEEDS) * SECONDS_PER_RUN,
        partial(print_error_row, preset, task_name),
    )
    for preset in PRESETS
    for task_name in VALUE_TASKS
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__, HEADER)
