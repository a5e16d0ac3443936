"""Groups the runs that differ only in their seed, and ranks the groups."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qfleet.config.flattening import FlatConfig
from qfleet.report.run_data import StoredRun
from qfleet.utils.statistics import bootstrap_interquartile_mean, compute_interquartile_mean
from qfleet.utils.text_format import format_duration, format_lost_episodes, format_number
from qfleet_core.utils.serialization import add_prefix

# Apart from the seed, these say where a run ran and how it was monitored, not what it learned.
_IGNORED_KEY_PREFIXES = (
    "seed",
    "metrics.",
    "redis.",
    "checkpoint.",
    "cluster.",
    "actors.timeout",
    "env.first_slot",
)
# Each entry of these mappings is compared as a setting of its own.
_KWARGS_KEYS = ("env.kwargs", "eval.kwargs")


class RankingRow(NamedTuple):
    """One group's cells in the ranking table."""

    settings: str
    run_count: str
    score: str
    interval: str
    solved_count: str
    failed_count: str
    steps: str
    duration: str


RANKING_HEADER = RankingRow(
    "Settings", "Runs", "Score", "95% interval", "Solved", "Failed", "Steps", "Time"
)


@dataclass
class RunGroup:
    """Runs that differ only in their seed.

    Attributes:
        settings: Their values of the settings that differ between groups, and that a user set.
        runs: At least one run.
    """

    settings: FlatConfig
    runs: list[StoredRun]

    @property
    def name(self) -> str:
        """Its run's name and its `settings` or, without either, its algorithm's name."""
        run = self.runs[0]
        parts = [
            format_setting(value) if key == "algorithm.name" else f"{key}={format_setting(value)}"
            for key, value in sorted(self.settings.items(), key=lambda x: x[0] != "algorithm.name")
        ]
        if run.is_named and len(self.runs) == 1 and run.name not in parts:
            return f"{run.name}: {', '.join(parts)}" if parts else run.name
        return ", ".join(parts) or str(run.config["algorithm.name"])

    @property
    def solved_count(self) -> int:
        """The number of runs that reached `stop.return`."""
        return sum(run.status["status"] == "solved" for run in self.runs)

    @property
    def failed_count(self) -> int:
        """The number of runs that failed or were killed."""
        return sum(run.status["status"] in ("failed", "killed") for run in self.runs)

    def get_status_values(self, key: str) -> list[Any]:
        """Return the entry `key` of each run's status that has one."""
        return [run.status[key] for run in self.runs if run.status.get(key) is not None]

    def compute_median(self, key: str) -> float:
        """Return the median of `get_status_values(key)`, or 0 if there are none."""
        return float(np.median(self.get_status_values(key) or [0]))


def format_setting(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def group_runs(runs: Iterable[StoredRun]) -> list[RunGroup]:
    """Return the groups of `runs`, best first."""
    runs_by_settings: dict[str, list[StoredRun]] = {}
    for run in runs:
        settings = _select_compared_settings(run.config)
        runs_by_settings.setdefault(json.dumps(settings, sort_keys=True), []).append(run)
    configs = [json.loads(settings) for settings in runs_by_settings]
    differing_keys = _find_differing_keys(configs)
    groups = [
        RunGroup({key: config[key] for key in differing_keys if key in config}, members)
        for config, members in zip(configs, runs_by_settings.values(), strict=True)
    ]
    short_groups = [RunGroup(_select_user_settings(group), group.runs) for group in groups]
    # Groups may differ only in what the planner or a task's preset chose.
    name_counts = Counter(group.name for group in short_groups)
    groups = [
        short if name_counts[short.name] == 1 else full
        for short, full in zip(short_groups, groups, strict=True)
    ]
    return sorted(groups, key=_compute_sort_key)


def _select_user_settings(group: RunGroup) -> FlatConfig:
    user_keys = group.runs[0].user_keys
    if user_keys is None:
        return group.settings
    keys = {"algorithm.name", "env.id", *user_keys}
    return {key: value for key, value in group.settings.items() if key in keys or ".kwargs." in key}


def _select_compared_settings(config: FlatConfig) -> FlatConfig:
    settings = {
        key: value for key, value in config.items() if not key.startswith(_IGNORED_KEY_PREFIXES)
    }
    for key in _KWARGS_KEYS:
        settings |= add_prefix(f"{key}.", settings.pop(key, {}))
    return settings


def _find_differing_keys(configs: list[FlatConfig]) -> list[str]:
    """Return, sorted, the keys that have several values in `configs`."""
    differing_keys = []
    for key in sorted({key for config in configs for key in config}):
        # A missing keyword argument is a difference. A setting that an algorithm lacks is not.
        compared_configs = [config for config in configs if key in config or ".kwargs." in key]
        if len({format_setting(config.get(key)) for config in compared_configs}) > 1:
            differing_keys.append(key)
    return differing_keys


def _compute_sort_key(group: RunGroup) -> tuple[float, ...]:
    """Order by fraction solved, by time if all runs are solved, by fraction failed, by score."""
    solved_fraction = group.solved_count / len(group.runs)
    seconds = group.compute_median("seconds") if solved_fraction == 1 else math.inf
    scores = group.get_status_values("eval_return")
    score = float(compute_interquartile_mean(np.array(scores))) if scores else -math.inf
    return -solved_fraction, seconds, group.failed_count / len(group.runs), -score


def build_ranking_table(groups: list[RunGroup]) -> list[RankingRow]:
    """Return `RANKING_HEADER`, followed by one row for each of `groups`."""
    return [RANKING_HEADER, *map(_build_ranking_row, groups)]


def _build_ranking_row(group: RunGroup) -> RankingRow:
    score = "-"
    interval = "-"
    if scores := group.get_status_values("eval_return"):
        estimate, low, high = map(float, bootstrap_interquartile_mean(np.array(scores)))
        lost_counts = [
            int(sum(group.get_status_values(key))) for key in ("eval_cut", "eval_failed")
        ]
        score = format_number(estimate) + format_lost_episodes(*lost_counts)
        if len(scores) > 1:
            interval = f"{format_number(low)} to {format_number(high)}"
        elif own_intervals := group.get_status_values("eval_interval"):
            interval = " to ".join(map(format_number, own_intervals[0]))
    return RankingRow(
        settings=group.name,
        run_count=str(len(group.runs)),
        score=score,
        interval=interval,
        solved_count=str(group.solved_count),
        failed_count=str(group.failed_count),
        steps=f"{group.compute_median('env_steps'):,.0f}",
        duration=format_duration(group.compute_median("seconds")),
    )
