"""Seconds to a score, for the whole command.

A baseline's evaluation time is not counted, and its miss counts as the time that it had.
"""

import functools
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from benchmarks.commands import (
    RUNNERS,
    SEEDS,
    SHUTDOWN_TIMEOUT_SECONDS,
    TRAINING_TIMEOUT_SECONDS,
    ScoreResult,
    measure_time_to_score,
)
from benchmarks.groups import Group, format_group_name
from benchmarks.speed.baseline_processes import run_baseline
from benchmarks.speed.results import (
    DEFAULT_TARGET_SPEEDUP,
    Row,
    Series,
    merge_rows,
    read_records,
)
from benchmarks.tables import format_number
from qfleet.config.loader import load_config
from tests.support.runs import ROOT

BASELINE_TIMEOUT_SECONDS = 400
MINATAR_BASELINE_SECONDS = 600
MINATAR_TARGET_SPEEDUP = 4
MINATAR_GAMES = ("Breakout", "SpaceInvaders")
UNSEEN_SEEDS = (1, 2, 3)
# The allowance for what a run's time limit excludes: a baseline's evaluations, and with
# `stop.seconds`, qfleet's start-up and last evaluation.
UNCOUNTED_SECONDS = 60


class TunedTask(NamedTuple):
    """A tuned preset, against baselines that use RL Baselines3 Zoo's settings.

    Attributes:
        preset: qfleet's preset, which gives the environment and the score.
        main_runner: The runner that has a target speedup.
        algorithm: The baselines' algorithm.
        libraries: The baselines that run every seed. The slower ones run only the first.
    """

    preset: str
    main_runner: str
    algorithm: str
    libraries: list[str]

    @property
    def slower_libraries(self) -> list[str]:
        return [library for library in ("sb3", "rllib") if library not in self.libraries]

    def format_label(self, runner: str) -> str:
        return f"Seconds for `{self.preset}` to {load_config(self.preset).stop.return_:g}, {runner}"

    def format_seed_group_name(self, seed: int) -> str:
        return format_group_name(self.preset, f"seed{seed}")

    def run_qfleet(self, runner: str, seed: int, has_cold_caches: bool = False) -> ScoreResult:
        arguments = [self.preset, f"runner={runner}", f"seed={seed}"]
        return measure_time_to_score(arguments, has_cold_caches=has_cold_caches)

    def run_library(self, library: str, seed: int, max_seconds: float) -> ScoreResult:
        config = load_config(self.preset)
        return measure_baseline_time(
            library,
            algorithm=self.algorithm,
            env_id=config.env.id,
            target_score=config.stop.return_,
            seed=seed,
            max_seconds=max_seconds,
        )


class UnseenTask(NamedTuple):
    """An environment that nothing was tuned on, with default settings on both sides."""

    name: str
    env_id: str
    target_score: float
    max_seconds: float
    preset: str
    library: str
    algorithm: str


TUNED_TASKS = [
    TunedTask("cartpole/apex", "local", "dqn", ["sbx", "sb3"]),
    TunedTask("cartpole/ppo", "local", "ppo", ["sb3", "sbx"]),
    TunedTask("pendulum/naf", "local", "sac", ["sbx", "sb3"]),
    TunedTask("acrobot/apex", "ray", "dqn", ["sbx"]),
    TunedTask("lunarlander/apex", "ray", "dqn", ["sbx"]),
    TunedTask("lunarlander/ppo", "ray", "ppo", ["sbx"]),
]
UNSEEN_TASKS = [
    UnseenTask("MountainCar", "MountainCar-v0", -130, 30, "apex", "sbx", "dqn"),
    UnseenTask("Asterix", "MinAtar/Asterix-v1", 5, 90, "apex", "sbx", "dqn"),
    UnseenTask("Courier", "courier:Courier-v0", 0.5, 30, "apex", "sbx", "dqn"),
    UnseenTask("Courier", "courier:Courier-v0", 0.5, 30, "ppo", "sb3", "ppo"),
]


def measure_baseline_time(library: str, **arguments: Any) -> ScoreResult:
    if library == "rllib":
        return ScoreResult(**run_baseline("rllib_score", **arguments))
    return ScoreResult(**run_baseline("time_to_score", library=library, **arguments))


def create_row(
    label: str,
    results: list[ScoreResult],
    baseline_results: dict[str, list[ScoreResult]],
    target_speedup: float | None,
) -> Row:
    baselines = {name: Series.from_results(runs) for name, runs in baseline_results.items()}
    return Row(label, Series.from_results(results), baselines, target_speedup, is_duration=True)


def measure_seed_rows(task: TunedTask, seed: int) -> Iterator[Row]:
    baseline_results = {
        f"{library} {task.algorithm}": [task.run_library(library, seed, BASELINE_TIMEOUT_SECONDS)]
        for library in task.libraries
    }
    for runner in RUNNERS:
        target_speedup = DEFAULT_TARGET_SPEEDUP if runner == task.main_runner else None
        results = [task.run_qfleet(runner, seed)]
        yield create_row(task.format_label(runner), results, baseline_results, target_speedup)


def read_best_baseline_seconds(task: TunedTask) -> float:
    """Return the lowest median of a baseline's recorded seeds, or else the full time limit."""
    rows = merge_rows(read_records(map(task.format_seed_group_name, SEEDS)))
    medians = [median(series.values) for row in rows for series in row.baselines.values()]
    return min([*medians, BASELINE_TIMEOUT_SECONDS])


def measure_extra_rows(task: TunedTask) -> Iterator[Row]:
    """Run the first seed with cold caches, and on the slower baselines.

    Those get as long as the best baseline took.
    """
    seed = SEEDS[0]
    cold_result = task.run_qfleet(task.main_runner, seed, has_cold_caches=True)
    label = f"{task.format_label(task.main_runner)}, seed {seed} with cold caches"
    row = create_row(label, [cold_result], {}, target_speedup=None)
    warm_result = task.run_qfleet(task.main_runner, seed)
    row.notes.append(f"{format_number(warm_result.seconds)} with warm caches")
    for library in task.slower_libraries:
        result = task.run_library(library, seed, read_best_baseline_seconds(task))
        row.notes.append(
            f"{library} {'solved' if result.is_solved else 'missed'} in {result.seconds:.0f} s, "
            f"{format_number(result.env_steps)} steps"
        )
    yield row


@functools.cache
def measure_minatar_baseline(env_id: str) -> tuple[float, ScoreResult]:
    """Return SB3's score and run. Groups in one command share them."""
    result = run_baseline("minatar_dqn", env_id=env_id, seconds=MINATAR_BASELINE_SECONDS)
    return result["score"], ScoreResult(True, MINATAR_BASELINE_SECONDS, result["env_steps"])


def measure_minatar_rows(game: str, runner: str) -> Iterator[Row]:
    env_id = f"MinAtar/{game}-v0"
    score, baseline_result = measure_minatar_baseline(env_id)
    arguments = ["minatar/apex", f"env.id={env_id}", f"stop.return={score}", f"runner={runner}"]
    yield create_row(
        f"Seconds for `minatar/apex`, {game} to {score:.1f}, {runner}",
        [measure_time_to_score([*arguments, f"seed={seed}"]) for seed in SEEDS],
        {"sb3 dqn": [baseline_result]},
        MINATAR_TARGET_SPEEDUP if runner == "ray" else None,
    )


def measure_unseen_rows(task: UnseenTask) -> Iterator[Row]:
    arguments = [task.preset, f"env.id={task.env_id}", "runner=local"]
    arguments += [f"stop.return={task.target_score}", f"stop.seconds={task.max_seconds}"]
    results = []
    baseline_results = []
    for seed in UNSEEN_SEEDS:
        baseline_results.append(
            measure_baseline_time(
                task.library,
                algorithm=task.algorithm,
                env_id=task.env_id,
                target_score=task.target_score,
                seed=seed,
                max_seconds=task.max_seconds,
                is_tuned=False,
            )
        )
        results.append(
            measure_time_to_score(
                [*arguments, f"seed={seed}"],
                timeout_seconds=task.max_seconds + UNCOUNTED_SECONDS,
                import_directory=ROOT / "benchmarks/baselines",
            )
        )
    yield create_row(
        f"Seconds for `{task.preset}`, {task.name} to {task.target_score:g}, local",
        results,
        {f"{task.library} {task.algorithm}": baseline_results},
        DEFAULT_TARGET_SPEEDUP,
    )


def list_groups() -> Iterator[Group]:
    """Yield the groups. In the worst case, every run lasts until its time limit.

    | Group          | Baseline runs    | qfleet runs     | Minutes  |
    | -------------- | ---------------- | --------------- | -------- |
    | TASK-seedN     | 1 or 2 of 400 s  | 2 of 100 s      | 12 or 19 |
    | TASK-extra     | 1 or 2 of 400 s  | 2 of 100 s      | 12 or 19 |
    | minatar-GAME-* | 1 of 600 s       | 5 of 100 s      | 20       |
    | unseen-*       | 3 of 30 or 90 s  | 3 of 30 or 90 s | 9 or 15  |
    """
    baseline_seconds = BASELINE_TIMEOUT_SECONDS + UNCOUNTED_SECONDS
    qfleet_seconds = TRAINING_TIMEOUT_SECONDS + SHUTDOWN_TIMEOUT_SECONDS
    for task in TUNED_TASKS:
        for seed in SEEDS:
            yield Group(
                task.format_seed_group_name(seed),
                len(task.libraries) * baseline_seconds + len(RUNNERS) * qfleet_seconds,
                partial(measure_seed_rows, task, seed),
            )
        yield Group(
            format_group_name(task.preset, "extra"),
            len(task.slower_libraries) * baseline_seconds + 2 * qfleet_seconds,
            partial(measure_extra_rows, task),
        )
    for game in MINATAR_GAMES:
        for runner in RUNNERS:
            yield Group(
                format_group_name("minatar", game, runner),
                MINATAR_BASELINE_SECONDS + UNCOUNTED_SECONDS + len(SEEDS) * qfleet_seconds,
                partial(measure_minatar_rows, game, runner),
            )
    for task in UNSEEN_TASKS:
        yield Group(
            format_group_name("unseen", task.name, task.preset),
            len(UNSEEN_SEEDS) * 2 * (task.max_seconds + UNCOUNTED_SECONDS),
            partial(measure_unseen_rows, task),
        )


GROUPS = list(list_groups())
