import dataclasses
import datetime
import enum
import json
import subprocess
import sys
import threading
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from qfleet import UsageError
from qfleet.config.argument_codec import ArgumentEncoder, decode_value
from qfleet.config.parser import format_yaml, parse_yaml


class Color(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: tuple


@dataclasses.dataclass(frozen=True)
class Options:
    color: Color
    sizes: dict


def encode_argument(value, name="value"):
    return ArgumentEncoder().encode_kwargs({name: value})[name]


def store_and_load(value):
    encoder = ArgumentEncoder()
    text = format_yaml(encoder.encode_kwargs({"value": value}))
    assert len(text) < 20_000
    return decode_value(parse_yaml(text, "the config"), encoder.files.get)["value"]


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.0, None, True, "1e3", "010", "é\x00"], "value": float("inf")},
        {1: "a", (2, 3): {4}, None: frozenset({"b"}), 1.5: b"\xff"},
        OrderedDict(b=range(3), a=2j),
        (Path("a/b"), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, 4)),
        [np.float32(0.1), np.int8(3), np.bool_(True), 10**30],
        Options(Color.RED, {2: Point(1, (2,))}),
        [json.dumps, Options, np.float32],
        list(range(100_000)),
    ],
    ids=range(8),
)
def test_value_after_round_trip_has_same_types(value):
    assert repr(store_and_load(value)) == repr(value)


def test_arrays_and_tensors_after_round_trip_keep_dtype_and_shape():
    arrays = [np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.array(["a", "bc"])]
    *loaded_arrays, loaded_tensor = store_and_load([*arrays, torch.ones(2, dtype=torch.float64)])
    for loaded, array in zip(loaded_arrays, arrays, strict=True):
        np.testing.assert_array_equal(loaded, array, strict=True)
    torch.testing.assert_close(loaded_tensor, torch.ones(2, dtype=torch.float64))


def create_cyclic_object(size):
    node = SimpleNamespace(size=size, lock=threading.Lock())
    node.parent = node
    return node


@pytest.mark.parametrize(
    "create_value",
    [
        lambda size: lambda: size,
        lambda size: lambda count=size: count,
        lambda size: eval(f"lambda x: x + {size}"),
        lambda size: eval("lambda: [SIZE for _ in 'a']", {"SIZE": size}),
        lambda size: partial(max, np.full(3, size)),
        lambda size: np.array([size, None]),
        lambda size: torch.nn.Parameter(torch.full([2], float(size))),
        lambda size: type("Local", (), {"size": size}),
        create_cyclic_object,
    ],
)
def test_unstored_object_has_fingerprint_that_follows_its_content(create_value):
    first, same, other = (encode_argument(create_value(size)) for size in (1, 1, 2))
    assert first.startswith("<unstored ")
    assert first == same != other


def test_fingerprint_in_processes_with_other_hash_seeds_is_equal():
    program = """
from qfleet.config.argument_codec import ArgumentEncoder
class Settings:
    def __init__(self):
        self.names = {"a", "b", "c", "d"}
print(ArgumentEncoder().encode_kwargs({"a": Settings(), "b": lambda x: x in {"e", "f", "g"}}))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("apiKey", "abc", "<redacted>"),
        ("db_password", 123456, "<redacted>"),
        ("server", {"host": "a", "auth": ["me", "abc"]}, {"host": "a", "auth": ["<redacted>"] * 2}),
        (
            "url",
            "pg://me:abc@host/abc?token=x&a=1",
            "pg://me:<redacted>@host/abc?token=<redacted>&a=1",
        ),
        ("token", "${env:TOKEN}", "${env:TOKEN}"),
        ("reward_key", "score", "score"),
        ("eos_token", "</s>", "</s>"),
        ("secret", 42, 42),
    ],
)
def test_credential_is_redacted_and_other_values_are_kept(name, value, expected):
    assert encode_argument(value, name) == expected


def test_fingerprint_with_rotated_credential_is_equal():
    first, second = (encode_argument(partial(dict, api_key=key)) for key in ("a", "b"))
    assert first == second


def test_list_that_contains_itself_raises_usage_error():
    value = []
    value.append(value)
    with pytest.raises(UsageError, match="over 32 levels deep"):
        encode_argument(value)
