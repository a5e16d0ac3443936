"""`qfleet.Run`, the result of training."""

import html
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.storage.metrics_log import parse_lines
from qfleet.storage.run_directory import open_run_directory
from qfleet.utils.text_format import format_number

CHART_WIDTH = 480
CHART_HEIGHT = 120
MAX_CHART_POINTS = 500


@dataclass(frozen=True)
class Run:
    """The summary of a run. It can be passed wherever a run directory is expected.

    Attributes:
        path: The run directory: a `Path`, or a string for a URL.
        status: `solved`, `finished` or `stopped`.
        env_steps: The environment steps of all actors.
        updates: The learner's gradient steps.
        seconds: The training time, without start-up.
        eval_return: The saved policy's mean return, on episodes that played no part in selecting
            it. None if the run was stopped, or ran out of time, before such an episode ended.
        restarts: The number of processes and environments that were replaced after a failure.
        warnings: The warnings that the run logged.
        eval_interval: The 95% interval of `eval_return`, or None without two different episodes.
        eval_episodes: The number of episodes in `eval_return`.
        eval_cut: The number of them that were cut at `eval.max_steps`.
        eval_failed: The number of other episodes, which were lost to failures.
        eval_deterministic: False if `eval_return` is that of sampled actions.
    """

    path: Path | str
    status: str
    env_steps: int
    updates: int
    seconds: float
    eval_return: float | None
    restarts: int
    warnings: list[str] = field(default_factory=list)
    eval_interval: tuple[float, float] | None = None
    eval_episodes: int = 0
    eval_cut: int = 0
    eval_failed: int = 0
    eval_deterministic: bool = True

    def __fspath__(self) -> str:
        return str(self.path)

    def read_metrics(self) -> dict[str, np.ndarray]:
        """Return the numbers in `metrics.jsonl` as columns, with NaN where a line has none.

        `pandas.DataFrame` takes the result as it is.
        """
        lines = parse_lines(open_run_directory(self).metrics_log.read_lines())
        columns: dict[str, np.ndarray] = {}
        for index, line in enumerate(lines):
            for name, value in line.items():
                if isinstance(value, int | float):
                    if name not in columns:
                        columns[name] = np.full(len(lines), np.nan)
                    columns[name][index] = value
        return columns

    def _repr_html_(self) -> str:
        """Return the summary and the learning curve, for a notebook."""
        rows = "".join(
            f"<tr><th>{name}</th><td>{html.escape(_format_field(value))}</td></tr>"
            for name, value in asdict(self).items()
            if value or name in ("eval_return", "eval_deterministic")
        )
        return f"<table>{rows}</table>{_draw_learning_curve(self.read_metrics())}"


def _format_field(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_field, value))
    return format_number(value) if type(value) in (int, float) else str(value)


def _draw_learning_curve(columns: dict[str, np.ndarray]) -> str:
    """Return an SVG figure of the evaluations, or "" if there are fewer than two."""
    returns = columns.get("eval_return", np.zeros(0))
    (indices,) = np.isfinite(returns).nonzero()
    if len(indices) < 2:
        return ""
    indices = indices[:: 1 + len(indices) // MAX_CHART_POINTS]
    steps, returns = columns["env_steps"][indices], returns[indices]
    x = CHART_WIDTH * steps / steps.max()
    y = CHART_HEIGHT * (returns.max() - returns) / (np.ptp(returns) or 1)
    points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))
    return (
        f'<figure><svg width="{CHART_WIDTH}" height="{CHART_HEIGHT}" overflow="visible">'
        f'<polyline points="{points}" fill="none" stroke="currentColor"/></svg><figcaption>'
        f"eval_return from {format_number(returns.min())} to {format_number(returns.max())}, over "
        f"{steps.max():,.0f} steps</figcaption></figure>"
    )
