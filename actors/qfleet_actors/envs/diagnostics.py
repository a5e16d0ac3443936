"""Finds, by replaying episodes, environment faults that would otherwise give wrong results."""

import itertools
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np

from qfleet_actors.envs.base import BatchedEnv, StepResult
from qfleet_actors.envs.serial import SerialEnv
from qfleet_actors.envs.wrapper_chain import link_wrapper_chain, list_wrapper_chain
from qfleet_core.errors import UsageError
from qfleet_core.utils.global_rng import get_global_rng_state, set_global_rng_state

ENV_SEED = 0
OTHER_ENV_SEED = 1
# It differs from the environments' seeds, or random actions could repeat their random draws.
ACTION_SEED = 2**31 + 1
OTHER_ACTION_SEED = 2**31 + 2
# The episode ends after which autoreset detection stops, if it has not run out of steps.
MIN_ENDED_EPISODES = 12


class Trace(NamedTuple):
    """Checksums of a sequence of steps.

    Attributes:
        observations: Of the observations and episode ends that training would receive.
        rewards: Of the rewards that training would receive.
        unwrapped: Of what the unwrapped environment returned, or 0 if that is not recorded.
    """

    observations: int
    rewards: int
    unwrapped: int


class ChecksumWrapper(gymnasium.Wrapper):
    """Accumulates a `checksum` of the observations and rewards that pass through it."""

    checksum = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the environment."""
        result = self.env.reset(seed=seed, options=options)
        self._add_values(result[0])
        return result

    def step(self, action: Any) -> Any:
        """Step the environment."""
        result = self.env.step(action)
        self._add_values(result[:2])
        return result

    def _add_values(self, values: Any) -> None:
        with suppress(Exception):  # A wrapper may remove a part that cannot be pickled.
            self.checksum = zlib.crc32(pickle.dumps(values), self.checksum)


class RandomStepper:
    """Resets `envs` with `seed`, and steps them with random legal actions from `action_seed`."""

    def __init__(self, envs: BatchedEnv, seed: int, action_seed: int = ACTION_SEED) -> None:
        self.envs = envs
        self.leaves = envs.reset(seed)
        self._rng = np.random.default_rng(action_seed)

    def sample_actions(self) -> np.ndarray:
        """Return the next random actions."""
        spec = self.envs.spec
        masks = self.leaves[-1] if spec.has_action_mask else None
        return spec.action.sample_actions(self.envs.env_count, self._rng, masks)

    def step(self, actions: np.ndarray | None = None) -> StepResult:
        """Take `actions`, or else random ones."""
        result = self.envs.step(self.sample_actions() if actions is None else actions)
        self.leaves = result.leaves
        return result


class TraceRecorder:
    """Records repeatable traces of `envs`. Each starts from `global_rng_state`, if any."""

    def __init__(self, envs: BatchedEnv, global_rng_state: list[Any] | None) -> None:
        self.envs = envs
        self.custom_wrapper_names: list[str] = []
        self.global_rng_state = global_rng_state
        self._tap: ChecksumWrapper | None = None
        if isinstance(envs, SerialEnv):
            unwrapped, *layers = list_wrapper_chain(envs.envs[0])
            self.custom_wrapper_names = [
                type(layer).__name__ for layer in layers if _is_custom_wrapper(layer)
            ]
            if self.custom_wrapper_names:
                self._tap = ChecksumWrapper(unwrapped)
                link_wrapper_chain([unwrapped, self._tap, *layers])

    def record_trace(
        self,
        seed: int,
        should_step: Callable[[], bool],
        change_actions: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> Trace:
        """Reset with `seed` and step, with the same actions every time.

        Args:
            seed: The environment's seed.
            should_step: Called before each step. The trace ends when it returns False.
            change_actions: Maps the actions, and whether each episode has just ended, to others.
        """
        set_global_rng_state(self.global_rng_state)
        if self._tap:
            self._tap.checksum = 0
        stepper = RandomStepper(self.envs, seed)
        observations = _update_checksum(0, stepper.leaves)
        rewards = 0
        is_done = np.zeros(self.envs.env_count, bool)
        while should_step():
            actions = stepper.sample_actions()
            result = stepper.step(change_actions(actions, is_done) if change_actions else actions)
            is_done = result.terminated | result.truncated
            observations = _update_checksum(observations, [*result.leaves, is_done])
            rewards = _update_checksum(rewards, [result.reward])
        return Trace(observations, rewards, self._tap.checksum if self._tap else 0)


def _is_custom_wrapper(layer: Any) -> bool:
    package = type(layer).__module__.partition(".")[0]
    # These two call a user's function, which may have state.
    takes_function = type(layer).__name__ in ("TransformObservation", "TransformReward")
    return takes_function or package not in ("gymnasium", "qfleet_actors")


def _update_checksum(checksum: int, arrays: list[np.ndarray]) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in arrays), checksum)


def limit_steps(step_count: int) -> Callable[[], bool]:
    """Return a `should_step` function that is true `step_count` times."""
    calls = itertools.count()
    return lambda: next(calls) < step_count


def create_wrapper_state_error(recorder: TraceRecorder, first: Trace, second: Trace) -> UsageError:
    """Return the error for traces that differ only because a wrapper has accumulated state."""
    names = " or ".join(recorder.custom_wrapper_names)
    if first.observations != second.observations:
        return UsageError(
            f"the wrapper {names} changes observations with state from earlier episodes, which "
            "would not be saved with the policy. Remove it: network.normalize, which is on by "
            "default, normalizes inside the policy. Put observation noise in env.train_wrappers."
        )
    return UsageError(
        f"the wrapper {names} changes rewards with state from earlier episodes, so scores would "
        "not be in the environment's units. Move it to env.train_wrappers."
    )


def is_affected_by_other_instance(
    recorder: TraceRecorder, other_envs: BatchedEnv, expected: Trace, step_count: int
) -> bool:
    """Return whether a repeatable trace changes when `other_envs` are stepped in between."""
    other_stepper = None
    should_step = limit_steps(step_count)

    def step_other_instance() -> bool:
        nonlocal other_stepper
        # Sharing the global generators is harmless.
        rng_state = recorder.global_rng_state and get_global_rng_state()
        other_stepper = other_stepper or RandomStepper(
            other_envs, OTHER_ENV_SEED, OTHER_ACTION_SEED
        )
        other_stepper.step()
        set_global_rng_state(rng_state)
        return should_step()

    return recorder.record_trace(ENV_SEED, step_other_instance) != expected


def detect_autoreset_mode(
    recorder: TraceRecorder, max_step_count: int
) -> Literal["next-step", "same-step"]:
    """Return the autoreset mode of a `VectorEnv` that declares none.

    Under next-step autoreset, the step after an episode's end has no reward and ignores its action.

    Raises:
        UsageError: If no episode ends, or the environment is not repeatable enough to tell.
    """
    envs = recorder.envs
    stepper = RandomStepper(envs, ENV_SEED)
    was_done = np.zeros(envs.env_count, bool)
    ended_count = 0
    step_count = 0
    while step_count < max_step_count and ended_count < MIN_ENDED_EPISODES:
        result = stepper.step()
        step_count += 1
        is_done = result.terminated | result.truncated
        has_final_observation = not {"final_obs", "final_observation"}.isdisjoint(envs.get_info(0))
        if has_final_observation or (was_done & (is_done | (result.reward != 0))).any():
            return "same-step"
        ended_count += int(was_done.sum())
        was_done = is_done

    other_rng = np.random.default_rng(OTHER_ACTION_SEED)

    def change_first_actions(actions: np.ndarray, is_done: np.ndarray) -> np.ndarray:
        actions[is_done] = envs.spec.action.sample_actions(len(actions), other_rng)[is_done]
        return actions

    if ended_count and not envs.spec.has_action_mask:
        expected = recorder.record_trace(ENV_SEED, limit_steps(step_count))
        if recorder.record_trace(ENV_SEED, limit_steps(step_count)) == expected:
            changed = recorder.record_trace(ENV_SEED, limit_steps(step_count), change_first_actions)
            return "next-step" if changed == expected else "same-step"
    raise UsageError(
        "the VectorEnv does not declare its autoreset mode, and it could not be detected. Set "
        "metadata['autoreset_mode'] in it, or set env.autoreset to next-step or same-step."
    )
