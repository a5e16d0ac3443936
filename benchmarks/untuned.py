"""The fraction of the gap from a random to an optimal policy that each untuned preset closes.

Usage: python -m benchmarks.untuned [--list] [GROUP...]
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import qfleet
from benchmarks.groups import Group, format_group_name, run_groups
from benchmarks.tables import print_row
from qfleet_core.algorithm_settings import ALGORITHMS
from tests.support.business_tasks import Auction, Boiler, Dials, Stockroom
from tests.support.tasks import ColorAim, ColorMaze, Lopsided, Task

SEED = 1
EPISODE_COUNT = 500
# Slightly above the goal of 95%, because the final score comes from other episodes.
STOP_FRACTION = 0.98
IMAGE_LIMITS = {"stop.seconds": 50}
LOPSIDED_LIMITS = {"stop.seconds": 90}
BUSINESS_LIMITS = {"stop.seconds": 100, "steps": 600_000}
EVALUATION_SECONDS = 30
HEADER = ["Preset", "Task", "Gap closed", "Return", "Steps", "Seconds"]


def compute_mean_return(task: Task, select_action: Callable[[Any, dict], Any]) -> float:
    """Return the mean return of `select_action(observation, info)`, on fixed seeds."""
    reward_sum = 0.0
    task.action_space.seed(0)
    for seed in range(EPISODE_COUNT):
        observation, info = task.reset(seed=seed)
        is_done = False
        while not is_done:
            action = select_action(observation, info)
            observation, reward, terminated, truncated, info = task.step(action)
            reward_sum += reward
            is_done = terminated or truncated
    return reward_sum / EPISODE_COUNT


def print_task_row(preset: str, task_class: type[Task], limits: dict[str, Any]) -> None:
    task = task_class()
    random_return = compute_mean_return(task, lambda *_: task.sample_action())
    optimal_return = compute_mean_return(task, lambda *_: task.get_optimal_action())
    gap = optimal_return - random_return
    overrides = {"env.id": task_class, "seed": SEED, "runner": "local"}
    overrides["stop.return"] = random_return + STOP_FRACTION * gap
    with tempfile.TemporaryDirectory() as output_directory:
        run = qfleet.train(preset, overrides | limits, output_directory, quiet=True)
        policy = qfleet.load_policy(run)
    policy_return = compute_mean_return(
        task, lambda observation, info: policy.act(observation, info.get("action_mask"))
    )
    print_row(
        f"`{preset}`",
        task_class.__name__,
        f"{(policy_return - random_return) / gap:.1%}",
        f"{policy_return:.4g} of {optimal_return:.4g}",
        f"{run.env_steps:,}",
        f"{run.seconds:.0f}",
    )


def list_cases() -> Iterator[tuple[str, type[Task], dict[str, Any]]]:
    """Yield each preset and task, with the limits of its run."""
    action_kinds = {
        name: settings.action_kinds
        for name, settings in ALGORITHMS.items()
        if settings.uses_network
    }
    for preset, kinds in action_kinds.items():
        yield preset, ColorMaze if "discrete" in kinds else ColorAim, IMAGE_LIMITS
    for preset, kinds in action_kinds.items():
        if "continuous" in kinds:
            yield preset, Lopsided, LOPSIDED_LIMITS
    for task_class in (Boiler, Auction, Dials, Stockroom):
        for preset in ("apex", "ppo"):
            yield preset, task_class, BUSINESS_LIMITS


GROUPS = [
    Group(
        format_group_name(task_class.__name__, preset),
        limits["stop.seconds"] + EVALUATION_SECONDS,
        partial(print_task_row, preset, task_class, limits),
    )
    for preset, task_class, limits in list_cases()
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__, HEADER)
