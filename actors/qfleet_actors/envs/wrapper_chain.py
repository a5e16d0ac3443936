"""Adjusts an environment's wrappers, so that scores and the saved policy do not depend on them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers

from qfleet_actors.envs.base import convert_scalar
from qfleet_core.errors import UsageError

# The entry of `info` with the episode's return before any training-only wrapper.
RAW_RETURN_KEY = "qfleet_raw_return"

_OBSERVATION_NORMALIZERS = (wrappers.NormalizeObservation, vector_wrappers.NormalizeObservation)
_ACTION_CLIPPERS = (wrappers.ClipAction, vector_wrappers.ClipAction)
_REWARD_NORMALIZERS = (
    wrappers.NormalizeReward,
    wrappers.ClipReward,
    vector_wrappers.NormalizeReward,
    vector_wrappers.ClipReward,
)
_REWARD_WRAPPERS = (*_REWARD_NORMALIZERS, gymnasium.RewardWrapper, VectorRewardWrapper)


class RawReturnWrapper(gymnasium.Wrapper):
    """Adds the episode's return so far to each `info`, as `RAW_RETURN_KEY`."""

    _episode_return = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the environment and the return."""
        self._episode_return = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        """Step the environment, and add the reward to the return."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._episode_return += convert_scalar(reward)
        info = info | {RAW_RETURN_KEY: self._episode_return}
        return observation, reward, terminated, truncated, info


class VectorRawReturnWrapper(VectorWrapper):
    """`RawReturnWrapper` for a `VectorEnv`."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """Reset the environments and their returns."""
        self._episode_returns = np.zeros(self.num_envs)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        """Step the environments, and add the rewards to their returns."""
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        returns = self._episode_returns + np.asarray(rewards)
        self._episode_returns = np.where(np.logical_or(terminated, truncated), 0, returns)
        return observations, rewards, terminated, truncated, info | {RAW_RETURN_KEY: returns}


def list_wrapper_chain(env: Any) -> list[Any]:
    """Return the unwrapped environment of `env`, followed by its wrappers, innermost first."""
    chain = [env]
    while isinstance(chain[0], gymnasium.Wrapper | VectorWrapper):
        chain.insert(0, chain[0].env)
    return chain


def link_wrapper_chain(chain: list[Any]) -> Any:
    """Make each wrapper in `chain` wrap the entry before it. Return the outermost."""
    for inner, wrapper in pairwise(chain):
        wrapper.env = inner
    return chain[-1]


def adjust_wrapper_chain(
    env: Any, train_wrappers: Sequence[Callable[[Any], Any]], is_for_training: bool
) -> Any:
    """Return `env` as training or as evaluation needs it.

    `NormalizeReward` and `ClipReward`, and any reward wrapper outside them, apply only to training,
    as `train_wrappers` do. `ClipAction` is removed: it hides the bounds that actions are scaled
    to, and qfleet's actions never leave them.

    Raises:
        UsageError: If a wrapper normalizes observations with running statistics.
    """
    chain = [layer for layer in list_wrapper_chain(env) if not isinstance(layer, _ACTION_CLIPPERS)]
    is_normalizer = [isinstance(layer, _REWARD_NORMALIZERS) for layer in chain]
    first_index = is_normalizer.index(True) if any(is_normalizer) else len(chain)
    inner_layers = chain[:first_index]
    outer_layers = chain[first_index:]
    if not is_for_training:
        outer_layers = [layer for layer in outer_layers if not isinstance(layer, _REWARD_WRAPPERS)]
    elif outer_layers or train_wrappers:
        inner_env = inner_layers[-1]
        is_vector = isinstance(inner_env, VectorEnv)
        inner_layers.append((VectorRawReturnWrapper if is_vector else RawReturnWrapper)(inner_env))
    env = link_wrapper_chain(inner_layers + outer_layers)
    for apply_wrapper in train_wrappers if is_for_training else ():
        env = apply_wrapper(env)
    _check_wrappers(env)
    return env


def _check_wrappers(env: Any) -> None:
    chain = list_wrapper_chain(env)
    # The instances of a `SyncVectorEnv` have wrappers of their own, which qfleet cannot adjust.
    instances = chain[0].envs if isinstance(chain[0], gymnasium.vector.SyncVectorEnv) else []
    instance_chain = list_wrapper_chain(instances[0]) if instances else []
    if any(isinstance(layer, _OBSERVATION_NORMALIZERS) for layer in chain + instance_chain):
        raise UsageError(
            "the environment uses NormalizeObservation, whose statistics would not be saved with "
            "the policy. Remove it, and any wrapper that clips its output: network.normalize, "
            "which is on by default, does the same inside the policy."
        )
    for layer in instance_chain:
        if isinstance(layer, _REWARD_NORMALIZERS):
            raise UsageError(
                f"the instances of the VectorEnv use {type(layer).__name__}, which would change "
                "the scores. Wrap the VectorEnv instead, or use env.train_wrappers."
            )
