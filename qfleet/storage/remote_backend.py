"""A run directory in object storage. It is used through a local copy of the files that are read."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from qfleet.storage import object_store
from qfleet.storage.backend import (
    LATEST_WEIGHTS_FILE,
    METRICS_FILE,
    RUN_FILE,
    STATUS_FILE,
    SUMMARY_FILE,
    StorageBackend,
)
from qfleet.storage.file_io import load_archive
from qfleet.storage.object_store import ObjectStore
from qfleet.storage.uploader import REPLAY_PREFIX, Uploader
from qfleet_core.errors import RunError, UsageError
from qfleet_core.utils.serialization import Arrays

# A run whose status is older than this has no driver.
HEARTBEAT_TIMEOUT_SECONDS = 60
# The wait for an upload when a run starts, and after a signal.
SHORT_UPLOAD_TIMEOUT_SECONDS = 20


class RemoteBackend(StorageBackend):
    """The files at an fsspec `url`.

    A reader downloads a file each time. The driver downloads it once, and never waits for an upload
    while it trains. Methods raise `ObjectStoreError` if the store is unreachable.
    """

    is_remote = True

    def __init__(self, url: str) -> None:
        self._store = ObjectStore(url)
        super().__init__(tempfile.mkdtemp(prefix="qfleet-"))
        self._local_copy_remover = weakref.finalize(self, shutil.rmtree, self.path, True)
        self.location = self._store.url
        self._uploader: Uploader | None = None
        self._names: set[str] = set()  # While this is the driver: all files, uploaded or not.

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Refuse if another driver has posted its status recently. On exit, finish the uploads.

        Object stores have no locks, so this can miss a driver. Redis's lease is exact.

        Raises:
            RunError: If the uploads keep failing. The local copy is then kept.
        """
        if self.is_locked():
            raise UsageError(f"another qfleet was training in {self.location} in the last minute")
        self._names = set(self._store.list_names())
        if self._names and RUN_FILE not in self._names:
            raise UsageError(f"{self.location} contains files, but no qfleet run")
        shutil.rmtree(self.path)  # Earlier reads may be out of date.
        self.path.mkdir(mode=0o700)
        uploader = self._uploader = Uploader(self._store, self.path)
        self.download_file(METRICS_FILE)
        timeout_seconds = object_store.OUTAGE_TIMEOUT_SECONDS
        try:
            yield
        except KeyboardInterrupt:
            timeout_seconds = SHORT_UPLOAD_TIMEOUT_SECONDS
            raise
        finally:
            if self._uploader:
                self._finish_uploads(uploader, timeout_seconds)

    def is_locked(self) -> bool:
        """Return whether a running driver has posted its status recently."""
        status = self.read_json(STATUS_FILE)
        if status.get("status") != "running":
            return False
        return time.time() - status["time"] < HEARTBEAT_TIMEOUT_SECONDS

    def read_arrays(self, name: str) -> Arrays | None:
        """Download and read an `.npz` file. A download of replay is not kept."""
        if not name.startswith(REPLAY_PREFIX):
            return super().read_arrays(name)
        # It is local only until it is uploaded, which may be at any moment.
        with suppress(FileNotFoundError):
            return load_archive(self.path / name)
        with tempfile.TemporaryDirectory(prefix="qfleet-") as directory:
            path = Path(directory, "download.npz")
            self._store.download_file(name, path)
            return load_archive(path) if path.exists() else None

    def list_files(self, pattern: str) -> list[str]:
        """Return the names of the files that match a glob `pattern`, sorted."""
        directory = pattern.partition("*")[0].rpartition("/")[0]
        names = self._names.copy() if self._uploader else self._store.list_names(directory)
        return sorted(
            name for name in names if PurePosixPath(name).match(pattern.removeprefix("**/"))
        )

    def remove_file(self, name: str) -> None:
        """Remove a file from the local copy and, soon, from the store."""
        assert self._uploader
        self._names.discard(name)
        self._uploader.request_removal(name)
        super().remove_file(name)

    def download_file(self, name: str) -> None:
        """Download a file, unless this process is the driver and has the newest version."""
        if not self._uploader or (name in self._names and not (self.path / name).exists()):
            self._store.download_file(name, self.path / name)

    def upload_file(self, name: str, durable: bool) -> None:
        """Queue an upload. Only `run.json` is waited for, to find out whether uploads work."""
        uploader = self._uploader
        assert uploader
        self._names.add(name)
        for prerequisite in _get_prerequisites(name):
            if (self.path / prerequisite).exists():
                uploader.request_upload(prerequisite, durable=True)
        uploader.request_upload(name, durable)
        if name == RUN_FILE and not uploader.wait_until_idle(SHORT_UPLOAD_TIMEOUT_SECONDS):
            uploader.close()
            self._uploader = None
            raise uploader.last_error or TimeoutError("the store does not respond")

    def _finish_uploads(self, uploader: Uploader, timeout_seconds: float) -> None:
        is_complete = False
        try:
            is_complete = uploader.wait_until_idle(timeout_seconds)
        finally:
            uploader.close()
            self._uploader = None
            if not is_complete:
                self._local_copy_remover.detach()
        if not is_complete:
            raise RunError(
                f"nothing could be uploaded to {self.location} for {timeout_seconds:g} seconds. "
                f"The newest files are in {self.path}: copy them there."
            )


def _get_prerequisites(name: str) -> list[str]:
    """Return the files that must be current in the store before `name` is uploaded."""
    if name == SUMMARY_FILE:
        return [METRICS_FILE, STATUS_FILE, LATEST_WEIGHTS_FILE]
    return [METRICS_FILE] if name.startswith("checkpoints/") else []
