"""Seconds until `mujoco/ppo` and rl_games with EnvPool reach a score, in alternation.

Usage: python -m benchmarks.mujoco [--list] [GROUP...]

It needs `make benchmark-install`. Both times run from the start of the process to the weights that
reach the score. rl_games' omits its evaluations, and qfleet's includes all but the last. The time
of qfleet's whole command is printed too.
"""

import math
from functools import partial

from benchmarks.commands import ScoreResult, measure_time_to_score
from benchmarks.groups import Group, format_group_name, run_groups
from benchmarks.speed.baseline_processes import run_baseline
from benchmarks.tables import format_number, print_row

# The preset was not tuned on these seeds, or on HalfCheetah.
SEEDS = (1, 2, 3)
TARGET_SCORES = {"Hopper-v5": 2500, "Walker2d-v5": 3000, "HalfCheetah-v5": 3000}
MAX_SECONDS = 300
MAX_EVALUATION_SECONDS = 90


def compute_seconds_to_weights(run: ScoreResult) -> float:
    """Return the command's time, less its training time after the weights that solved it."""
    if not run.is_solved:
        return math.inf
    lines = run.metric_lines
    version = max(line.get("eval_updates", 0) for line in lines)
    first_line = next(line for line in lines if line["updates"] >= version)
    return run.seconds - (lines[-1]["seconds"] - first_line["seconds"])


def print_comparison_row(env_id: str, target_score: float, seed: int) -> None:
    arguments = [
        "mujoco/ppo",
        f"env.id={env_id}",
        f"stop.return={target_score}",
        f"seed={seed}",
    ]
    run = measure_time_to_score(arguments, MAX_SECONDS)
    task = {"env_id": env_id, "target_score": target_score, "max_seconds": MAX_SECONDS}
    result = run_baseline("rl_games_score", seed=seed, **task)
    baseline_seconds = result["seconds"] if result["is_solved"] else math.inf
    times = (compute_seconds_to_weights(run), baseline_seconds, run.seconds)
    print_row(f"{env_id} to {target_score:,}", seed, *map(format_number, times))


GROUPS = [
    Group(
        format_group_name(f"{env_id} {seed}"),
        2 * MAX_SECONDS + MAX_EVALUATION_SECONDS,
        partial(print_comparison_row, env_id, score, seed),
    )
    for env_id, score in TARGET_SCORES.items()
    for seed in SEEDS
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__, ["Task", "Seed", "qfleet", "rl_games", "qfleet's whole command"])
