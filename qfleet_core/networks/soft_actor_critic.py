"""The network of soft actor-critic: a squashed Gaussian policy and two Q-functions."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.algorithm_settings import SACSettings
from qfleet_core.networks.adapters import Tensors, concatenate_features
from qfleet_core.networks.base import Network
from qfleet_core.networks.conditional_heads import ConditionalHeads, encode_one_hot
from qfleet_core.networks.distributions import HALF_LOG_TWO_PI
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.networks.ensemble import EnsembleMLP
from qfleet_core.networks.layers import NoisyLinear
from qfleet_core.networks.mlp import MLP
from qfleet_core.networks.value_heads import OutputLayer, create_value_head
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec

CRITIC_COUNT = 2
# The range of the policy's log standard deviation, which starts at 0.
LOG_STD_CENTER = -2.0
LOG_STD_RADIUS = 3.0
INITIAL_STD_OUTPUT = math.atanh(-LOG_STD_CENTER / LOG_STD_RADIUS)


def sample_squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the action `tanh(mean + std * noise)` and its log-probability, of shape [batch].

    Args:
        mean: [batch, action size].
        log_std: [batch, action size].
        noise: Standard normal samples of that shape.
    """
    sample = mean + log_std.exp() * noise
    # This is log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
    log_derivative = 2 * (math.log(2) - sample - functional.softplus(-2 * sample))
    log_prob = -0.5 * noise.square() - HALF_LOG_TWO_PI - log_std - log_derivative
    return sample.tanh(), log_prob.sum(1)


class PolicySample(NamedTuple):
    """An `action` [batch, action size], and log-probabilities of shape [batch].

    Attributes:
        log_prob: That of its continuous elements, given its choices.
        choice_log_prob: That of a hybrid action's choices, or else 0.
    """

    action: Tensor
    log_prob: Tensor
    choice_log_prob: Tensor


class SquashedGaussianPolicy(nn.Module):
    """Maps encoded observations to any discrete choices, and to a Gaussian given those."""

    def __init__(self, mlp: MLP, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.mlp = mlp
        self.heads = ConditionalHeads(spec, 2 * spec.action.continuous_size)
        self.output_layer = NoisyLinear(mlp.output_size, self.heads.input_size).initialize_to_zero()

    def forward(self, features: Tensor, observation: Tensors) -> Tensor:
        """Return the parameters of the distribution."""
        return self.heads(self.output_layer(self.mlp(features)), observation)

    def compute_mode(self, parameters: Tensor) -> Tensor:
        """Return the most likely choices, and the squashed mean."""
        choices = self.heads.sample_choices(parameters, None)
        mean, _ = choices.continuous_output.chunk(2, dim=1)
        return concatenate_features([*choices.indices, mean.tanh()])

    def transform_noise(self, parameters: Tensor, noise: Tensor) -> PolicySample:
        """Return the sample for standard normal `noise` [batch, action size]."""
        choices = self.heads.sample_choices(parameters, noise)
        mean, std_output = choices.continuous_output.chunk(2, dim=1)
        log_std = LOG_STD_CENTER + LOG_STD_RADIUS * (std_output + INITIAL_STD_OUTPUT).tanh()
        samples, log_prob = sample_squashed_gaussian(
            mean, log_std, noise[:, len(choices.indices) :]
        )
        action = concatenate_features([*choices.indices, samples])
        return PolicySample(action, log_prob, choices.log_prob)


class SoftActorCritic(Network):
    """The policy and the critics share the encoder, which only the critics train."""

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__()
        settings = cast(SACSettings, config.algorithm)
        self.value_head = create_value_head(settings.distribution, settings.atoms)
        self.encoder = encoder = ObservationEncoder(spec, config.network)
        input_size = encoder.output_size + sum(spec.action.head_sizes) + spec.action.continuous_size
        hidden_sizes = settings.critic_hidden or encoder.hidden_sizes
        sizes = [input_size, *hidden_sizes, self.value_head.output_size]
        self.critics = EnsembleMLP(CRITIC_COUNT, sizes, config.network).initialize_output_to_zero()
        policy_mlp = MLP(encoder.output_size, encoder.hidden_sizes, config.network)
        self.policy = SquashedGaussianPolicy(policy_mlp, spec)

    def predict_returns(self, features: Tensor, action: Tensor) -> Tensor:
        """Return each critic's prediction, [critics, batch, value_head.output_size]."""
        head_sizes = self.policy.heads.head_sizes
        choices = [encode_one_hot(action[:, index], size) for index, size in enumerate(head_sizes)]
        inputs = torch.cat([features.float(), *choices, action[:, len(choices) :]], dim=1)
        return self.value_head(self.critics(inputs))

    def sample_policy(self, observation: Tensors, noise: Tensor) -> PolicySample:
        """Return the policy's sample for standard normal `noise` [batch, action size]."""
        return self.policy.transform_noise(
            self.policy(self.encoder(observation), observation), noise
        )

    def sample_action(self, observation: Tensors, noise: Tensor) -> Tensor:
        """Return the action of `sample_policy`."""
        return self.sample_policy(observation, noise).action

    def select_greedy_action(self, observation: Tensors) -> Tensor:
        """Return the mode of the policy."""
        return self.policy.compute_mode(self.policy(self.encoder(observation), observation))

    def compute_value(self, observation: Tensors) -> Tensor:
        """Return the critics' mean value of the greedy action. It includes the entropy bonus."""
        features = self.encoder(observation)
        action = self.policy.compute_mode(self.policy(features, observation))
        predictions = self.predict_returns(features, action)
        return self.value_head.compute_mean(predictions).mean(0)

    def get_output_layer(self) -> OutputLayer:
        """Return the layer that the value head rewrites when it rescales."""
        return self.critics.get_output_layer(self.value_head)
