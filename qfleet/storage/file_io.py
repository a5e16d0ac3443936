"""File operations that survive a crash or a power failure at any point."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from qfleet_core.utils.serialization import Arrays

logger = logging.getLogger("qfleet")


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` when the context exits without an error.

    Args:
        path: The file to replace.
        durable: Whether to fsync the file and its directory.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
        if durable:
            _sync_directory(path.parent)  # Before the caller removes any older file.
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_directory(path: Path) -> Iterator[int]:
    """Yield a file descriptor of the directory `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_directory(path: Path) -> None:
    # Some network file systems do not support it.
    with open_directory(path) as descriptor, suppress(OSError):
        os.fsync(descriptor)


def load_archive(path: Path) -> Arrays | None:
    """Return the arrays in an `.npz` file. If it is corrupt, log a warning and return None."""
    with path.open("rb") as file:
        try:
            with np.load(file) as archive:
                if corrupt_name := archive.zip.testzip():
                    raise ValueError(f"the checksum of {corrupt_name} is wrong")
                # A corrupt length field turns the following entries into a comment.
                if any(entry.comment for entry in archive.zip.infolist()):
                    raise ValueError("its central directory has changed")
                return dict(archive)
        except MemoryError:
            raise
        except Exception as error:  # One wrong byte can make the zip reader raise anything.
            logger.warning("skipping %s, which is corrupt: %s", path, error)
            return None


def try_lock(file: IO[str] | int, mode: int) -> bool:
    """Try to `flock` `file` with `fcntl.LOCK_EX` or `fcntl.LOCK_SH`. Return whether it did."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
