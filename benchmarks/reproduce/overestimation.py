"""Overestimation by DQN (van Hasselt et al., 2016) and by a table (Sutton and Barto, 2018)."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.groups import format_group_name
from benchmarks.reproduce.jobs import Job
from benchmarks.reproduce.presentation import format_mean_and_range
from benchmarks.reproduce.tabular_plan import prepare_tabular_plan
from benchmarks.reproduce.zoo import SEEDS, train_zoo_policy
from benchmarks.tables import print_header, print_row
from qfleet.evaluation.episode import concatenate_observations, run_episode
from qfleet.inference.policy import TrainedPolicy
from qfleet.report.policy_panels import compute_observed_returns
from qfleet_core.acceleration.executors import EagerExecutor
from qfleet_core.algorithms.exploration import EpsilonGreedy
from qfleet_core.algorithms.tabular_q import TabularQUpdater
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.networks.adapters import Tensors, convert_to_tensors
from qfleet_core.networks.q_table import QTable
from qfleet_core.optim.learner_group import LearnerGroup

ENV_IDS = ("CartPole-v1", "LunarLander-v3")
PRESETS = ("dqn", "double-dqn")
GREEDY_EPISODE_COUNT = 20
# The returns of this many steps before a time limit depend too much on the bootstrap value.
EXCLUDED_FINAL_STEPS = 300
SECONDS_PER_JOB = 300

# Example 6.7. From state A, left leads to state B, whose actions have a mean reward of -0.1.
RUN_COUNT = 1000
TABULAR_EPISODE_COUNT = 300
B_ACTION_COUNT = 10
LEFT = 0
EPSILON = 0.1
# For each algorithm: whether it is double, and the published highest and last fractions of left.
TABULAR_ALGORITHMS = {
    "Q-learning": (False, "about 94%, 13%"),
    "double Q-learning": (True, "about 50%, 7%"),
}


def measure_values_and_returns(preset: str, env_id: str, seed: int) -> list[float]:
    """Return the mean predicted value and observed return, over the states of greedy episodes."""
    snapshot = train_zoo_policy(preset, env_id, seed)
    network = TrainedPolicy(snapshot).network
    episodes = []
    for episode_seed in range(GREEDY_EPISODE_COUNT):
        steps = list(run_episode(snapshot, episode_seed))
        values = network.compute_value(concatenate_observations(steps)).numpy()
        returns = compute_observed_returns(steps, values[-1], snapshot.config.algorithm.gamma)
        pairs = np.stack([values[:-1], returns], axis=1)
        episodes.append(pairs if steps[-1].terminated else pairs[:-EXCLUDED_FINAL_STEPS])
    return np.concatenate(episodes).mean(axis=0).tolist()


def create_observation(states: np.ndarray) -> Tensors:
    """Run `i` has the states A = `i` and B = `RUN_COUNT + i`. A has only two legal actions."""
    mask = np.arange(B_ACTION_COUNT) < np.where(states < RUN_COUNT, 2, B_ACTION_COUNT)[:, None]
    return convert_to_tensors({"index": states[:, None, None], "mask": mask[:, None, None]})


def measure_left_fractions(is_double: bool) -> list[float]:
    """Return the fraction of runs that go left in each episode. All runs learn in one table."""
    overrides = {"algorithm.double": is_double, "algorithm.lr": 0.1}
    plan = prepare_tabular_plan(2 * RUN_COUNT, B_ACTION_COUNT, overrides)
    torch.manual_seed(1)
    network = QTable(plan.config, plan.spec)
    updater = TabularQUpdater(network, plan, LearnerGroup(), EagerExecutor())
    rng = np.random.default_rng(1)

    def select_action(states: np.ndarray) -> np.ndarray:
        q_values = network.q(create_observation(states)).detach().numpy()
        return EpsilonGreedy(np.full(len(states), EPSILON)).select_action(q_values, rng)

    def update_table(
        states: np.ndarray, action: np.ndarray, reward: np.ndarray, discount: np.ndarray
    ) -> None:
        batch = TransitionBatch(
            observation=create_observation(states),
            action=torch.from_numpy(action),
            reward=torch.tensor(reward, dtype=torch.float32),
            discount=torch.tensor(discount, dtype=torch.float32),
            next_observation=create_observation(states % RUN_COUNT + RUN_COUNT),
            weight=torch.ones(len(states)),
        )
        updater.update(batch)

    fractions = []
    a_states = np.arange(RUN_COUNT)
    for _ in range(TABULAR_EPISODE_COUNT):
        action = select_action(a_states)
        goes_left = action[:, 0] == LEFT
        update_table(a_states, action, reward=np.zeros(RUN_COUNT), discount=goes_left)
        b_states = a_states[goes_left] + RUN_COUNT
        action = select_action(b_states)
        reward = rng.normal(-0.1, 1, len(b_states))
        update_table(b_states, action, reward, discount=np.zeros(len(b_states)))
        fractions.append(len(b_states) / RUN_COUNT)
    return fractions


def list_jobs(preset: str, env_id: str) -> list[Job]:
    return [Job(measure_values_and_returns, preset, env_id, seed) for seed in SEEDS]


JOBS_BY_GROUP = {
    format_group_name("overestimation", env_id.partition("-")[0]): [
        job for preset in PRESETS for job in list_jobs(preset, env_id)
    ]
    for env_id in ENV_IDS
} | {
    "overestimation-tabular": [
        Job(measure_left_fractions, False),
        Job(measure_left_fractions, True),
    ]
}


def report_dqn_results(axes: Axes, env_id: str) -> None:
    for preset in PRESETS:
        values, returns = np.transpose([job.read_result() for job in list_jobs(preset, env_id)])
        axes.plot(returns, values, "o", label=preset)
        cells = map(format_mean_and_range, (values, returns, values - returns))
        print_row(env_id, f"`{preset}`", *cells)
    axes.axline((returns[0], returns[0]), slope=1, color="k", linewidth=0.8, label="exact")
    axes.set(title=env_id, xlabel="observed discounted return", ylabel="predicted value")


def report_tabular_results(axes: Axes) -> None:
    print_header("Algorithm", f"Left: maximum, and at episode {TABULAR_EPISODE_COUNT}", "Published")
    for name, (is_double, published) in TABULAR_ALGORITHMS.items():
        fractions = np.array(Job(measure_left_fractions, is_double).read_result())
        axes.plot(100 * fractions, label=name)
        print_row(name, f"{fractions.max():.0%}, {fractions[-1]:.0%}", published)
    axes.axhline(100 * EPSILON / 2, color="k", linewidth=0.8, label="optimal")
    axes.set(title="Maximization bias", xlabel="episode", ylabel="% of runs that go left")
    axes.legend()


def report_results(figure: Figure) -> None:
    *dqn_axes, tabular_axes = figure.subplots(1, len(ENV_IDS) + 1)
    print_header("Task", "Algorithm", "Predicted", "Observed", "Overestimate")
    for axes, env_id in zip(dqn_axes, ENV_IDS, strict=True):
        report_dqn_results(axes, env_id)
    dqn_axes[-1].legend()
    print()
    report_tabular_results(tabular_axes)
