"""Writes a run's metrics as TensorBoard events, to `tensorboard/` in its directory."""

import json
import shutil
import time
from typing import Any

from qfleet.metrics.sink import MetricsRecord
from qfleet.storage.run_directory import RunDirectory
from qfleet_core.errors import UsageError


class TensorBoardSink:
    """A `MetricsSink` that first rewrites the events from `metrics.jsonl`, as a resume needs.

    Raises:
        UsageError: If TensorBoard is not installed, or `directory` is in object storage.
    """

    def __init__(self, directory: RunDirectory) -> None:
        try:
            from tensorboard.summary import DirectoryOutput
        except ModuleNotFoundError:
            raise UsageError("TensorBoard needs qfleet's `tensorboard` extra: install it") from None
        if directory.backend.is_remote:
            raise UsageError("TensorBoard events can be written only to a run on a local disk")
        path = directory.backend.path / "tensorboard"
        shutil.rmtree(path, ignore_errors=True)
        self._output = DirectoryOutput(str(path))
        self._start_time = time.time()
        for line in directory.metrics_log.read_lines():
            self._emit_scalars(json.loads(line))

    def write_record(self, record: MetricsRecord) -> None:
        """Write the numbers in the record's log lines."""
        for line in record.log_lines:
            self._emit_scalars(line)
            self._output.flush()

    def close(self) -> None:
        """Flush and close the event file."""
        self._output.close()

    def _emit_scalars(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if isinstance(value, int | float):
                self._output.emit_scalar(
                    plugin_name="scalars",
                    tag=name,
                    data=float(value),
                    step=metrics["env_steps"],
                    wall_time=self._start_time + metrics["seconds"],
                )
