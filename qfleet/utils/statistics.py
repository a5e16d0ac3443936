"""Averages of returns, with their 95% confidence intervals."""

from typing import NamedTuple

import numpy as np

from qfleet_core.utils.confidence import CONFIDENCE_LEVEL

BOOTSTRAP_RESAMPLE_COUNT = 1000


class IntervalEstimate(NamedTuple):
    """A point `estimate`, and the `low` and `high` ends of its confidence interval."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean [...] of `values` [..., count] without the lowest and highest quarter."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interquartile_mean(values: np.ndarray) -> IntervalEstimate:
    """Return the interquartile mean of `values` [..., count], with a percentile bootstrap interval.

    The resamples are seeded, so the result is deterministic. Each of its arrays has shape [...].
    """
    count = values.shape[-1]
    indices = np.random.default_rng(0).integers(count, size=(BOOTSTRAP_RESAMPLE_COUNT, count))
    levels = [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]
    low, high = np.quantile(compute_interquartile_mean(values[..., indices]), levels, axis=-1)
    return IntervalEstimate(compute_interquartile_mean(values), low, high)
