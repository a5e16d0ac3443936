"""Merges a preset or file with overrides into a validated `Config`."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from qfleet.config.flattening import (
    FlatConfig,
    flatten_mapping,
    get_explicit_values,
    list_fields,
    nest_config,
)
from qfleet.config.parser import read_config_file
from qfleet.config.presets import list_presets
from qfleet.config.resolution import ARGUMENT_KEYS, decode_arguments
from qfleet.config.suggestions import suggest_key, suggest_match
from qfleet_core.algorithm_settings import ALGORITHMS
from qfleet_core.errors import UsageError
from qfleet_core.settings import AlgorithmSettings, Config
from qfleet_core.utils.imports import import_object
from qfleet_core.utils.serialization import Arrays

DEFAULT_ALGORITHM = "apex"


class _Layers(NamedTuple):
    """What a chain of `extends` sets, base first: in qfleet's presets, and in the user's files."""

    presets: list[FlatConfig]
    user_files: list[FlatConfig]


def load_config(
    source: str | os.PathLike | Config, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Load a config. Later layers win: the algorithm's preset, a task's, user files, overrides.

    Args:
        source: The name of a preset, the path of a YAML or JSON file, or a `Config`. The fields
            that the latter was given count as a user's file.
        overrides: Settings by dotted key or by section. None restores a setting's default.

    Raises:
        UsageError: If a key is unknown, a value is invalid, or the user set a key that is unused.
    """
    if isinstance(source, Config):
        layers = _Layers([], [get_explicit_values(source)])
    else:
        layers = _read_layers(os.fspath(source), Path(), ())
    user_layers = [*layers.user_files, flatten_mapping(overrides or {}, "the overrides")]
    name = _merge_layers(layers.presets + user_layers).get("algorithm.name") or DEFAULT_ALGORITHM
    fields = list_fields(get_settings_class(name))
    defaults = _read_algorithm_preset(name)
    # Preset keys that this algorithm lacks are dropped, so `algorithm.name` alone can switch it.
    preset_values = _merge_layers([defaults, *layers.presets])
    preset_values = {key: value for key, value in preset_values.items() if key in fields}
    flat = _merge_layers([preset_values, *user_layers])
    for key, default in defaults.items():
        if flat[key] is None and not _is_nullable(fields[key]):
            flat[key] = default
    config = build_config(flat | {"algorithm.name": name})
    for key, value in _merge_layers(user_layers).items():
        if value is not None and (reason := config.get_unused_reason(key)):
            raise UsageError(f"{key} would be ignored, because {reason}. Remove it.")
        config.user_keys.append(key)
    return config


def apply_overrides(flat: FlatConfig, overrides: Mapping[str, Any]) -> Config:
    """Return the complete flat config `flat` with `overrides`, validated."""
    return build_config(_merge_layers([flat, flatten_mapping(overrides, "the overrides")]))


def build_config(flat: FlatConfig) -> Config:
    """Validate a complete flat config, which must have `algorithm.name`. No preset is applied."""
    algorithm_name = flat["algorithm.name"]
    settings_class = get_settings_class(algorithm_name)
    fields = list_fields(settings_class)
    for key in flat:
        if key not in fields:
            raise UsageError(_format_unknown_key(key, algorithm_name, fields))
    nested = nest_config(
        {
            key: value
            for key, value in flat.items()
            if value is not None or _is_nullable(fields[key])
        }
    )
    if "id" not in nested.get("env", {}):
        raise UsageError("env.id is not set. Name an environment, such as env.id=CartPole-v1")
    try:
        nested["algorithm"] = settings_class.model_validate(nested["algorithm"])
    except ValidationError as error:
        raise UsageError(_format_invalid_value(error, ("algorithm",), flat)) from None
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise UsageError(_format_invalid_value(error, (), flat)) from None


def get_settings_class(name: Any) -> type[AlgorithmSettings]:
    """Return the settings class of a built-in algorithm, or of the one at an import path."""
    if isinstance(name, str) and ":" in name:
        from qfleet_core.algorithms.base import Algorithm  # It imports torch.

        algorithm = import_object(name)
        settings = algorithm.settings if isinstance(algorithm, Algorithm) else None
        if not (isinstance(settings, type) and issubclass(settings, AlgorithmSettings)):
            raise UsageError(f"{name} should be an Algorithm that has `settings`")
        return settings
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise UsageError(f"algorithm.name is {name!r}. Choose from {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name]


def _is_nullable(field: FieldInfo) -> bool:
    return type(None) in get_args(field.annotation)


def _read_layers(source: str, base_directory: Path, visited_paths: tuple[Path, ...]) -> _Layers:
    """Read `source` and everything that it extends, except an algorithm's own preset."""
    if source in ALGORITHMS:
        return _Layers([{"algorithm.name": source}], [])
    presets = list_presets()
    path = presets.get(source, base_directory / Path(source).expanduser())
    if not path.is_file():
        hint = suggest_match(source, presets) or " `qfleet presets` lists them."
        raise UsageError(f"{source} is neither a file nor a preset.{hint}")
    if path.resolve() in visited_paths:
        raise UsageError(f"{path} extends itself")
    flat = flatten_mapping(read_config_file(path), str(path))
    flat.pop("$schema", None)
    flat = decode_arguments(flat, partial(_read_arrays, path.parent))  # It may be a run's config.
    layers = _Layers([], [])
    if parent := flat.pop("extends", None):
        layers = _read_layers(str(parent), path.parent, (*visited_paths, path.resolve()))
    (layers.presets if source in presets else layers.user_files).append(flat)
    return layers


def _read_arrays(directory: Path, name: str) -> Arrays | None:
    if not (directory / name).is_file():
        return None
    with np.load(directory / name) as archive:
        return dict(archive)


def _read_algorithm_preset(name: str) -> FlatConfig:
    if name not in ALGORITHMS:
        return {}
    flat = flatten_mapping(read_config_file(list_presets()[name]), name)
    return _read_algorithm_preset(flat.pop("extends")) | flat if "extends" in flat else flat


def _merge_layers(layers: list[FlatConfig]) -> FlatConfig:
    """Merge `layers`. `env.kwargs` replaces the whole mapping, and `env.kwargs.name` one entry."""
    merged: FlatConfig = {}
    for layer in layers:
        for key, value in layer.items():
            section, separator, entry_name = key.partition(".kwargs.")
            kwargs = merged.get(f"{section}.kwargs")
            if separator and isinstance(kwargs, Mapping | None):
                merged[f"{section}.kwargs"] = {**(kwargs or {}), entry_name: value}
            else:
                merged[key] = value
    return merged


def _format_invalid_value(error: ValidationError, prefix: tuple[str, ...], flat: FlatConfig) -> str:
    details = error.errors()[0]
    key = ".".join(map(str, (*prefix, *details["loc"])[:2]))
    problem = details["msg"].removeprefix("Input ").removeprefix("Value error, ")
    may_have_credential = key == "redis.url" or (key in ARGUMENT_KEYS and key != "env.id")
    value = "invalid" if may_have_credential else repr(flat.get(key, details["input"]))
    return f"{key} is {value}: it {problem}"


def _format_unknown_key(key: str, algorithm_name: str, known_keys: Collection[str]) -> str:
    owners = [name for name, settings in ALGORITHMS.items() if key in list_fields(settings)]
    if owners:
        return (
            f"{key} would be ignored by {algorithm_name}. It is an option of {', '.join(owners)}."
        )
    return f"there is no setting {key}.{suggest_key(key, known_keys)}"
