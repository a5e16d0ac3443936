"""The algorithms for hard tasks: memory, exploration, continuous control, uneven steps, MinAtar.

Usage: python -m benchmarks.algorithms [--list] [GROUP...]

The `peer` groups need `make benchmark-install`.
"""

import math
import tempfile
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import qfleet
from benchmarks.commands import fit_step_rate, measure_time_to_score
from benchmarks.groups import Group, format_group_name, run_groups
from benchmarks.reproduce.deep_sea import EPISODE_COUNT, SOLVED_FRACTION, DeepSea
from benchmarks.speed.baseline_processes import run_baseline
from benchmarks.tables import format_number, print_row
from tests.support.runs import ROOT, read_metric_lines

SEEDS = (1, 2, 3)  # No preset was tuned on these.
HIDDEN_VELOCITIES = "tests.support.memory_tasks:create_cartpole_without_velocities"
MINIGRID = ["env.wrappers=[minigrid.wrappers:ImgObsWrapper]"]
# By name: the overrides, with a target, and the presets that should reach it.
SCORE_TASKS = {
    "cartpole-no-velocity": (
        [f"env.id={HIDDEN_VELOCITIES}", "stop.return=475"],
        ["r2d2", "recurrent-ppo"],
    ),
    "repeat-previous": (
        ["env.id=popgym:popgym-RepeatPreviousEasy-v0", "stop.return=0.9"],
        ["r2d2", "recurrent-ppo"],
    ),
    "minigrid-memory": (
        ["env.id=minigrid:MiniGrid-MemoryS9-v0", *MINIGRID, "stop.return=0.85"],
        ["recurrent-ppo"],
    ),
    "cartpole": (["env.id=CartPole-v1", "stop.return=475"], ["impala"]),
    "lunarlander": (["env.id=LunarLander-v3", "stop.return=200"], ["impala"]),
}
SCORE_TIMEOUT_SECONDS = 300
SAMPLE_EFFICIENCY_STEPS = 100_000
SAMPLE_EFFICIENCY_CASES = [
    ("mujoco/sac", "HalfCheetah-v5"),
    ("mujoco/sac", "Hopper-v5"),
    ("naf", "HalfCheetah-v5"),
]
MINATAR_GAMES = ("Breakout", "SpaceInvaders", "Asterix", "Freeway", "Seaquest")
MINATAR_SECONDS = 600
# By name: qfleet's preset, and the arguments of the `time_to_score` baseline.
PEERS = {
    "sb3-contrib": ("recurrent-ppo", "recurrent-ppo", HIDDEN_VELOCITIES, 475),
    "sbx": ("sac", "sac", "HalfCheetah-v5", 3000),
}
PEER_TIMEOUT_SECONDS = 450
RATE_SECONDS = 20
DEEP_SEA_SIZES = (10, 20, 30)
DEEP_SEA_TIMEOUT_SECONDS = 360


def print_times_to_score(name: str, preset: str) -> None:
    overrides, _ = SCORE_TASKS[name]
    results = [
        measure_time_to_score(
            [preset, *overrides, f"seed={seed}", "runner=local"],
            SCORE_TIMEOUT_SECONDS,
            import_directory=ROOT,
        )
        for seed in SEEDS
    ]
    seconds = ", ".join(format_number(result.seconds) for result in results)
    print_row(
        f"`{preset}` on {name}", f"{seconds} s; {median(r.env_steps for r in results):,} steps"
    )


def print_final_score(preset: str, overrides: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        run = qfleet.train(preset, overrides, output_directory, quiet=True)
    text = f"{format_number(run.eval_return)} after {run.env_steps:,} steps and {run.seconds:.0f} s"
    print_row(f"`{preset}` on {overrides['env.id']}, seed {overrides['seed']}", text)


def print_peer_comparison(library: str, seed: int) -> None:
    preset, algorithm, env_id, score = PEERS[library]
    arguments = [preset, f"env.id={env_id}", f"stop.return={score}", f"seed={seed}", "runner=local"]
    seconds = measure_time_to_score(arguments, PEER_TIMEOUT_SECONDS, import_directory=ROOT).seconds
    result = run_baseline(
        "time_to_score",
        library=library,
        algorithm=algorithm,
        env_id="CartPoleNoVel-v1" if env_id == HIDDEN_VELOCITIES else env_id,
        target_score=score,
        seed=seed,
        max_seconds=PEER_TIMEOUT_SECONDS,
        is_tuned=env_id == HIDDEN_VELOCITIES,
    )
    peer_seconds = result["seconds"] if result["is_solved"] else math.inf
    text = f"{format_number(seconds)} s against {format_number(peer_seconds)} s"
    print_row(f"`{preset}` and {library}, seed {seed}", text)


def count_deep_sea_episodes(size: int, seed: int) -> float:
    """Return the training episodes until a tenth of them have reached the goal, or infinity."""
    successes: list[bool] = []

    def create_env(is_training: bool = True) -> DeepSea:
        return DeepSea(size, seed, successes if is_training else [])

    class StopWhenSolved(qfleet.Callback):
        def on_metrics(self, run: qfleet.ActiveRun, metrics: dict[str, Any]) -> None:
            if sum(successes) > SOLVED_FRACTION * len(successes):
                run.stop()

    overrides = {"env.id": create_env, "eval.kwargs.is_training": False, "eval.every": 10**9}
    overrides |= {"seed": seed, "steps": size * EPISODE_COUNT, "runner": "local"}
    overrides |= {"actors.workers": 0, "stop.seconds": DEEP_SEA_TIMEOUT_SECONDS}
    with tempfile.TemporaryDirectory() as directory:
        qfleet.train("bootstrapped-dqn", overrides, directory, True, callbacks=[StopWhenSolved()])
    is_solved = np.cumsum(successes) > SOLVED_FRACTION * np.arange(1, len(successes) + 1)
    return is_solved.argmax() + 1 if is_solved.any() else math.inf


def print_deep_sea_episodes(size: int) -> None:
    counts = ", ".join(format_number(count_deep_sea_episodes(size, seed)) for seed in SEEDS)
    limit = min(2**size + 100, EPISODE_COUNT)
    print_row(
        f"`bootstrapped-dqn` on deep sea {size}", f"{counts} episodes; the limit is {limit:,}"
    )


def print_uneven_step_rates() -> None:
    """Each of four actors has four instances on workers, whose steps take 2, 8, 14 or 20 ms."""
    overrides = {"env.id": "tests.support.pool_envs:create_uneven_cartpole", "eval.every": 10**9}
    overrides |= {"actors.count": 4, "actors.envs": 4, "actors.workers": 4, "actors.cpus": 0.25}
    overrides |= {"stop.seconds": RATE_SECONDS, "metrics.seconds": 0.2, "eval.max_steps": 10}
    for preset in ("impala", "ppo"):
        with tempfile.TemporaryDirectory() as output_directory:
            lines = read_metric_lines(qfleet.train(preset, overrides, output_directory, quiet=True))
        print_row(
            f"`{preset}` on uneven steps", f"{fit_step_rate(lines, 2, RATE_SECONDS):,.0f} steps/s"
        )


GROUPS = [
    *(
        Group(
            format_group_name(name, preset),
            len(SEEDS) * (SCORE_TIMEOUT_SECONDS + 5),
            partial(print_times_to_score, name, preset),
        )
        for name, (_, presets) in SCORE_TASKS.items()
        for preset in presets
    ),
    *(
        Group(
            format_group_name(preset, env_id, seed),
            1200,
            partial(
                print_final_score,
                preset,
                {
                    "env.id": env_id,
                    "seed": seed,
                    "steps": SAMPLE_EFFICIENCY_STEPS,
                    "runner": "local",
                },
            ),
        )
        for preset, env_id in SAMPLE_EFFICIENCY_CASES
        for seed in SEEDS
    ),
    *(
        Group(
            format_group_name("minatar", game, seed),
            1.2 * MINATAR_SECONDS,
            partial(
                print_final_score,
                "minatar/ppo",
                {"env.id": f"MinAtar/{game}-v1", "seed": seed, "stop.seconds": MINATAR_SECONDS},
            ),
        )
        for game in MINATAR_GAMES
        for seed in SEEDS
    ),
    *(
        Group(
            format_group_name("peer", library, seed),
            2.5 * PEER_TIMEOUT_SECONDS,
            partial(print_peer_comparison, library, seed),
        )
        for library in PEERS
        for seed in SEEDS
    ),
    *(
        Group(
            f"deep-sea-{size}",
            len(SEEDS) * (DEEP_SEA_TIMEOUT_SECONDS + 10),
            partial(print_deep_sea_episodes, size),
        )
        for size in DEEP_SEA_SIZES
    ),
    Group("uneven-steps", 200, print_uneven_step_rates),
]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__, ["Case", "Result"])
