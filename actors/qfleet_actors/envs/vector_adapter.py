"""Adapts a Gymnasium `VectorEnv` to `BatchedEnv`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from qfleet_actors.envs.base import (
    BatchedEnv,
    Info,
    StepResult,
    apply_env_calls,
    check_integer_leaf,
    convert_scalars,
    get_time_limit,
)
from qfleet_actors.envs.recovery import ENV_FAILURES, RecoveryPolicy, close_ignoring_errors
from qfleet_actors.envs.space_conversion import convert_spaces
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import EnvCall
from qfleet_core.settings import EnvSettings

# By module: vector environments whose whole state is these attributes and their generator.
STATE_ATTRIBUTES = {
    "gymnasium.envs.classic_control.cartpole": ("state", "steps", "prev_done"),
}


class VectorEnvAdapter(BatchedEnv):
    """A `VectorEnv`. If it fails, all its environments are rebuilt.

    Args:
        env: The vector environment.
        create_env: Creates a replacement for it.
        settings: The `env.*` settings.
        recovery_policy: Handles failures.

    Raises:
        UsageError: If `env` does not reset automatically.
    """

    def __init__(
        self,
        env: VectorEnv,
        create_env: Callable[[], VectorEnv],
        settings: EnvSettings,
        recovery_policy: RecoveryPolicy,
    ) -> None:
        mode = get_autoreset_mode(env, settings)
        if mode == AutoresetMode.DISABLED:
            env.close()
            raise UsageError(
                f"the VectorEnv has {mode}, and qfleet needs NEXT_STEP or SAME_STEP. "
                "Change its autoreset_mode, or return a single environment."
            )
        spec = convert_spaces(settings, env.single_observation_space, env.single_action_space)
        time_limit = get_time_limit(env, settings.max_episode_steps)
        super().__init__(env.num_envs, spec, time_limit, recovery_policy)
        self.env = env
        self.is_same_step = mode == AutoresetMode.SAME_STEP
        self.has_known_autoreset_mode = mode is not None
        self._batch_with_masks: list[np.ndarray] = []
        self._create_env = create_env
        self._is_open = True
        self._queried_masks: Any = None

    def reset(self, seed: int) -> list[np.ndarray]:
        """Reset the vector environment with `seed`."""
        self._seed = seed
        try:
            self._store_observation(*self.env.reset(seed=seed))
        except ENV_FAILURES as error:
            self._recover_env(0, error, self._rebuild_env)
        self.recovery_policy.send_heartbeat()
        self._detect_action_mask()
        self._batch_with_masks = self._append_action_masks(self._leaves)
        return self._batch_with_masks

    def step(self, actions: np.ndarray) -> StepResult:
        """Step all environments, including those that are not active."""
        self._step_count += 1
        failed = None
        try:
            env_actions = self.spec.action.unflatten_action(actions)
            observation, reward, terminated, truncated, info = self.env.step(env_actions)
            self._store_observation(observation, info)
            reward = convert_scalars(reward, np.float64)
            terminated = convert_scalars(terminated, bool)
            truncated = convert_scalars(truncated, bool)
        except ENV_FAILURES as error:
            self._recover_env(0, error, self._rebuild_env)
            failed = np.ones(self.env_count, bool)
            reward = np.zeros(self.env_count)
            terminated = np.zeros(self.env_count, bool)
            truncated = np.zeros(self.env_count, bool)
        self.recovery_policy.send_heartbeat()
        final_leaves = None
        if self.is_same_step and (truncated & ~terminated).any():
            final_leaves = self._get_final_leaves(truncated & ~terminated)
        is_done = False if self.is_same_step else terminated | truncated
        self._batch_with_masks = self._append_action_masks(self._leaves, is_done)
        return StepResult(
            self._batch_with_masks, reward, terminated, truncated, failed, final_leaves
        )

    def get_info(self, index: int) -> Info:
        """Return one environment's `info` or, if a same-step episode has just ended, its last."""
        info = _select_info(self._info, index)
        if self.is_same_step and isinstance(final_info := self._info.get("final_info"), dict):
            return _select_info(final_info, index) or info
        return info

    def render(self) -> Any:
        """Return the first environment's rendering or, as for Atari, its image observation."""
        if type(self.env).render is VectorEnv.render and self.spec.images:
            return self._leaves[0][0].squeeze()
        return (self.env.render() or [None])[0]

    def close(self) -> None:
        """Close the vector environment."""
        if self._is_open:
            self._is_open = False
            close_ignoring_errors(self.env)

    def get_state(self) -> Any:
        """Return the state of an environment in `STATE_ATTRIBUTES`, otherwise None."""
        attributes = STATE_ATTRIBUTES.get(type(self.env).__module__)
        if not attributes:
            return None
        arrays = {name: getattr(self.env, name).tolist() for name in attributes}
        return arrays, self.env.np_random.bit_generator.state

    def restore_state(self, state: Any) -> bool:
        """Overwrite the environment's attributes and generator."""
        arrays, rng_state = state
        self.env.np_random.bit_generator.state = rng_state
        for name, values in arrays.items():
            getattr(self.env, name)[:] = values
        return True

    def _send_calls(self, calls: Sequence[EnvCall]) -> None:
        apply_env_calls(partial(_find_method, self.env), calls)

    def _get_action_mask(self, index: int) -> Any:
        if self._queried_masks is not None:
            return self._queried_masks[index]
        if "action_mask" not in self._info:
            return None
        return _select_info(self._info, index).get("action_mask")

    def _get_final_leaves(self, is_truncated: np.ndarray) -> list[np.ndarray]:
        """Return the previous batch, with the final observations of truncated episodes.

        Unless it is in the observation, a final observation's mask is that of the previous one.
        """
        final_observations = self._info.get("final_obs", self._info.get("final_observation"))
        if final_observations is None:
            raise UsageError(
                "the VectorEnv resets in the step that truncates an episode, but its info has no "
                "'final_obs', from which that episode's value must be bootstrapped"
            )
        final_leaves = [batch.copy() for batch in self._batch_with_masks]
        for index in is_truncated.nonzero()[0]:
            values = self.spec.flatten_observation(final_observations[index])
            for batch, value in zip(final_leaves, values, strict=False):
                batch[index] = value
            if (mask_index := self.spec.mask_leaf_index) is not None and np.any(values[mask_index]):
                final_leaves[-1][index] = self.spec.action.flatten_mask(values[mask_index])
        return final_leaves

    def _rebuild_env(self, seed: int) -> None:
        self.close()
        self.env = self._create_env()
        self._is_open = True
        self._send_calls(self.env_calls)
        self._store_observation(*self.env.reset(seed=seed))

    def _store_observation(self, observation: Any, info: Info) -> None:
        self._info = info
        self.lives = info.get("lives")
        # Copy them, because torch needs writable, contiguous arrays.
        leaves = self.spec.flatten_observation(observation)
        self._leaves = [np.asarray(leaf).copy() for leaf in leaves]
        for leaf, batch in zip(self.spec.observations, self._leaves, strict=True):
            if not leaf.dtype.startswith("float"):
                check_integer_leaf(leaf, batch)
        # The masks are read here, so that a failure of `action_masks` is recovered like any other.
        may_have_masks = self.spec.has_action_mask or not self._step_count
        if may_have_masks and "action_mask" not in info:
            self._queried_masks = _query_action_masks(self.env)


def get_autoreset_mode(env: VectorEnv, settings: EnvSettings) -> AutoresetMode | None:
    """Return the mode that `env` declares, or else that of `env.autoreset`, if either has one."""
    if "autoreset_mode" in env.metadata:
        return AutoresetMode(env.metadata["autoreset_mode"])
    modes = {"next-step": AutoresetMode.NEXT_STEP, "same-step": AutoresetMode.SAME_STEP}
    return modes[settings.autoreset] if settings.autoreset else None


def _find_method(env: Any, name: str) -> Callable:
    """Return the method `name` of `env`, of one that it wraps, or of all its sub-environments."""
    while isinstance(env, VectorWrapper) and not hasattr(env, name):
        env = env.env
    if hasattr(env, "call") and not hasattr(env, name):
        return partial(env.call, name)
    return getattr(env, name)


def _select_info(vector_info: Info, index: int) -> Info:
    """Return one environment's entries of a vector `info`, in which `_key` marks who has `key`."""
    return {
        key: values[index]
        for key, values in vector_info.items()
        if isinstance(values, np.ndarray) and not key.startswith("_")
        if f"_{key}" not in vector_info or vector_info[f"_{key}"][index]
    }


def _query_action_masks(env: Any) -> Any:
    """Return the `action_masks()` of `env` or of its sub-environments, or None without them."""
    if hasattr(env, "action_masks"):
        return env.action_masks()
    unwrapped = env.unwrapped
    if hasattr(unwrapped, "action_masks"):
        return unwrapped.action_masks()
    if hasattr(unwrapped, "call") and unwrapped.call("has_wrapper_attr", "action_masks")[0]:
        return unwrapped.call("action_masks")
    return None
