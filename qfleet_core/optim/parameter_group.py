"""A set of parameters that one optimizer trains."""

from dataclasses import dataclass

from torch import Tensor, nn

from qfleet_core.networks.adapters import Tensors
from qfleet_core.optim.flat_weights import FlatWeights, compute_flat_gradient
from qfleet_core.optim.learner_group import LearnerGroup
from qfleet_core.optim.optimizers import Optimizer


@dataclass
class ParameterGroup:
    """Parameters with their optimizer. Create one with `Updater.add_parameter_group`.

    Attributes:
        parameters: The tensors to train.
        optimizer: Holds the flat vector of which `parameters` are views.
        learning_rate: A scalar tensor, which the schedule changes in place.
        learning_rate_scale: This group's learning rate as a multiple of `algorithm.lr`.
        max_grad_norm: The norm to which its gradient is clipped, or None.
        learner_group: The learners over which its gradient is averaged.
        learner_only_weights: The weights of a module that actors do not need. It is None if the
            parameters belong to the network, whose weights are sent to the actors.
    """

    parameters: list[nn.Parameter]
    optimizer: Optimizer
    learning_rate: Tensor
    learning_rate_scale: float
    max_grad_norm: float | None
    learner_group: LearnerGroup
    learner_only_weights: FlatWeights | None

    def minimize_loss(self, loss: Tensor) -> Tensor:
        """Take one optimizer step on the scalar `loss`. Return the norm of its gradient."""
        return self.apply_gradient(compute_flat_gradient(loss, self.parameters))

    def apply_gradient(self, gradient: Tensor) -> Tensor:
        """Average a flat `gradient` over the learners, clip it, and take one optimizer step.

        `gradient` is overwritten. Returns its norm before clipping.
        """
        self.learner_group.all_reduce_mean(gradient)
        norm = gradient.dot(gradient).sqrt()
        if self.max_grad_norm:
            gradient.mul_(self.max_grad_norm / norm.clamp(min=self.max_grad_norm))
        self.optimizer.apply_gradient(gradient, self.learning_rate)
        return norm

    def get_state_tensors(self) -> Tensors:
        """Return what a checkpoint holds of this group besides the network, by stored key."""
        tensors = self.optimizer.get_state_tensors()
        if self.learner_only_weights:
            return tensors | {"weights": self.learner_only_weights.vector}
        return tensors
