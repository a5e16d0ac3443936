"""Bootstrapped DQN with randomized priors, which explores with one plausible Q per episode.

- Bootstrapped DQN: Osband et al., 2016, arXiv:1602.04621
- Randomized prior functions: Osband et al., 2018, arXiv:1806.03335
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.algorithm_settings import BootstrappedDQNSettings
from qfleet_core.algorithms.base import Algorithm
from qfleet_core.algorithms.off_policy import TemporalDifferenceUpdater
from qfleet_core.algorithms.q_learning import QAdder, QPolicy
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.networks.ensemble import EnsembleMLP
from qfleet_core.networks.q_network import DiscreteQFunction
from qfleet_core.networks.value_heads import OutputLayer, PopArtHead
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.serialization import Arrays


class EnsembleQNetwork(DiscreteQFunction):
    """Each member is the sum of a trained network and a random prior network that never changes.

    Training cancels a prior only where there are data, so the members disagree everywhere else.
    """

    prior_scale: Tensor

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__(spec, PopArtHead())
        settings = cast(BootstrappedDQNSettings, config.algorithm)
        self.encoder = ObservationEncoder(spec, config.network)
        sizes = [self.encoder.output_size, *self.encoder.hidden_sizes, self.action_shape.numel()]
        self.members = EnsembleMLP(settings.members, sizes, config.network)
        self.members.initialize_output_to_zero()
        self.prior_encoder = ObservationEncoder(spec, config.network).requires_grad_(False)
        self.priors = EnsembleMLP(settings.members, sizes, config.network).requires_grad_(False)
        self.register_buffer("prior_scale", torch.tensor(settings.prior_scale))

    def forward(self, observation: Tensors) -> Tensor:
        """Return each member's masked Q-values, [members, batch, heads, choices]."""
        prior = self.priors(self.prior_encoder(observation).float())
        output = self.members(self.encoder(observation).float()).addcmul(prior, self.prior_scale)
        return self.masker(self.value_head(output).unflatten(2, self.action_shape), observation)

    def q(self, observation: Tensors, noise: Tensor | None = None) -> Tensor:
        """Return the mean of the members' Q-values."""
        return self(observation).mean(0)

    def get_output_layer(self) -> OutputLayer:
        """Return the members' last layer. The priors keep their size in reward units."""
        layer = self.members.get_output_layer(self.value_head)
        return layer._replace(scale_other_terms=self._scale_priors)

    def _scale_priors(self, factor: Tensor) -> None:
        self.prior_scale.mul_(factor)


class EnsembleAdder(QAdder):
    """Builds n-step transitions from the acting member's Q-values."""

    @property
    def truncates_on_exploration(self) -> bool:
        """Never: each member has other greedy actions."""
        return False


class EnsemblePolicy(QPolicy):
    """Follows one `member` for each episode."""

    network: EnsembleQNetwork
    default_adder = EnsembleAdder

    def create_initial_state(self, env_count: int) -> Arrays:
        """Return a placeholder for each environment's member."""
        return {"member": np.zeros(env_count, np.int64)}

    def reset_state(self, state: Arrays, episode_start: np.ndarray) -> Arrays:
        """Draw a member for each new episode."""
        members = self.rng.integers(self.network.members.member_count, size=len(episode_start))
        return {"member": np.where(episode_start, members, state["member"])}

    def _compute_q_values(self, observation: Tensors, state: Tensors) -> tuple[Tensor, None]:
        q_values = self.network(observation)
        indices = state["member"][None, :, None, None].expand(1, *q_values.shape[1:])
        return q_values.gather(0, indices)[0], None


class EnsembleUpdater(TemporalDifferenceUpdater):
    """Trains every member on every transition, each towards its own target network."""

    network: EnsembleQNetwork  # type: ignore[assignment]
    target: EnsembleQNetwork  # type: ignore[assignment]

    def compute_prediction(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return each member's Q-value of `action`, [members, batch, 1]."""
        q_values = self.network(observation)
        return q_values.gather(3, action[:, :, None].expand(len(q_values), -1, -1, -1)).mean(2)

    def following(self, observation: Tensors) -> Tensor:
        """Return each target member's maximum Q-value, [members, batch, 1]."""
        return self.target(observation).amax(3, keepdim=True).mean(2)


BOOTSTRAPPED_DQN = Algorithm(EnsembleQNetwork, EnsemblePolicy, EnsembleUpdater, static_step=True)
