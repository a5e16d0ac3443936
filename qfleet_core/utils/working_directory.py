"""Undoes an environment's change of the working directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def preserve_working_directory() -> Iterator[None]:
    """Return to the current working directory when this context exits."""
    directory = Path.cwd()
    try:
        yield
    finally:
        os.chdir(directory)
