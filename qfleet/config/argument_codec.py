"""Converts an environment's arguments to JSON values and back, with their types and without pickle.

A value that JSON lacks becomes a mapping whose `$qfleet` entry names its type. A credential becomes
`<redacted>`, and any other object `<unstored NAME FINGERPRINT>`.
"""

import dataclasses
import datetime
import enum
import hashlib
import json
import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.config.fingerprint import compute_fingerprint, get_import_path
from qfleet.config.parser import MAX_DEPTH, measure_depth
from qfleet_core.credentials import REDACTED, find_credentials, is_credential_name
from qfleet_core.errors import UsageError
from qfleet_core.utils.imports import import_object
from qfleet_core.utils.serialization import Arrays, decode_json, encode_json

TYPE_KEY = "$qfleet"
UNSTORED = re.compile(r"<unstored (\S+)( \w+)?>")
ARGUMENT_DIRECTORY = "arguments"
# A longer or deeper value, or one with an array, is stored in a file of its own.
MAX_INLINE_CHARACTERS = 10_000
MAX_INLINE_DEPTH = 16
# A smaller number is no credential, whatever its name.
MIN_CREDENTIAL_NUMBER = 1000

_SEQUENCE_TYPES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPING_TYPES: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
# By name: the type, and its conversions to and from JSON.
_SCALAR_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "complex": (complex, repr, complex),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "path": (type(Path()), str, Path),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda bounds: range(*bounds)),
}

# Returns the arrays in a file of the run directory, or None if it is missing.
type ArrayReader = Callable[[str], Arrays | None]


class ArgumentEncoder:
    """Encodes values. A value that is encoded already stays as it is.

    Attributes:
        files: The content of the files that the encoded values refer to, by path.
        credentials: The credentials that were removed.
    """

    def __init__(self) -> None:
        self.files: dict[str, Arrays] = {}
        self.credentials: set[str] = set()
        self._arrays: Arrays = {}

    def encode_kwargs(self, kwargs: dict[str, Any]) -> Any:
        """Return the stored form of keyword arguments."""
        if TYPE_KEY in kwargs:
            return kwargs
        encoded = {
            name: self._move_to_file_if_large(self._encode_value(value, is_credential_name(name)))
            for name, value in kwargs.items()
        }
        return self._move_to_file_if_large(encoded, 10 * MAX_INLINE_CHARACTERS)

    def encode_callable(self, value: Any) -> str:
        """Return the stored form of `env.id` or of a wrapper: a string."""
        if isinstance(value, str):
            return value
        return get_import_path(value) or self._encode_unstored(value)

    def _move_to_file_if_large(self, encoded: Any, limit: int = MAX_INLINE_CHARACTERS) -> Any:
        is_small = len(json.dumps(encoded)) <= limit and measure_depth(encoded) <= MAX_INLINE_DEPTH
        if is_small and not self._arrays:
            return encoded
        arrays = {"value": encode_json(encoded)} | self._arrays
        self._arrays = {}
        digest = hashlib.sha256()
        for array in arrays.values():
            digest.update(f"{array.dtype.descr} {array.shape}".encode() + array.tobytes())
        self.files[f"{ARGUMENT_DIRECTORY}/{digest.hexdigest()[:32]}.npz"] = arrays
        return {TYPE_KEY: "file", "value": digest.hexdigest()[:32]}

    def _mask_text(self, text: str, is_credential: bool) -> str:
        if text == REDACTED or not (is_credential or "=" in text or "@" in text):
            return text
        for credential in find_credentials(text, is_credential):
            if credential != REDACTED:
                self.credentials.add(credential)
                text = re.sub(rf"(?:^|(?<=[:=])){re.escape(credential)}", REDACTED, text)
        return text

    def _encode_unstored(self, value: Any) -> str:
        name = getattr(value, "__name__", None)
        label = re.sub(r"\W", "", name if isinstance(name, str) else "") or type(value).__name__
        return f"<unstored {label} {compute_fingerprint(value, self._mask_text)}>"

    def _encode_value(self, value: Any, is_credential: bool, depth: int = 0) -> Any:
        value_type = type(value)
        if value_type is str:
            return self._mask_text(value, is_credential)
        is_long_number = value_type is int and abs(value) >= MIN_CREDENTIAL_NUMBER
        if is_credential and (is_long_number or value_type is bytes):
            return self._mask_text(str(value) if is_long_number else value.decode("latin1"), True)
        if value is None or value_type in (bool, int, float):
            return value
        if value_type is dict and TYPE_KEY in value:
            return value

        def encode_item(item: Any, name: Any = None) -> Any:
            return self._encode_value(item, is_credential or is_credential_name(name), depth + 1)

        if depth >= MAX_DEPTH:  # It may contain itself.
            raise UsageError(f"an argument of the environment is over {MAX_DEPTH} levels deep")
        if value_type is list:
            return [encode_item(item) for item in value]
        if value_type is dict and all(type(key) is str for key in value):
            return {key: encode_item(item, key) for key, item in value.items()}
        if tagged := self._encode_container(value, encode_item) or self._encode_leaf(value):
            return {TYPE_KEY: tagged[0], "value": tagged[1]}
        return REDACTED if is_credential else self._encode_unstored(value)

    def _encode_container(
        self, value: Any, encode_item: Callable[..., Any]
    ) -> tuple[str, Any] | None:
        name = type(value).__name__
        if type(value) is _SEQUENCE_TYPES.get(name):
            items = [encode_item(item) for item in value]
            return name, items if name == "tuple" else sorted(items, key=json.dumps)
        if type(value) is _MAPPING_TYPES.get(name):
            return name, [[encode_item(key), encode_item(v, key)] for key, v in value.items()]
        if class_path := get_import_path(type(value)):
            if isinstance(value, enum.Enum):
                return "enum", [class_path, encode_item(value.value)]
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                fields = dict(zip(value._fields, value, strict=True))
                return "namedtuple", [class_path, encode_item(fields)]
            if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
                return "dataclass", [class_path, encode_item(vars(value))]
        return None

    def _encode_leaf(self, value: Any) -> tuple[str, Any] | None:
        for name, (scalar_type, to_json, _) in _SCALAR_TYPES.items():
            if type(value) is scalar_type:
                return name, to_json(value)
        if isinstance(value, np.bool_ | np.integer | np.floating) and value.itemsize <= 8:
            return "numpy", [value.dtype.name, value.item()]
        if path := get_import_path(value):
            return "import", path
        name = "array"
        torch = sys.modules.get("torch")
        is_tensor = torch and type(value) is torch.Tensor and value.dtype is not torch.bfloat16
        if is_tensor and value.is_cpu and not (value.requires_grad or value.is_sparse):
            name = "tensor"
            value = value.numpy()
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return None
        key = f"array{len(self._arrays)}"
        self._arrays[key] = value.copy()  # An environment may modify the original.
        return name, key


def decode_value(encoded: Any, read_arrays: ArrayReader, arrays: Arrays | None = None) -> Any:
    """Return the value that `ArgumentEncoder` encoded. Placeholders stay strings.

    Args:
        encoded: A JSON value.
        read_arrays: Reads the files that it refers to.
        arrays: The content of the file that it is in, if any.

    Raises:
        UsageError: If a file or a class is missing.
    """

    def decode_item(item: Any) -> Any:
        return decode_value(item, read_arrays, arrays)

    if isinstance(encoded, list):
        return [decode_item(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    match encoded.get(TYPE_KEY), encoded.get("value"):
        case None, _:
            return {key: decode_item(item) for key, item in encoded.items()}
        case "file", str(digest) if digest.isalnum():
            path = f"{ARGUMENT_DIRECTORY}/{digest}.npz"
            if not (content := read_arrays(path)):
                raise UsageError(f"{path}, which belongs beside the run's config.yaml, is missing")
            return decode_value(decode_json(content["value"]), read_arrays, content)
        case "array", str(key) if arrays:
            return arrays[key]
        case "tensor", str(key) if arrays:
            import torch

            return torch.from_numpy(arrays[key])
        case "numpy", [dtype, number]:
            return np.dtype(dtype).type(number)
        case "import", str(path):
            return import_object(path)
        case str(name), content if name in _SCALAR_TYPES:
            return _SCALAR_TYPES[name][2](content)
        case str(name), list(items) if name in _SEQUENCE_TYPES | _MAPPING_TYPES:
            return (_SEQUENCE_TYPES | _MAPPING_TYPES)[name](decode_item(items))
        case "enum", [path, content]:
            return import_object(path)(decode_item(content))
        case "namedtuple", [path, fields]:
            return import_object(path)(**decode_item(fields))
        case "dataclass", [path, fields]:
            instance = object.__new__(import_object(path))
            vars(instance).update(decode_item(fields))
            return instance
    raise UsageError(f"{encoded} is not a value that qfleet stored")
