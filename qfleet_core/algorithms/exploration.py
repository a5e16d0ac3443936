"""Exploration strategies of the Q-learning algorithms."""

from abc import ABC, abstractmethod

import numpy as np

from qfleet_core.networks.base import ILLEGAL_ACTION_SCORE
from qfleet_core.networks.value_heads import ValueHead
from qfleet_core.run_plan import RunPlan
from qfleet_core.settings import ExplorationSettings

# With fewer environments than this, they take the highest of this many levels, instead of
# spanning the whole range.
MIN_LEVEL_COUNT = 8
MIN_TEMPERATURE = 1e-20


def compute_apex_levels(plan: RunPlan, actor_index: int) -> np.ndarray:
    """Return the ε or noise scale of each of an actor's environments, of shape [envs].

    Environment i of N has `base ** (1 + spread * i / (N - 1))`, as in Ape-X (Horgan et al., 2018,
    arXiv:1803.00933).
    """
    settings = plan.config.exploration
    envs_per_actor = plan.config.actors.envs
    env_indices = actor_index * envs_per_actor + np.arange(envs_per_actor)
    level_count = max(plan.env_count, MIN_LEVEL_COUNT)
    return settings.base ** (1 + settings.spread * env_indices / (level_count - 1))


def compute_decayed_value(settings: ExplorationSettings, progress: float) -> float:
    """Return the scheduled ε or temperature. `progress` runs from 0 to 1 over the run."""
    fraction = min(progress / settings.fraction, 1.0)
    if settings.decay == "exponential":
        return settings.start * (settings.end / settings.start) ** fraction
    return settings.start + (settings.end - settings.start) * fraction


class ExplorationStrategy(ABC):
    """Chooses discrete actions from Q-values, for one actor.

    Attributes:
        epsilons: Each environment's ε, of shape [envs], or None if the strategy has none.
    """

    epsilons: np.ndarray | None = None

    def update_schedule(self, progress: float) -> None:
        """Prepare for the next segment. `progress` runs from 0 to 1 over the run."""
        return

    @abstractmethod
    def select_action(self, q_values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return legal actions [envs, heads] for masked `q_values` [envs, heads, choices]."""


class Greedy(ExplorationStrategy):
    """Takes the best action. A noisy network explores through its Q-values."""

    def select_action(self, q_values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the argmax."""
        return q_values.argmax(axis=2)


class EpsilonGreedy(ExplorationStrategy):
    """Takes a uniformly random legal action with probability ε. Ties are broken at random."""

    epsilons: np.ndarray

    def __init__(self, epsilons: np.ndarray) -> None:
        self.epsilons = epsilons

    def select_action(self, q_values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Choose uniformly among the best actions or, when exploring, among all legal ones."""
        env_count, head_count, choice_count = q_values.shape
        uniform = rng.random((env_count, head_count, 1 + choice_count))
        explores = uniform[:, :, :1] < self.epsilons[:, None, None]
        best_values = q_values.max(axis=2, keepdims=True)
        is_candidate = q_values >= np.where(explores, ILLEGAL_ACTION_SCORE / 2, best_values)
        return (uniform[:, :, 1:] + is_candidate).argmax(axis=2)


class ApexEpsilonGreedy(EpsilonGreedy):
    """ε-greedy with a different, constant ε in each environment."""

    def __init__(self, plan: RunPlan, actor_index: int) -> None:
        super().__init__(compute_apex_levels(plan, actor_index))
        self._plan = plan
        self._actor_index = actor_index

    def update_schedule(self, progress: float) -> None:
        """Recompute the levels, because `actors.count` may have changed."""
        self.epsilons = compute_apex_levels(self._plan, self._actor_index)


class DecayingEpsilonGreedy(EpsilonGreedy):
    """ε-greedy with one ε that decays over the run."""

    def __init__(self, settings: ExplorationSettings, env_count: int) -> None:
        super().__init__(np.full(env_count, settings.start, float))
        self._settings = settings

    def update_schedule(self, progress: float) -> None:
        """Set ε to its scheduled value."""
        self.epsilons.fill(compute_decayed_value(self._settings, progress))


class Boltzmann(ExplorationStrategy):
    """Samples from softmax(Q / temperature). The schedule is in units of the value head's scale."""

    def __init__(self, settings: ExplorationSettings, value_head: ValueHead) -> None:
        self._settings = settings
        self._value_head = value_head
        self.temperature = settings.start

    def update_schedule(self, progress: float) -> None:
        """Set the temperature to its scheduled value, in reward units."""
        scheduled = compute_decayed_value(self._settings, progress)
        self.temperature = max(scheduled * float(self._value_head.scale), MIN_TEMPERATURE)

    def select_action(self, q_values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample with the Gumbel-max trick."""
        return (q_values + self.temperature * rng.gumbel(size=q_values.shape)).argmax(axis=2)


def create_exploration_strategy(
    plan: RunPlan, actor_index: int, value_head: ValueHead
) -> ExplorationStrategy:
    """Create the strategy that the `exploration.*` settings describe."""
    settings = plan.config.exploration
    if settings.uses_per_actor_levels:
        return ApexEpsilonGreedy(plan, actor_index)
    if settings.kind == "epsilon":
        return DecayingEpsilonGreedy(settings, plan.config.actors.envs)
    if settings.kind == "boltzmann":
        return Boltzmann(settings, value_head)
    return Greedy()


class GaussianActionNoise:
    """Explores continuous actions as `greedy_action_weight * greedy action + noise`.

    An untrained network has no preference, so it takes uniformly random actions instead.

    Attributes:
        stds: Each environment's standard deviation, of shape [envs].
        greedy_action_weight: 0 while the network is untrained, and then 1.
    """

    def __init__(self, plan: RunPlan, actor_index: int) -> None:
        self._plan = plan
        self._actor_index = actor_index
        self.update_schedule(is_untrained=False)

    def update_schedule(self, is_untrained: bool) -> None:
        """Prepare for the next segment. `actors.count` may have changed."""
        self.stds = compute_apex_levels(self._plan, self._actor_index)
        self.greedy_action_weight = 0.0 if is_untrained else 1.0

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        """Return float32 noise of shape [envs, action size]."""
        shape = (len(self.stds), self._plan.spec.action.size)
        if not self.greedy_action_weight:
            return rng.uniform(-1, 1, shape).astype(np.float32)
        return (rng.standard_normal(shape) * self.stds[:, None]).astype(np.float32)
