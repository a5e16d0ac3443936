"""The fully connected layers between an encoder and an output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qfleet_core.networks.layers import NoisyLinear
from qfleet_core.settings import NetworkSettings

# A layer with fewer inputs gains less from bfloat16 than its casts cost.
MIN_BFLOAT16_INPUT_SIZE = 256
ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}


class MLP(nn.Module):
    """Linear layers, each followed by optional layer normalization and an activation.

    Args:
        input_size: The number of input features.
        hidden_sizes: The size of each layer.
        settings: Supplies `layer_norm` and `activation`.
        sigma: The initial noise scale of noisy layers, or None for plain layers.

    Attributes:
        output_size: The number of output features.
        noise_sizes: The `noise_size` of each layer.
    """

    def __init__(
        self,
        input_size: int,
        hidden_sizes: list[int],
        settings: NetworkSettings,
        sigma: float | None = None,
    ) -> None:
        super().__init__()
        sizes = [input_size, *hidden_sizes]
        layers = [NoisyLinear(sizes[i], sizes[i + 1], sigma) for i in range(len(hidden_sizes))]
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList(map(nn.LayerNorm, hidden_sizes if settings.layer_norm else []))
        self.activation = ACTIVATIONS[settings.activation]
        self.noise_sizes = [layer.noise_size for layer in layers]
        self.output_size = sizes[-1]

    def forward(self, features: Tensor, noises: Sequence[Tensor] | None = None) -> Tensor:
        """Map `features` [..., input_size] to [..., output_size], with one noise per layer."""
        norms = list(self.norms)
        for index, layer in enumerate(self.layers):
            features = layer(features, noises[index] if noises else None)
            features = self.activation(norms[index](features) if norms else features)
        return features

    def enable_bfloat16(self) -> None:
        """Compute the wide layers in bfloat16."""
        for layer in self.layers:
            if isinstance(layer, NoisyLinear) and layer.in_features >= MIN_BFLOAT16_INPUT_SIZE:
                layer.compute_dtype = torch.bfloat16
