"""Digests Python objects that cannot be stored, so that a change to one can be detected."""

import hashlib
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from qfleet_core.credentials import is_credential_name

DIGEST_LENGTH = 16
_ATOMIC_TYPES = (type(None), bool, int, float, complex, bytes, type(...))


def get_import_path(value: Any) -> str | None:
    """Return `module:name` if any process can import `value` by that path, or else None."""
    try:
        module_name = value.__module__
        qualified_name = value.__qualname__
    except Exception:  # A proxy may raise anything.
        return None
    if not (isinstance(module_name, str) and isinstance(qualified_name, str)):
        return None
    found: Any = sys.modules.get(module_name) if module_name != "__main__" else None
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    # A class method is a new object at each access.
    is_same = found is value or (isinstance(value, types.MethodType) and found == value)
    return f"{module_name}:{qualified_name}" if is_same else None


def compute_fingerprint(value: Any, mask_text: Callable[[str, bool], str]) -> str:
    """Return a digest of `value` that is the same in every process.

    It covers an object's state, and the bytecode, defaults, closure and globals of a function that
    cannot be imported. Importable code counts by its name, and an open resource by its type.

    Args:
        value: Any object.
        mask_text: Removes the credentials from a string, given whether it has a credential's name.
    """
    return _Digester(mask_text).digest_value(value).hex()[:DIGEST_LENGTH]


class _Digester:
    def __init__(self, mask_text: Callable[[str, bool], str]) -> None:
        self._mask_text = mask_text
        # The objects are kept, so that their ids stay unique.
        self._digests: dict[int, tuple[Any, bytes]] = {}

    def digest_value(self, value: Any, is_credential: bool = False) -> bytes:
        """Return the digest of `value`. A reference to an enclosing object counts as a constant."""
        if type(value) is str:
            return _hash_bytes(b"str", ascii(self._mask_text(value, is_credential)).encode())
        if type(value) in _ATOMIC_TYPES:
            content = value if type(value) is bytes else repr(value).encode()
            return _hash_bytes(type(value).__name__.encode(), content)
        if id(value) not in self._digests:
            self._digests[id(value)] = (value, b"cycle")
            digest = _hash_bytes(type(value).__name__.encode(), *self._digest_parts(value))
            self._digests[id(value)] = (value, digest)
        return self._digests[id(value)][1]

    def _digest_parts(self, value: Any) -> list[bytes]:
        if type(value) in (list, tuple):
            return [self.digest_value(item) for item in value]
        if type(value) in (set, frozenset):
            return sorted(self.digest_value(item) for item in value)
        if type(value) is dict:
            return sorted(
                self.digest_value(key) + self.digest_value(item, is_credential_name(key))
                for key, item in value.items()
            )
        try:
            return [self.digest_value(_get_state(value))]
        except Exception:  # It is too deep, or a proxy whose attributes raise.
            return []


def _hash_bytes(*parts: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _get_state(value: Any) -> Any:
    """Return what defines `value`, as built-in containers of other objects."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if path := get_import_path(value):
        return path
    if isinstance(value, types.FunctionType):
        return _get_function_state(value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, type):
        # Apart from methods, Python and its libraries put line numbers and caches in these names.
        members = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith("_") or isinstance(member, types.FunctionType)
        }
        return value.__qualname__, value.__bases__, members
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()  # Its pickled form has a memory address.
    with suppress(Exception):  # It cannot be pickled, as a lock or a socket cannot.
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return [list(part) if hasattr(part, "__next__") else part for part in reduced]
    attributes = getattr(value, "__dict__", None)
    return dict(attributes) if isinstance(attributes, Mapping) else None


def _get_function_state(function: types.FunctionType) -> Any:
    code = function.__code__
    variables = {
        name: function.__globals__[name]
        for name in _list_names(code)
        if name in function.__globals__
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    parameter_names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameter_names, reversed(function.__defaults__ or ()), strict=False))
    return code, variables, defaults | (function.__kwdefaults__ or {})


def _list_names(code: types.CodeType) -> list[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for inner in nested for name in _list_names(inner))]
