"""Compares rates in short, interleaved rounds, so that a drift in CPU speed affects all alike."""

from collections.abc import Callable, Mapping
from typing import Protocol

from benchmarks.baselines.harness import WARMUP_CALLS, measure_rate
from benchmarks.speed.results import Row, Series

ROUND_COUNT = 15
ROUND_SECONDS = 0.2


class Workload(Protocol):
    def measure_rate(self, seconds: float) -> float:
        """Run for at least `seconds`, and return the items per second."""
        ...


class LocalWorkload:
    """A `function` in this process. The constructor warms it up."""

    def __init__(self, function: Callable[[], object], items_per_call: int = 1) -> None:
        self.function = function
        self.items_per_call = items_per_call
        for _ in range(WARMUP_CALLS):
            function()

    def measure_rate(self, seconds: float) -> float:
        return measure_rate(self.function, seconds, self.items_per_call)


def compare_rates(label: str, qfleet: Workload, baselines: Mapping[str, Workload]) -> Row:
    row = Row(label, Series([]), {name: Series([]) for name in baselines})
    for _ in range(ROUND_COUNT):
        row.qfleet.values.append(qfleet.measure_rate(ROUND_SECONDS))
        for name, workload in baselines.items():
            row.baselines[name].values.append(workload.measure_rate(ROUND_SECONDS))
    return row
