"""Environments that resemble users' own. The default settings were not tuned on them."""

import functools
import math

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tests.support.tasks import Task


class Boiler(Task):
    """Nested dict observations in raw units: hold a pressure near 100 kPa at the set point."""

    horizon = 30
    action_space = Discrete(3, start=-1)
    observation_space = Dict(
        {
            "sensors": Dict({"pressure": Box(0, 2e5, ()), "leak": Box(0, 1, (1,), np.float64)}),
            "mode": Discrete(3, start=1),
        }
    )

    @property
    def set_point(self):
        return 4 * (self.mode - 2)

    def reset_state(self):
        self.mode = int(self.np_random.integers(1, 4))
        self.level = self.np_random.integers(-8, 9)

    def get_observation(self):
        pressure = np.float32(101_325 + 40 * self.level)
        leak = self.np_random.random(1) * 1e-4
        return {"mode": self.mode, "sensors": {"pressure": pressure, "leak": leak}}

    def apply_action(self, action):
        self.level = min(max(self.level + action, -12), 12)
        return self.level == self.set_point, False

    def get_optimal_action(self):
        return int(np.sign(self.set_point - self.level))


class Auction(Task):
    """Action masks: buy lots within a budget. Buying a sold or unaffordable lot raises."""

    LOT_COUNT = 6
    BUDGET = 10
    PRICES = (2, 3, 4, 5, 6, 7)

    horizon = LOT_COUNT
    action_space = Discrete(LOT_COUNT)
    observation_space = Box(0, 20, (LOT_COUNT + 1,))

    def reset_state(self):
        self.lot_values = self.np_random.integers(1, 10, self.LOT_COUNT)  # 0 once a lot is sold
        self.budget = self.BUDGET

    def get_observation(self):
        return np.float32([*self.lot_values, self.budget])

    def get_action_mask(self):
        return (self.lot_values > 0) & (np.array(self.PRICES) <= self.budget)

    def get_info(self):
        return {"action_mask": self.get_action_mask()}

    def apply_action(self, action):
        if not self.get_action_mask()[action]:
            raise ValueError(f"lot {action} is sold, or costs more than budget={self.budget}")
        reward = self.lot_values[action]
        self.lot_values[action] = 0
        self.budget -= self.PRICES[action]
        return reward, not self.get_action_mask().any()

    def sample_action(self):
        return self.action_space.sample(self.get_action_mask().astype(np.int8))

    def get_optimal_action(self):
        """Search all subsets of the lots, and return the first lot of the best one."""
        subsets = np.arange(2**self.LOT_COUNT)[:, None] >> np.arange(self.LOT_COUNT) & 1
        is_affordable = subsets @ self.PRICES <= self.budget
        is_unsold = subsets @ (self.lot_values == 0) == 0
        subset_values = subsets @ self.lot_values * (is_affordable & is_unsold)
        return int(subsets[subset_values.argmax()].argmax())


class Dials(Task):
    """MultiDiscrete actions: turn four dials to zero, each with its own maximum step."""

    MAX_STEPS = np.array([1, 2, 1, 3])

    horizon = 10
    action_space = MultiDiscrete(2 * MAX_STEPS + 1, start=-MAX_STEPS)
    observation_space = Box(-20, 20, (4,), np.int64)

    def reset_state(self):
        self.offsets = self.np_random.integers(-6, 7, 4)

    def get_observation(self):
        return self.offsets.copy()

    def apply_action(self, action):
        self.offsets = (self.offsets + action).clip(-20, 20)
        return (self.offsets == 0).sum(), False

    def get_optimal_action(self):
        return (-self.offsets).clip(-self.MAX_STEPS, self.MAX_STEPS)


class Stockroom(Task):
    """Stochastic rewards in the hundreds: order stock for a Poisson demand."""

    CAPACITY = 20
    MEAN_DEMAND = 4
    DEMAND_CUTOFF = 40  # larger demands have negligible probability
    PRICE = 120
    UNIT_COST = 50
    ORDER_COST = 150
    HOLDING_COST = 6

    horizon = 30
    action_space = Discrete(16)
    observation_space = Box(0, 30, (2,))

    def reset_state(self):
        self.stock = int(self.np_random.integers(self.CAPACITY + 1))

    def get_observation(self):
        return np.float32([self.stock, self.step_count])

    def apply_action(self, action):
        demand = self.np_random.poisson(self.MEAN_DEMAND)
        self.stock, reward = self.compute_transition(self.stock, action, demand)
        return reward, self.step_count == self.horizon - 1

    def get_optimal_action(self):
        return int(self.compute_optimal_orders()[self.step_count, self.stock])

    @classmethod
    def compute_transition(cls, stock, order, demand):
        """Return the next stock and the reward. The arguments may be broadcastable arrays."""
        available = np.minimum(stock + order, cls.CAPACITY)
        unsold = np.maximum(available - demand, 0)
        costs = cls.UNIT_COST * order + cls.ORDER_COST * (order > 0) + cls.HOLDING_COST * unsold
        return unsold, cls.PRICE * (available - unsold) - costs

    @classmethod
    @functools.cache
    def compute_optimal_orders(cls):
        """Return the optimal order for each [step, stock], by backward induction."""
        grid = np.ogrid[: cls.CAPACITY + 1, : cls.action_space.n, : cls.DEMAND_CUTOFF]
        next_stock, reward = cls.compute_transition(*grid)
        probabilities = [
            math.exp(-cls.MEAN_DEMAND) * cls.MEAN_DEMAND**demand / math.factorial(demand)
            for demand in range(cls.DEMAND_CUTOFF)
        ]
        values = np.zeros(cls.CAPACITY + 1)
        orders = []
        for _ in range(cls.horizon):
            q_values = (reward + values[next_stock]) @ probabilities
            values = q_values.max(axis=1)
            orders.insert(0, q_values.argmax(axis=1))
        return np.array(orders)
