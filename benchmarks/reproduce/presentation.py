"""Shows the mean and the range of several seeds."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike


def plot_mean_and_range(
    axes: Axes, x: ArrayLike, curves: ArrayLike, label: str, **style: Any
) -> None:
    """Plot the mean of `curves` [seeds, points], and a band from the lowest to the highest."""
    (line,) = axes.plot(x, np.mean(curves, axis=0), label=label, **style)
    low = np.min(curves, axis=0)
    high = np.max(curves, axis=0)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.1, linewidth=0)


def format_signed(value: float, format_spec: str) -> str:
    """Format `value` with a typographic minus sign."""
    return format(value, format_spec).replace("-", "−")


def format_mean_and_range(values: ArrayLike, decimals: int = 1) -> str:
    mean, low, high = (
        format_signed(statistic(values), f",.{decimals}f")
        for statistic in (np.mean, np.min, np.max)
    )
    return f"{mean} ({low} to {high})"
