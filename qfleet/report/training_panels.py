"""The panels on the course of training. They need only the runs' logs."""

import re
from typing import Any

import numpy as np

from qfleet.report.plots import (
    Panel,
    Trace,
    create_band_trace,
    create_line_trace,
    create_scatter_trace,
)
from qfleet.report.ranking import RunGroup
from qfleet.report.run_data import Series, StoredRun
from qfleet.storage.backend import STATUS_FILE
from qfleet.utils.statistics import bootstrap_interquartile_mean

MAX_CURVES = 24
MAX_LEGEND_ACTORS = 8
MAX_INFO_PANELS = 12
# The curves of several seeds are interpolated at this many common points.
INTERPOLATION_POINT_COUNT = 150
# Exploration levels that differ by more than this factor get a logarithmic axis.
MAX_LINEAR_AXIS_RATIO = 30
SEEDS_CAPTION = (
    "Evaluations: the interquartile mean over seeds, with its 95% bootstrap interval. "
    "A run that has ended keeps its last score."
)

_AXIS_FROM_ZERO = {"rangemode": "tozero"}
# By metric: the title, the caption and the layout.
_LEARNER_PANELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "loss": ("Loss", "In normalized units, so it need not fall as the policy improves.", {}),
    "q": ("Predicted value", "The mean over a training batch.", {}),
    "entropy": ("Entropy", "It should fall gradually as the policy improves.", {}),
    "kl": ("KL divergence", "How far one iteration moves the policy.", {}),
    "explained_variance": (
        "Explained variance",
        "1 if the value function fits its targets, and 0 if it is no better than their mean.",
        {"yaxis": {"range": [-1, 1.05]}},
    ),
}
# The statistic of an actor that holds its mean exploration level.
_EXPLORATION_KEYS = ("epsilon", "noise")
_BUCKET_RETURN_KEY = re.compile(r"(rung\d+)\.return")


def create_training_panels(groups: list[RunGroup]) -> list[Panel]:
    """Return the panels that have data, with curves for the first `MAX_CURVES` of `groups`."""
    runs = [run for group in groups for run in group.runs]
    single_run = runs[0] if len(runs) == 1 else None
    groups = groups[:MAX_CURVES]
    seeds_caption = "" if single_run else SEEDS_CAPTION
    panels = [
        _plot_returns(groups, single_run, "env_steps", "steps", seeds_caption),
        _plot_returns(groups, single_run, "seconds", "seconds"),
        _plot_throughput(groups, "steps_per_second", "Steps per second"),
        _plot_throughput(groups, "updates_per_second", "Updates per second"),
        *_plot_learner_metrics(groups),
        *_plot_info(groups),
        _plot_restarts(runs),
    ]
    if single_run and (exploration_panel := _plot_exploration(single_run)):
        panels.append(exploration_panel)
    return [panel for panel in panels if panel.traces]


def _plot_returns(
    groups: list[RunGroup], single_run: StoredRun | None, x_key: str, unit: str, caption: str = ""
) -> Panel:
    traces = _create_group_traces(groups, x_key, "eval_return", "evaluation" if single_run else "")
    if single_run and (series := single_run.get_series(x_key, "train_return")).x:
        traces.append(create_line_trace("training", *series, color_index=1, width=1))
    layout = {"xaxis": _AXIS_FROM_ZERO}
    return Panel(f"Return vs. {unit}", caption, traces, (unit, "return"), layout)


def _plot_throughput(groups: list[RunGroup], y_key: str, title: str) -> Panel:
    traces = _create_group_traces(groups, "seconds", y_key)
    layout = {"xaxis": _AXIS_FROM_ZERO, "yaxis": _AXIS_FROM_ZERO}
    return Panel(title, "", traces, ("seconds", "per second"), layout)


def _plot_learner_metrics(groups: list[RunGroup]) -> list[Panel]:
    return [
        Panel(
            title, caption, _create_group_traces(groups, "env_steps", key), ("steps", key), layout
        )
        for key, (title, caption, layout) in _LEARNER_PANELS.items()
    ]


def _plot_info(groups: list[RunGroup]) -> list[Panel]:
    """Plot the entries of the training episodes' last `info`."""
    lines = (line for group in groups for run in group.runs for line in run.metric_lines)
    keys = sorted({key for line in lines for key in line if key.startswith("info.")})
    caption = "The mean at the end of recent training episodes."
    return [
        Panel(key, caption, _create_group_traces(groups, "env_steps", key), ("steps", "mean"))
        for key in keys[:MAX_INFO_PANELS]
    ]


def _plot_restarts(runs: list[StoredRun]) -> Panel:
    restarted_runs = [run for run in runs if run.status.get("restarts")][:MAX_CURVES]
    traces = [
        create_line_trace(run.name, *series, color_index, shape="hv")
        for color_index, run in enumerate(restarted_runs)
        if (series := run.get_series("seconds", "restarts")).x
    ]
    caption = "Processes and environments that were replaced after a failure."
    return Panel("Restarts", caption, traces, ("seconds", "total restarts"))


def _create_group_traces(
    groups: list[RunGroup], x_key: str, y_key: str, name: str = ""
) -> list[Trace]:
    """Return a curve for each group, labeled with `name` or else with the group's name."""
    traces = []
    for color_index, group in enumerate(groups):
        label = name or group.name
        seeds = [series for run in group.runs if (series := run.get_series(x_key, y_key)).x]
        if len(seeds) == 1:
            traces.append(create_line_trace(label, *seeds[0], color_index))
        elif seeds:
            x, values = _interpolate_series(seeds)
            mean, low, high = bootstrap_interquartile_mean(values)
            traces.append(create_band_trace(label, x, low, high, color_index))
            traces.append(create_line_trace(label, x, mean, color_index))
    return traces


def _interpolate_series(seeds: list[Series]) -> tuple[np.ndarray, np.ndarray]:
    """Return common x values [points], and each seed's y at them, [points, seeds]."""
    start = max(series.x[0] for series in seeds)
    end = max(series.x[-1] for series in seeds)
    x = np.unique(np.linspace(start, end, INTERPOLATION_POINT_COUNT))  # `start` may equal `end`.
    return x, np.stack([np.interp(x, series.x, series.y) for series in seeds], axis=1)


def _plot_exploration(run: StoredRun) -> Panel | None:
    """Plot the latest returns against ε or the noise scale, if the actors report one."""
    # `run.status` lists no components once the run has ended.
    components = run.directory.backend.read_json(STATUS_FILE).get("components", [])
    actors = [component for component in components if "return" in component]
    level_key = next((key for key in _EXPLORATION_KEYS for actor in actors if key in actor), None)
    if level_key is None:
        return None
    traces = []
    for actor in actors:
        series = _get_exploration_series(actor, level_key)
        traces.append(create_scatter_trace(f"actor {actor['index']}", *series, actor["index"]))
    levels = [level for trace in traces for level in trace["x"]]
    is_logarithmic = 0 < MAX_LINEAR_AXIS_RATIO * min(levels) < max(levels)
    layout = {
        "xaxis": {"type": "log", "dtick": 1} if is_logarithmic else {},
        "showlegend": 1 < len(traces) <= MAX_LEGEND_ACTORS,
    }
    caption = "The latest episodes. Each point is a group of one actor's environments."
    return Panel(f"Return vs. {level_key}", caption, traces, (level_key, "return"), layout)


def _get_exploration_series(actor: dict[str, Any], level_key: str) -> Series:
    """Return the level and return of each of the actor's buckets, or else of the whole actor."""
    buckets = [match[1] for key in actor if (match := _BUCKET_RETURN_KEY.fullmatch(key))]
    if not buckets:
        return Series([actor[level_key]], [actor["return"]])
    levels = [actor[f"{bucket}.level"] for bucket in buckets]
    return Series(levels, [actor[f"{bucket}.return"] for bucket in buckets])
