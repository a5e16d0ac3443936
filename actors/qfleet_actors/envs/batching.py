"""Creates a `BatchedEnv` from the `env.*` settings."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from gymnasium import spaces
from gymnasium.vector import VectorEnv

from qfleet_actors.envs.action_replay import ActionReplayWrapper
from qfleet_actors.envs.base import BatchedEnv
from qfleet_actors.envs.composite_actions import FlatActionWrapper
from qfleet_actors.envs.factory import create_env
from qfleet_actors.envs.private_rng import GlobalGeneratorSwap, PrivateRngWrapper
from qfleet_actors.envs.recovery import FailFastPolicy, RecoveryPolicy, close_ignoring_errors
from qfleet_actors.envs.serial import SerialEnv
from qfleet_actors.envs.vector_adapter import VectorEnvAdapter
from qfleet_core.settings import EnvSettings


def create_batched_env(
    settings: EnvSettings,
    env_count: int,
    first_env_index: int = 0,
    *,
    recovery_policy: RecoveryPolicy | None = None,
    validation_warnings: dict[str, str] | None = None,
    is_for_training: bool = False,
    is_restorable: bool = False,
    thread_count: int = 1,
    private_generators: Collection[str] = (),
    seed: int = 0,
) -> BatchedEnv:
    """Create `env_count` environments. A user's own `VectorEnv` may have another count.

    Args:
        settings: The `env.*` settings.
        env_count: The number of environments.
        first_env_index: The run-wide index of the first one.
        recovery_policy: Handles their failures. By default, a failure is raised.
        validation_warnings: If given, every step is checked, as by `EnvCheckerWrapper`.
        is_for_training: Whether rewards are those for training, instead of the environment's own.
        is_restorable: Whether to log their episodes, for `BatchedEnv.get_state`.
        thread_count: The threads of an environment that has a thread pool.
        private_generators: The global generators of which each instance gets its own stream.
        seed: Seeds those streams until the first reset.
    """
    recovery_policy = recovery_policy or FailFastPolicy()

    def create_instance(index: int) -> Any:
        env_index = first_env_index + index
        generators = GlobalGeneratorSwap(private_generators, [seed, env_index, 1])
        with generators:
            env = create_env(
                settings, env_count, env_index, validation_warnings, is_for_training, thread_count
            )
        if isinstance(env, VectorEnv):
            return env
        if isinstance(env.action_space, spaces.Dict | spaces.Tuple):
            env = FlatActionWrapper(env)
        if private_generators:
            env = PrivateRngWrapper(env, generators)
        return ActionReplayWrapper(env) if is_restorable else env

    envs = []
    with ExitStack() as cleanup_on_error:
        for index in range(env_count):
            env = create_instance(index)
            if isinstance(env, VectorEnv):
                return VectorEnvAdapter(env, lambda: create_instance(0), settings, recovery_policy)
            envs.append(env)
            cleanup_on_error.callback(close_ignoring_errors, env)
            recovery_policy.send_heartbeat()
        serial_env = SerialEnv(envs, create_instance, settings, recovery_policy)
        cleanup_on_error.pop_all()
    return serial_env
