"""The `algorithm.*` settings of each built-in algorithm, and the names that select them."""

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from qfleet_core.errors import UsageError
from qfleet_core.setting_rules import REQUIRES_RECURRENT_NETWORK, Mutability, requires_value
from qfleet_core.settings import (
    ASYNCHRONOUS_QUEUE,
    REPLAY,
    SYNCHRONOUS_QUEUE,
    AlgorithmSettings,
    Config,
    LayerSize,
    NonNegative,
    NonNegativeInt,
    Number,
    Positive,
    PositiveInt,
    UnitInterval,
)
from qfleet_core.specs import EnvironmentSpec

MAX_TABLE_ENTRIES = 20_000_000
# Up to this many combinations of an action's elements, a Q-learner has a value for each.
MAX_JOINT_ACTIONS = 256
# The tolerated mean clipping of C51's targets, as a fraction of half the support's width.
MAX_CLIPPED_FRACTION = 1e-3

_REQUIRES_TARGET_NETWORK = requires_value("algorithm.target", "periodic", "polyak")


class GradientSettings(AlgorithmSettings):
    """The settings of algorithms that train by gradient descent."""

    optimizer: Literal["adam", "rmsprop", "sgd"] = "adam"
    """Adam, DQN's centered RMSProp with a decay of 0.95, or plain SGD."""
    max_grad_norm: Positive | None = 10
    """Clip the gradient to this global norm."""
    adam_eps: Annotated[Number, Field(ge=1e-15), requires_value("algorithm.optimizer", "adam")] = (
        1e-8
    )
    """Adam's ε."""
    rmsprop_eps: Annotated[
        Number, Field(ge=1e-15), requires_value("algorithm.optimizer", "rmsprop")
    ] = 0.01
    """RMSProp's ε, which is added to the gradient's standard deviation."""


class RecurrentSettings(AlgorithmSettings):
    """The settings of algorithms that can train a recurrent network."""

    supports_recurrence = True

    sequence_length: Annotated[
        PositiveInt, Field(ge=2, le=1024), REQUIRES_RECURRENT_NETWORK, Mutability.FIXED
    ] = 32
    """The steps through which a recurrent network's gradient is backpropagated."""


class OffPolicySettings(AlgorithmSettings):
    """The settings of algorithms that learn from replay.

    Attributes:
        small_image_replay_ratio: If set, the default `replay.ratio` for images under 1 KB.
    """

    buffer_type = REPLAY
    small_image_replay_ratio: ClassVar[float | None] = None

    batch_size: Annotated[PositiveInt, Field(le=2**20)] = 128
    """The minibatch size: transitions in one update."""
    n_step: Annotated[PositiveInt, Field(le=100)] = 3
    """The length of n-step returns: rewards summed before bootstrapping."""

    def get_batch_size(self) -> int:
        """Return `batch_size`."""
        return self.batch_size

    def estimate_update_count(self, config: Config) -> float:
        """Return the number of updates that `replay.ratio` implies."""
        if not config.replay.ratio:
            return math.inf
        return config.steps * config.replay.ratio / self.batch_size

    @classmethod
    def adapt_spec(cls, spec: EnvironmentSpec) -> EnvironmentSpec:
        """Learn a small multi-element action space jointly: its elements may interact."""
        action = spec.action
        if action.kind != "discrete" or len(action.choice_counts) == 1:
            return spec
        is_small = math.prod(action.choice_counts) <= MAX_JOINT_ACTIONS
        return replace(spec, action=replace(action, is_joint=is_small))


class TemporalDifferenceSettings(GradientSettings, OffPolicySettings):
    """The settings of deep Q-learning, for discrete and continuous actions."""

    target: Annotated[Literal["periodic", "polyak", "none"], Mutability.FIXED] = "periodic"
    """The target network update: a periodic hard copy, Polyak averaging, or no target network."""
    target_period: Annotated[PositiveInt, requires_value("algorithm.target", "periodic")] = 8
    """Updates between hard copies to the target network."""
    tau: Annotated[UnitInterval, Field(gt=0), requires_value("algorithm.target", "polyak")] = 0.03
    """The Polyak coefficient τ: each update sets target = (1 − τ) × target + τ × online."""


class DistributionalSettings(TemporalDifferenceSettings):
    """The settings of algorithms that can learn the distribution of the return."""

    distribution: Annotated[Literal["none", "categorical", "quantile"], Mutability.FIXED] = "none"
    """Learn the return's mean, its categorical distribution (C51) or its quantiles (QR-DQN)."""
    atoms: Annotated[
        PositiveInt,
        Field(ge=2, le=1024),
        requires_value("algorithm.distribution", "categorical", "quantile"),
        Mutability.FIXED,
    ] = 51
    """The number of atoms or quantiles."""

    def get_outputs_per_choice(self) -> int:
        """Return the number of atoms or quantiles, if there are any."""
        return 1 if self.distribution == "none" else self.atoms


class QSettings(RecurrentSettings, DistributionalSettings):
    """The settings of the DQN family."""

    implementation = "qfleet_core.algorithms.q_learning:Q_LEARNING"
    action_kinds = ("discrete",)

    double: Annotated[bool, _REQUIRES_TARGET_NETWORK] = True
    """Double Q-learning: the online network selects the next action; the target evaluates it."""
    cautious: Annotated[bool, _REQUIRES_TARGET_NETWORK] = False
    """Clipped double Q-learning: bootstrap from the lower of the online and target values."""
    dueling: Annotated[bool, Mutability.FIXED] = True
    """The dueling architecture: learn a state value and advantages."""
    cut_returns: bool = True
    """Truncate an n-step return before an exploratory action, as in Watkins's Q(λ)."""
    loss: Annotated[
        Literal["squared", "huber"],
        requires_value("algorithm.distribution", "none"),
        Mutability.FIXED,
    ] = "squared"
    """`squared` uses PopArt. `huber` is DQN's loss, and needs rewards of magnitude near 1."""
    support: Annotated[
        tuple[Number, Number] | None,
        requires_value("algorithm.distribution", "categorical"),
        Mutability.FIXED,
    ] = None
    """C51's `[v_min, v_max]`. Default: the support grows to contain the returns."""
    burn_in: Annotated[
        NonNegativeInt, Field(le=1024), REQUIRES_RECURRENT_NETWORK, Mutability.FIXED
    ] = 8
    """Steps before each sequence, which update its stored recurrent state and are not learned."""

    @field_validator("support")
    @classmethod
    def _check_support(cls, support: tuple[float, float] | None) -> tuple[float, float] | None:
        if support and support[0] >= support[1]:
            raise ValueError("should be [v_min, v_max], with v_min below v_max")
        return support

    def get_training_warning(self, metrics: dict[str, Any], progress: float) -> str | None:
        """Warn if a fixed `support` clips the targets."""
        # Early in training, the outer atoms have probability whatever the returns are.
        is_trained = progress > 0.2 or metrics["updates"] > 5_000
        if is_trained and metrics.get("clipped", 0) > MAX_CLIPPED_FRACTION:
            return "algorithm.support clips the returns, so values are wrong. Unset it."
        return None


class ApexSettings(QSettings):
    """The settings of `apex`."""

    # On grid worlds Ape-X needs about as many steps at this ratio as at 8. The other presets of
    # the DQN family need many more.
    small_image_replay_ratio = 2.0


class BootstrappedDQNSettings(TemporalDifferenceSettings):
    """The settings of `bootstrapped-dqn`."""

    implementation = "qfleet_core.algorithms.bootstrapped_dqn:BOOTSTRAPPED_DQN"
    action_kinds = ("discrete",)

    members: Annotated[PositiveInt, Field(ge=2, le=256), Mutability.FIXED] = 10
    """The number of Q-functions in the ensemble."""
    prior_scale: Annotated[NonNegative, Mutability.FIXED] = 300.0
    """The factor on each member's prior network, in units of the first rewards' magnitude."""

    def get_network_count(self) -> int:
        """Return the members and their priors."""
        return 2 * self.members

    def check_config(self, config: Config) -> None:
        """Raise `UsageError` for noisy networks."""
        if config.exploration.kind == "noisy":
            raise UsageError(f"exploration.kind cannot be noisy: {self.name} has priors instead")


class SACSettings(DistributionalSettings):
    """The settings of `sac`."""

    implementation = "qfleet_core.algorithms.sac:SAC"
    action_kinds = ("continuous", "hybrid")
    has_stochastic_policy = True

    cautious: bool = False
    """Clipped double Q-learning: use the lower of two values. `false` uses their mean."""
    critic_hidden: Annotated[
        Annotated[list[LayerSize], Field(min_length=1, max_length=64)] | None, Mutability.FIXED
    ] = None
    """The critics' hidden layer sizes. Default: those of `network.hidden`."""
    policy_period: PositiveInt = 2
    """Updates of the critics for each update of the policy."""
    target_entropy: Annotated[Number, Field(lt=math.log(2))] = -0.5
    """The entropy per action dimension that the temperature maintains (half range = 1)."""

    def get_network_count(self) -> int:
        """Return the policy and two critics."""
        return 3


class TabularQSettings(OffPolicySettings):
    """The settings of `q-table`."""

    implementation = "qfleet_core.algorithms.tabular_q:TABULAR_Q"
    action_kinds = ("discrete",)
    uses_network = False
    single_learner_reason = "has no gradient"

    lr: Annotated[UnitInterval, Field(gt=0), Mutability.LIVE] = 0.1
    """The step size: the fraction of its TD error by which an entry moves."""
    double: Annotated[bool, Mutability.FIXED] = False
    """Double Q-learning: one table selects the next action and the other evaluates it."""

    def check_config(self, config: Config) -> None:
        """Raise `UsageError` for noisy networks."""
        if config.exploration.kind == "noisy":
            raise UsageError(f"exploration.kind cannot be noisy: {self.name} has no network")

    @classmethod
    def get_incompatibility(cls, spec: EnvironmentSpec) -> str | None:
        """Return why `spec` does not fit in a table, or None if it does."""
        if reason := super().get_incompatibility(spec):
            return reason
        for leaf in spec.observations:
            if leaf.kind != "index":
                return f"needs Discrete or MultiDiscrete observations, and {leaf.name} is neither"
        state_count = math.prod(spec.category_counts * spec.stack_size)
        if state_count * spec.action.size * max(spec.action.head_sizes) > MAX_TABLE_ENTRIES:
            return f"would need a table of over {MAX_TABLE_ENTRIES:,} entries"
        return None


class ContinuousQSettings(TemporalDifferenceSettings):
    """The settings of Q-learning for continuous actions."""

    action_kinds = ("continuous",)

    def check_config(self, config: Config) -> None:
        """Raise `UsageError` for exploration strategies that need discrete actions."""
        if config.exploration.kind != "per-actor":
            raise UsageError(f"exploration.kind must be per-actor for {self.name}")


class NAFSettings(ContinuousQSettings):
    """The settings of `naf`."""

    implementation = "qfleet_core.algorithms.continuous_q:NAF"


class ActionSearchSettings(ContinuousQSettings):
    """The settings of algorithms that search for the action that maximizes Q."""

    double: Annotated[bool, _REQUIRES_TARGET_NETWORK] = True
    """Double Q-learning: the online network selects the next action; the target evaluates it."""


class CEMSettings(ActionSearchSettings):
    """The settings of `q-sampling`."""

    implementation = "qfleet_core.algorithms.continuous_q:Q_SAMPLING"

    samples: Annotated[PositiveInt, Field(ge=2, le=4096), Mutability.FIXED] = 12
    """Candidate actions in each iteration of the cross-entropy method."""
    rounds: Annotated[PositiveInt, Field(le=32), Mutability.FIXED] = 2
    """Iterations of the cross-entropy method."""
    elites: Annotated[PositiveInt, Field(ge=2)] = 3
    """The number of best candidates to which the next iteration's distribution is fitted."""


class GradientAscentSettings(ActionSearchSettings):
    """The settings of `q-ascent`."""

    implementation = "qfleet_core.algorithms.continuous_q:Q_ASCENT"

    starts: Annotated[PositiveInt, Field(le=4096), Mutability.FIXED] = 5
    """Fixed candidate actions. Gradient ascent starts from the best of them."""
    ascent_steps: Annotated[PositiveInt, Field(le=256)] = 4
    """Gradient ascent steps on the action."""
    ascent_rate: Positive = 0.25
    """The initial step size of the ascent (half the action range = 1)."""


class PolicyGradientSettings(RecurrentSettings, GradientSettings):
    """The settings of policy gradient algorithms."""

    action_kinds = ("discrete", "continuous", "hybrid")
    has_stochastic_policy = True

    entropy: NonNegative = 0.01
    """The coefficient of the entropy bonus."""
    value_weight: NonNegative = 0.5
    """The coefficient of the value loss."""


class GAESettings(PolicyGradientSettings):
    """The settings of policy gradient algorithms that use generalized advantage estimation."""

    gae_lambda: UnitInterval = 0.95
    """GAE's λ: 0 gives one-step TD errors, and 1 gives Monte Carlo advantages."""


class OnPolicySettings(PolicyGradientSettings):
    """The settings of synchronous policy gradient algorithms."""

    buffer_type = SYNCHRONOUS_QUEUE

    rollout: Annotated[PositiveInt, Field(le=2**24)] = 2048
    """Steps collected in each iteration, by all environments together."""

    def get_rollout_steps(self) -> int:
        """Return `rollout`."""
        return self.rollout

    def estimate_update_count(self, config: Config) -> float:
        """Return the number of rollouts."""
        return config.steps / self.rollout


class ReinforceSettings(OnPolicySettings):
    """The settings of `reinforce`."""

    implementation = "qfleet_core.algorithms.a2c:REINFORCE"

    baseline: bool = True
    """Subtract the learned state value from each return."""


class A2CSettings(GAESettings, OnPolicySettings):
    """The settings of `a2c`."""

    implementation = "qfleet_core.algorithms.a2c:A2C"


class PPOSettings(GAESettings, OnPolicySettings):
    """The settings of `ppo`."""

    implementation = "qfleet_core.algorithms.ppo:PPO"

    epochs: Annotated[PositiveInt, Field(le=1000)] = 8
    """Epochs over each rollout."""
    batch_size: Annotated[PositiveInt, Field(le=2**24)] = 256
    """The minibatch size: transitions in one update."""
    clip: Positive = 0.2
    """PPO's clip range ε: the probability ratio is clipped to [1 − ε, 1 + ε]."""
    kl_stop: Positive | None = 0.05
    """Target KL: skip the remaining epochs once the approximate KL divergence exceeds this."""

    def get_batch_size(self) -> int:
        """Return `batch_size`."""
        return self.batch_size

    def estimate_update_count(self, config: Config) -> float:
        """Return the number of minibatches, if no epoch is skipped."""
        return config.steps * self.epochs / min(self.batch_size, self.rollout)


class AsynchronousSettings(GAESettings):
    """The settings of policy gradient algorithms whose actors do not wait for new weights."""

    buffer_type = ASYNCHRONOUS_QUEUE

    max_staleness: PositiveInt | None = None
    """Drop messages over this many updates old. Default: those of 16 + 4 × actors messages."""


class A3CSettings(AsynchronousSettings):
    """The settings of `a3c`."""

    implementation = "qfleet_core.algorithms.a3c:A3C"
    acts_on_gpu = False
    single_learner_reason = "computes its gradients in the actors"

    def estimate_update_count(self, config: Config) -> float:
        """Return the number of segments."""
        return config.steps / (config.actors.envs * (config.actors.segment or 1))


class ImpalaSettings(AsynchronousSettings):
    """The settings of `impala`."""

    implementation = "qfleet_core.algorithms.impala:IMPALA"

    epochs: Annotated[PositiveInt, Field(le=1000)] = 1
    """Epochs over each rollout."""
    batch_size: Annotated[PositiveInt, Field(le=2**24)] = 256
    """The minibatch size: transitions in one update."""
    clip: Positive | None = None
    """PPO's clip range ε: the probability ratio is clipped to [1 − ε, 1 + ε]."""

    def get_batch_size(self) -> int:
        """Return `batch_size`."""
        return self.batch_size

    def estimate_update_count(self, config: Config) -> float:
        """Return the number of minibatches."""
        segment_size = config.actors.envs * (config.actors.segment or 1)
        return config.steps * self.epochs / min(self.batch_size, segment_size)


ALGORITHMS: dict[str, type[AlgorithmSettings]] = {
    "apex": ApexSettings,
    "rainbow": QSettings,
    "dqn": QSettings,
    "double-dqn": QSettings,
    "dueling-dqn": QSettings,
    "prioritized-dqn": QSettings,
    "noisy-dqn": QSettings,
    "c51": QSettings,
    "r2d2": QSettings,
    "bootstrapped-dqn": BootstrappedDQNSettings,
    "q-table": TabularQSettings,
    "q-sampling": CEMSettings,
    "q-ascent": GradientAscentSettings,
    "naf": NAFSettings,
    "sac": SACSettings,
    "reinforce": ReinforceSettings,
    "a2c": A2CSettings,
    "a3c": A3CSettings,
    "impala": ImpalaSettings,
    "ppo": PPOSettings,
    "recurrent-ppo": PPOSettings,
}
