"""Brings an object store up to date with a local directory, in the background."""

import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from qfleet.storage import object_store
from qfleet.storage.object_store import ObjectStore

logger = logging.getLogger("qfleet")

# Files that change constantly are uploaded at most this often.
UPLOAD_INTERVAL_SECONDS = 10
IDLE_POLL_SECONDS = 0.2
# Replay is large and rarely read, so it goes last, and its local copy is then removed.
REPLAY_PREFIX = "replay/"


class Uploader:
    """Uploads files from `directory` in the order of their last change, retrying any failure.

    Files are removed only when no durable upload is pending, so the store never loses an old
    checkpoint before it has the new one.

    Attributes:
        last_error: The last failure, or None if a transfer has succeeded since.
    """

    def __init__(self, store: ObjectStore, directory: Path) -> None:
        self.last_error: OSError | None = None
        self._store = store
        self._directory = directory
        self._changed = threading.Condition()
        # By name: the earliest time for its upload, which is 0 for a durable file.
        self._due_times: dict[str, float] = {}
        self._removals: set[str] = set()
        self._upload_times: dict[str, float] = {}
        self._current_name: str | None = None
        self._progress_time = time.monotonic()
        self._is_closed = False
        threading.Thread(target=self._run_transfers, name="qfleet-uploads", daemon=True).start()

    def request_upload(self, name: str, durable: bool) -> None:
        """Queue the file `name`. One that is not `durable` may wait `UPLOAD_INTERVAL_SECONDS`."""
        with self._changed:
            self._removals.discard(name)
            if durable:
                self._due_times.pop(name, None)
            next_time = self._upload_times.get(name, -math.inf) + UPLOAD_INTERVAL_SECONDS
            self._due_times.setdefault(name, 0 if durable else next_time)
            self._changed.notify_all()

    def request_removal(self, name: str) -> None:
        """Queue the removal of the file `name`, in place of any upload."""
        with self._changed:
            self._due_times.pop(name, None)
            self._removals.add(name)
            self._changed.notify_all()

    def wait_until_idle(self, timeout_seconds: float) -> bool:
        """Transfer everything now. Return False once nothing succeeds for `timeout_seconds`."""
        with self._changed:
            self._progress_time = time.monotonic()
            while self._due_times or self._removals or self._current_name:
                if time.monotonic() - self._progress_time > timeout_seconds:
                    return False
                self._due_times = dict.fromkeys(self._due_times, 0)
                self._changed.notify_all()
                self._changed.wait(IDLE_POLL_SECONDS)
        return True

    def close(self) -> None:
        """End the thread after its current transfer."""
        self._is_closed = True

    def _run_transfers(self) -> None:
        while not self._is_closed:
            with self._changed:
                name = self._current_name = self._select_transfer()
                if not name:
                    self._changed.wait(IDLE_POLL_SECONDS)
                    continue
                due_time = self._due_times.pop(name, None)
                self._removals.discard(name)
            has_succeeded = self._transfer_file(name, is_removal=due_time is None)
            with self._changed:
                self._current_name = None
                is_superseded = name in self._due_times or name in self._removals
                if has_succeeded:
                    self._progress_time = self._upload_times[name] = time.monotonic()
                    if name.startswith(REPLAY_PREFIX) and not is_superseded:
                        (self._directory / name).unlink(missing_ok=True)
                elif due_time is None and not is_superseded:
                    self._removals.add(name)
                elif due_time is not None and not is_superseded:
                    self._due_times = {name: due_time} | self._due_times
                self._changed.notify_all()
            if not has_succeeded:
                time.sleep(object_store.RETRY_INTERVAL_SECONDS)

    def _select_transfer(self) -> str | None:
        now = time.monotonic()
        due_names = [name for name, due_time in self._due_times.items() if due_time <= now]
        due_names.sort(key=lambda name: name.startswith(REPLAY_PREFIX))
        return next(iter(due_names or self._removals), None)

    def _transfer_file(self, name: str, is_removal: bool) -> bool:
        try:
            if is_removal:
                self._store.remove_file(name)
            else:
                with suppress(FileNotFoundError):  # It was removed meanwhile.
                    self._store.upload_file(name, (self._directory / name).read_bytes())
        except OSError as error:
            if not self.last_error:
                logger.warning("%s Retrying. Until then the run is in %s", error, self._directory)
            self.last_error = error
            return False
        if self.last_error:
            logger.info("uploads to %s work again", self._store.url)
        self.last_error = None
        return True
