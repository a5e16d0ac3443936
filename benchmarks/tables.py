"""Formats numbers and Markdown tables."""

import math
from collections.abc import Sequence
from statistics import median


def format_number(value: float) -> str:
    """Return three significant digits, with k or M. An infinite time is a missed score."""
    if value == math.inf:
        return "miss"
    rounded = float(f"{value:.3g}")  # Round first, or 999.7 would be written as 1e+03.
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if rounded >= unit:
            return f"{rounded / unit:.3g}{suffix}"
    return f"{rounded:.3g}"


def format_median_and_range(values: Sequence[float]) -> str:
    text = format_number(median(values))
    if len(values) == 1:
        return text
    return f"{text} ({format_number(min(values))}–{format_number(max(values))})"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
