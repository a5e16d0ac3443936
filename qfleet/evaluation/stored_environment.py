"""Prepares a stored run for running its environment again."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qfleet.config.loader import apply_overrides
from qfleet.config.resolution import decode_arguments, resolve_arguments
from qfleet.inference.model import PolicySnapshot, read_policy_snapshot
from qfleet.storage.run_directory import open_run_directory
from qfleet.system.process_setup import is_process_claimed
from qfleet_actors.envs.profiler import profile_environment
from qfleet_core.errors import UsageError
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.global_rng import seed_global_generators

_OVERRIDABLE_PREFIXES = ("env.", "eval.", "actors.envs")


def load_runnable_snapshot(
    run: str | os.PathLike, overrides: Mapping[str, Any] | None = None
) -> PolicySnapshot:
    """Return the saved policy of `run`, with a config from which its environment can be created.

    Args:
        run: The run directory.
        overrides: `env.*` and `eval.*` settings, by dotted key.

    Raises:
        UsageError: If `run` has no weights, or needs an argument that could not be stored.
    """
    overrides = overrides or {}
    for key in overrides:
        if not key.startswith(_OVERRIDABLE_PREFIXES):
            raise UsageError(f"{key} cannot be set here: only env.*, eval.* and actors.envs can")
    directory = open_run_directory(run)
    snapshot = read_policy_snapshot(directory)
    flat = decode_arguments(directory.read_flat_config(), directory.backend.read_arrays)
    flat.pop("callbacks", None)  # They may need credentials, and are not run.
    config = resolve_arguments(apply_overrides(flat, overrides))
    deterministic = config.eval.deterministic
    if deterministic is False and (reason := config.get_unused_reason("eval.deterministic")):
        raise UsageError(f"eval.deterministic cannot be false, because {reason}")
    is_sampled = snapshot.is_sampled if deterministic is None else not deterministic
    return replace(snapshot, config=config, is_sampled=is_sampled)


def check_environment_spec(config: Config, trained_spec: EnvironmentSpec) -> None:
    """Raise `UsageError` unless the evaluation environment works and has `trained_spec`."""
    if not profile_environment(config.eval_env).spec.has_same_spaces(trained_spec):
        raise UsageError(f"the spaces of {config.env.name} have changed since the run was trained")


def seed_environment_globals(seed: int) -> None:
    """Seed the global generators, which an environment may use, unless they are a caller's."""
    if is_process_claimed():
        seed_global_generators(np.random.default_rng([seed, 1]))
