"""Lets one thread import the user's modules in the working directory, without `sys.path`."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _ThreadLocalFinder:
    """Finds top-level modules in the working directory, for the thread that created it."""

    def __init__(self) -> None:
        self._directory = str(Path.cwd())
        self._thread_id = threading.get_ident()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        """Return the spec of the module `name`, or None."""
        if path is not None or threading.get_ident() != self._thread_id:
            return None
        spec = PathFinder.find_spec(name, [self._directory])
        if spec and spec.submodule_search_locations:
            # That of a namespace package would be recomputed from `sys.path`.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


@contextmanager
def allow_working_directory_imports() -> Iterator[None]:
    """Within this context, this thread imports from there what is not found elsewhere."""
    finder = _ThreadLocalFinder()
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
