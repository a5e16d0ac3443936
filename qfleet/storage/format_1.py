"""Reads the configs of format 1, which stored an environment's arguments without their types."""

import re
from typing import Any

from pydantic_core import to_jsonable_python

from qfleet.config.flattening import FlatConfig
from qfleet.config.resolution import ARGUMENT_KEYS
from qfleet_core.settings import Config

# The name of an object's type, or the path of code that cannot be imported.
_PLACEHOLDER = re.compile(r"<(partial|[A-Z]\w*[a-z]\w*)>|[\w.]+:[\w.<>]*<(lambda|locals)>[\w.<>]*")


def migrate_config(flat: FlatConfig) -> FlatConfig:
    """Return a flat config of format 1 in the current format."""
    arguments = {key: _migrate_value(flat[key]) for key in ARGUMENT_KEYS if key in flat}
    return {"network.pad": False} | flat | arguments  # A run without this key was not padded.


def describe_arguments(config: Config) -> FlatConfig:
    """Return the arguments of `config` as `migrate_config` would, had format 1 stored them."""
    return {
        key: _migrate_value(to_jsonable_python(config.get_value(key), fallback=_describe_object))
        for key in ARGUMENT_KEYS
    }


def _describe_object(value: Any) -> Any:
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return value.tolist() if hasattr(value, "tolist") else f"<{type(value).__name__}>"


def _migrate_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _migrate_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_migrate_value(item) for item in value]
    if isinstance(value, str) and (match := _PLACEHOLDER.fullmatch(value)):
        return f"<unstored {match[1] or 'function'}>"
    return value
