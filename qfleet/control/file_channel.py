"""The control channel that every run has: files in its directory."""

import logging
import time
import uuid
from typing import Any

from qfleet.storage.backend import LATEST_WEIGHTS_FILE, STATUS_FILE
from qfleet.storage.run_directory import COMMAND_DIRECTORY, RunDescription, RunDirectory
from qfleet_core.data.weights import Weights
from qfleet_core.errors import UsageError

logger = logging.getLogger("qfleet")


class FileChannel:
    """A `ControlChannel` over `status.json`, `latest.npz` and `orders/` in `directory`."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._backend = directory.backend

    def publish_status(self, status: dict[str, Any], weights: Weights | None = None) -> None:
        """Replace `status.json` and, if `weights` are given, `latest.npz`."""
        if weights:
            self._backend.write_arrays(LATEST_WEIGHTS_FILE, weights.to_arrays(), durable=False)
        self._backend.write_json(STATUS_FILE, status, durable=False)

    def pop_commands(self) -> list[Any]:
        """Read and remove the command files."""
        commands = []
        for name in self._backend.list_files(f"{COMMAND_DIRECTORY}/*.json"):
            try:
                commands.append(self._backend.read_json(name))
            except (UsageError, RecursionError) as error:
                logger.warning("ignoring a command: %s", error)
            self._backend.remove_file(name)
        return commands

    def read_description(self) -> RunDescription:
        """Return the run's config and spaces."""
        return RunDescription(self._directory.read_flat_config(), self._directory.read_spec())

    def read_status(self) -> dict[str, Any]:
        """Return the latest status."""
        return self._directory.read_status()

    def read_weights(self, newer_than: int = -1) -> Weights | None:
        """Return `latest.npz`, if its version is above `newer_than`."""
        arrays = self._backend.read_arrays(LATEST_WEIGHTS_FILE)
        weights = Weights.from_arrays(arrays) if arrays else None
        return weights if weights and weights.version > newer_than else None

    def send_command(self, command: dict[str, Any]) -> None:
        """Write a command file. Raises `UsageError` for a run in object storage."""
        if self._backend.is_remote:
            raise UsageError("a run in object storage takes commands only through redis.url")
        name = f"{COMMAND_DIRECTORY}/{time.time_ns()}-{uuid.uuid4().hex}.json"
        self._backend.write_json(name, command)
