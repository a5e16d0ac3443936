"""The output layer's structure for `Dict` and `Tuple` actions, whose parts depend on each other."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import ActionMasker
from qfleet_core.specs import EnvironmentSpec

MAX_CUMULATIVE_PROBABILITY = 1 - 1e-6


def sample_choice(logits: Tensor, noise: Tensor) -> Tensor:
    """Sample [...] from `softmax(logits)` [..., choices], given standard normal `noise`."""
    level = (0.5 + 0.5 * (noise * 0.5**0.5).erf()).clamp(max=MAX_CUMULATIVE_PROBABILITY)
    cumulative = logits.softmax(-1).cumsum(-1)
    return (cumulative <= level[..., None] * cumulative[..., -1:]).sum(-1)


def encode_one_hot(choice: Tensor, choice_count: int) -> Tensor:
    """Convert `choice` [batch], of any dtype, to floats of shape [batch, choice_count]."""
    return (torch.arange(choice_count, device=choice.device) == choice[:, None]).float()


class Choices(NamedTuple):
    """The result of `ConditionalHeads.select_choices`.

    Attributes:
        indices: Each head's choice, as floats of shape [batch, 1].
        log_prob: [batch]. That of all choices together.
        entropy: [batch]. The sum of each head's entropy, given the earlier choices.
        continuous_output: [batch, continuous_size], given all choices.
    """

    indices: list[Tensor]
    log_prob: Tensor
    entropy: Tensor
    continuous_output: Tensor


class ConditionalHeads(nn.Module):
    """A softmax for each discrete element, followed by `continuous_size` further outputs.

    For each of them, the network outputs a table: a base row, and one row for every choice of every
    earlier head. The rows of the choices made are added to the base. So one pass of the network
    gives the whole joint distribution.

    Attributes:
        input_size: The number of network outputs that it needs.
    """

    def __init__(self, spec: EnvironmentSpec, continuous_size: int) -> None:
        super().__init__()
        self.head_sizes = spec.action.head_sizes
        self.masker = ActionMasker(spec) if self.head_sizes else None
        row_counts = accumulate(self.head_sizes, initial=1)
        self._table_shapes = list(zip(row_counts, [*self.head_sizes, continuous_size], strict=True))
        self._table_sizes = [rows * columns for rows, columns in self._table_shapes]
        self.input_size = sum(self._table_sizes)

    @property
    def device(self) -> torch.device:
        """The device of a module that has at least one head."""
        return next(self.buffers()).device

    def forward(self, output: Tensor, observation: Tensors) -> Tensor:
        """Return the parameters: `output`, followed by a term that rules out illegal choices."""
        if not self.masker:
            return output
        zeros = output.new_zeros(output.shape[0], *self.masker.choice_mask.shape)
        return torch.cat([output, self.masker(zeros, observation).flatten(1)], dim=1)

    def select_choices(
        self, parameters: Tensor, select_choice: Callable[[int, Tensor], Tensor]
    ) -> Choices:
        """Evaluate the heads in order. `select_choice(head index, logits)` returns [batch]."""
        zeros = parameters.new_zeros(parameters.shape[0])
        if not self.head_sizes:
            return Choices([], zeros, zeros, parameters)
        tables = parameters[:, : self.input_size].split(self._table_sizes, dim=1)
        mask_terms = parameters[:, self.input_size :].unflatten(1, (len(self.head_sizes), -1))
        row_weights = zeros[:, None] + 1
        log_prob = entropy = zeros
        indices = []

        def add_rows(index: int) -> Tensor:
            table = tables[index].unflatten(1, self._table_shapes[index])
            return (row_weights[:, :, None] * table).sum(1)

        for index, size in enumerate(self.head_sizes):
            logits = add_rows(index) + mask_terms[:, index, :size]
            choice = select_choice(index, logits)
            one_hot = encode_one_hot(choice, size)
            log_probs = logits.log_softmax(1)
            log_prob = log_prob + (log_probs * one_hot).sum(1)
            entropy = entropy - (log_probs.exp() * log_probs).sum(1)
            row_weights = torch.cat([row_weights, one_hot], dim=1)
            indices.append(choice[:, None].float())
        has_continuous = self._table_sizes[-1] > 0
        return Choices(indices, log_prob, entropy, add_rows(-1) if has_continuous else zeros)

    def sample_choices(self, parameters: Tensor, noise: Tensor | None) -> Choices:
        """Sample with standard normal `noise` [batch, heads or more]. None takes each argmax."""
        if noise is None:
            return self.select_choices(parameters, lambda _, logits: logits.argmax(1))
        return self.select_choices(parameters, lambda i, logits: sample_choice(logits, noise[:, i]))
