"""Small environments whose exact values or optimal policies are known."""

from abc import ABC, abstractmethod

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

CHANGE_STEP = 50_000
LARGE_REWARD = 100


class Chain(gymnasium.Env):
    """Action 1 moves right and action 0 left. Leaving the last state gives `reward` and ends."""

    def __init__(self, length=6, reward=1):
        self.length = length
        self.reward = reward
        self.observation_space = Discrete(length)
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        if action == 1 and self.position == self.length - 1:
            return 0, self.reward, True, False, {}
        self.position = self.position + 1 if action == 1 else max(self.position - 1, 0)
        return self.position, 0.0, False, False, {}

    def compute_values(self, gamma):
        """Return the optimal value of each state."""
        return self.reward * gamma ** np.arange(self.length - 1, -1, -1)


class GrowingChain(Chain):
    """The reward grows from 1 to `LARGE_REWARD` at `CHANGE_STEP`.

    Args:
        step_counter: An `itertools.count()` that all instances share.
    """

    def __init__(self, step_counter):
        super().__init__()
        self.step_counter = step_counter

    def step(self, action):
        self.reward = LARGE_REWARD if next(self.step_counter) >= CHANGE_STEP else 1
        return super().step(action)

    def compute_values(self, gamma):
        return Chain(reward=LARGE_REWARD).compute_values(gamma)


class TwoChains(GrowingChain):
    """From `CHANGE_STEP`, every other episode is on a second chain with `LARGE_REWARD`.

    The reward of the first chain remains 1.
    """

    def __init__(self, step_counter):
        super().__init__(step_counter)
        self.observation_space = Discrete(2 * self.length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Alternate by seed, so that every evaluation runs both chains equally often.
        self.episode_index = self.episode_index + 1 if seed is None else seed
        is_second_chain = next(self.step_counter) >= CHANGE_STEP and self.episode_index % 2 == 1
        self.reward = LARGE_REWARD if is_second_chain else 1
        self.first_state = self.length if is_second_chain else 0
        return self.first_state, {}

    def step(self, action):
        next(self.step_counter)
        position, reward, terminated, truncated, info = Chain.step(self, action)
        return self.first_state + position, reward, terminated, truncated, info

    def compute_values(self, gamma):
        return np.concatenate([Chain().compute_values(gamma), super().compute_values(gamma)])


class Endless(gymnasium.Env):
    """One state that gives `reward` on every step and never terminates."""

    observation_space = Discrete(1)
    action_space = Discrete(2)

    def __init__(self, reward=1):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward, False, False, {}

    def compute_values(self, gamma):
        return np.array([self.reward / (1 - gamma)])


class Task(gymnasium.Env, ABC):
    """An environment with episodes of at most `horizon` steps and a known optimal policy."""

    horizon: int

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.reset_state()
        return self.get_observation(), self.get_info()

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"action {action!r} is outside {self.action_space}")
        reward, terminated = self.apply_action(action)
        self.step_count += 1
        truncated = self.step_count >= self.horizon
        return self.get_observation(), float(reward), terminated, truncated, self.get_info()

    @abstractmethod
    def reset_state(self):
        """Sample an initial state from `np_random`."""

    @abstractmethod
    def get_observation(self):
        """Return the observation of the current state."""

    @abstractmethod
    def apply_action(self, action):
        """Change the state, and return the reward and whether the episode terminated."""

    @abstractmethod
    def get_optimal_action(self):
        """Return an optimal action in the current state."""

    def get_info(self):
        return {}

    def sample_action(self):
        """Return a uniformly random legal action."""
        return self.action_space.sample()


class ColorMaze(Task):
    """Move the green square to the red one, in a noisy 10×10 image. Each step has reward -1."""

    MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])

    horizon = 20
    observation_space = Box(0, 255, (10, 10, 3), np.uint8)
    action_space = Discrete(4)

    def reset_state(self):
        cells = self.np_random.choice(25, 2, replace=False)
        self.agent, self.goal = np.stack(np.divmod(cells, 5), axis=1)
        self.background = self.np_random.integers(40, size=(10, 10, 3), dtype=np.uint8)

    def get_observation(self):
        image = self.background.copy()
        for channel, (row, column) in enumerate((self.goal, self.agent)):
            image[2 * row : 2 * row + 2, 2 * column : 2 * column + 2, channel] = 220
        return image

    def apply_action(self, action):
        self.agent = (self.agent + self.MOVES[action]).clip(0, 4)
        return -1, bool((self.agent == self.goal).all())

    def get_optimal_action(self):
        return int((self.MOVES @ (self.goal - self.agent)).argmax())


class ColorAim(ColorMaze):
    """Continuous actions: output the position of the red square, and ignore the green one."""

    horizon = 5
    action_space = Box(0, 4, (2,), np.float32)

    def apply_action(self, action):
        squared_error = np.square(action - self.goal).sum()
        self.reset_state()
        return -squared_error, False

    def get_optimal_action(self):
        return self.goal.astype(np.float32)


class Lopsided(Task):
    """Move a point to the origin, with one action in [-0.01, 0.05] and one in [200, 1000]."""

    NEUTRAL_ACTION = np.array([0.01, 800])
    ACTION_GAIN = np.array([10, 0.001])

    horizon = 20
    observation_space = Box(-3, 3, (2,), np.float32)
    action_space = Box(np.float32([-0.01, 200]), np.float32([0.05, 1000]))

    def reset_state(self):
        self.point = self.np_random.uniform(-1, 1, 2)

    def get_observation(self):
        return self.point.astype(np.float32)

    def apply_action(self, action):
        self.point = (self.point + self.ACTION_GAIN * (action - self.NEUTRAL_ACTION)).clip(-3, 3)
        return -np.abs(self.point).sum(), False

    def get_optimal_action(self):
        action = (self.NEUTRAL_ACTION - self.point / self.ACTION_GAIN).astype(np.float32)
        return action.clip(self.action_space.low, self.action_space.high)
