"""The normalization of vector observations, inside the network."""

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.running_statistics import RunningStatistics

# Beyond this many standard deviations, a standardized value grows logarithmically.
MAX_LINEAR_DEVIATIONS = 10.0
MAX_OUTLIER = 1e15  # Its square is finite in float32.


class ObservationNormalizer(nn.Module):
    """Standardizes each feature of the `vector` input of `spec`, and compresses outliers.

    A float64 input is centered before it is narrowed. Weights are float32, so its mean is the sum
    of `mean` and `mean_residual`. With `feature_count`, it is for vectors of that size instead.
    """

    mean: Tensor
    inverse_std: Tensor
    mean_residual: Tensor | None

    def __init__(self, spec: EnvironmentSpec, feature_count: int | None = None) -> None:
        super().__init__()
        shape, dtype = spec.inputs["vector"]
        shape = (feature_count,) if feature_count else shape
        self.clips_outliers = spec.version == 1
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("inverse_std", torch.ones(shape))
        self.register_buffer("mean_residual", torch.zeros(shape) if dtype == np.float64 else None)

    def forward(self, vector: Tensor) -> Tensor:
        """Return `vector` [..., size], normalized, in float32."""
        centered = vector - self.mean
        if self.mean_residual is not None:
            centered = (centered - self.mean_residual).float()
        standardized = centered * self.inverse_std
        clipped = standardized.clamp(-MAX_LINEAR_DEVIATIONS, MAX_LINEAR_DEVIATIONS)
        if self.clips_outliers:
            return clipped
        return clipped + (standardized - clipped).clamp(-MAX_OUTLIER, MAX_OUTLIER).asinh()

    def set_statistics(self, statistics: RunningStatistics) -> None:
        """Use the mean and variance in `statistics` from now on."""
        # The added terms keep the rounding error of a constant feature from being amplified.
        mean_precision = 1e-7 if self.mean_residual is None else 1e-13
        std = statistics.variance**0.5 + mean_precision * abs(statistics.mean) + 1e-12
        narrowed_mean = statistics.mean.astype(np.float32)
        self.mean.copy_(torch.from_numpy(narrowed_mean))
        self.inverse_std.copy_(torch.from_numpy(1 / std))
        if self.mean_residual is not None:
            self.mean_residual.copy_(torch.from_numpy(statistics.mean - narrowed_mean))
