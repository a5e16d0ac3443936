"""Helpers for state that is stored as a flat mapping of arrays, without pickle."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def add_prefix[T](prefix: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Return `entries` with `prefix` in front of every key."""
    return {prefix + key: value for key, value in entries.items()}


def strip_prefix[T](prefix: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Return the entries whose key starts with `prefix`, with the prefix removed."""
    return {
        key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)
    }


def encode_json(value: Any) -> np.ndarray:
    """Return `value` as JSON in a uint8 array. NumPy arrays in it become lists."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return np.frombuffer(text.encode(), np.uint8)


def decode_json(array: np.ndarray) -> Any:
    """Return the value that `encode_json` encoded as `array`."""
    return json.loads(array.tobytes())
