"""Whether each tuned preset reaches its score, on both runners and five fixed seeds.

Usage: python -m benchmarks.learning [--list] [GROUP...]
"""

import tempfile
from contextlib import ExitStack
from functools import partial
from statistics import median

import qfleet
from benchmarks.commands import RUNNERS, SEEDS
from benchmarks.groups import Group, format_group_name, run_groups
from benchmarks.tables import format_median_and_range, print_row
from qfleet.config.defaults import choose_actor_count
from qfleet.config.loader import load_config
from qfleet.config.presets import list_presets
from qfleet.runners.ray.connection import connect_to_ray
from qfleet.system.resources import count_cores, get_local_resources

MAX_TRAINING_SECONDS = 200
STARTUP_SECONDS = 30
EXTRA_RAY_CPUS = 4  # For the processes that are not actors.
HEADER = ["Preset", "Score", "Runner", "Solved", "Steps", "Seconds"]


def print_preset_row(preset: str, runner: str) -> None:
    config = load_config(preset)
    overrides = {"runner": runner, "stop.seconds": MAX_TRAINING_SECONDS}
    runs = []
    with ExitStack() as stack:
        if runner == "ray":
            # The seeds share one Ray. It declares more CPUs than exist, so set the actor count.
            stack.enter_context(connect_to_ray(count_cores() + EXTRA_RAY_CPUS))
            default_count = choose_actor_count(config, get_local_resources())
            overrides["actors.count"] = config.actors.count or default_count
        for seed in SEEDS:
            output_directory = stack.enter_context(tempfile.TemporaryDirectory())
            runs.append(
                qfleet.train(preset, overrides | {"seed": seed}, output_directory, quiet=True)
            )
    print_row(
        f"`{preset}`",
        f"{config.stop.return_:g}",
        runner,
        f"{sum(run.status == 'solved' for run in runs)} of {len(runs)}",
        f"{median(run.env_steps for run in runs):,.0f}",
        format_median_and_range([run.seconds for run in runs]),
    )


GROUPS = [
    Group(
        format_group_name(preset, runner),
        len(SEEDS) * (MAX_TRAINING_SECONDS + STARTUP_SECONDS),
        partial(print_preset_row, preset, runner),
    )
    for runner in RUNNERS
    for preset in list_presets()
    if "/" in preset and load_config(preset).stop.return_ is not None
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__, HEADER)
