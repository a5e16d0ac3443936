"""The network of the policy gradient algorithms."""

from torch import Tensor

from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import Network
from qfleet_core.networks.distributions import create_distribution
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.networks.layers import NoisyLinear
from qfleet_core.networks.mlp import MLP
from qfleet_core.networks.value_heads import OutputLayer, PopArtHead
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec


class ActorCritic(Network):
    """A stochastic policy and a state value function.

    They share their hidden layers only for images, where those layers are expensive.

    Attributes:
        sequence_length: The steps in a training sequence, or 0 if the network is not recurrent.
    """

    value_head: PopArtHead

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.encoder = ObservationEncoder(spec, config.network)
        self.sequence_length = 0
        if self.encoder.recurrent_core:
            self.sequence_length = config.get_value("algorithm.sequence_length")
        self.value_head = PopArtHead()
        mlp_arguments = (self.encoder.output_size, self.encoder.hidden_sizes, config.network)
        self.policy_mlp = MLP(*mlp_arguments)
        self.value_mlp = None if spec.images else MLP(*mlp_arguments)
        self.distribution = create_distribution(spec)
        feature_size = self.policy_mlp.output_size
        policy_size = self.distribution.input_size
        self.policy_layer = NoisyLinear(feature_size, policy_size).initialize_to_zero()
        self.value_layer = NoisyLinear(feature_size, 1).initialize_to_zero()

    @property
    def shares_hidden_layers(self) -> bool:
        """Whether the value costs almost nothing once the policy has been computed."""
        return self.value_mlp is None

    def forward(self, observation: Tensors) -> tuple[Tensor, Tensor]:
        """Return the action distribution's parameters, and the value as [batch, 1]."""
        encoded = self.encoder(observation)
        policy_features = self.policy_mlp(encoded)
        value_features = self.value_mlp(encoded) if self.value_mlp else policy_features
        parameters = self.distribution(self.policy_layer(policy_features), observation)
        return parameters, self.value_head(self.value_layer(value_features))

    def compute_distribution_parameters(self, observation: Tensors) -> Tensor:
        """Return the action distribution's parameters, without computing the value."""
        output = self.policy_layer(self.policy_mlp(self.encoder(observation)))
        return self.distribution(output, observation)

    def select_greedy_action(self, observation: Tensors) -> Tensor:
        """Return the mode of the action distribution."""
        return self.distribution.compute_mode(self.compute_distribution_parameters(observation))

    def sample_action(self, observation: Tensors, noise: Tensor) -> Tensor:
        """Return a sample of the action distribution."""
        parameters = self.compute_distribution_parameters(observation)
        return self.distribution.transform_noise(parameters, noise)

    def compute_value(self, observation: Tensors) -> Tensor:
        """Return the state value, without computing the policy."""
        features = (self.value_mlp or self.policy_mlp)(self.encoder(observation))
        return self.value_head(self.value_layer(features)).squeeze(1)

    def get_output_layer(self) -> OutputLayer:
        """Return the layer that the value head rewrites when it rescales."""
        return OutputLayer.from_scalar_layer(self.value_head, self.value_layer)
