"""The action distributions of stochastic policies."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import ActionMasker
from qfleet_core.networks.conditional_heads import ConditionalHeads, sample_choice
from qfleet_core.specs import EnvironmentSpec

INITIAL_STD = 0.6
HALF_LOG_TWO_PI = 0.5 * math.log(math.tau)


class ActionDistribution(nn.Module, ABC):
    """A family of distributions over actions of shape [batch, action size].

    Attributes:
        input_size: The number of network outputs that it needs.
    """

    input_size: int

    @abstractmethod
    def forward(self, output: Tensor, observation: Tensors) -> Tensor:
        """Convert the network's `output` [batch, input_size] to the distribution's parameters."""

    @abstractmethod
    def compute_mode(self, parameters: Tensor) -> Tensor:
        """Return the most likely actions."""

    @abstractmethod
    def sample_action(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return sampled actions."""

    @abstractmethod
    def transform_noise(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Return the samples for standard normal `noise` [batch, action size]. It is static."""

    @abstractmethod
    def compute_log_prob_and_entropy(
        self, parameters: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probability of `action` and the entropy, each of shape [batch]."""


class MultiCategorical(ActionDistribution):
    """An independent softmax for each head. Its parameters are logits, [batch, heads, choices]."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.masker = ActionMasker(spec)
        self.input_size = self.masker.choice_mask.numel()

    def forward(self, output: Tensor, observation: Tensors) -> Tensor:
        """Return the logits, with illegal actions ruled out."""
        return self.masker(output.view(-1, *self.masker.choice_mask.shape), observation)

    def compute_mode(self, parameters: Tensor) -> Tensor:
        """Return each head's choice with the highest logit."""
        return parameters.argmax(2)

    def sample_action(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample with the Gumbel-max trick."""
        return (parameters + rng.gumbel(size=parameters.shape)).argmax(axis=2)

    def transform_noise(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Invert each head's cumulative distribution."""
        return sample_choice(parameters, noise)

    def compute_log_prob_and_entropy(
        self, parameters: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the sums over the heads."""
        log_probs = parameters.log_softmax(2)
        log_prob = log_probs.gather(2, action[:, :, None]).sum((1, 2))
        entropy = -(log_probs.exp() * log_probs).sum((1, 2))
        return log_prob, entropy


class DiagonalGaussian(ActionDistribution):
    """A Gaussian with a learned, state-independent standard deviation. Its parameters are means.

    Samples are stored unclipped. Only the action that the environment receives is clipped.
    """

    def __init__(self, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.input_size = spec.action.continuous_size
        self.log_std = nn.Parameter(torch.full((self.input_size,), math.log(INITIAL_STD)))

    def forward(self, output: Tensor, observation: Tensors) -> Tensor:
        """Return the means."""
        return output

    def compute_mode(self, parameters: Tensor) -> Tensor:
        """Return the means, clipped to [-1, 1]."""
        return parameters.clamp(-1, 1)

    def sample_action(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return unclipped samples."""
        std = np.exp(self.log_std.numpy(force=True))
        return parameters + std * rng.standard_normal(parameters.shape, np.float32)

    def transform_noise(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Return unclipped samples."""
        return parameters + self.log_std.exp() * noise

    def compute_log_prob_and_entropy(
        self, parameters: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the sums over the action's dimensions."""
        log_normalizer = (self.log_std + HALF_LOG_TWO_PI).sum()
        squared_distance = ((action - parameters) * (-self.log_std).exp()).square().sum(1)
        log_prob = -0.5 * squared_distance - log_normalizer
        entropy = (log_normalizer + 0.5 * self.input_size).expand_as(squared_distance)
        return log_prob, entropy


class ConditionalDistribution(ActionDistribution):
    """The choices of a `Dict` or `Tuple` action in order, and then a Gaussian given them all."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.heads = ConditionalHeads(spec, spec.action.continuous_size)
        self.gaussian = DiagonalGaussian(spec) if spec.action.continuous_size else None
        self.input_size = self.heads.input_size
        self._action_size = spec.action.size

    def forward(self, output: Tensor, observation: Tensors) -> Tensor:
        """Return the parameters of `ConditionalHeads`."""
        return self.heads(output, observation)

    def compute_mode(self, parameters: Tensor) -> Tensor:
        """Return each head's most likely choice given the earlier ones, and then the means."""
        return self._build_action(parameters, None)

    def sample_action(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `transform_noise` for new noise."""
        noise = rng.standard_normal((len(parameters), self._action_size), np.float32)
        tensors = (torch.from_numpy(x).to(self.heads.device) for x in (parameters, noise))
        return self.transform_noise(*tensors).numpy(force=True)

    def transform_noise(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Sample each part given the earlier ones."""
        return self._build_action(parameters, noise)

    def compute_log_prob_and_entropy(
        self, parameters: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the sums over the parts, each given the earlier choices in `action`."""
        choices = self.heads.select_choices(parameters, lambda index, _: action[:, index])
        if not self.gaussian:
            return choices.log_prob, choices.entropy
        log_prob, entropy = self.gaussian.compute_log_prob_and_entropy(
            choices.continuous_output, action[:, len(choices.indices) :]
        )
        return choices.log_prob + log_prob, choices.entropy + entropy

    def _build_action(self, parameters: Tensor, noise: Tensor | None) -> Tensor:
        indices, _, _, means = self.heads.sample_choices(parameters, noise)
        if not self.gaussian:
            return torch.cat(indices, dim=1).long()
        if noise is None:
            return torch.cat([*indices, self.gaussian.compute_mode(means)], dim=1)
        samples = self.gaussian.transform_noise(means, noise[:, len(indices) :])
        return torch.cat([*indices, samples], dim=1)


def create_distribution(spec: EnvironmentSpec) -> ActionDistribution:
    """Create the distribution of a policy gradient algorithm for `spec.action`."""
    if spec.action.kind == "continuous":
        return DiagonalGaussian(spec)
    return ConditionalDistribution(spec) if spec.action.parts else MultiCategorical(spec)
