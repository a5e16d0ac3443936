"""Several independent fully connected networks, computed with batched matrix products."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.networks.mlp import ACTIVATIONS
from qfleet_core.networks.value_heads import OutputLayer, ValueHead
from qfleet_core.settings import NetworkSettings


class EnsembleLinear(nn.Module):
    """A linear layer for each of `member_count` members, initialized as `nn.Linear` is."""

    def __init__(self, member_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(input_size)
        weight = torch.empty(member_count, output_size, input_size)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(member_count, output_size).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` [members, batch, input_size] to [members, batch, output_size]."""
        return torch.baddbmm(self.bias[:, None], features, self.weight.mT)


class EnsembleMLP(nn.Module):
    """`member_count` networks with the layer `sizes`, from the input's to the output's.

    `settings` supplies `layer_norm` and `activation`. The output layer has neither.
    """

    def __init__(self, member_count: int, sizes: list[int], settings: NetworkSettings) -> None:
        super().__init__()
        self.member_count = member_count
        *layers, output_layer = (EnsembleLinear(member_count, *pair) for pair in pairwise(sizes))
        self.layers = nn.ModuleList(layers)
        self.output_layer = output_layer
        self.has_layer_norm = settings.layer_norm
        self.activation = ACTIVATIONS[settings.activation]

    def forward(self, features: Tensor) -> Tensor:
        """Return each member's output [members, batch, outputs] for `features` [batch, inputs]."""
        features = features.expand(self.member_count, -1, -1)
        for layer in self.layers:
            features = layer(features)
            if self.has_layer_norm:
                features = functional.layer_norm(features, features.shape[2:])
            features = self.activation(features)
        return self.output_layer(features)

    def initialize_output_to_zero(self) -> EnsembleMLP:
        """Zero the output layer, so that it assumes nothing about the reward scale."""
        nn.init.zeros_(self.output_layer.weight)
        nn.init.zeros_(self.output_layer.bias)
        return self

    def get_output_layer(self, head: ValueHead) -> OutputLayer:
        """Return the views that `head` rewrites when it rescales."""
        bias = self.output_layer.bias.data.view(-1, head.output_size)
        weight = self.output_layer.weight.data.view(*bias.shape, -1)
        return OutputLayer(head, weight, bias, len(bias))
