"""Tasks with `Dict` and `Tuple` actions or `Sequence` observations, whose optimum is known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Tuple


class ToolChoice(gymnasium.Env):
    """One step: choose a legal tool, and a force that suits it. The best return is 1.

    Tool i needs the force `10 * (i + load)`, and earns 1 if it is the lowest legal one, or else ½.
    """

    observation_space = Box(0, 1, (3,))
    action_space = Dict(force=Box(0, 30, (1,)), setup=Dict(tool=Discrete(3, start=1)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.array([*(self.np_random.random(2) < 0.5), True])
        self.load = self.np_random.random()
        return np.float32([self.load, *self.mask[:2]]), {
            "action_mask": {"setup": {"tool": self.mask}}
        }

    def step(self, action):
        assert self.action_space.contains(action), action
        tool = action["setup"]["tool"] - 1
        assert self.mask[tool]
        error = abs(action["force"][0] - 10 * (tool + self.load)) / 30
        reward = (1 if tool == self.mask.argmax() else 0.5) - error
        return np.zeros(3, np.float32), reward, True, False, {}


class MatchingPair(gymnasium.Env):
    """One step, which earns 1 if both choices are equal and 0 otherwise."""

    observation_space = Discrete(1)
    action_space = Tuple([Discrete(3), Tuple([Discrete(3)])])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return 0, float(action[0] == action[1][0]), True, False, {}


class LargestCrate(gymnasium.Env):
    """One step: name the color of the heaviest of 1 to 5 crates, each (weight, color)."""

    observation_space = Dict(crates=Sequence(Box(0, 5000, (2,))), day=Discrete(2))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(1, 6)
        weights = 1000 * self.np_random.permutation(5)[:count]
        self.crates = np.float32([weights, self.np_random.integers(2, size=count)]).T
        return {"crates": tuple(self.crates), "day": 0}, {}

    def step(self, action):
        color = self.crates[self.crates[:, 0].argmax(), 1]
        return {"crates": (), "day": 1}, float(action == color), True, False, {}


class AliasedCorridor(gymnasium.Env):
    """Three cells that look alike, with the middle one's actions swapped (Sutton and Barto, 13.1).

    No greedy policy reaches the end, and a policy that moves right with probability 0.59 is best.
    """

    observation_space = Discrete(1)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        moves_right = bool(action) != (self.cell == 1)
        self.cell = max(self.cell + (1 if moves_right else -1), 0)
        return 0, -1.0, self.cell == 3, self.time == 50, {}
