import numpy as np

from qfleet.utils.statistics import (
    bootstrap_interquartile_mean,
    compute_interquartile_mean,
)


def test_interquartile_mean_with_outliers_ignores_outer_quarters():
    assert compute_interquartile_mean(np.array([100, 1, 2, 3, 6, -50, 4, 5])) == 3.5


def test_bootstrap_interval_on_normal_samples_has_nominal_coverage():
    _, low, high = bootstrap_interquartile_mean(np.random.default_rng(1).normal(3, 1, (300, 20)))
    assert 0.9 <= np.mean((low < 3) & (high > 3)) <= 0.98
