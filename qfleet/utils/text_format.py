"""Formats numbers and durations for people."""

from collections.abc import Sequence
from datetime import timedelta

MAX_DURATION_SECONDS = 1e9


def format_number(value: float | None) -> str:
    """Return `value` with four significant digits, as an integer from 1,000, or "-" for None."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(min(seconds, MAX_DURATION_SECONDS))))


def format_lost_episodes(cut_count: int, failed_count: int) -> str:
    """Return the counts of an evaluation's incomplete episodes in parentheses, or "" for none."""
    counts = {"cut at eval.max_steps": cut_count, "lost to failures": failed_count}
    parts = [f"{count:,} {reason}" for reason, count in counts.items() if count]
    return f" ({', '.join(parts)})" if parts else ""


def format_score(
    mean: float | None,
    interval: Sequence[float] | None,
    episode_count: int,
    cut_count: int,
    failed_count: int,
) -> str:
    """Return a mean return with its episode counts and its 95% interval."""
    text = format_number(mean)
    if episode_count:
        text += f" over {episode_count:,} episodes"
    if interval:
        text += " (95% interval {} to {})".format(*map(format_number, interval))
    elif episode_count > 1:
        text += " (no interval: they were all identical)"
    return text + format_lost_episodes(cut_count, failed_count)
