"""Tells pixels from category codes and features, in small arrays with an image's space."""

from dataclasses import replace

import numpy as np

from qfleet_core.specs import EnvironmentSpec, ObservationSpec

# A larger array is always an image.
MAX_AMBIGUOUS_SIZE = 35
# Integers up to this are category codes, even if their space reaches 255.
MAX_CATEGORY_CODE = 31
# The code that the network sees as 1.
CATEGORY_CODE_SCALE = 4.0
# A float channel that stays below this fraction of its space's bound is a feature of its own scale.
MIN_CHANNEL_FRACTION = 0.02


class PixelRangeTracker:
    """Tracks the maximum of each channel of the small images in `spec`."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self._leaves = spec.observations
        self._channel_maxima = {
            index: np.zeros(leaf.raw_frame_shape[2])
            for index, leaf in enumerate(spec.observations)
            if leaf.kind == "image" and min(leaf.raw_frame_shape[:2]) <= MAX_AMBIGUOUS_SIZE
        }

    def add_observation(self, leaves: list[np.ndarray]) -> None:
        """Add a batch of observations."""
        for index, maxima in self._channel_maxima.items():
            batch = leaves[index]
            if self._leaves[index].channels_first:
                batch = np.moveaxis(batch, 1, -1)
            np.maximum(maxima, batch.reshape(-1, len(maxima)).max(axis=0), out=maxima)

    def refine_leaves(self) -> tuple[ObservationSpec, ...]:
        """Return the spec's leaves, with those that do not hold pixels scaled as they need."""
        leaves = list(self._leaves)
        for index, maxima in self._channel_maxima.items():
            leaf = leaves[index]
            if leaf.dtype.startswith("float"):
                if ((maxima > 0) & (maxima < MIN_CHANNEL_FRACTION * leaf.max_pixel_value)).any():
                    leaves[index] = ObservationSpec(leaf.path, "vector", leaf.shape, leaf.dtype)
            elif 0 < maxima.max() <= MAX_CATEGORY_CODE < leaf.max_pixel_value:
                leaves[index] = replace(leaf, max_pixel_value=CATEGORY_CODE_SCALE)
        return tuple(leaves)
