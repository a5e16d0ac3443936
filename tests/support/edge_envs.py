"""Small environments with known optima, each with one property that can give a wrong result."""

import argparse
import os
import random
import socket
import subprocess
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODE_LENGTH = 10


class SignEnv(gymnasium.Env):
    """Action 1 earns 1 on a positive observation, and action 0 otherwise. The optimum is 10."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, is_reward_constant=False, **unused_kwargs):
        self.is_reward_constant = is_reward_constant

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_observation(), {}

    def step(self, action):
        reward = self.compute_reward(action)
        self.step_count += 1
        return self.draw_observation(), reward, self.step_count == EPISODE_LENGTH, False, {}

    def draw_observation(self):
        self.value = self.draw_value()
        return self.encode_value(self.value)

    def draw_value(self):
        return self.np_random.uniform(-1, 1)

    def encode_value(self, value):
        return np.float32([value])

    def compute_reward(self, action):
        return float(self.is_reward_constant or action == (self.value > 0))


class OwnGeneratorEnv(SignEnv):
    """Every instance draws the same values, whatever its seed. The reward is the value."""

    def __init__(self):
        self.generator = np.random.default_rng(3)

    def draw_value(self):
        return self.generator.uniform(-1, 1)

    def compute_reward(self, action):
        return self.value


class GlobalGeneratorEnv(SignEnv):
    def draw_value(self):
        return np.random.uniform(-1, 1)

    def compute_reward(self, action):
        return random.random()


class PureNoiseEnv(SignEnv):
    """Every policy's return has mean 0 and standard deviation √10."""

    def compute_reward(self, action):
        return self.np_random.normal()


class BonusEnv(SignEnv):
    """Each step earns `compute_bonus(bonus)`, whatever the action."""

    def __init__(self, bonus=0.0, compute_bonus=float, **unused_kwargs):
        self.reward = compute_bonus(bonus)

    def compute_reward(self, action):
        return self.reward


class SlowEnv(SignEnv):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


class SometimesFailingEnv(SignEnv):
    """A quarter of the episodes with seeds above 1000 raise at their last step."""

    def reset(self, *, seed=None, options=None):
        self.may_fail = getattr(self, "may_fail", False) or (seed or 0) > 1000
        return super().reset(seed=seed)

    def compute_reward(self, action):
        if self.may_fail and self.step_count == EPISODE_LENGTH - 1 and self.value > 0.5:
            raise ArithmeticError("no convergence")
        return 1.0


class AuthenticatedEnv(SignEnv):
    """It quotes a wrong token in its error, as many clients do."""

    def __init__(self, access_token, url=""):
        super().__init__()
        if not access_token.startswith("valid"):
            raise PermissionError(f"{access_token} was rejected by {url}")


class TimestampEnv(SignEnv):
    """The sign is that of a difference which float32 cannot represent."""

    observation_space = spaces.Box(0, 1e13, (1,), np.int64)

    def encode_value(self, value):
        return np.int64([1_700_000_000_000 + round(1000 * value)])


class TableEnv(SignEnv):
    """The sign is in a small column of a table that has an image's shape."""

    observation_space = spaces.Box(0, np.tile(np.float32([200, 0.01]), (6, 6, 1)))

    def encode_value(self, value):
        table = np.zeros((6, 6, 2), np.float32)
        table[3, 3] = 100, 0.005 * (1 + value)
        return table


class TruncatedDtypeEnv(SignEnv):
    observation_space = spaces.Box(-1, 1, (1,), np.int16)


class ParityEnv(SignEnv):
    """Only the two joint actions that differ earn 1, and which of them does follows the sign."""

    action_space = spaces.MultiBinary(2)

    def compute_reward(self, action):
        if action[0] == action[1]:
            return 0.4 if action[0] else 0.0
        return 1.0 if action[0] == (self.value > 0) else -5.0


class MaskedObservationEnv(SignEnv):
    """The masked action would earn 100, and the legal one earns 1."""

    observation_space = spaces.Dict(
        value=SignEnv.observation_space, action_mask=spaces.MultiBinary(2)
    )

    def encode_value(self, value):
        return {"value": np.float32([value]), "action_mask": np.int8([value > 0, value <= 0])}

    def compute_reward(self, action):
        return 100.0 if action == (self.value > 0) else 1.0


class SharedStateEnv(SignEnv):
    step_count_by_process: ClassVar = [0]

    def reset(self, *, seed=None, options=None):
        self.step_count_by_process[0] = 0
        return super().reset(seed=seed)

    def compute_reward(self, action):
        self.step_count_by_process[0] += 1
        return float(self.step_count_by_process[0])


class ProcessStateEnv(SignEnv):
    """It needs a plain loop's process state, and changes process-wide settings."""

    def __init__(self, directory):
        import torch

        super().__init__()
        argparse.ArgumentParser().parse_args()
        os.chdir(directory)
        torch.set_default_dtype(torch.float64)
        np.seterr(all="raise")

    def compute_reward(self, action):
        import torch

        assert isinstance(action, np.int64)
        assert float.fromhex("0x1p-1060") * (1 + self.step_count) > 0  # It is denormal.
        parameter = torch.ones(1, requires_grad=True)
        (parameter * super().compute_reward(action)).sum().backward()
        return parameter.grad


class PortEnv(SlowEnv):
    def __init__(self, first_port, slot):
        super().__init__()
        self.server = socket.create_server(("127.0.0.1", first_port + slot))

    def close(self):
        self.server.close()


class SubprocessEnv(SignEnv):
    """Each instance leaves a process running, and appends its id to `pid_file`."""

    def __init__(self, pid_file):
        super().__init__()
        self.process = subprocess.Popen(
            ["sleep", "300"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        with open(pid_file, "a") as file:  # noqa: PTH123
            print(self.process.pid, file=file)


class RunningMeanWrapper(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.1 * (observation - self.mean)
        return np.clip(observation - self.mean, -1, 1)


class ShapingWrapper(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 1000 * reward + 7


class CountdownVectorEnv(gymnasium.vector.VectorEnv):
    """Three steps earn 50, 1 and 1, and observe the step. It declares no autoreset mode."""

    single_observation_space = spaces.Box(0, 3, (1,), np.float32)
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, is_same_step=True):
        self.num_envs = num_envs
        self.is_same_step = is_same_step
        self.metadata = {}

    def reset(self, *, seed=None, options=None):
        self.times = np.zeros(self.num_envs, int)
        return np.float32(self.times[:, None]), {}

    def step(self, actions):
        rewards = np.float64([50, 1, 1, 0])[self.times]
        self.times = (self.times + 1) % 4
        terminated = self.times == 3
        if self.is_same_step:
            self.times[terminated] = 0
        return np.float32(self.times[:, None]), rewards, terminated, np.zeros_like(terminated), {}


class FixedPortEnv(SignEnv):
    """Every instance in a run binds the same address."""

    def __init__(self):
        super().__init__()
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind("\0qfleet-tests-fixed-address")

    def close(self):
        self.server.close()
