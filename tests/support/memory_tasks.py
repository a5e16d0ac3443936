"""Environments that a policy without memory cannot solve."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation


def create_cartpole_without_velocities():
    """Return CartPole with only the cart's position and the pole's angle."""
    env = gymnasium.make("CartPole-v1")
    space = env.observation_space
    return TransformObservation(env, lambda x: x[::2], Box(space.low[::2], space.high[::2]))


class DelayedRecall(gymnasium.Env):
    """Shows 1 or 2, and then 0 for `delay` steps. The last action earns 1 if it names the cue."""

    observation_space = Discrete(3)
    action_space = Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.time = 0
        return self.cue + 1, {}

    def step(self, action):
        self.time += 1
        is_last = self.time > self.delay
        reward = np.float32(is_last and action == self.cue)
        return 0, reward, is_last, False, {}
