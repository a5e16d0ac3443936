"""Rainbow against each of its ablations, and DQN (Hessel et al., 2018)."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.reproduce.jobs import Job, train_or_resume
from benchmarks.reproduce.presentation import format_mean_and_range, plot_mean_and_range
from benchmarks.tables import print_header, print_row
from qfleet.report.run_data import read_runs


class Task(NamedTuple):
    env_id: str
    steps: int
    replay_ratio: float
    seeds: range

    @property
    def evaluation_steps(self) -> np.ndarray:
        return np.linspace(0, self.steps, EVALUATION_COUNT + 1)[1:]


TASKS = {
    "acrobot": Task("Acrobot-v1", 50_000, 8, range(1, 6)),
    "breakout": Task("MinAtar/Breakout-v1", 150_000, 4, range(1, 4)),
}
EVALUATION_COUNT = 10
EPISODES_PER_EVALUATION = 20
SECONDS_PER_JOB = 180
# These remove the preset's three additions to the paper, and use a slower target, as it does.
PAPER_OVERRIDES = {
    "algorithm.cautious": False,
    "algorithm.cut_returns": False,
    "exploration.ladder": False,
    "algorithm.target_period": 64,
}
ABLATIONS = {
    "no double": {"algorithm.double": False},
    "no priority": {"replay.prioritized": False},
    "no dueling": {"algorithm.dueling": False},
    "no multi-step": {"algorithm.n_step": 1},
    "no distribution": {"algorithm.distribution": "none", "algorithm.lr": 1e-3},
    "no noisy": {"exploration.kind": "epsilon", "exploration.ladder": None},
}
VARIANTS = {
    "Rainbow": {},
    **ABLATIONS,
    "DQN": {key: value for overrides in ABLATIONS.values() for key, value in overrides.items()},
}


def measure_rainbow_curve(task_name: str, variant: str, seed: int) -> list[float]:
    """Return the greedy return at each of the task's `evaluation_steps`."""
    task = TASKS[task_name]
    overrides = {
        "env.id": task.env_id,
        "steps": task.steps,
        "replay.ratio": task.replay_ratio,
        "eval.episodes": EPISODES_PER_EVALUATION,
        "eval.every": task.steps // EVALUATION_COUNT,
    }
    overrides |= PAPER_OVERRIDES | VARIANTS[variant]
    name = f"rainbow {task_name} {variant}"
    (run,) = read_runs([train_or_resume(name, "rainbow", overrides, seed)])
    return np.interp(task.evaluation_steps, *run.get_series("env_steps", "eval_return")).tolist()


JOBS_BY_GROUP = {
    f"rainbow-{task_name}-seed{seed}": [
        Job(measure_rainbow_curve, task_name, variant, seed) for variant in VARIANTS
    ]
    for task_name, task in TASKS.items()
    for seed in task.seeds
}


def report_results(figure: Figure) -> None:
    titles = []
    cells_by_variant: dict[str, list[str]] = {variant: [] for variant in VARIANTS}
    for axes, (task_name, task) in zip(figure.subplots(1, 2), TASKS.items(), strict=True):
        titles += [f"{task.env_id}: mean over the run", f"{task.env_id}: final"]
        for variant, cells in cells_by_variant.items():
            jobs = [Job(measure_rainbow_curve, task_name, variant, seed) for seed in task.seeds]
            curves = np.array([job.read_result() for job in jobs])
            width = 1 if variant in ABLATIONS else 2.5
            x = task.evaluation_steps / 1000
            plot_mean_and_range(axes, x, curves, variant, linewidth=width)
            cells += map(format_mean_and_range, (curves.mean(axis=1), curves[:, -1]))
        axes.set(title=task.env_id, xlabel="thousand steps", ylabel="greedy return")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right")
    print_header("Variant", *titles)
    for variant, cells in cells_by_variant.items():
        print_row(variant, *cells)
