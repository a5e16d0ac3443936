"""A batch of separate environment instances, stepped one after another."""

import time
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np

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
from qfleet_core.run_plan import EnvCall
from qfleet_core.settings import EnvSettings

RESTORE_TIMEOUT_SECONDS = 10
# The reward, terminated and truncated of an environment that took no step.
_NO_STEP = (0.0, False, False)


class SerialEnv(BatchedEnv):
    """Steps instances in a loop. It is faster than `SyncVectorEnv`, which merges every `info`.

    Args:
        envs: The instances. `get_state` needs them to be wrapped in `ActionReplayWrapper`.
        create_env: Creates a replacement for the instance with a given index.
        settings: The `env.*` settings.
        recovery_policy: Handles failures.
    """

    def __init__(
        self,
        envs: list[Any],
        create_env: Callable[[int], Any],
        settings: EnvSettings,
        recovery_policy: RecoveryPolicy,
    ) -> None:
        spec = convert_spaces(settings, envs[0].observation_space, envs[0].action_space)
        time_limit = get_time_limit(envs[0], settings.max_episode_steps)
        super().__init__(len(envs), spec, time_limit, recovery_policy)
        self.envs = envs
        self._create_env = create_env
        self._leaves = [
            np.zeros((len(envs), *leaf.shape), leaf.dtype) for leaf in spec.observations
        ]
        first_leaf = spec.observations[0]
        # Such an observation needs neither flattening nor a check for truncated values.
        is_array = first_leaf.path == () and not first_leaf.has_entities
        self._is_float_array = is_array and first_leaf.dtype.startswith("float")
        self._infos: list[Info] = [{}] * len(envs)
        self._needs_reset = [False] * len(envs)
        self._mask_methods = [find_mask_method(env) for env in envs]
        self._masks: list[Any] = [None] * len(envs)
        self._has_scalar_actions = isinstance(envs[0].action_space, gymnasium.spaces.Discrete)
        if settings.life_ends:
            self.lives = np.zeros(len(envs), np.int64)

    def reset(self, seed: int) -> list[np.ndarray]:
        """Reset instance i with `seed + i`."""
        self._seed = seed
        for index, env in enumerate(self.envs):
            try:
                self._store_observation(index, *env.reset(seed=seed + index))
            except ENV_FAILURES as error:
                self._recover_env(index, error, partial(self._rebuild_env, index))
            self.recovery_policy.send_heartbeat()
        self._needs_reset = [False] * self.env_count
        self._detect_action_mask()
        return self._append_action_masks(self._leaves)

    def step(self, actions: np.ndarray) -> StepResult:
        """Step each active instance. One that fails is rebuilt, and the others are unaffected."""
        self._step_count += 1
        send_heartbeat = self.recovery_policy.send_heartbeat
        active_indices = self.active_indices
        # As `action_space.sample()` gives them: NumPy scalars for Discrete, otherwise arrays.
        env_actions: Any = actions
        if actions.ndim == 1 and not self._has_scalar_actions:
            env_actions = [np.asarray(action) for action in actions]
        outcomes = []
        failed = None
        for index, (env, action) in enumerate(zip(self.envs, env_actions, strict=True)):
            outcome: Any = _NO_STEP
            if index in active_indices:
                try:
                    if self._needs_reset[index]:
                        observation, info = env.reset()
                    else:
                        observation, *outcome, info = env.step(action)
                    self._store_observation(index, observation, info)
                except ENV_FAILURES as error:
                    self._recover_env(index, error, partial(self._rebuild_env, index))
                    if failed is None:
                        failed = np.zeros(self.env_count, bool)
                    failed[index] = True
                    outcome = _NO_STEP
                send_heartbeat()
            outcomes.append(outcome)

        rewards, terminations, truncations = zip(*outcomes, strict=True)
        reward = convert_scalars(rewards, np.float64)
        terminated = convert_scalars(terminations, bool)
        truncated = convert_scalars(truncations, bool)
        is_done = terminated | truncated
        self._needs_reset = is_done.tolist()
        if len(active_indices) < self.env_count:  # A skipped instance may have no legal action.
            is_done = is_done | [index not in active_indices for index in range(self.env_count)]
        leaves = self._append_action_masks(self._leaves, is_done)
        return StepResult(leaves, reward, terminated, truncated, failed)

    def get_info(self, index: int) -> Info:
        """Return the `info` of one instance's last step."""
        return self._infos[index]

    def render(self) -> Any:
        """Return the first instance's rendering."""
        return self.envs[0].render()

    def close(self) -> None:
        """Close all instances."""
        for index in range(self.env_count):
            self._close_env(index)

    def get_state(self) -> Any:
        """Return each instance's episode log, observation checksum and pending reset."""
        return [
            (env.get_episode_log(), self._compute_checksum(index), self._needs_reset[index])
            for index, env in enumerate(self.envs)
        ]

    def restore_state(self, state: Any) -> bool:
        """Replay each instance's episode. Return whether all reach the same observation."""
        deadline = time.monotonic() + RESTORE_TIMEOUT_SECONDS
        for index, (episode_log, checksum, needs_reset) in enumerate(state):
            try:
                observation, info = self.envs[index].replay_episode(episode_log, deadline)
                self._store_observation(index, observation, info)
            except ENV_FAILURES:  # The episode diverged, so the same actions may be illegal.
                return False
            if self._compute_checksum(index) != checksum:
                return False
            self._needs_reset[index] = needs_reset
        return True

    def _send_calls(self, calls: Sequence[EnvCall]) -> None:
        for env in self.envs:
            apply_env_calls(env.get_wrapper_attr, calls)
            self.recovery_policy.send_heartbeat()

    def _get_action_mask(self, index: int) -> Any:
        return self._masks[index]

    def _compute_checksum(self, index: int) -> int:
        return zlib.crc32(b"".join(leaf[index].tobytes() for leaf in self._leaves))

    def _close_env(self, index: int) -> None:
        env = self.envs[index]
        self.envs[index] = None
        if env is not None:
            close_ignoring_errors(env)

    def _rebuild_env(self, index: int, seed: int) -> None:
        self._close_env(index)
        env = self.envs[index] = self._create_env(index)
        apply_env_calls(env.get_wrapper_attr, self.env_calls)
        self._mask_methods[index] = find_mask_method(env)
        self._store_observation(index, *env.reset(seed=seed))

    def _store_observation(self, index: int, observation: Any, info: Info) -> None:
        self._infos[index] = info
        if self._is_float_array:
            self._leaves[0][index] = observation
        else:
            values = self.spec.flatten_observation(observation)
            for leaf, batch, value in zip(
                self.spec.observations, self._leaves, values, strict=True
            ):
                if batch.dtype.kind != "f" and type(value) is not int:
                    check_integer_leaf(leaf, value)
                batch[index] = value
        # The mask is read here, so that a failure of `action_masks` is recovered like any other.
        mask_method = self._mask_methods[index]
        self._masks[index] = mask_method() if mask_method else info.get("action_mask")
        if self.lives is not None:
            self.lives[index] = info.get("lives", 0)


def find_mask_method(env: gymnasium.Env) -> Callable[[], Any] | None:
    """Return the `action_masks` method of `env` or of a wrapped environment, if there is one."""
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
