"""Environments for the tests of worker processes. They import neither torch nor Ray."""

import os
import random
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs import inject_failure

REWARD_SCALE = 1.0


class MixedEnv(gymnasium.Env):
    """Has several leaves, masks, random episode lengths and, with `raises`, random exceptions."""

    observation_space = spaces.Dict(
        position=spaces.Box(-9, 9, (2,), np.float64), cell=spaces.Discrete(5)
    )
    action_space = spaces.Discrete(3)

    def __init__(self, raises=False):
        self.raises = raises

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_observation()

    def step(self, action):
        assert self.mask[action]
        if self.raises and self.np_random.random() < 0.03:
            raise ArithmeticError("no convergence")
        observation, info = self.draw_observation()
        terminated, truncated = self.np_random.random(2) < 0.1
        return observation, self.draw_reward() + action, terminated, truncated, info

    def draw_reward(self):
        return self.np_random.random()

    def draw_observation(self):
        self.mask = np.arange(3) != self.np_random.integers(3)
        cell = self.np_random.integers(5)
        info = {"action_mask": self.mask, "cell": cell}
        return {"position": self.np_random.uniform(-9, 9, 2), "cell": cell}, info


class GlobalDrawEnv(MixedEnv):
    """Its rewards come from the global generators, and from a draw in its constructor."""

    def __init__(self):
        super().__init__()
        self.offset = np.random.random()

    def draw_reward(self):
        return self.offset + np.random.normal() + random.random()


class WaitingEnv(MixedEnv):
    """Each step sleeps, and its reward is scaled by the module's `REWARD_SCALE`."""

    def __init__(self, seconds=0.002):
        super().__init__()
        self.seconds = seconds

    def draw_reward(self):
        time.sleep(self.seconds)
        return REWARD_SCALE * super().draw_reward()


class ProcessProbeEnv(gymnasium.Env):
    """Observes its step count, its process, a child process, and whether torch or Ray is loaded.

    Action 1 makes it fail as `failure_mode` says.
    """

    observation_space = spaces.Box(0, 1e9, (4,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, failure_mode):
        self.failure_mode = failure_mode
        self.child = subprocess.Popen(["sleep", "300"])

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        if action and self.failure_mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if action:
            inject_failure(self.failure_mode)
        self.step_count += 1
        return self.get_observation(), 1.0, False, False, {}

    def get_observation(self):
        has_heavy_module = not {"torch", "ray"}.isdisjoint(sys.modules)
        return np.float64([self.step_count, os.getpid(), self.child.pid, has_heavy_module])


def create_same_step_env(num_envs):
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    return gymnasium.vector.SyncVectorEnv([MixedEnv] * num_envs, autoreset_mode=mode)


class SlowCartPole(gymnasium.Wrapper):
    """A CartPole of 200 steps, each of which sleeps for `seconds`."""

    def __init__(self, seconds):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=200))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return self.env.step(action)


def create_uneven_cartpole(slot=0):
    """Return a CartPole whose step takes from 2 to 20 ms, by its group of four slots."""
    return SlowCartPole(seconds=0.002 + 0.006 * (slot // 4 % 4))
