"""The interface of everything that displays or stores a run's metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from qfleet.storage.metrics_log import MetricsLog


@dataclass(frozen=True)
class MetricsRecord:
    """The state of a run at one moment. The driver makes several each second.

    Attributes:
        status: The content of `status.json`, which includes every component's metrics.
        log_lines: The lines of `metrics.jsonl` that are due: one every `metrics.seconds`, and one
            for each evaluation and checkpoint.
    """

    status: dict[str, Any]
    log_lines: Sequence[dict[str, Any]] = ()


class MetricsSink(Protocol):
    """A destination for metrics: the console, `metrics.jsonl`, TensorBoard or Prometheus."""

    def write_record(self, record: MetricsRecord) -> None:
        """Take one record. An `OSError` becomes a warning, and does not end the run."""
        ...


class MetricsLogSink:
    """Appends each record's `log_lines` to `metrics_log`."""

    def __init__(self, metrics_log: MetricsLog) -> None:
        self._metrics_log = metrics_log

    def write_record(self, record: MetricsRecord) -> None:
        """Append the lines that are due."""
        for line in record.log_lines:
            self._metrics_log.append_line(line)
