"""Linear and convolutional layers that support parameter noise and bfloat16."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional


class NoisyLinear(nn.Linear):
    """A linear layer with optional factorized noise (Fortunato et al., 2018, arXiv:1706.10295).

    The caller supplies the noise, so that each environment can keep its own for an episode.

    Args:
        input_size: The number of input features.
        output_size: The number of output features.
        sigma: The initial noise scale σ₀. None gives a plain linear layer.

    Attributes:
        noise_size: The length of the noise vector that `forward` takes, or 0 without `sigma`.
        compute_dtype: The dtype of the matrix product. Weights and outputs stay in float32.
    """

    def __init__(self, input_size: int, output_size: int, sigma: float | None = None) -> None:
        super().__init__(input_size, output_size)
        self.compute_dtype = torch.float32
        self.noise_size = input_size + output_size if sigma else 0
        if sigma:
            scale = sigma / math.sqrt(input_size)
            self.weight_sigma = nn.Parameter(torch.full_like(self.weight, scale))
            self.bias_sigma = nn.Parameter(torch.full_like(self.bias, scale))

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        """Apply the layer to `input` [batch, input_size].

        Args:
            input: The features.
            noise: [batch, noise_size], or [1, noise_size] to share it. None uses the mean weights.
        """
        if noise is None:
            return self._apply_linear(input, self.weight, self.bias)
        input_noise, output_noise = noise.split([self.in_features, self.out_features], dim=1)
        if len(noise) == 1:
            weight = self.weight.addcmul(self.weight_sigma, output_noise.T * input_noise)
            bias = self.bias.addcmul(self.bias_sigma, output_noise[0])
            return self._apply_linear(input, weight, bias)
        perturbation = self._apply_linear(input * input_noise, self.weight_sigma, self.bias_sigma)
        return self._apply_linear(input, self.weight, self.bias).addcmul(perturbation, output_noise)

    def initialize_to_zero(self) -> Self:
        """Zero the weights, so that an output layer assumes nothing about the reward scale."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        return self

    def _apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        dtype = self.compute_dtype
        if input.dtype == dtype == torch.float32:
            return functional.linear(input, weight, bias)
        return functional.linear(input.to(dtype), weight.to(dtype), bias.to(dtype)).float()


class Convolution(nn.Conv2d):
    """A convolution of `input_scale * input`, computed in the input's dtype."""

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: int,
        stride: int,
        padding: tuple[int, int],
        input_scale: float,
    ) -> None:
        super().__init__(input_channels, output_channels, kernel_size, stride, padding)
        self.input_scale = input_scale

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to `input` [batch, channels, height, width]."""
        assert self.bias is not None
        # Scale the weights, because there are fewer of them than pixels.
        weight = self.weight if self.input_scale == 1 else self.weight * self.input_scale
        weight = weight.to(input.dtype)
        bias = self.bias.to(input.dtype)
        return functional.conv2d(input, weight, bias, self.stride, self.padding)


class ConvReLU(Convolution):
    """A `Convolution` followed by ReLU."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to `input` [batch, channels, height, width]."""
        return super().forward(input).relu_()


def scale_factorized_noise(normal: Tensor) -> Tensor:
    """Return sign(x) √|x| of standard normal samples: the noise that `NoisyLinear` takes."""
    return normal.sign() * normal.abs().sqrt()
