"""Environments whose behavior a test controls exactly."""

import copy
import os
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class ScriptedEnv(gymnasium.Env):
    """Returns `rewards` in order, then ends. The observation is the episode's step count."""

    observation_space = Box(0, 1e6, (1,))
    action_space = Discrete(2)

    def __init__(self, rewards=(1, 1, 1), terminated=True, truncated=False):
        self.rewards = rewards
        self.final_flags = (terminated, truncated)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        flags = self.final_flags if self.step_count == len(self.rewards) else (False, False)
        reward = self.rewards[(self.step_count - 1) % len(self.rewards)]
        return self.get_observation(), reward, *flags, {}

    def get_observation(self):
        return np.float32([self.step_count])


class ConstantEnv(gymnasium.Env):
    """Has any spaces, never ends, and has reward 1. It returns `observation`, or a random one."""

    def __init__(self, observation_space=None, action_space=None, observation=None, step_seconds=0):
        self.observation_space = observation_space or Discrete(1)
        self.action_space = action_space or Discrete(2)
        self.observation = observation
        self.step_seconds = step_seconds
        self.received_actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.get_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received_actions.append(np.copy(action))
        if self.step_seconds:
            time.sleep(self.step_seconds)
        return self.get_observation(), 1.0, False, False, {}

    def get_observation(self):
        return self.observation_space.sample() if self.observation is None else self.observation


class BanditEnv(ConstantEnv):
    """Has one step, whose reward is the sum of the action."""

    def step(self, action):
        return super().step(action)[0], float(np.sum(action)), True, False, {}


class NonFiniteEnv(ScriptedEnv):
    """Returns a NaN "reward" or an infinite "observation", as `field` says, at step `at_step`."""

    def __init__(self, field, at_step=7):
        super().__init__(terminated=False)
        self.field = field
        self.at_step = at_step

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.step_count == self.at_step and self.field == "reward":
            reward = np.nan
        elif self.step_count == self.at_step:
            observation[:] = np.inf
        return observation, reward, *rest


def create_noise_env(shape=(84, 84)):
    """Return an environment whose observations are random images."""
    return ConstantEnv(Box(0, 255, shape, np.uint8))


def create_sequence_factory(*envs):
    """Return a factory that returns a copy of one of `envs` for each slot, in order."""
    return lambda slot: copy.deepcopy(envs[slot % len(envs)])


def inject_failure(failure_mode):
    """Exit the process ("exit"), block ("hang"), or raise (any other mode)."""
    if failure_mode == "exit":
        os._exit(3)
    if failure_mode == "hang":
        time.sleep(3600)
    raise ConnectionError("injected failure")


class FailingEnv(gymnasium.Wrapper):
    """A CartPole that calls `inject_failure` once in every `period` steps of its lifetime."""

    def __init__(self, failure_mode, period=1500):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.failure_mode = failure_mode
        self.period = period
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count % self.period == 0:
            inject_failure(self.failure_mode)
        return self.env.step(action)


class SubprocessEnv(ConstantEnv):
    """Starts a subprocess and a fork, and never ends them.

    It creates a file in `directory` that is named after their ids, and `close` appends "closed" to
    it. A file named `step_seconds` beside `directory` sets the duration of a step.
    """

    def __init__(self, directory):
        super().__init__()
        self.subprocess = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        fork_pid = os.fork()
        if not fork_pid:
            time.sleep(3600)
            os._exit(0)
        self.log_path = Path(directory, f"{self.subprocess.pid}-{fork_pid}")
        self.log_path.write_text("")

    def step(self, action):
        setting_path = self.log_path.parent.with_name("step_seconds")
        if setting_path.exists():
            self.step_seconds = float(setting_path.read_text() or 0)
        return super().step(action)

    def close(self):
        with self.log_path.open("a") as log:
            log.write("closed")
