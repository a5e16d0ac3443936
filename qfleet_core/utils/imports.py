"""Imports objects that are named as `module:attribute`."""

import importlib
from functools import reduce
from typing import Any

from qfleet_core.errors import UsageError, format_user_error


def import_object(path: str) -> Any:
    """Import and return the object at `path`, such as `my_module:MyClass.method`.

    Raises:
        UsageError: If `path` has no attribute part, or the import fails.
    """
    module_name, _, attribute = path.partition(":")
    if not attribute:
        raise UsageError(f"{path!r} is not an import path: write it as module:name")
    try:
        return reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except Exception as error:
        raise UsageError(f"cannot import {path}: {format_user_error(error)}") from error
