"""Creates the Gymnasium environment that the `env.*` settings describe."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

import qfleet_actors.envs.catch  # noqa: F401 - Importing it registers `qfleet/Catch-v0`.
from qfleet_actors.envs.atari import (
    can_vectorize_atari,
    create_atari_env,
    is_atari_id,
    is_atari_spec,
    register_atari_envs,
)
from qfleet_actors.envs.checker import ApiCheckerWrapper, EnvCheckerWrapper
from qfleet_actors.envs.envpool_adapter import (
    EnvPoolAdapter,
    create_envpool,
    is_envpool,
    is_envpool_id,
)
from qfleet_actors.envs.recovery import close_ignoring_errors
from qfleet_actors.envs.wrapper_chain import adjust_wrapper_chain
from qfleet_core.errors import UsageError
from qfleet_core.settings import EnvSettings, Wrapper
from qfleet_core.utils.imports import import_object

# A registered environment, or a callable that returns one.
type EnvSource = EnvSpec | Callable[..., Any]


def create_env(
    settings: EnvSettings,
    env_count: int | None,
    env_index: int,
    validation_warnings: dict[str, str] | None = None,
    is_for_training: bool = False,
    thread_count: int = 1,
) -> VectorEnv | gymnasium.Env:
    """Create a vector environment if `env.id` has one, and otherwise a single instance.

    Args:
        settings: The `env.*` settings.
        env_count: The size of a vector environment. A factory receives it as `num_envs`, if it has
            such a parameter. None prefers a single instance to a registered vector environment.
        env_index: The run-wide index of the instance. A factory receives `env.first_slot` plus it
            as `slot`, likewise.
        validation_warnings: If given, a single instance is wrapped in `EnvCheckerWrapper`.
        is_for_training: Whether to apply `env.train_wrappers` and any reward normalization.
        thread_count: The threads of an environment for which `has_thread_pool` is true.
    """
    env = None
    prefers_instance = env_count is None
    env_count = env_count or 1
    if is_envpool_id(settings.id):
        env = create_envpool(settings, env_count, thread_count)
    elif (spec := _get_specializable_spec(settings)) and (
        is_atari_spec(spec) or not prefers_instance
    ):
        env = _create_specialized_env(spec, settings, env_count, thread_count)
    if env is None:
        optional_kwargs = {"slot": settings.first_slot + env_index, "num_envs": env_count}
        is_checked = validation_warnings is not None
        env = _call_factory(_resolve_env_id(settings.id), settings, optional_kwargs, is_checked)
    with ExitStack() as cleanup_on_error:
        cleanup_on_error.callback(close_ignoring_errors, env)
        for wrapper in settings.wrappers:
            env = _apply_wrapper(env, wrapper)
        train_wrappers = [partial(_apply_wrapper, wrapper=w) for w in settings.train_wrappers]
        env = adjust_wrapper_chain(env, train_wrappers, is_for_training)
        cleanup_on_error.pop_all()
    if validation_warnings is not None and isinstance(env, gymnasium.Env):
        return EnvCheckerWrapper(env, validation_warnings)
    return env


def has_thread_pool(settings: EnvSettings) -> bool:
    """Return whether `create_env` gives a vector environment that steps on its own threads."""
    if is_envpool_id(settings.id):
        return True
    spec = _get_specializable_spec(settings)
    return bool(spec and is_atari_spec(spec) and can_vectorize_atari(settings))


def _get_specializable_spec(settings: EnvSettings) -> EnvSpec | None:
    """Return the registration of `env.id`, unless it has none or needs wrappers."""
    source = _resolve_env_id(settings.id)
    is_plain = isinstance(source, EnvSpec) and not (settings.wrappers or source.additional_wrappers)
    return cast(EnvSpec, source) if is_plain else None


def _create_specialized_env(
    spec: EnvSpec, settings: EnvSettings, env_count: int, thread_count: int
) -> Any:
    """Return an Atari game or a registered vector environment, or None if neither applies."""
    if is_atari_spec(spec):
        return create_atari_env(spec, settings, env_count, thread_count)
    needs_instances = settings.train_wrappers or "render_mode" in settings.kwargs
    if spec.vector_entry_point and not needs_instances:
        return _create_registered_vector_env(spec, settings, env_count)
    return None


def _resolve_env_id(env_id: str | Callable[..., Any]) -> EnvSource:
    if callable(env_id):
        return env_id
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        module = importlib.import_module(module_name)
        if hasattr(module, name.partition(".")[0]) and name not in gymnasium.registry:
            return import_object(env_id)
    if name not in gymnasium.registry:
        _register_optional_envs(name)
    return gymnasium.spec(name)


def _register_optional_envs(env_id: str) -> None:
    """Register MinAtar's or Atari's ids, if `env_id` is one of them."""
    is_minatar = env_id.startswith("MinAtar/")
    try:
        if is_minatar:
            importlib.import_module("minatar.gym").register_envs()
        elif is_atari_id(env_id):
            register_atari_envs()
    except ModuleNotFoundError as error:
        extra = "minatar" if is_minatar else "atari"
        raise UsageError(f"{env_id} needs qfleet's `{extra}` extra: install it") from error


def _create_registered_vector_env(
    spec: EnvSpec, settings: EnvSettings, env_count: int
) -> VectorEnv:
    kwargs = dict(settings.kwargs)
    if settings.max_episode_steps:
        kwargs.setdefault("max_episode_steps", settings.max_episode_steps)
    return gymnasium.make_vec(spec, env_count, "vector_entry_point", **kwargs)


def _call_factory(
    source: EnvSource,
    settings: EnvSettings,
    optional_kwargs: dict[str, Any],
    is_checked: bool,
) -> Any:
    """Create the environment, passing those `optional_kwargs` that its constructor names."""
    kwargs = dict(settings.kwargs)
    time_limit = settings.max_episode_steps
    constructor: Any = source
    if isinstance(source, EnvSpec):
        entry_point = source.entry_point
        constructor = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        # The time limit is added below, because the checker must see what `step` itself returns.
        time_limit = kwargs.pop("max_episode_steps", time_limit or source.max_episode_steps)
        source = partial(gymnasium.make, source, max_episode_steps=-1, disable_env_checker=True)
    parameters = inspect.signature(constructor).parameters
    accepted_kwargs = {key: value for key, value in optional_kwargs.items() if key in parameters}
    env: Any = source(**(accepted_kwargs | kwargs))
    if is_envpool(env):
        env = EnvPoolAdapter(env, env.config["num_envs"], env.config["num_threads"])
    if isinstance(env, VectorEnv):
        if time_limit:
            raise UsageError(
                "env.max_episode_steps cannot limit a VectorEnv: set the limit inside it"
            )
        return env
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"env.id must return a gymnasium.Env or a VectorEnv, not {env!r}")
    if is_checked:
        env = ApiCheckerWrapper(env)
    return gymnasium.wrappers.TimeLimit(env, time_limit) if time_limit else env


def _apply_wrapper(env: Any, wrapper: Wrapper) -> Any:
    if isinstance(wrapper, dict):
        ((path, kwargs),) = wrapper.items()
        return import_object(path)(env, **kwargs)
    return (wrapper if callable(wrapper) else import_object(wrapper))(env)
