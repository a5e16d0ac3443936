"""MinAtar's DQN with its published settings (Young and Tian, 2019)."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.reproduce.jobs import Job, train_or_resume
from benchmarks.reproduce.presentation import (
    format_mean_and_range,
    format_signed,
    plot_mean_and_range,
)
from benchmarks.tables import print_header, print_row
from qfleet.report.run_data import read_runs

STEPS = 500_000
SEEDS = range(1, 3)
WINDOW_STEPS = 20_000
CURVE_STEPS = list(range(25_000, STEPS + 1, 25_000))
SECONDS_PER_JOB = 18 * 60
# The training return by step, read from the authors' figure.
PUBLISHED_RETURNS = {
    "Breakout": {250_000: 6.8, 500_000: 8.3},
    "SpaceInvaders": {250_000: 21.8, 500_000: 28.6},
}
OVERRIDES = {
    "steps": STEPS,
    "actors.envs": 1,
    "algorithm.batch_size": 32,
    "algorithm.loss": "huber",
    "algorithm.optimizer": "rmsprop",
    "algorithm.lr": 2.5e-4,
    "algorithm.lr_decay": False,
    "algorithm.max_grad_norm": None,
    "algorithm.target_period": 1_000,
    "eval.every": STEPS,
    "exploration.end": 0.1,
    "exploration.fraction": 105_000 / STEPS,  # The authors' ε decays only after the warmup.
    "network.layer_norm": False,
    "replay.capacity": 100_000,
    "replay.ratio": 32,
    "replay.warmup": 5_000,
}


def measure_minatar_curve(game: str, seed: int) -> list[float]:
    """Return the mean training return over the `WINDOW_STEPS` before each of `CURVE_STEPS`."""
    overrides = OVERRIDES | {"env.id": f"MinAtar/{game}-v0"}
    (run,) = read_runs([train_or_resume(f"minatar {game}", "dqn", overrides, seed)])
    steps, returns = map(np.array, run.get_series("env_steps", "train_return"))
    return [returns[(end - WINDOW_STEPS < steps) & (steps <= end)].mean() for end in CURVE_STEPS]


JOBS_BY_GROUP = {
    f"minatar_dqn-seed{seed}": [
        Job(measure_minatar_curve, game, seed) for game in PUBLISHED_RETURNS
    ]
    for seed in SEEDS
}


def report_results(figure: Figure) -> None:
    print_header("Game", "Frames", "qfleet", "Published", "Difference")
    for axes, game in zip(figure.subplots(1, 2), PUBLISHED_RETURNS, strict=True):
        curves = np.array([Job(measure_minatar_curve, game, seed).read_result() for seed in SEEDS])
        plot_mean_and_range(axes, np.divide(CURVE_STEPS, 1000), curves, "qfleet")
        for step, published in PUBLISHED_RETURNS[game].items():
            axes.errorbar(
                step / 1000, published, 0.2 * published, fmt="ko", label="published, ± 20%"
            )
            returns = curves[:, CURVE_STEPS.index(step)]
            difference = format_signed(returns.mean() / published - 1, "+.0%")
            print_row(game, f"{step:,}", format_mean_and_range(returns), published, difference)
        axes.set(title=game, xlabel="thousand frames", ylabel="training return")
    handles, labels = axes.get_legend_handles_labels()
    axes.legend(handles[:2], labels[:2], loc="lower right")
