"""The files under an fsspec URL. Every failure is an `ObjectStoreError` that names the URL."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import fsspec

from qfleet.storage.file_io import write_atomically
from qfleet_core.errors import UsageError, format_error

# How long reads and uploads are retried after their last success.
OUTAGE_TIMEOUT_SECONDS = 600.0
RETRY_INTERVAL_SECONDS = 1.0

# The buckets that this process has read from. Failing to read another is a mistake, not an outage.
_reached_buckets: set[tuple[str, str]] = set()


class ObjectStoreError(UsageError, OSError):
    """The store failed. The clients of S3 and GCS raise exceptions that are no `OSError`."""


class ObjectStore:
    """Reads and writes files by their name relative to `url`. Reads outlast an outage."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket = urlsplit(url)[:2]
        with self._convert_errors():
            self._file_system, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        if hasattr(self._file_system, "auto_mkdir"):
            self._file_system.auto_mkdir = True

    def list_names(self, directory: str = "") -> list[str]:
        """Return the files under `directory`, without directory markers and unsafe names."""
        root = f"{self._root}/{directory}".rstrip("/")
        paths = self._read_with_retries(lambda: self._file_system.find(root)) or []
        names = [path.removeprefix(self._root).lstrip("/") for path in paths]
        return [name for name in names if {"", ".."}.isdisjoint(name.split("/"))]

    def download_file(self, name: str, path: Path) -> None:
        """Make `path` a copy of the file `name`, or remove it if there is no such file."""
        content = self._read_with_retries(
            lambda: self._file_system.cat_file(f"{self._root}/{name}")
        )
        if content is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, durable=False) as file:
            file.write(content)

    def upload_file(self, name: str, content: bytes) -> None:
        """Try once to replace the file `name`."""
        with self._convert_errors():
            self._file_system.pipe_file(f"{self._root}/{name}", content)

    def remove_file(self, name: str) -> None:
        """Try once to remove the file `name`, if it exists."""
        with self._convert_errors(), suppress(FileNotFoundError):
            self._file_system.rm_file(f"{self._root}/{name}")

    def _read_with_retries[T](self, read: Callable[[], T]) -> T | None:
        """Return the result of `read`, or None if its file does not exist."""
        deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
        while True:
            try:
                result = None
                with self._convert_errors(), suppress(FileNotFoundError):
                    result = read()
            except ObjectStoreError:
                if self._bucket not in _reached_buckets or time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_INTERVAL_SECONDS)
            else:
                _reached_buckets.add(self._bucket)
                return result

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "Credential" in type(error).__name__:
                raise ObjectStoreError(
                    f"there are no credentials for {self.url}. Give them as its client expects, "
                    "such as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                ) from None
            raise ObjectStoreError(f"cannot reach {self.url}. {format_error(error)}") from None
