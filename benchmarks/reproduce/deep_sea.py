"""Three exploration strategies on bsuite's Deep Sea (Osband et al., 2020)."""

import tempfile
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from matplotlib.figure import Figure

import qfleet
from benchmarks.reproduce.jobs import SINGLE_CORE_OVERRIDES, Job
from benchmarks.tables import print_header, print_row

SIZES = (6, 10, 14)
SEEDS = range(1, 6)
EPISODE_COUNT = 10_000
EXTRA_EPISODES = 100  # Some episodes are still running when training ends.
STRATEGY_LABELS = {"noisy": "per-episode noise", "epsilon": "ε-greedy", "boltzmann": "Boltzmann"}
# A run is solved once this fraction of all its episodes so far reached the goal.
SOLVED_FRACTION = 0.1
BIN_COUNT = 50
SECONDS_PER_JOB = 90


class DeepSea(gymnasium.Env):
    """Each step descends one row. Only moving right every time, at a small cost, reaches the goal.

    Args:
        size: The number of rows and columns.
        seed: Determines which action moves right in each cell.
        successes: Each episode appends whether it reached the goal.
    """

    action_space = Discrete(2)

    def __init__(self, size: int, seed: int, successes: list[bool]) -> None:
        self.size = size
        self.successes = successes
        self.observation_space = Discrete(size * size)
        self.right_actions = np.random.default_rng(seed).integers(2, size=(size, size))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        self.row = 0
        self.column = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        moves_right = bool(action == self.right_actions[self.row, self.column])
        self.row += 1
        self.column = max(self.column + (1 if moves_right else -1), 0)
        is_success = self.column == self.size
        terminated = self.row == self.size
        if terminated:
            self.successes.append(is_success)
        cell = 0 if terminated else self.row * self.size + self.column
        return cell, is_success - 0.01 / self.size * moves_right, terminated, False, {}


def record_deep_sea_successes(size: int, strategy: str, seed: int) -> list[bool]:
    """Return whether each training episode reached the goal."""
    successes: list[bool] = []

    def create_env(is_training: bool = True) -> DeepSea:
        return DeepSea(size, seed, successes if is_training else [])

    overrides = SINGLE_CORE_OVERRIDES | {
        "env.id": create_env,
        "seed": seed,
        "steps": size * (EPISODE_COUNT + EXTRA_EPISODES),
        "exploration.kind": strategy,
        "eval.every": 10**9,
        "eval.kwargs.is_training": False,
    }
    with tempfile.TemporaryDirectory() as output_directory:
        qfleet.train("noisy-dqn", overrides, output_directory, quiet=True)
    return successes[:EPISODE_COUNT]


def list_jobs(size: int, strategy: str) -> list[Job]:
    return [Job(record_deep_sea_successes, size, strategy, seed) for seed in SEEDS]


JOBS_BY_GROUP = {
    f"deep_sea-size{size}": [job for name in STRATEGY_LABELS for job in list_jobs(size, name)]
    for size in SIZES
}


def format_solved_seeds(successes: np.ndarray) -> str:
    """Describe how many seeds of `successes` [seeds, episodes] were solved, and when."""
    is_solved = successes.cumsum(axis=1) > SOLVED_FRACTION * np.arange(1, EPISODE_COUNT + 1)
    first_episodes = is_solved.argmax(axis=1)[is_solved.any(axis=1)] + 1
    text = f"{len(first_episodes)} of {len(successes)}"
    return f"{text}, at episode {np.median(first_episodes):,.0f}" if len(first_episodes) else text


def report_results(figure: Figure) -> None:
    print_header("Size", *STRATEGY_LABELS.values(), "bsuite's threshold")
    bin_ends = np.linspace(0, EPISODE_COUNT, BIN_COUNT + 1)[1:]
    for axes, size in zip(figure.subplots(1, len(SIZES), sharey=True), SIZES, strict=True):
        cells = []
        for strategy, label in STRATEGY_LABELS.items():
            successes = np.array([job.read_result() for job in list_jobs(size, strategy)])
            success_rates = successes.reshape(len(SEEDS), BIN_COUNT, -1).mean(axis=(0, 2))
            axes.plot(bin_ends, 100 * success_rates, label=label)
            cells.append(format_solved_seeds(successes))
        axes.set(title=f"{size}×{size}", xlabel="episode")
        print_row(size, *cells, f"{2**size + 100:,}")
    figure.axes[0].set_ylabel("% of episodes that reach the goal")
    axes.legend()
