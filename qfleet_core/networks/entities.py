"""The encoder of a `Sequence` observation, which ignores the order of its entities."""

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.networks.mlp import MLP
from qfleet_core.networks.normalizer import ObservationNormalizer
from qfleet_core.settings import NetworkSettings
from qfleet_core.specs import EnvironmentSpec, ObservationSpec
from qfleet_core.utils.running_statistics import RunningStatistics

EMBEDDING_SIZES = [32, 32]


class EntityEncoder(nn.Module):
    """Embeds each entity with the same layers, and pools them (Zaheer et al., 2017, Deep Sets).

    Args:
        spec: The environment's spaces.
        leaf: The padded entities, within the `vector` input.
        context_size: The number of other features, which each embedding also sees.
        settings: Supplies the layers' options.

    Attributes:
        output_size: The mean and the maximum of the embeddings, and the count, for each frame.
    """

    def __init__(
        self,
        spec: EnvironmentSpec,
        leaf: ObservationSpec,
        context_size: int,
        settings: NetworkSettings,
    ) -> None:
        super().__init__()
        self._columns = spec.get_leaf_columns(leaf)
        self._shape = leaf.shape
        feature_count = leaf.shape[1] - 1
        self.normalizer = None
        if settings.normalize:
            self.normalizer = ObservationNormalizer(spec, feature_count)
        self.mlp = MLP(feature_count + context_size, EMBEDDING_SIZES, settings)
        self.output_size = (2 * self.mlp.output_size + 1) * spec.stack_size

    def normalize_entities(self, vector: Tensor) -> Tensor:
        """Return [batch, stack, entities, features + 1], for `vector` [batch, stack, size]."""
        rows = vector[:, :, self._columns].unflatten(2, self._shape)
        features, is_present = rows[..., :-1], rows[..., -1:].float()
        features = self.normalizer(features) if self.normalizer else features.float()
        return torch.cat([features * is_present, is_present], dim=3)

    def forward(self, vector: Tensor, context: list[Tensor]) -> Tensor:
        """Return [batch, output_size]. Each of `context` is [batch, features]."""
        rows = self.normalize_entities(vector)
        is_present = rows[..., -1:]
        repeated = [tensor[:, None, None].expand(-1, *rows.shape[1:3], -1) for tensor in context]
        embeddings = self.mlp(torch.cat([rows[..., :-1], *repeated], dim=3)) * is_present
        count = is_present.sum(2)
        # No activation is below -1, so a missing entity never has the maximum.
        maximum = (embeddings + is_present - 1).amax(2)
        mean = embeddings.sum(2) / count.clamp(min=1)
        return torch.cat([mean, maximum, (count + 1).log()], dim=2).flatten(1)

    def set_statistics(self, statistics: RunningStatistics) -> None:
        """Pool the `vector` input's `statistics` over the rows. Padding does not count."""
        means = statistics.mean[self._columns].reshape(self._shape)
        variances = statistics.variance[self._columns].reshape(self._shape)
        if self.normalizer and (mean_count := means[:, -1].sum()):
            mean = means[:, :-1].sum(0) / mean_count
            mean_square = (variances + means**2)[:, :-1].sum(0) / mean_count
            variance = np.maximum(mean_square - mean**2, 0)
            self.normalizer.set_statistics(RunningStatistics(statistics.count, mean, variance))
