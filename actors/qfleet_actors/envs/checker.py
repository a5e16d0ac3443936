"""Validates what an environment returns. Training itself runs without these checks."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet_actors.envs.base import convert_scalar
from qfleet_core.errors import UsageError

# A change of this size is lost in float32 only beyond 100,000, as in a timestamp.
MIN_SIGNIFICANT_CHANGE = 0.01


class ApiCheckerWrapper(gymnasium.Wrapper):
    """Raises `UsageError` unless `reset` and `step` return what Gymnasium's API specifies."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the environment, and check the form of the result."""
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError("reset() must return (observation, info), as in Gymnasium")
        return result

    def step(self, action: Any) -> Any:
        """Step the environment, and check the form of the result."""
        result: Any = self.env.step(action)
        if len(result) != 5:
            raise UsageError(
                f"step() returns {len(result)} values. The old Gym had four; Gymnasium needs five: "
                "(observation, reward, terminated, truncated, info)"
            )
        if not isinstance(result[4], dict):
            raise UsageError(f"the info that step() returns must be a dict, not {result[4]!r}")
        return result


class EnvCheckerWrapper(ApiCheckerWrapper):
    """Also checks the values that training would receive. It goes outside all other wrappers.

    Args:
        env: The environment to check.
        validation_warnings: Receives, by leaf name, a message for each observation leaf that is
            outside its `Box`. Training can work despite that.

    Attributes:
        timer: Surrounds each step of `env`, without the checks of its values.
    """

    def __init__(self, env: gymnasium.Env, validation_warnings: dict[str, str]) -> None:
        super().__init__(env)
        self.timer: AbstractContextManager = nullcontext()
        self._warnings = validation_warnings
        self._step_count = 0
        self._first_values: dict[str, np.ndarray] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the environment, and check the result."""
        result = super().reset(seed=seed, options=options)
        self._check_observation(self.observation_space, result[0], "observation")
        return result

    def step(self, action: Any) -> Any:
        """Step the environment, and check the result."""
        with self.timer:
            result = super().step(action)
        self._step_count += 1
        observation, reward, terminated, truncated, _ = result
        scalars = {"the reward": reward, "terminated": terminated, "truncated": truncated}
        for name, value in scalars.items():
            self._check_scalar(value, name)
        self._check_observation(self.observation_space, observation, "observation")
        return result

    def _check_scalar(self, value: Any, name: str) -> None:
        location = f"at step {self._step_count}"
        try:
            number = convert_scalar(value)
        except ValueError, TypeError, RuntimeError:
            raise UsageError(
                f"{name} is {value!r} {location}, of type {type(value).__name__}: "
                "it must be one number"
            ) from None
        if not math.isfinite(number):
            raise UsageError(f"{name} is {number} {location}")

    def _check_narrowing(self, space: spaces.Box, value: np.ndarray, name: str) -> None:
        """Raise if the space's dtype rounds away a change of an element that is not noise."""
        first_value = self._first_values.setdefault(name, value.copy())
        change = np.abs(value - first_value)
        rounding_step = np.spacing(np.abs(value).astype(space.dtype))
        is_lost = (change > MIN_SIGNIFICANT_CHANGE) & (change < rounding_step)
        if is_lost.any():
            raise UsageError(
                f"{name} has a {value.dtype} value that changed by {change[is_lost][0]:g} near "
                f"{value[is_lost][0]:g}, which its space's dtype, {space.dtype}, cannot represent. "
                f"Declare the space with dtype {value.dtype}."
            )

    def _check_observation(self, space: Any, value: Any, name: str) -> None:
        location = f"at step {self._step_count}"
        if isinstance(space, spaces.Dict | spaces.Tuple):
            is_dict = isinstance(space, spaces.Dict)
            subspaces: Any = space.spaces
            for key, subspace in subspaces.items() if is_dict else enumerate(subspaces):
                try:
                    item = value[key]
                except LookupError, TypeError:
                    raise UsageError(f"{name}[{key!r}] is missing {location}") from None
                self._check_observation(subspace, item, f"{name}[{key!r}]")
            return
        if isinstance(space, spaces.Sequence):
            for entity in value:
                self._check_observation(space.feature_space, entity, f"an entity of {name}")
            return
        value = np.asarray(value)
        if value.shape != space.shape:
            raise UsageError(f"{name} has shape {value.shape} {location}, but its space is {space}")
        if not np.isfinite(value).all():
            raise UsageError(f"{name} contains NaN or infinity {location}")
        if isinstance(space, spaces.Box):
            is_entity = name.startswith("an entity")  # It has no earlier value to compare with.
            if not is_entity and value.dtype == np.float64 and space.dtype == np.float32:
                self._check_narrowing(space, np.atleast_1d(value), name)
            if name not in self._warnings and ((value < space.low) | (value > space.high)).any():
                self._warnings[name] = f"{name} is outside its space, {space}, {location}: {value}"
        elif not space.contains(value.astype(space.dtype)):
            raise UsageError(f"{name} is outside its space, {space}, {location}: {value}")
