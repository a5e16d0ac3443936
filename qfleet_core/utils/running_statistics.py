"""The running mean and variance that observation normalization uses."""

from dataclasses import dataclass

import numpy as np

from qfleet_core.utils.serialization import Arrays


@dataclass(frozen=True)
class RunningStatistics:
    """The mean and variance of `count` vectors, each of shape [features], in float64."""

    count: int
    mean: np.ndarray
    variance: np.ndarray

    @staticmethod
    def from_vectors(vectors: np.ndarray) -> RunningStatistics | None:
        """Return the statistics of `vectors` [count, features], or None if there are none."""
        if not len(vectors):
            return None
        features = np.ascontiguousarray(vectors.T, np.float64)
        return RunningStatistics(len(vectors), features.mean(axis=1), features.var(axis=1))

    def to_arrays(self) -> Arrays:
        """Return the stored form."""
        return {
            "count": np.array(self.count),
            "mean": np.array(self.mean),
            "variance": np.array(self.variance),
        }

    @staticmethod
    def from_arrays(arrays: Arrays) -> RunningStatistics | None:
        """Return the statistics that `to_arrays` stored, or None if `arrays` holds none."""
        count = int(arrays.get("count", 0))
        if not count:
            return None
        return RunningStatistics(count, np.array(arrays["mean"]), np.array(arrays["variance"]))


def merge_statistics(
    first: RunningStatistics | None, second: RunningStatistics | None
) -> RunningStatistics | None:
    """Return the statistics of the union of two disjoint sets of vectors. None is the empty set."""
    if first is None or second is None:
        return first or second
    count = first.count + second.count
    fraction = second.count / count
    delta = second.mean - first.mean
    variance = (1 - fraction) * (first.variance + fraction * delta**2) + fraction * second.variance
    return RunningStatistics(count, first.mean + fraction * delta, variance)
