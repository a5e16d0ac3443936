"""`metrics.jsonl`, which has one JSON object per line."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from qfleet.storage.backend import METRICS_FILE, StorageBackend


def parse_lines(lines: Iterable[bytes]) -> list[dict[str, Any]]:
    """Return the metrics of `lines`, without any line that a power failure has left corrupt."""
    parsed_lines = []
    for line in lines:
        with suppress(ValueError):
            parsed_lines.append(json.loads(line))
    return parsed_lines


class MetricsLog:
    """Appends to and reads the metrics log in `backend`."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self._path = backend.path / METRICS_FILE

    def append_line(self, metrics: dict[str, Any]) -> None:
        """Append one line. If the disk is full, raise `OSError` and leave no partial line."""
        line = json.dumps(metrics).encode() + b"\n"
        with self._path.open("ab", buffering=0) as file:
            written_bytes = file.write(line)
            if written_bytes < len(line):
                file.truncate(file.tell() - written_bytes)
                raise OSError(f"there is no space for a line of {METRICS_FILE}")
        self._backend.upload_file(METRICS_FILE, durable=False)

    def read_lines(self) -> Iterator[bytes]:
        """Yield the complete lines, unparsed."""
        self._backend.download_file(METRICS_FILE)
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))

    def truncate_after(self, env_steps: int, updates: int) -> float:
        """Remove the lines past these counters, which describe work that a resumed run repeats.

        Returns:
            The highest `seconds` of the remaining lines, or 0 if there is none.
        """
        kept_bytes = 0
        seconds = 0.0
        with suppress(ValueError):  # A power failure can leave a corrupt line.
            for line in self.read_lines() if env_steps else []:
                metrics = json.loads(line)
                if metrics["env_steps"] > env_steps or metrics["updates"] > updates:
                    break
                kept_bytes += len(line)
                seconds = max(seconds, metrics["seconds"])
        with self._path.open("ab") as file:
            file.truncate(kept_bytes)
        return seconds

    def sync_to_disk(self) -> None:
        """Make the lines so far survive a power failure."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
