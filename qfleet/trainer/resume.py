"""Decides whether a config may resume a stored run."""

import json
import textwrap
from typing import Any

from qfleet.config.flattening import FlatConfig, flatten_config
from qfleet.config.resolution import encode_arguments
from qfleet.storage import format_1
from qfleet.storage.run_directory import RunDirectory
from qfleet.trainer.selection import EVALUATION_KEYS
from qfleet_core.credentials import REDACTED, VARIABLE_REFERENCE
from qfleet_core.errors import UsageError
from qfleet_core.setting_rules import Mutability
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec

MAX_SHOWN_CHARACTERS = 200


def validate_resume_config(directory: RunDirectory, config: Config) -> None:
    """Raise `UsageError` if `config` changes a fixed setting of the stored run.

    Unless the user has set `network.pad`, `config` takes the stored run's value.
    """
    stored_config = directory.read_config()
    if "pad" not in config.network.model_fields_set:
        config.network.pad = stored_config.network.pad
    stored = flatten_config(stored_config)
    changes = [
        f"{key} (was {textwrap.shorten(repr(stored.get(key)), MAX_SHOWN_CHARACTERS)})"
        for key in _list_changed_keys(directory, stored, config)
        if Mutability.FIXED in (stored_config.get_mutability(key), config.get_mutability(key))
    ]
    if changes:
        raise _create_resume_error(directory, ", ".join(changes))


def validate_resume_spec(directory: RunDirectory, spec: EnvironmentSpec) -> None:
    """Raise `UsageError` unless `spec` is that of the stored run."""
    if directory.read_spec() != spec:
        raise _create_resume_error(directory, "the environment's spaces")


def _create_resume_error(directory: RunDirectory, change: str) -> UsageError:
    return UsageError(
        f"{directory.location} contains a run that cannot resume with a change to {change}. "
        "Give --out a new directory."
    )


def _list_changed_keys(directory: RunDirectory, stored: FlatConfig, config: Config) -> list[str]:
    requested = flatten_config(config)
    if directory.read_format_version() == 1:
        requested |= encode_arguments(format_1.describe_arguments(config)).values

    def serialize_value(value: Any) -> str:
        # A credential may move into an environment variable.
        return VARIABLE_REFERENCE.sub(REDACTED, json.dumps(value, sort_keys=True))

    return [
        key
        for key in sorted(stored.keys() | requested.keys())
        if stored.get(key) != requested.get(key)
        and serialize_value(stored.get(key)) != serialize_value(requested.get(key))
    ]


def is_run_complete(directory: RunDirectory, config: Config) -> bool:
    """Return whether the stored run ended normally, and `config` asks for nothing more of it."""
    summary = directory.read_summary()
    if summary.get("status") not in ("solved", "finished"):
        return False
    stored_config = directory.read_config()
    changed_keys = _list_changed_keys(directory, flatten_config(stored_config), config)
    if not set(EVALUATION_KEYS).isdisjoint(changed_keys):
        return False
    stop = config.stop
    if summary["env_steps"] >= config.steps:
        return True
    if stop.seconds is not None and summary["seconds"] >= stop.seconds:
        return True
    if summary["status"] != "solved" or stop.return_ is None:
        return False
    reached_returns = [stored_config.stop.return_, summary["eval_return"]]
    return any(value is not None and value >= stop.return_ for value in reached_returns)
