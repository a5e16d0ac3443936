"""Value heads, which turn a network's outputs into returns of any magnitude, and define the loss.

Outputs stay near 1 while a head's `shift` and `scale` follow the targets. When they change, the
head rewrites the output layer so that predictions stay the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qfleet_core.networks.adapters import Tensors

MIN_SCALE = 1e-8


class OutputLayer(NamedTuple):
    """Views of the parameters of the linear layer that feeds a value head.

    Attributes:
        head: The head that it feeds.
        weight: [values, head.output_size, features].
        bias: [values, head.output_size].
        shifted_count: Adding a constant to the first `shifted_count` biases adds it to every
            prediction. It is 1 in a dueling network, whose first value is the state value.
        scale_other_terms: If the head's input has terms besides this layer's output, a function
            that multiplies them by a scalar tensor.
    """

    head: ValueHead
    weight: Tensor
    bias: Tensor
    shifted_count: int
    scale_other_terms: Callable[[Tensor], None] | None = None

    @staticmethod
    def from_scalar_layer(head: ValueHead, layer: nn.Linear) -> OutputLayer:
        """Return the views of a `layer` that has one output."""
        return OutputLayer(head, layer.weight.data[None], layer.bias.data[None], 1)


class ValueLoss(NamedTuple):
    """The result of `ValueHead.compute_loss`.

    Attributes:
        losses: [batch], not reduced.
        target_statistics: What `ValueHead.update_statistics` needs, each [batch, ...].
        metrics: Values to report.
    """

    losses: Tensor
    target_statistics: Tensors
    metrics: Tensors


class ValueHead(nn.Module, ABC):
    """Represents a return by `output_size` numbers, called a prediction.

    Attributes:
        shift: The center of the returns, in reward units.
        scale: The spread of the returns, in reward units.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, output_size: int = 1) -> None:
        super().__init__()
        self.output_size = output_size
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    @abstractmethod
    def forward(self, output: Tensor) -> Tensor:
        """Convert the output layer's `output` [..., output_size] to a prediction of that shape."""

    @abstractmethod
    def compute_mean(self, prediction: Tensor) -> Tensor:
        """Return the expected return [...] of `prediction` [..., output_size]."""

    @abstractmethod
    def compute_loss(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> ValueLoss:
        """Compute the loss between `prediction` and `reward + discount * next_prediction`.

        Predictions are [batch, output_size]; `reward` and `discount` are [batch].
        """

    def initialize_scale(self, rewards: Tensor) -> None:
        """Set the scale from the first `rewards`, while outputs are still 0. By default, no-op."""

    def update_statistics(
        self, target_statistics: Tensors, layers: Sequence[OutputLayer], rate: float
    ) -> None:
        """Move `shift` and `scale` towards the targets. By default, they are constant.

        Args:
            target_statistics: From `compute_loss`.
            layers: The output layers of the online and target networks, which are rewritten.
            rate: The step size of the moving averages.
        """


class RegressionHead(ValueHead):
    """A head whose prediction is `shift + scale * output`, in reward units."""

    def forward(self, output: Tensor) -> Tensor:
        """Return `shift + scale * output`."""
        return torch.addcmul(self.shift, output, self.scale)

    def compute_mean(self, prediction: Tensor) -> Tensor:
        """Return the prediction's only element."""
        return prediction.squeeze(-1)

    def compute_loss(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> ValueLoss:
        """Compute `compute_distance` to the TD target."""
        target = torch.addcmul(reward[:, None], discount[:, None], next_prediction)
        return ValueLoss(self.compute_distance(prediction, target), {"target": target}, {})

    @abstractmethod
    def compute_distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the loss [batch] between `prediction` and `target` [batch, output_size]."""


class HuberHead(RegressionHead):
    """DQN's published loss (Mnih et al., 2015): no rescaling, and errors above 1 count linearly."""

    def compute_loss(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> ValueLoss:
        """Compute the loss. There are no target statistics, because the scale is constant."""
        losses = super().compute_loss(prediction, next_prediction, reward, discount).losses
        return ValueLoss(losses, {}, {})

    def compute_distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the Huber loss."""
        return nn.functional.huber_loss(prediction, target, reduction="none").squeeze(1)


class PopArtHead(RegressionHead):
    """Predicts the mean return, with PopArt (van Hasselt et al., 2016, arXiv:1602.07714)."""

    def compute_distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the squared error in units of `scale`. Unlike Huber's, the mean minimizes it."""
        return ((prediction - target) / self.scale).square().squeeze(1)

    def initialize_scale(self, rewards: Tensor) -> None:
        """Set `scale` to the root mean square of `rewards`."""
        self.scale.copy_(rewards.square().mean().sqrt().clamp(min=MIN_SCALE))

    def update_statistics(
        self, target_statistics: Tensors, layers: Sequence[OutputLayer], rate: float
    ) -> None:
        """Call `fit_targets` with the targets that `compute_loss` saw."""
        self.fit_targets(target_statistics["target"], layers, rate)

    def fit_targets(self, targets: Tensor, layers: Sequence[OutputLayer], rate: float) -> None:
        """Move `shift` and `scale` by `rate` towards the targets' mean and standard deviation."""
        variance, mean = torch.var_mean(targets, correction=0)
        shift = self.shift.lerp(mean, rate)
        # The last term keeps the scale above 0 when all targets are equal.
        spread = variance + (mean - self.shift).square() * (1 - rate) + (0.02 * mean).square()
        scale = self.scale.square().lerp(spread, rate).sqrt().clamp(min=MIN_SCALE)
        for head, weight, bias, shifted_count, scale_other_terms in layers:
            factor = head.scale / scale
            weight.mul_(factor)
            bias.mul_(factor)
            if scale_other_terms:
                scale_other_terms(factor)
            bias[:shifted_count].add_((head.shift - shift) / scale)
            head.shift.copy_(shift)
            head.scale.copy_(scale)


class QuantileHead(PopArtHead):
    """Predicts quantiles of the return, as in QR-DQN (Dabney et al., 2018, arXiv:1710.10044)."""

    quantile_levels: Tensor

    def __init__(self, quantile_count: int) -> None:
        super().__init__(quantile_count)
        levels = (torch.arange(quantile_count)[:, None] + 0.5) / quantile_count
        self.register_buffer("quantile_levels", levels, persistent=False)

    def compute_mean(self, prediction: Tensor) -> Tensor:
        """Return the mean of the quantiles."""
        return prediction.mean(-1)

    def compute_distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the pinball loss in units of `scale`."""
        error = (target / self.scale)[:, None, :] - (prediction / self.scale)[:, :, None]
        return (error * (self.quantile_levels - (error < 0).float())).mean(2).sum(1)


class CategoricalHead(ValueHead):
    """Predicts a categorical distribution, as in C51 (Bellemare et al., 2017, arXiv:1707.06887).

    The atoms are evenly spaced from `shift - scale` to `shift + scale`.

    Args:
        atom_count: The number of atoms.
        support: The lowest and highest atom. If None, the support grows whenever clipping to it
            would bias the targets.
    """

    unit_atoms: Tensor

    # The support grows if the mean clipping error of one backup exceeds this fraction of `scale`.
    MAX_CLIPPING_BIAS = 2e-4
    # The least growth of either end, as a fraction of `scale`.
    MIN_GROWTH = 0.6

    def __init__(self, atom_count: int, support: tuple[float, float] | None) -> None:
        super().__init__(atom_count)
        self.has_fixed_support = support is not None
        self.register_buffer("unit_atoms", torch.linspace(-1, 1, atom_count), persistent=False)
        if support:
            self.shift.fill_((support[1] + support[0]) / 2)
            self.scale.fill_((support[1] - support[0]) / 2)

    @property
    def atoms(self) -> Tensor:
        """The returns that the probabilities refer to, in reward units."""
        return torch.addcmul(self.shift, self.unit_atoms, self.scale)

    def forward(self, output: Tensor) -> Tensor:
        """Convert logits to probabilities."""
        return output.softmax(-1)

    def compute_mean(self, prediction: Tensor) -> Tensor:
        """Return the probability-weighted mean of the atoms."""
        return (prediction * self.atoms).sum(-1)

    def compute_loss(
        self, prediction: Tensor, next_prediction: Tensor, reward: Tensor, discount: Tensor
    ) -> ValueLoss:
        """Compute the cross-entropy to the projected target distribution."""
        positions = torch.addcmul((reward - self.shift)[:, None], discount[:, None], self.atoms)
        positions = positions / self.scale
        target = project_distribution(positions, next_prediction, self.output_size)
        losses = -(target * (prediction + 1e-12).log()).sum(1)
        if self.has_fixed_support:
            clipped = _compute_clipping_errors(positions, next_prediction).sum(0)
            return ValueLoss(losses, {}, {"clipped": clipped})
        return ValueLoss(losses, {"positions": positions, "probabilities": next_prediction}, {})

    def initialize_scale(self, rewards: Tensor) -> None:
        """Make the support twice as wide as the largest reward, unless it is fixed."""
        if not self.has_fixed_support:
            self.scale.copy_(2 * rewards.abs().max().clamp(min=MIN_SCALE))

    def update_statistics(
        self, target_statistics: Tensors, layers: Sequence[OutputLayer], rate: float
    ) -> None:
        """Extend each end of the support at which targets are clipped, unless it is fixed."""
        if self.has_fixed_support:
            return
        errors = _compute_clipping_errors(
            target_statistics["positions"], target_statistics["probabilities"]
        )
        must_grow = errors.mean(1) > self.MAX_CLIPPING_BIAS
        growth_below, growth_above = must_grow * (self.MIN_GROWTH + 1.3 * errors.amax(1))
        offset = (growth_above - growth_below) / 2
        stretch = 1 + (growth_above + growth_below) / 2
        # Each new atom interpolates the logits of the old atoms around its position.
        positions = offset + stretch * self.unit_atoms
        ones = torch.ones_like(positions)[:, None]
        interpolation = project_distribution(positions[:, None], ones, self.output_size)
        # Beyond the old support, logits decrease with the distance from it.
        atoms_beyond = (positions.abs() - 1) / stretch * ((self.output_size - 1) / 2)
        logit_penalty = (2 * (atoms_beyond - 1)).clamp(0, 8)
        shift = self.shift + self.scale * offset
        scale = self.scale * stretch
        for head, weight, bias, shifted_count, _ in layers:
            weight.copy_(torch.where(must_grow.any(), interpolation @ weight, weight))
            bias.copy_(torch.where(must_grow.any(), bias @ interpolation.T, bias))
            bias[:shifted_count].sub_(logit_penalty)
            head.shift.copy_(shift)
            head.scale.copy_(scale)


def create_value_head(
    distribution: str,
    atom_count: int,
    support: tuple[float, float] | None = None,
    loss: str = "squared",
) -> ValueHead:
    """Create the head for the `algorithm.*` settings of these names."""
    if distribution == "categorical":
        return CategoricalHead(atom_count, support)
    if distribution == "quantile":
        return QuantileHead(atom_count)
    return HuberHead() if loss == "huber" else PopArtHead()


def _compute_clipping_errors(positions: Tensor, probabilities: Tensor) -> Tensor:
    """Return [2, batch]: how far each distribution's mean extends below -1 and above 1."""
    return (torch.stack([-positions - 1, positions - 1]).relu() * probabilities).sum(2)


def project_distribution(positions: Tensor, probabilities: Tensor, atom_count: int) -> Tensor:
    """Project distributions onto `atom_count` evenly spaced atoms on [-1, 1].

    Each probability is split between its two nearest atoms so that its mean is preserved.

    Args:
        positions: [batch, points]. Positions outside [-1, 1] are clipped.
        probabilities: [batch, points].
        atom_count: The number of atoms.

    Returns:
        Probabilities of shape [batch, atom_count].
    """
    fractional_index = (positions.clamp(-1, 1) + 1) * ((atom_count - 1) / 2)
    lower = fractional_index.floor().clamp(max=atom_count - 2)
    upper_probabilities = probabilities * (fractional_index - lower)
    # The second clamp keeps a NaN from causing an index error, so that the learner can report it.
    lower_index = lower.long().clamp(0, atom_count - 2)
    projected = probabilities.new_zeros(len(probabilities), atom_count)
    projected = projected.scatter_add(1, lower_index, probabilities - upper_probabilities)
    return projected.scatter_add(1, lower_index + 1, upper_probabilities)
