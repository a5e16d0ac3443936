"""Optimizers for a flat parameter vector.

They replace `torch.optim`, which takes seconds to import its compiler and cannot be traced as part
of a larger step. They keep all their state in tensors and never read a tensor's value in Python.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from qfleet_core.algorithm_settings import GradientSettings
from qfleet_core.networks.adapters import Tensors


class Optimizer(ABC):
    """Updates the vector `parameters` in place."""

    def __init__(self, parameters: Tensor) -> None:
        self.parameters = parameters

    @abstractmethod
    def apply_gradient(self, gradient: Tensor, learning_rate: Tensor) -> None:
        """Take one step. `gradient` is shaped like `parameters`, and may be overwritten."""

    def get_state_tensors(self) -> Tensors:
        """Return the optimizer's state by stored key. The tensors are not copies."""
        return {}


class SGD(Optimizer):
    """Stochastic gradient descent without momentum."""

    def apply_gradient(self, gradient: Tensor, learning_rate: Tensor) -> None:
        """Take one step."""
        self.parameters.sub_(gradient * learning_rate)


class MomentOptimizer(Optimizer):
    """An optimizer that keeps moving averages of the gradient and of its square."""

    def __init__(self, parameters: Tensor, epsilon: float) -> None:
        super().__init__(parameters)
        self.epsilon = epsilon
        self.first_moment = torch.zeros_like(parameters)
        self.second_moment = torch.zeros_like(parameters)

    def get_state_tensors(self) -> Tensors:
        """Return the two moments. RMSProp stores them under Adam's keys too."""
        return {"adam_mean": self.first_moment, "adam_square": self.second_moment}


class Adam(MomentOptimizer):
    """Adam (Kingma and Ba, 2015, arXiv:1412.6980).

    It divides by √(v + ε²) instead of √v + ε, because a reciprocal square root is the cheapest
    form on a CPU.
    """

    BETAS = (0.9, 0.999)

    def __init__(self, parameters: Tensor, epsilon: float) -> None:
        super().__init__(parameters, epsilon)
        self.betas = parameters.new_tensor(self.BETAS)
        self.beta_powers = parameters.new_ones(2)  # Each beta to the power of the step count.

    def apply_gradient(self, gradient: Tensor, learning_rate: Tensor) -> None:
        """Take one step."""
        self.first_moment.lerp_(gradient, 1 - self.BETAS[0])
        self.second_moment.lerp_(gradient.square_(), 1 - self.BETAS[1])
        first_correction, second_correction = 1 - self.beta_powers.mul_(self.betas)
        step_size = gradient.copy_(self.second_moment)
        step_size.add_(second_correction * self.epsilon**2).rsqrt_()
        step_size.mul_(learning_rate * second_correction.sqrt() / first_correction)
        self.parameters.addcmul_(self.first_moment, step_size, value=-1)

    def get_state_tensors(self) -> Tensors:
        """Return the two moments and the bias correction."""
        return super().get_state_tensors() | {"adam_decay": self.beta_powers}


class CenteredRMSProp(MomentOptimizer):
    """RMSProp that divides by the gradient's standard deviation, as in DQN (Mnih et al., 2015)."""

    DECAY = 0.95

    def apply_gradient(self, gradient: Tensor, learning_rate: Tensor) -> None:
        """Take one step."""
        mean = self.first_moment.lerp_(gradient, 1 - self.DECAY)
        self.second_moment.lerp_(gradient.square(), 1 - self.DECAY)
        variance = self.second_moment.addcmul(mean, mean, value=-1).relu_()
        denominator = variance.rsqrt_().reciprocal_().add_(self.epsilon)
        self.parameters.addcdiv_(gradient.mul_(learning_rate), denominator, value=-1)


def create_optimizer(settings: GradientSettings, parameters: Tensor) -> Optimizer:
    """Create the optimizer that `settings.optimizer` names."""
    if settings.optimizer == "adam":
        return Adam(parameters, settings.adam_eps)
    if settings.optimizer == "rmsprop":
        return CenteredRMSProp(parameters, settings.rmsprop_eps)
    return SGD(parameters)
