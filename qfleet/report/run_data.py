"""Reads stored runs for a report, with downsampled metrics."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.config.flattening import FlatConfig
from qfleet.storage.backend import RUN_FILE
from qfleet.storage.metrics_log import parse_lines
from qfleet.storage.run_directory import (
    REDIS_SCHEMES,
    RunDirectory,
    get_run_directory,
    open_run_directory,
)

MAX_CURVE_POINTS = 400

# One parsed line of `metrics.jsonl`.
MetricLine = dict[str, Any]


class Series(NamedTuple):
    """The coordinates of a curve's points."""

    x: list[float]
    y: list[float]


@dataclass
class StoredRun:
    """What a report shows of one run.

    Attributes:
        directory: The run directory.
        config: Its `config.yaml`, by dotted key.
        status: Its latest status, merged with its summary if it has ended.
        metric_lines: About `MAX_CURVE_POINTS` evenly spaced lines of its metrics log.
        evaluation_lines: As many of the lines that have an `eval_return`.
        user_keys: The settings that its user set, or None if that was not stored.
        is_named: Whether the report was asked for it by name, and not for a directory of runs.
    """

    directory: RunDirectory
    config: FlatConfig
    status: dict[str, Any]
    metric_lines: list[MetricLine]
    evaluation_lines: list[MetricLine]
    user_keys: list[str] | None = None
    is_named: bool = False

    @property
    def name(self) -> str:
        """The last component of the run's location."""
        return self.directory.location.rpartition("/")[2]

    def get_series(self, x_key: str, y_key: str) -> Series:
        """Return two metrics of each line that has `y_key`."""
        lines = self.evaluation_lines if y_key == "eval_return" else self.metric_lines
        if y_key.endswith("_per_second"):
            lines = lines[1:]  # A rate is measured between two lines.
        lines = [line for line in lines if line.get(y_key) is not None]
        return Series([line[x_key] for line in lines], [line[y_key] for line in lines])


def read_runs(locations: Iterable[str | os.PathLike]) -> list[StoredRun]:
    """Read each run once. A directory of runs, such as a sweep's, stands for all of them.

    Raises:
        UsageError: If a location is neither a run nor a directory of runs.
    """
    is_named_by_location: dict[str, bool] = {}
    for location in [os.fspath(location) for location in locations]:
        if "://" not in location:
            location = str(Path(location).expanduser().resolve())
        if location.startswith(REDIS_SCHEMES):
            open_run_directory(location)  # It explains what is needed instead.
        directory = get_run_directory(location)
        run_files = (
            [] if directory.contains_run() else directory.backend.list_files(f"*/{RUN_FILE}")
        )
        nested_runs = [f"{directory.location}/{name.rpartition('/')[0]}" for name in run_files]
        is_named_by_location |= dict.fromkeys(nested_runs, False) or {directory.location: True}
    return [_read_run(*item) for item in is_named_by_location.items()]


def _read_run(location: str, is_named: bool) -> StoredRun:
    directory = open_run_directory(location)
    # A long log is slow to parse, so lines are selected first.
    lines = list(directory.metrics_log.read_lines())
    evaluation_lines = [line for line in lines if b'"eval_return"' in line]
    return StoredRun(
        directory=directory,
        config=directory.read_public_config(),
        status=directory.read_status(),
        metric_lines=_parse_in_time_order(_downsample_lines(lines)),
        evaluation_lines=_parse_in_time_order(_downsample_lines(evaluation_lines)),
        user_keys=directory.backend.read_json(RUN_FILE).get("user_keys"),
        is_named=is_named,
    )


def _downsample_lines(lines: list[bytes]) -> list[bytes]:
    """Return at most `MAX_CURVE_POINTS` evenly spaced lines, and the last one."""
    stride = max(math.ceil(len(lines) / MAX_CURVE_POINTS), 1)
    return lines[:-1:stride] + lines[-1:]


def _parse_in_time_order(lines: list[bytes]) -> list[MetricLine]:
    # An evaluation that outlasts a checkpoint is logged after lines with higher counters.
    return sorted(parse_lines(lines), key=lambda line: line["seconds"])
