"""A custom algorithm: Q-learning that bootstraps from a softmax policy (Expected SARSA's target).

qfleet train cartpole/apex algorithm.name=own_algorithm:SoftQ algorithm.temperature=0.02
"""

from torch import Tensor

from qfleet_core.algorithm_settings import QSettings
from qfleet_core.algorithms.base import Algorithm
from qfleet_core.algorithms.q_learning import QPolicy, QUpdater
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.q_network import QNetwork
from qfleet_core.settings import Positive


class SoftSettings(QSettings):
    """Its fields are the `algorithm.*` keys. It inherits the buffer type, replay."""

    temperature: Positive = 0.01
    """The softmax temperature, as a fraction of the Q-values' scale."""


class SoftUpdater(QUpdater):
    """Runs in the learner. `compute_step` calls `following` for the TD target."""

    settings: SoftSettings

    def following(self, observation: Tensors) -> Tensor:
        """Return the value [batch, 1] of the next `observation` under the softmax policy."""
        # [batch, heads, choices]. Illegal actions have a very low value, and so probability 0.
        q_values = self.target.q(observation)
        advantages = q_values - q_values.amax(2, keepdim=True)
        probabilities = (advantages / (self.settings.temperature * self.returns.scale)).softmax(2)
        return (probabilities * q_values).sum(2).mean(1, keepdim=True)


# In the actors, QPolicy explores, and its default adder builds prioritized n-step transitions.
# `following` has fixed shapes and reads no tensor's value in Python, so the step is static: an
# executor may record it, compile it or capture it as a CUDA graph. Otherwise it would run eagerly.
SoftQ = Algorithm(QNetwork, QPolicy, SoftUpdater, SoftSettings, static_step=True)
