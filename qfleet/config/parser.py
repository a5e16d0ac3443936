"""Reads YAML, JSON and `KEY=VALUE` arguments, and writes YAML.

PyYAML implements YAML 1.1, which reads `1e-4` as a string and `010` as 8, and lets a repeated key
win silently. The loader here corrects all three.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from qfleet_core.errors import UsageError
from qfleet_core.settings import remove_password

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 32
# The values in a config, with each alias counted as often as it is used.
MAX_VALUE_COUNT = 1_000_000

_SCIENTIFIC_NOTATION = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Construct the document, unless its aliases expand too far."""
        _measure_node(node, 0, {})
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Construct a mapping, and reject repeated keys."""
        names = set()
        for key_node, _ in node.value:
            name = str(key_node.value)
            if name in names:
                raise yaml.MarkedYAMLError(
                    None, None, f"{name!r} is set twice", key_node.start_mark
                )
            names.add(name)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        """Construct an integer, in base 10 even if it has a leading zero."""
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else self.construct_yaml_int(node)


def _measure_node(
    node: yaml.Node, depth: int, sizes: dict[int, tuple[int, int]]
) -> tuple[int, int]:
    """Return the number of values in `node`, and its height. `sizes` caches them by node."""
    if isinstance(node, yaml.ScalarNode):
        return 1, 0
    if id(node) not in sizes and depth < MAX_DEPTH:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        measures = [_measure_node(child, depth + 1, sizes) for child in children]
        value_count = 1 + sum(count for count, _ in measures)
        sizes[id(node)] = value_count, 1 + max((height for _, height in measures), default=0)
    value_count, height = sizes.get(id(node), (0, MAX_DEPTH))
    problem = None
    if depth + height > MAX_DEPTH:
        problem = f"it is over {MAX_DEPTH} levels deep"
    elif value_count > MAX_VALUE_COUNT:
        problem = f"its aliases expand to over {MAX_VALUE_COUNT:,} values"
    if problem:
        raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
    return value_count, height


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as numbers."""

    def ignore_aliases(self, data: Any) -> bool:
        """Write a repeated value in full."""
        return True


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(
        "tag:yaml.org,2002:float", _SCIENTIFIC_NOTATION, list("-+0123456789.")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Return the value of a YAML document. `source` names it in a `UsageError`."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "a tab: use spaces" if "'\\t'" in str(error.problem) else error.problem
        if "\xa0" in (text if isinstance(text, str) else text.decode(errors="replace")):
            problem = f"{problem}. It contains no-break spaces: use plain ones."
        raise UsageError(f"{source}{line}: {problem}") from None
    except RecursionError:
        raise UsageError(f"{source} is over {MAX_DEPTH} levels deep") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"{source} cannot be read as UTF-8 YAML: {reason}") from None


def format_yaml(value: Any) -> str:
    """Return `value` as YAML that `parse_yaml` reads back unchanged."""
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def read_config_file(path: Path, max_bytes: float = MAX_FILE_BYTES) -> dict[str, Any]:
    """Return the mapping in a `.json` or YAML file of at most `max_bytes`.

    Raises:
        UsageError: If the file is unreadable, too large, malformed, or not a mapping.
    """
    try:
        if path.stat().st_size > max_bytes:
            raise UsageError(f"{path} is over {max_bytes:,} bytes, too large for a config")
        data = path.read_bytes()
        if path.suffix.lower() == ".json":
            content = json.loads(data, object_pairs_hook=_build_unique_mapping)
            if measure_depth(content) > MAX_DEPTH:
                raise RecursionError
        else:
            content = parse_yaml(data, str(path))
    except RecursionError:
        raise UsageError(f"{path} is over {MAX_DEPTH} levels deep") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} should contain `key: value` lines")
    return content


def measure_depth(value: Any) -> int:
    """Return the number of nested containers in a JSON value."""
    if not isinstance(value, dict | list):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(measure_depth, items), default=0)


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is set twice")
        mapping[key] = value
    return mapping


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Return the values of `KEY=VALUE` arguments by key. Each value is YAML."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator or not key:
            raise UsageError(
                f"{remove_password(assignment)!r} should be KEY=VALUE, such as steps=100000"
            )
        overrides[key.strip()] = parse_yaml(value, key)
    return overrides
