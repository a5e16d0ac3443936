"""Generates the settings reference and the JSON Schema from the settings classes.

Usage: python -m qfleet.config.schema OUTPUT_DIRECTORY
"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit

from qfleet.config.flattening import SECTIONS, FlatConfig, flatten_config, list_fields
from qfleet.config.loader import load_config
from qfleet_core.algorithm_settings import ALGORITHMS, QSettings
from qfleet_core.setting_rules import Mutability
from qfleet_core.settings import Config

INTRODUCTION = """# Settings

`python -m qfleet.config.schema docs` generates this page from the settings classes.
[Configs](configs.md) says how to set them. Where presets differ, the most common value comes first.

A setting can be changed when a run resumes, unless it is marked *fixed*. One that is marked
*live* can also be changed during training, with `qfleet set`.

| Key | Default | Algorithms | Change | Meaning |
| --- | --- | --- | --- | --- |
"""

_MUTABILITY_LABELS = {Mutability.FIXED: "fixed", Mutability.LIVE: "live", Mutability.ON_RESUME: ""}
# Pydantic uses its own names for bounds that follow a validator.
_STANDARD_BOUND_NAMES = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}


def _list_all_fields() -> dict[str, FieldInfo]:
    """Return the settings of all built-in algorithms, ordered by section."""
    fields: dict[str, FieldInfo] = {}
    for settings_class in reversed(ALGORITHMS.values()):
        fields |= list_fields(settings_class)
    sections = ["", *SECTIONS]
    return dict(sorted(fields.items(), key=lambda item: sections.index(item[0].rpartition(".")[0])))


def generate_markdown() -> str:
    """Return the settings reference."""
    configs = {name: load_config(name, {"env.id": "?"}) for name in ALGORITHMS}
    preset_values = {name: flatten_config(config) for name, config in configs.items()}
    rows = []
    for key, field in _list_all_fields().items():
        owners = [name for name, settings in ALGORITHMS.items() if key in list_fields(settings)]
        cells = [
            f"`{key}`",
            "" if field.is_required() else _format_defaults(key, field, preset_values),
            "" if len(owners) == len(ALGORITHMS) else _format_algorithm_names(owners),
            _format_mutability(key, {name: configs[name] for name in owners}),
            str(field.description),
        ]
        rows.append(f"| {' | '.join(cells)} |\n")
    return INTRODUCTION + "".join(rows)


def _format_defaults(key: str, field: FieldInfo, preset_values: dict[str, FlatConfig]) -> str:
    presets_by_value: dict[str, list[str]] = {}
    for name, values in preset_values.items():
        if key in values:
            presets_by_value.setdefault(json.dumps(values[key]), []).append(name)
    by_frequency = sorted(presets_by_value, key=lambda value: -len(presets_by_value[value]))
    most_common, *others = by_frequency or [json.dumps(field.default)]
    exceptions = [f"`{value}` ({', '.join(presets_by_value[value])})" for value in others]
    return "; ".join([f"`{most_common}`", *exceptions])


def _format_mutability(key: str, configs: dict[str, Config]) -> str:
    labels = {name: _MUTABILITY_LABELS[c.get_mutability(key)] for name, c in configs.items()}
    label = max(labels.values())
    names = [name for name in labels if labels[name] == label]
    return label if len(names) == len(labels) else f"{label} ({_format_algorithm_names(names)})"


def _format_algorithm_names(names: list[str]) -> str:
    labels = ("DQN family" if issubclass(ALGORITHMS[name], QSettings) else name for name in names)
    return ", ".join(dict.fromkeys(labels))


def generate_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a config file. It accepts both sections and dotted keys."""
    properties = {section: _create_object_schema({}) for section in SECTIONS}
    properties["$schema"] = {"type": "string"}
    properties["extends"] = {"type": "string", "description": "A preset, or a file, to start from."}
    for key, field in _list_all_fields().items():
        annotation: Any = field.annotation
        if field.metadata:
            annotation = Annotated[annotation, *field.metadata]
        schema = TypeAdapter(annotation).json_schema(schema_generator=_SchemaWithoutCallables)
        properties[key] = _rename_bounds(schema) | {"description": field.description}
        section, _, name = key.rpartition(".")
        if section:
            properties[section]["properties"][name] = properties[key]
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | _create_object_schema(properties)


def _create_object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


class _SchemaWithoutCallables(GenerateJsonSchema):
    def callable_schema(self, schema: Any) -> Any:
        """Leave callables out, because a file cannot contain one."""
        raise PydanticOmit


def _rename_bounds(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {
            _STANDARD_BOUND_NAMES.get(key, key): _rename_bounds(value)
            for key, value in schema.items()
        }
    return [_rename_bounds(item) for item in schema] if isinstance(schema, list) else schema


def generate_pages() -> dict[str, str]:
    """Return the text of each generated file, by file name."""
    return {
        "settings.md": generate_markdown(),
        "config.schema.json": json.dumps(generate_json_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for file_name, text in generate_pages().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
