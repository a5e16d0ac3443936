"""Converts between nested configs and flat ones, whose keys are dotted, such as `replay.ratio`."""

from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

from qfleet.config.resolution import ARGUMENT_KEYS, get_stored_arguments
from qfleet_core.errors import UsageError
from qfleet_core.settings import AlgorithmSettings, Config, Section

FlatConfig = dict[str, Any]

SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}


def list_fields(algorithm_settings: type[AlgorithmSettings]) -> dict[str, FieldInfo]:
    """Return every setting of a config with this algorithm, by dotted key."""
    fields = {name: field for name, field in Config.model_fields.items() if name not in SECTIONS}
    for section, model in (SECTIONS | {"algorithm": algorithm_settings}).items():
        for name, field in model.model_fields.items():
            fields[f"{section}.{field.serialization_alias or name}"] = field
    return fields


def flatten_mapping(mapping: Mapping[str, Any], source: str) -> FlatConfig:
    """Return the settings in `mapping`, which may mix sections and dotted keys.

    Raises:
        UsageError: If a key is set twice, or a section is not a mapping. `source` names `mapping`.
    """
    flat: FlatConfig = {}
    for name, content in mapping.items():
        if name not in SECTIONS:
            entries = {str(name): content}
        elif isinstance(content, Mapping | None):
            entries = {f"{name}.{key}": value for key, value in (content or {}).items()}
        else:
            example = next(iter(SECTIONS[name].model_fields)).rstrip("_")
            raise UsageError(f"{name} is a section: set a key in it, such as {name}.{example}")
        if repeated_keys := flat.keys() & entries.keys():
            raise UsageError(f"{min(repeated_keys)} is set twice in {source}")
        flat |= entries
    return flat


def nest_config(flat: FlatConfig) -> dict[str, Any]:
    """Return `flat` with one mapping for each section."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def get_explicit_values(config: Config) -> FlatConfig:
    """Return the settings of `config` that were given a value, as Python objects."""
    flat = {name: getattr(config, name) for name in config.model_fields_set - SECTIONS.keys()}
    for section_name in SECTIONS:
        section = getattr(config, section_name)
        for name in section.model_fields_set:
            stored_name = type(section).model_fields[name].serialization_alias or name
            flat[f"{section_name}.{stored_name}"] = getattr(section, name)
    return flat


def flatten_config(config: Config, explicit_only: bool = False) -> FlatConfig:
    """Return the settings that apply to `config`, as JSON values without credentials.

    Args:
        config: The config.
        explicit_only: Leave out the settings that no preset, file or override has set.
    """
    excluded = nest_config(dict.fromkeys(ARGUMENT_KEYS, True))
    nested = config.model_dump(mode="json", exclude=excluded, exclude_unset=explicit_only)
    flat = flatten_mapping(nested, "the config")
    explicit_values = get_explicit_values(config) if explicit_only else {}
    for key, value in get_stored_arguments(config).values.items():
        if not explicit_only or key in explicit_values:
            flat[key] = value
    return {
        key: flat[key]
        for key in list_fields(type(config.algorithm))
        if key in flat and not config.get_unused_reason(key)
    }
