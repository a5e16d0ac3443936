"""A critic that computes tables of V and Q from recorded episodes. It needs no torch."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from qfleet_core.errors import UsageError
from qfleet_core.returns import compute_discounted_returns

# The (state, action, reward) of each step, up to the episode's termination.
RecordedEpisode = Sequence[tuple[Hashable, Hashable, float]]

MAX_TD_ITERATIONS = 1_000_000
# TD(0) has converged when no value changes by more than this fraction of the largest value.
TD_RELATIVE_TOLERANCE = 1e-12


class TabularCritic:
    """The values of the policy that generated some episodes. Create one with `estimate_values`.

    It uses batch TD(0), iterated to convergence, or every-visit Monte Carlo (Sutton and Barto,
    *Reinforcement Learning: An Introduction*, sections 6.3 and 5.1).

    Attributes:
        state_values: V, by visited state.
        action_values: Q, by visited (state, action).
    """

    def __init__(self, episodes: Iterable[RecordedEpisode], gamma: float, use_td: bool) -> None:
        steps = [
            (state, action, reward, time == len(episode) - 1)
            for episode in episodes
            for time, (state, action, reward) in enumerate(episode)
        ]
        if not steps:
            raise UsageError("there are no recorded steps to learn from")
        states, actions, step_rewards, terminated = zip(*steps, strict=True)
        rewards = np.array(step_rewards, float)
        if not np.isfinite(rewards).all():
            raise UsageError("a recorded reward is NaN or infinite")
        discounts = gamma * ~np.array(terminated)
        state_groups = _StepGroups(states)
        if use_td:
            targets = _compute_td_targets(state_groups, rewards, discounts)
        else:
            targets = compute_discounted_returns(rewards, discounts)
        self.state_values = state_groups.average_by_key(targets)
        self.action_values = _StepGroups(zip(states, actions, strict=True)).average_by_key(targets)

    def v(self, state: Hashable) -> float:
        """Return the expected discounted return from `state`.

        Raises:
            KeyError: If no episode visited `state`.
        """
        return self.state_values[state]

    def q(self, state: Hashable, action: Hashable) -> float:
        """Return the expected discounted return after taking `action` in `state`.

        Raises:
            KeyError: If no episode took `action` in `state`.
        """
        return self.action_values[state, action]


class _StepGroups:
    """Groups steps that have equal `keys`.

    Attributes:
        group_indices: [steps]. The group of each step.
        group_sizes: [groups]. The number of steps in each group.
    """

    def __init__(self, keys: Iterable[Hashable]) -> None:
        indices_by_key: dict[Hashable, int] = {}
        self.group_indices = np.array(
            [indices_by_key.setdefault(key, len(indices_by_key)) for key in keys]
        )
        self.group_sizes = np.bincount(self.group_indices)
        self._keys = list(indices_by_key)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return each group's mean of `values` [steps], as [groups]."""
        return np.bincount(self.group_indices, values) / self.group_sizes

    def average_by_key(self, values: np.ndarray) -> dict[Hashable, float]:
        """Return each group's mean of `values` [steps], by the group's key."""
        return dict(zip(self._keys, self.compute_means(values).tolist(), strict=True))


def _compute_td_targets(
    states: _StepGroups, rewards: np.ndarray, discounts: np.ndarray
) -> np.ndarray:
    """Return each step's `reward + discount * V(next state)` at the fixed point of batch TD(0)."""
    state_count = len(states.group_sizes)
    next_states = np.roll(
        states.group_indices, -1
    )  # A last step's is arbitrary: its discount is 0.
    # An iteration visits each distinct (state, next state) once, however often it was recorded.
    pair_codes = states.group_indices * state_count + next_states
    distinct_codes, pair_indices = np.unique(pair_codes, return_inverse=True)
    sources, destinations = np.divmod(distinct_codes, state_count)
    discounted_probabilities = np.bincount(pair_indices, discounts) / states.group_sizes[sources]
    mean_rewards = states.compute_means(rewards)
    values = mean_rewards
    for _ in range(MAX_TD_ITERATIONS):
        previous_values = values
        next_values = np.bincount(sources, discounted_probabilities * values[destinations])
        values = mean_rewards + next_values
        if np.abs(values - previous_values).max() <= TD_RELATIVE_TOLERANCE * np.abs(values).max():
            break
    return rewards + discounts * values[next_states]
