"""Converts between the stored form of a config's arguments and the values that environments get.

The arguments are the settings that may hold any Python object: `ARGUMENT_KEYS`.
"""

import dataclasses
import operator
import os
import re
from collections.abc import Mapping
from typing import Any

from qfleet.config.argument_codec import UNSTORED, ArgumentEncoder, ArrayReader, decode_value
from qfleet_core.credentials import REDACTED, VARIABLE_REFERENCE, register_credential
from qfleet_core.errors import UsageError
from qfleet_core.settings import Config, StoredArguments

KWARGS_KEYS = ("env.kwargs", "eval.kwargs")
WRAPPER_KEYS = ("env.wrappers", "env.train_wrappers", "callbacks")
ARGUMENT_KEYS = ("env.id", *KWARGS_KEYS, *WRAPPER_KEYS)


def encode_arguments(flat: Mapping[str, Any]) -> StoredArguments:
    """Return the stored form of the arguments in the flat config `flat`."""
    encoder = ArgumentEncoder()

    def encode_wrapper(wrapper: Any) -> Any:
        if isinstance(wrapper, dict):
            return {path: encoder.encode_kwargs(kwargs) for path, kwargs in wrapper.items()}
        return encoder.encode_callable(wrapper)

    values: dict[str, Any] = {"env.id": encoder.encode_callable(flat["env.id"])}
    values |= {key: encoder.encode_kwargs(flat.get(key) or {}) for key in KWARGS_KEYS}
    values |= {key: [encode_wrapper(w) for w in flat.get(key) or []] for key in WRAPPER_KEYS}
    return StoredArguments(values, encoder.files, encoder.credentials)


def get_stored_arguments(config: Config) -> StoredArguments:
    """Return the stored form of the arguments of `config`, as they were before any were used."""
    return config.stored_arguments or encode_arguments(
        {key: config.get_value(key) for key in ARGUMENT_KEYS}
    )


def decode_arguments(flat: Mapping[str, Any], read_arrays: ArrayReader) -> dict[str, Any]:
    """Return the flat config `flat` with its arguments decoded. It may import the user's code."""
    return {
        key: decode_value(value, read_arrays) if key.startswith(ARGUMENT_KEYS) else value
        for key, value in flat.items()
    }


def resolve_arguments(config: Config) -> Config:
    """Return a copy of `config` from which environments can be created, on any machine.

    Each `${env:NAME}` is replaced by its value. The copy keeps the stored form of the arguments.

    Raises:
        UsageError: If a variable is not set, or an argument is a placeholder from a stored run.
            Or if `network.encoder_kwargs` has a credential.
    """
    _validate_encoder_kwargs(config.network.encoder_kwargs)
    stored = get_stored_arguments(config)
    resolved = config.copy_sections()
    for key in () if config.stored_arguments else ARGUMENT_KEYS:
        value = config.get_value(key)
        if (expanded := _resolve_value(value, key, stored.credentials)) is not value:
            resolved.set_value(key, expanded)
    resolved.stored_arguments = stored
    for credential in stored.credentials:
        register_credential(credential)
    return resolved


def _validate_encoder_kwargs(kwargs: dict[str, Any]) -> None:
    """Reject credentials. They cannot be redacted, because `load_policy` needs every value."""
    for name, value in kwargs.items():
        encoder = ArgumentEncoder()
        encoder.encode_kwargs({name: value})
        if encoder.credentials:
            raise UsageError(
                f"network.encoder_kwargs.{name} has a credential, which the run would store. Read "
                "it from an environment variable in the encoder or, if it is not one, rename it."
            )


def _resolve_value(value: Any, key: str, credentials: set[str]) -> Any:
    """Return `value` with variables expanded. Without any it is not copied: it may be shared."""
    if type(value) is str:
        return _resolve_text(value, key, credentials)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        _resolve_value(getattr(value, "__dict__", None), key, set())  # It may hold a placeholder.
    if isinstance(value, dict):
        items = {
            name: _resolve_value(item, f"{key}.{name}" if key in KWARGS_KEYS else key, credentials)
            for name, item in value.items()
        }
        return (
            value if all(map(operator.is_, items.values(), value.values(), strict=True)) else items
        )
    if isinstance(value, list | tuple | set | frozenset):
        elements = [_resolve_value(item, key, credentials) for item in value]
        return (
            value if all(map(operator.is_, elements, value, strict=True)) else type(value)(elements)
        )
    return value


def _resolve_text(text: str, key: str, credentials: set[str]) -> str:
    if REDACTED in text:
        raise UsageError(
            f"{key} has a credential, which is not stored. Give it again, as {key}=VALUE, or read "
            f"it from an environment variable with '{key}=${{env:NAME}}'."
        )
    if unstored := UNSTORED.fullmatch(text):
        raise UsageError(
            f"{key} was a Python object ({unstored[1]}) that could not be stored. Give a "
            f"replacement, as {key}=VALUE, or give env.id=module:function, with a function that "
            "creates the environment, and clear the setting with `null`."
        )

    def read_variable(match: re.Match) -> str:
        if match[1] not in os.environ:
            raise UsageError(f"{key} needs the environment variable {match[1]}, which is not set")
        credentials.add(os.environ[match[1]])
        return os.environ[match[1]]

    return VARIABLE_REFERENCE.sub(read_variable, text)
