"""IMPALA's residual image encoder (Espeholt et al., 2018, arXiv:1802.01561).

It has twice the width and a final pooling to at most 6×6, as in Beyond The Rainbow (Clark et al.,
2024, arXiv:2411.03820).
"""

import math

from torch import Tensor, nn

from qfleet_core.networks.layers import Convolution, ConvReLU
from qfleet_core.specs import ObservationSpec

STAGE_CHANNELS = (32, 64, 64)
BLOCKS_PER_STAGE = 2
MAX_OUTPUT_SIZE = 6


class ResidualBlock(nn.Module):
    """Adds two pre-activated 3×3 convolutions to its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = ConvReLU(channels, channels, 3, 1, (1, 1), 1)
        self.second = Convolution(channels, channels, 3, 1, (1, 1), 1)

    def forward(self, image: Tensor) -> Tensor:
        """Apply the block to `image` [batch, channels, height, width]."""
        return image + self.second(self.first(image.relu()))


def append_residual_layers(layers: nn.Sequential, leaf: ObservationSpec, stack_size: int) -> int:
    """Append the encoder of the image `leaf` to `layers`, and return its number of features."""
    height, width, channels = leaf.frame_shape
    channels *= stack_size

    def halve_image() -> None:
        nonlocal height, width
        layers.append(nn.MaxPool2d(3, stride=2, padding=1))
        height = math.ceil(height / 2)
        width = math.ceil(width / 2)

    for stage_channels in STAGE_CHANNELS:
        input_scale = 1 if layers else 1 / leaf.max_pixel_value
        layers.append(Convolution(channels, stage_channels, 3, 1, (1, 1), input_scale))
        channels = stage_channels
        if max(height, width) > MAX_OUTPUT_SIZE:
            halve_image()
        layers.extend(ResidualBlock(channels) for _ in range(BLOCKS_PER_STAGE))
    layers.append(nn.ReLU())
    while max(height, width) > MAX_OUTPUT_SIZE:
        halve_image()
    return channels * height * width
