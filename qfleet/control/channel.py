"""The interface between a run's driver and other programs."""

import os
from typing import Any, Protocol

from qfleet.control.file_channel import FileChannel
from qfleet.storage.run_directory import REDIS_SCHEMES, RunDescription, open_run_directory
from qfleet_core.data.weights import Weights


class ControlChannel(Protocol):
    """Carries a run's status and weights out, and commands in. Statuses and commands are JSON."""

    def publish_status(self, status: dict[str, Any], weights: Weights | None = None) -> None:
        """For the driver: replace the status and, if they are given, the weights."""
        ...

    def pop_commands(self) -> list[Any]:
        """For the driver: remove and return the commands that have arrived, oldest first."""
        ...

    def read_description(self) -> RunDescription:
        """Return the run's config and spaces."""
        ...

    def read_status(self) -> dict[str, Any]:
        """Return the latest status, as `qfleet status --json` prints it."""
        ...

    def read_weights(self, newer_than: int = -1) -> Weights | None:
        """Return the latest weights, if their version is above `newer_than`."""
        ...

    def send_command(self, command: dict[str, Any]) -> None:
        """Queue a command for the driver."""
        ...


def open_channel(run: str | os.PathLike) -> ControlChannel:
    """Return the channel of `run`: its directory, or the `redis://…#ID` that it printed."""
    if os.fspath(run).startswith(REDIS_SCHEMES):
        from qfleet.control.redis_channel import open_redis_channel  # redis is slow to import.

        return open_redis_channel(os.fspath(run))
    return FileChannel(open_run_directory(run))
