"""Builds Stable-Baselines3 and SBX models, which share one interface."""

import importlib
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

PACKAGES = {"sb3": "stable_baselines3", "sbx": "sbx", "sb3-contrib": "sb3_contrib"}
MINATAR_MAX_EPISODE_STEPS = 10_000

# These options replace SB3's own, so PPO's epsilon is restated.
SB3_FUSED_ADAM_OPTIONS = {
    "dqn": {"fused": True},
    "sac": {"fused": True},
    "ppo": {"fused": True, "eps": 1e-5},
    "recurrent-ppo": {"fused": True, "eps": 1e-5},
}


def build_model(
    library: str,
    algorithm: str,
    env_id: str,
    seed: int,
    n_envs: int = 1,
    net_arch: list[int] | None = None,
    **settings: Any,
) -> BaseAlgorithm:
    """Create a model on the CPU, with the speed options that do not change its results.

    Args:
        library: `sb3`, `sb3-contrib` or `sbx`.
        algorithm: `dqn`, `ppo`, `recurrent-ppo` or `sac`.
        env_id: A Gymnasium id.
        seed: Seeds the model and its environments.
        n_envs: The number of environments.
        net_arch: The hidden sizes. Default: the library's.
        **settings: Other arguments of the model's constructor.
    """
    # Imported on demand, so that SB3's start-up time does not include JAX.
    package = importlib.import_module(PACKAGES[library])
    policy_kwargs: dict[str, Any] = {} if net_arch is None else {"net_arch": net_arch}
    if library != "sbx":
        torch.set_flush_denormal(True)  # Adam's moments decay into slow denormal numbers.
        torch.distributions.Distribution.set_default_validate_args(False)
        policy_kwargs["optimizer_kwargs"] = dict(SB3_FUSED_ADAM_OPTIONS[algorithm])
    elif algorithm == "dqn" and net_arch is not None and net_arch != net_arch[:1] * 2:
        # SBX would silently build that shape instead of `net_arch`.
        raise ValueError(f"SBX's DQN needs two hidden layers of one size, not net_arch={net_arch}")
    policy_kwargs |= settings.pop("policy_kwargs", {})
    if env_id.startswith("ALE/"):
        importlib.import_module("ale_py")
        policy = "CnnPolicy"
        envs = VecFrameStack(make_atari_env(env_id, n_envs, seed, env_kwargs={"frameskip": 1}), 4)
    else:
        policy = "MlpPolicy"
        envs = make_vec_env(lambda: create_env(env_id), n_envs, seed)
    if algorithm == "recurrent-ppo":  # The Zoo normalizes its observations and rewards.
        policy_kwargs["activation_fn"] = torch.nn.ReLU
        return package.RecurrentPPO(
            "MlpLstmPolicy",
            VecNormalize(envs, gamma=settings["gamma"]),
            policy_kwargs=policy_kwargs,
            seed=seed,
            device="cpu",
            **settings,
        )
    model_class = getattr(package, algorithm.upper())
    return model_class(
        policy, envs, policy_kwargs=policy_kwargs, seed=seed, device="cpu", **settings
    )


def create_env(env_id: str) -> gym.Env:
    """Create an environment. Dicts and MinAtar's grids are flattened, as default networks do."""
    if env_id == "CartPoleNoVel-v1":
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(env, lambda x: x * np.float32([1, 0, 1, 0]), None)
    is_minatar = env_id.startswith("MinAtar/")
    if is_minatar and env_id not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    env = gym.make(env_id, max_episode_steps=MINATAR_MAX_EPISODE_STEPS if is_minatar else None)
    if len(env.observation_space.shape or ()) == 1:
        return env
    flat_env = gym.wrappers.FlattenObservation(env)
    space = gym.spaces.Box(-np.inf, np.inf, flat_env.observation_space.shape)
    return gym.wrappers.TransformObservation(flat_env, np.float32, space)
