"""Student's 95% confidence interval for a mean."""

import functools
from statistics import NormalDist

import numpy as np

CONFIDENCE_LEVEL = 0.95
# With more degrees of freedom, Student's t is replaced by the normal distribution.
MAX_STUDENT_DEGREES_OF_FREEDOM = 1000
INTEGRATION_POINT_COUNT = 100_001


def compute_student_margin(standard_deviation: float, sample_count: int) -> float:
    """Return half the width of Student's t interval for the mean of 2 or more samples.

    Args:
        standard_deviation: That of the samples, without Bessel's correction.
        sample_count: The number of independent samples.
    """
    degrees_of_freedom = sample_count - 1
    standard_error = standard_deviation / degrees_of_freedom**0.5
    return float(_compute_critical_value(degrees_of_freedom) * standard_error)


@functools.cache
def _compute_critical_value(degrees_of_freedom: int) -> float:
    """Return the c for which |t| < c has probability `CONFIDENCE_LEVEL` under Student's t."""
    if degrees_of_freedom > MAX_STUDENT_DEGREES_OF_FREEDOM:
        return NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)
    # With t = √ν tan θ, the density of θ is proportional to cos θ to the power ν - 1.
    angles = np.linspace(0, np.pi / 2, INTEGRATION_POINT_COUNT)
    with np.errstate(under="ignore"):
        cumulative_mass = np.cumsum(np.cos(angles) ** (degrees_of_freedom - 1))
    critical_angle = np.interp(CONFIDENCE_LEVEL * cumulative_mass[-1], cumulative_mass, angles)
    return degrees_of_freedom**0.5 * np.tan(critical_angle)
