"""The files of a run directory on a local disk."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from qfleet.storage.file_io import load_archive, open_directory, try_lock, write_atomically
from qfleet_core.errors import UsageError
from qfleet_core.utils.serialization import Arrays

FORMAT_VERSION = 2
RUN_FILE = "run.json"
STATUS_FILE = "status.json"
SUMMARY_FILE = "summary.json"
METRICS_FILE = "metrics.jsonl"
LATEST_WEIGHTS_FILE = "latest.npz"
LOCK_FILE = ".lock"

# How long to wait for the lock. `qfleet status` holds it for an instant, and a driver that has
# finished training may still be saving replay.
LOCK_TIMEOUT_SECONDS = 0.5
LOCK_RELEASE_TIMEOUT_SECONDS = 60


class StorageBackend:
    """Reads and atomically writes files, which are named by their path within the run directory.

    Attributes:
        path: The local directory.
        location: The directory as the user knows it: `path`, or a URL.
        is_remote: Whether `path` is only a local copy of object storage.
    """

    is_remote = False

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.location = str(self.path)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and exclude other drivers. The lock ends when this process does.

        Raises:
            UsageError: If the directory is unwritable, has unrelated files, or is locked.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            is_run_directory = (self.path / LOCK_FILE).exists() or self.contains_run()
            if not is_run_directory and any(self.path.iterdir()):
                raise UsageError(
                    f"{self.location} contains other files. Give --out a new or empty directory."
                )
            lock_file = (self.path / LOCK_FILE).open("a")
        except OSError as error:
            raise UsageError(f"cannot write the run to {self.location}: {error.strerror}") from None
        with lock_file:
            start_time = time.monotonic()
            while not try_lock(lock_file, fcntl.LOCK_EX):
                status = self.read_json(STATUS_FILE).get("status", "running")
                has_ended = status != "running" and not self.is_resuming()
                timeout = LOCK_RELEASE_TIMEOUT_SECONDS if has_ended else LOCK_TIMEOUT_SECONDS
                if time.monotonic() - start_time > timeout:
                    raise UsageError(f"another qfleet is training in {self.location}")
                time.sleep(0.02)
            yield

    @contextmanager
    def mark_resuming(self) -> Iterator[None]:
        """Show other processes, without writing, that the status is from the previous driver."""
        with open_directory(self.path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def is_resuming(self) -> bool:
        """Return whether a driver is within `mark_resuming`."""
        with open_directory(self.path) as descriptor:
            return not try_lock(descriptor, fcntl.LOCK_SH)

    def contains_run(self) -> bool:
        """Return whether a run was started here. Raises `UsageError` for an unknown format."""
        header = self.read_json(RUN_FILE)
        if header and header.get("format") not in range(1, FORMAT_VERSION + 1):
            raise UsageError(
                f"{self.location} has format {header.get('format')}, and this qfleet reads formats "
                f"1 to {FORMAT_VERSION}. Upgrade qfleet."
            )
        return bool(header)

    def is_locked(self) -> bool:
        """Return whether a driver is running in this directory."""
        if not (self.path / LOCK_FILE).exists():
            return False
        with (self.path / LOCK_FILE).open() as lock_file:
            return not try_lock(lock_file, fcntl.LOCK_SH)

    @contextmanager
    def open_for_writing(self, name: str, durable: bool = True) -> Iterator[IO[bytes]]:
        """Replace the file `name` atomically. If not `durable`, a crash may undo that."""
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        with write_atomically(path, durable) as file:
            yield file
        self.upload_file(name, durable)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file, or an empty dict if it does not exist."""
        self.download_file(name)
        path = self.path / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise UsageError(f"{self.location}/{name} is corrupt: {error}") from None

    def write_json(self, name: str, content: dict[str, Any], durable: bool = True) -> None:
        """Replace a JSON file."""
        with self.open_for_writing(name, durable) as file:
            file.write(json.dumps(content, indent=1).encode() + b"\n")

    def read_arrays(self, name: str) -> Arrays | None:
        """Return the arrays in an `.npz` file, or None if it is absent or corrupt."""
        self.download_file(name)
        return load_archive(self.path / name) if (self.path / name).exists() else None

    def write_arrays(self, name: str, arrays: dict[str, Any], durable: bool = True) -> None:
        """Replace an `.npz` file."""
        with self.open_for_writing(name, durable) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def list_files(self, pattern: str) -> list[str]:
        """Return the names of the files that match a glob `pattern`, sorted."""
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))

    def remove_file(self, name: str) -> None:
        """Remove a file, if it exists."""
        (self.path / name).unlink(missing_ok=True)

    def get_free_bytes(self) -> int:
        """Return the free space on the local disk."""
        return shutil.disk_usage(self.path).free

    def download_file(self, name: str) -> None:
        """Update the local copy of a file that another process may have changed."""

    def upload_file(self, name: str, durable: bool) -> None:
        """Publish a local file that has changed."""
