"""The recurrent layers that `network.recurrent` selects."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from qfleet_core.networks.mlp import MLP
from qfleet_core.settings import NetworkSettings

# The initial bias of the gate that keeps the state, so that gradients reach earlier steps.
RETENTION_BIAS = 1.0


class RecurrentCore(nn.Module, ABC):
    """Embeds each step's input, and passes it through a recurrent cell.

    Its features are the embedding and the cell's output, so the state need not repeat the current
    observation. Unlike torch's recurrent layers, it can reset the state within a sequence.

    Args:
        input_size: The number of input features.
        embedding_size: The size of the layer before the cell.
        settings: Supplies `recurrent_size` and the embedding's options.

    Attributes:
        gate_count: The cell's gates. The first decides how much of the state is kept.
        output_size: The number of output features.
    """

    gate_count: int

    def __init__(self, input_size: int, embedding_size: int, settings: NetworkSettings) -> None:
        super().__init__()
        self.size = size = settings.recurrent_size
        self.output_size = embedding_size + size
        self.embedding = MLP(input_size, [embedding_size], settings)
        self.input_layer = nn.Linear(embedding_size, self.gate_count * size)
        self.state_layer = nn.Linear(size, self.gate_count * size, bias=False)
        self.input_layer.bias.data[:size] += RETENTION_BIAS

    @abstractmethod
    def run_cell(self, gate_inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the next state, given the result of `input_layer`."""

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the next state, for one step's `inputs` [batch, input_size]."""
        embedded = self.embedding(inputs)
        output, state = self.run_cell(self.input_layer(embedded), state)
        return torch.cat([embedded, output], dim=1), state

    def unroll_sequences(
        self, inputs: Tensor, state: Tensor, continues: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the features [batch, time, output_size] and the state after the last step.

        Args:
            inputs: [batch, time, input_size].
            state: [batch, state size]. The state before the first step.
            continues: [batch, time]. False where an episode starts, which zeroes the state.
        """
        embedded = self.embedding(inputs)
        steps = zip(
            self.input_layer(embedded).unbind(1),
            continues[:, :, None].float().unbind(1),
            strict=True,
        )
        outputs = []
        for gate_inputs, keeps_state in steps:
            output, state = self.run_cell(gate_inputs, state * keeps_state)
            outputs.append(output)
        return torch.cat([embedded, torch.stack(outputs, dim=1)], dim=2), state


class GRUCore(RecurrentCore):
    """A gated recurrent unit (Cho et al., 2014, arXiv:1406.1078). Its state is its output."""

    gate_count = 3

    def run_cell(self, gate_inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Interpolate between a candidate and `state`."""
        sizes = [2 * self.size, self.size]
        input_gates, input_candidate = gate_inputs.split(sizes, dim=1)
        state_gates, state_candidate = self.state_layer(state).split(sizes, dim=1)
        update_gate, reset_gate = (input_gates + state_gates).sigmoid().chunk(2, dim=1)
        candidate = (input_candidate + reset_gate * state_candidate).tanh()
        state = candidate + update_gate * (state - candidate)
        return state, state


class LSTMCore(RecurrentCore):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Its state is [output, cell]."""

    gate_count = 4

    def run_cell(self, gate_inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Add a gated candidate to the cell."""
        output, cell = state.chunk(2, dim=1)
        logits = gate_inputs + self.state_layer(output)
        gates, candidate = logits.split([3 * self.size, self.size], dim=1)
        forget_gate, input_gate, output_gate = gates.sigmoid().chunk(3, dim=1)
        cell = forget_gate * cell + input_gate * candidate.tanh()
        output = output_gate * cell.tanh()
        return output, torch.cat([output, cell], dim=1)


RECURRENT_CORES: dict[str, type[GRUCore | LSTMCore]] = {"gru": GRUCore, "lstm": LSTMCore}
