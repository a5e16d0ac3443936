"""The rows of the speed table, and the file in which each group records them."""

import json
import platform
import subprocess
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from statistics import median

from benchmarks.commands import ScoreResult
from qfleet.system.resources import count_cores
from tests.support.runs import ROOT

RECORD_DIRECTORY = Path("runs/speed")
DEFAULT_TARGET_SPEEDUP = 2


@dataclass
class Series:
    """One library's measurements.

    Attributes:
        values: Rates or seconds.
        env_steps: For a time to a score, the steps of each run.
        miss_count: The runs that missed the score.
    """

    values: list[float]
    env_steps: list[int] = field(default_factory=list)
    miss_count: int = 0

    @staticmethod
    def from_results(results: list[ScoreResult]) -> Series:
        return Series(
            values=[result.seconds for result in results],
            env_steps=[result.env_steps for result in results],
            miss_count=sum(not result.is_solved for result in results),
        )

    def __add__(self, other: Series) -> Series:
        return Series(
            self.values + other.values,
            self.env_steps + other.env_steps,
            self.miss_count + other.miss_count,
        )


@dataclass
class Row:
    """One comparison. Rows with the same `label` are different seeds of it.

    Attributes:
        label: What was measured.
        qfleet: qfleet's measurements.
        baselines: The other libraries' measurements, by name.
        target_speedup: The goal that the chart marks. None leaves the row out of the chart.
        is_duration: Whether the values are seconds, so that lower is better.
        notes: Other findings.
    """

    label: str
    qfleet: Series
    baselines: dict[str, Series] = field(default_factory=dict)
    target_speedup: float | None = DEFAULT_TARGET_SPEEDUP
    is_duration: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        """How many times as fast as the best baseline qfleet is, by their medians."""
        own = median(self.qfleet.values)
        others = [median(series.values) for series in self.baselines.values()]
        if not others:
            return None
        return min(others) / own if self.is_duration else own / max(others)

    @staticmethod
    def from_dict(stored: dict) -> Row:
        baselines = {name: Series(**series) for name, series in stored["baselines"].items()}
        return Row(**stored | {"qfleet": Series(**stored["qfleet"]), "baselines": baselines})


@dataclass
class Record:
    """The `rows` of one group, and when and where they were measured."""

    commit: str
    date: str
    cpu: str
    rows: list[Row]


def merge_rows(records: Iterable[Record]) -> list[Row]:
    """Return one row for each label, with the measurements of all `records`."""
    rows_by_label: dict[str, Row] = {}
    for row in (row for record in records for row in record.rows):
        if earlier := rows_by_label.get(row.label):
            row = replace(
                row,
                qfleet=earlier.qfleet + row.qfleet,
                baselines={
                    name: earlier.baselines[name] + series for name, series in row.baselines.items()
                },
                notes=earlier.notes + row.notes,
            )
        rows_by_label[row.label] = row
    return list(rows_by_label.values())


def create_record() -> Record:
    """Return a record without rows, for the current commit, date and CPU."""
    command = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    cpu = f"{count_cores()} cores of {_read_cpu_name()}"
    return Record(commit or "unknown", date.today().isoformat(), cpu, rows=[])


def write_record(group_name: str, record: Record) -> None:
    RECORD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    _get_record_path(group_name).write_text(json.dumps(asdict(record), indent=1) + "\n")


def read_records(group_names: Iterable[str]) -> list[Record]:
    """Return the records of those groups that have one."""
    records = []
    for path in filter(Path.exists, map(_get_record_path, group_names)):
        stored = json.loads(path.read_text())
        records.append(Record(**stored | {"rows": list(map(Row.from_dict, stored["rows"]))}))
    return records


def _get_record_path(group_name: str) -> Path:
    return RECORD_DIRECTORY / f"{group_name}.json"


def _read_cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    for line in path.read_text().splitlines() if path.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
