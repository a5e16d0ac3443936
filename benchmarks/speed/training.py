"""Steps per second while training, with the baselines' network, batch size and replay ratio."""

import tempfile
from collections.abc import Iterator

import qfleet
from benchmarks.components import NO_EVALUATION, Overrides, get_plain_network_overrides
from benchmarks.groups import Group
from benchmarks.speed.baseline_processes import run_baseline
from benchmarks.speed.results import Row, Series
from tests.support.runs import read_metric_lines

PONG_OVERRIDES = get_plain_network_overrides([512]) | {
    "env.id": "ALE/Pong-v5",
    "env.stack": 4,
    "env.clip_rewards": True,
    "actors.envs": 4,
    "algorithm.batch_size": 32,
    "algorithm.target_period": 2500,
    "replay.ratio": 8,
    "replay.capacity": 20_000,
    "replay.warmup": 200,
}
CARTPOLE_OVERRIDES = get_plain_network_overrides([256, 256]) | {
    "env.id": "CartPole-v1",
    "actors.envs": 64,
    "algorithm.batch_size": 512,
    "algorithm.n_step": 1,
    "replay.ratio": 1,
    "replay.capacity": 50_000,
}
PONG_ROUND_COUNT = 5
MEASURED_SECONDS = 10
PONG_SECONDS = 14  # qfleet's first seconds are not measured.
STARTUP_SECONDS = 45


def measure_step_rate(preset: str, overrides: Overrides, seconds: float) -> float:
    """Return the steps per second after learning has started.

    The rate is derived from the update count, because steps are counted a segment at a time.
    """
    limits = NO_EVALUATION | {"steps": 10**9, "stop.seconds": seconds}
    with tempfile.TemporaryDirectory() as output_directory:
        run = qfleet.train(preset, overrides | limits, output_directory, quiet=True)
        lines = read_metric_lines(run)
    _, first, *_, last = [line for line in lines if line["updates"] and line["seconds"] < seconds]
    update_rate = (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])
    return update_rate * overrides["algorithm.batch_size"] / overrides["replay.ratio"]


def measure_pong_rows() -> Iterator[Row]:
    sb3_rates = []
    rates_by_runner: dict[str, list[float]] = {"ray": [], "local": []}
    for _ in range(PONG_ROUND_COUNT):
        sb3_rates.append(run_baseline("atari_rate", seconds=MEASURED_SECONDS)["rate"])
        for runner, rates in rates_by_runner.items():
            overrides = PONG_OVERRIDES | {"runner": runner}
            rates.append(measure_step_rate("dqn", overrides, PONG_SECONDS))
    for runner, rates in rates_by_runner.items():
        label = f"Pong steps/s while training, {runner}"
        yield Row(label, Series(rates), {"sb3": Series(sb3_rates)})


def measure_cartpole_rows() -> Iterator[Row]:
    rllib_rate = run_baseline(
        "rllib_rate",
        hidden_sizes=CARTPOLE_OVERRIDES["network.hidden"],
        batch_size=CARTPOLE_OVERRIDES["algorithm.batch_size"],
        replay_ratio=CARTPOLE_OVERRIDES["replay.ratio"],
        env_count=CARTPOLE_OVERRIDES["actors.envs"],
        seconds=MEASURED_SECONDS,
    )["rate"]
    rate = measure_step_rate("apex", CARTPOLE_OVERRIDES, MEASURED_SECONDS)
    label = "CartPole steps/s while training, ray"
    yield Row(label, Series([rate]), {"rllib": Series([rllib_rate])})


GROUPS = [
    # Each round runs SB3 and both runners.
    Group(
        "training-pong", PONG_ROUND_COUNT * 3 * (STARTUP_SECONDS + PONG_SECONDS), measure_pong_rows
    ),
    Group("training-cartpole", 2 * (STARTUP_SECONDS + MEASURED_SECONDS), measure_cartpole_rows),
]
