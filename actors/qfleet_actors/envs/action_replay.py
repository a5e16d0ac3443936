"""Restores an environment's state by replaying the actions of its current episode."""

import time
from typing import Any

import gymnasium
import numpy as np

from qfleet_actors.envs.private_rng import PrivateRngWrapper

MAX_LOGGED_ACTIONS = 100_000


class ActionReplayWrapper(gymnasium.Wrapper):
    """Logs the random state with which the current episode began, and its actions."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Start a new log, and reset the environment."""
        bit_generator = getattr(self.env.np_random, "bit_generator", None)
        self._initial_seed = seed
        self._initial_rng_state = bit_generator and bit_generator.state
        has_private_rng = isinstance(self.env, PrivateRngWrapper)
        self._episode_seed = self.get_wrapper_attr("episode_seed") if has_private_rng else None
        self._actions: list[Any] = []
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        """Log `action`, and step the environment."""
        if len(self._actions) < MAX_LOGGED_ACTIONS:
            self._actions.append(action.tolist())
        return self.env.step(action)

    def get_episode_log(self) -> dict[str, Any]:
        """Return the log in its stored form."""
        return {
            "seed": self._initial_seed,
            "random": self._initial_rng_state,
            "actions": self._actions,
        } | ({"globals": self._episode_seed} if self._episode_seed else {})

    def replay_episode(self, log: dict[str, Any], deadline: float) -> tuple[Any, dict[str, Any]]:
        """Replay `log`, and return the last observation and info. The caller must verify them.

        Raises:
            TimeoutError: If `time.monotonic()` passes `deadline`.
        """
        if log["random"]:
            self.env.np_random.bit_generator.state = log["random"]
        if log.get("globals") and isinstance(self.env, PrivateRngWrapper):
            self.env.episode_seed = log["globals"]
        observation, info = self.reset(seed=log["seed"])
        for action in log["actions"]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"replaying {len(log['actions']):,} actions takes too long")
            array = np.array(action, self.action_space.dtype)
            is_scalar = isinstance(self.action_space, gymnasium.spaces.Discrete)
            observation, *_, info = self.step(array[()] if is_scalar else array)
        return observation, info
