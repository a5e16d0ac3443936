"""The interface of every network."""

from abc import ABC, abstractmethod
from typing import cast

from torch import Tensor, nn

from qfleet_core.networks.adapters import Tensors, create_choice_mask
from qfleet_core.networks.encoders import ObservationEncoder
from qfleet_core.networks.value_heads import ValueHead
from qfleet_core.specs import STATE_INPUT, EnvironmentSpec
from qfleet_core.utils.running_statistics import RunningStatistics

# The score of an illegal action. It is finite, so that multiplying it by 0 gives 0.
ILLEGAL_ACTION_SCORE = -1e30


class Network(nn.Module, ABC):
    """What actors, the evaluator and a loaded policy run. It is built as `cls(config, spec)`.

    An observation maps input names to frame stacks of shape [batch, stack_size, ...].

    The names, shapes and order of its parameters and buffers are part of the stored format.

    Attributes:
        value_head: Converts the output layer's values to the environment's reward units.
    """

    value_head: ValueHead

    @abstractmethod
    def select_greedy_action(self, observation: Tensors) -> Tensor:
        """Return the best action, of shape [batch, action size]."""

    @abstractmethod
    def compute_value(self, observation: Tensors) -> Tensor:
        """Return the expected discounted return in reward units, of shape [batch]."""

    def sample_action(self, observation: Tensors, noise: Tensor) -> Tensor:
        """Return a stochastic policy's action, given standard normal `noise` of that shape."""
        raise NotImplementedError(f"{type(self).__name__} has no stochastic policy")

    def advance_state(self, observation: Tensors) -> tuple[Tensors, Tensor | None]:
        """Run the recurrent layer of `self.encoder`, if `observation` has a state.

        Returns:
            The inputs to add to `observation` so that other methods do not run it again, and the
            next state. They are empty and None if the network is not recurrent.
        """
        if STATE_INPUT not in observation:
            return {}, None
        encoder = cast(ObservationEncoder, self.encoder)
        features, state = encoder.advance_state(observation)
        return {encoder.features_key: features}, state

    def set_observation_statistics(self, statistics: RunningStatistics) -> None:
        """Make the network normalize vector observations with `statistics`."""
        for module in self.modules():
            if isinstance(module, ObservationEncoder):
                module.set_statistics(statistics)


class ActionMasker(nn.Module):
    """Rules out masked actions, and the padding of heads that have fewer choices than others.

    Attributes:
        choice_mask: [heads, choices]. False for the padding.
    """

    choice_mask: Tensor

    def __init__(self, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.register_buffer("choice_mask", create_choice_mask(spec.action), persistent=False)
        self.has_padding = len(set(spec.action.head_sizes)) > 1

    def forward(self, scores: Tensor, observation: Tensors) -> Tensor:
        """Set the illegal entries of `scores` [batch, heads, choices] to `ILLEGAL_ACTION_SCORE`."""
        if "mask" in observation:
            return scores.where(observation["mask"][:, -1], ILLEGAL_ACTION_SCORE)
        if self.has_padding:
            return scores.where(self.choice_mask, ILLEGAL_ACTION_SCORE)
        return scores
