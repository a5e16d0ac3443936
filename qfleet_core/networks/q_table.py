"""Q-values in a table."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from qfleet_core.algorithm_settings import TabularQSettings
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.q_network import DiscreteQFunction
from qfleet_core.networks.value_heads import PopArtHead
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec


class QTable(DiscreteQFunction):
    """One Q-value for each state and action, in reward units. Its value head keeps a scale of 1.

    Attributes:
        tables: [tables, states, heads, choices]. Double Q-learning has two, and acts on their mean.
    """

    strides: Tensor

    def __init__(self, config: Config, spec: EnvironmentSpec) -> None:
        super().__init__(spec, PopArtHead())
        counts = spec.category_counts * spec.stack_size
        strides = [math.prod(counts[index + 1 :]) for index in range(len(counts))]
        self.register_buffer("strides", torch.tensor(strides), persistent=False)
        table_count = 2 if cast(TabularQSettings, config.algorithm).double else 1
        self.tables = nn.Parameter(torch.zeros(table_count, math.prod(counts), *self.action_shape))

    def compute_state_index(self, observation: Tensors) -> Tensor:
        """Return each observation's index along the state axis, of shape [batch]."""
        return (observation["index"].flatten(1) * self.strides).sum(1)

    def q(self, observation: Tensors, noise: Tensor | None = None) -> Tensor:
        """Return Q-values of shape [batch, heads, choices]."""
        q_values = self.tables[:, self.compute_state_index(observation)].mean(0)
        return self.masker(q_values, observation)
