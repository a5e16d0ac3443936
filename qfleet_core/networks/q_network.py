"""Q-networks for discrete actions."""

from abc import abstractmethod
from typing import cast

import torch
from torch import Tensor

from qfleet_core.algorithm_settings import QSettings
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import ActionMasker, Network
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.networks.layers import NoisyLinear
from qfleet_core.networks.mlp import MLP
from qfleet_core.networks.value_heads import (
    OutputLayer,
    ValueHead,
    create_value_head,
)
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec


class DiscreteQFunction(Network):
    """Q-values of discrete actions. An action with several heads has the mean of their values.

    Attributes:
        action_shape: (heads, choices).
        noise_size: The length of a noisy network's noise vector, otherwise 0.
    """

    def __init__(self, spec: EnvironmentSpec, value_head: ValueHead) -> None:
        super().__init__()
        self.masker = ActionMasker(spec)
        self.value_head = value_head
        self.action_shape = self.masker.choice_mask.shape
        self.noise_size = 0

    @abstractmethod
    def q(self, observation: Tensors, noise: Tensor | None = None) -> Tensor:
        """Return Q-values in reward units, of shape [batch, heads, choices].

        Illegal actions have `ILLEGAL_ACTION_SCORE`.

        Args:
            observation: A batch of observations.
            noise: For a noisy network, [batch or 1, noise_size]. None uses the mean weights.
        """

    def select_greedy_action(self, observation: Tensors) -> Tensor:
        """Return each head's choice with the highest Q-value."""
        return self.q(observation).argmax(2)

    def compute_value(self, observation: Tensors) -> Tensor:
        """Return the Q-value of the greedy action."""
        return self.q(observation).amax(2).mean(1)


class QNetwork(DiscreteQFunction):
    """The network of the DQN family: optionally dueling, noisy and distributional."""

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        settings = cast(QSettings, config.algorithm)
        value_head = create_value_head(
            settings.distribution, settings.atoms, settings.support, settings.loss
        )
        super().__init__(spec, value_head)
        sigma = config.exploration.sigma if config.exploration.kind == "noisy" else None
        self.is_dueling = settings.dueling
        self.encoder = ObservationEncoder(spec, config.network)
        self.mlp = MLP(self.encoder.output_size, self.encoder.hidden_sizes, config.network, sigma)
        # A dueling network's first prediction is the state value.
        prediction_count = self.is_dueling + self.action_shape.numel()
        self.output_layer = NoisyLinear(
            self.mlp.output_size, prediction_count * self.value_head.output_size, sigma
        ).initialize_to_zero()
        self.noise_sizes = [*self.mlp.noise_sizes, self.output_layer.noise_size]
        self.noise_size = sum(self.noise_sizes)

    def forward(self, observation: Tensors, noise: Tensor | None = None) -> Tensor:
        """Return the inputs of the value head, [batch, heads, choices, value_head.output_size]."""
        output = self._run_layers(observation, noise)
        size = self.value_head.output_size
        if not self.is_dueling:
            return output.view(-1, *self.action_shape, size)
        value, advantage = output.split([size, self.action_shape.numel() * size], dim=1)
        return combine_dueling_streams(
            value.reshape(-1, 1, 1, size), advantage.reshape(-1, *self.action_shape, size)
        )

    def q(self, observation: Tensors, noise: Tensor | None = None) -> Tensor:
        """Return Q-values of shape [batch, heads, choices]."""
        return self.convert_to_q(self(observation, noise), observation)

    def select_greedy_action(self, observation: Tensors) -> Tensor:
        """Return each head's choice with the highest Q-value."""
        if self.value_head.output_size > 1:
            return super().select_greedy_action(observation)
        # Neither the state value nor the head's scale changes the argmax.
        scores = self._run_layers(observation, None)[:, int(self.is_dueling) :]
        return self.masker(scores.reshape(-1, *self.action_shape), observation).argmax(2)

    def convert_to_q(self, output: Tensor, observation: Tensors) -> Tensor:
        """Convert the `output` of `forward` to masked Q-values, [batch, heads, choices]."""
        return self.masker(self.value_head.compute_mean(self.value_head(output)), observation)

    def select_prediction(self, output: Tensor, action: Tensor) -> Tensor:
        """Return the prediction [batch, value_head.output_size] for `action` [batch, heads].

        Args:
            output: The result of `forward`.
            action: One choice for each head.
        """
        index = action[:, :, None, None].expand(-1, -1, 1, output.shape[3])
        predictions = self.value_head(output.gather(2, index).squeeze(2))
        return predictions.squeeze(1) if predictions.shape[1] == 1 else predictions.mean(1)

    def get_output_layer(self) -> OutputLayer:
        """Return the layer that the value head rewrites when it rescales."""
        size = self.value_head.output_size
        bias = self.output_layer.bias.data.view(-1, size)
        weight = self.output_layer.weight.data.view(len(bias), size, -1)
        return OutputLayer(self.value_head, weight, bias, 1 if self.is_dueling else len(bias))

    def _run_layers(self, observation: Tensors, noise: Tensor | None) -> Tensor:
        noises = None if noise is None else noise.split(self.noise_sizes, dim=1)
        features = self.mlp(self.encoder(observation), noises)
        return self.output_layer(features.float(), noises[-1] if noises else None)


def combine_dueling_streams(value: Tensor, advantage: Tensor) -> Tensor:
    """Return V + A - mean(A) (Wang et al., 2016, arXiv:1511.06581). The choices are axis 2."""
    return advantage + (value - torch.mean(advantage, dim=2, keepdim=True))
