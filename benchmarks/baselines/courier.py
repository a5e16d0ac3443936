"""An environment with dict observations, which both qfleet and the baselines can import."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

GRID_SIZE = 8
MAX_EPISODE_STEPS = 60
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Courier(gymnasium.Env):
    """Collecting a parcel and delivering it each give a reward of 0.5. Each step costs 0.02."""

    action_space = Discrete(4)
    observation_space = Dict(
        {name: Box(0, GRID_SIZE, (2,)) for name in ("courier", "parcel", "address")}
        | {"carrying": Box(0, 1, (1,))}
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        cells = self.np_random.choice(GRID_SIZE * GRID_SIZE, 3, replace=False)
        self.courier, self.parcel, self.address = np.stack(np.divmod(cells, GRID_SIZE), axis=1)
        self.is_carrying = False
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.courier = (self.courier + MOVES[action]).clip(0, GRID_SIZE - 1)
        destination = self.address if self.is_carrying else self.parcel
        has_arrived = bool((self.courier == destination).all())
        is_delivered = has_arrived and self.is_carrying
        self.is_carrying |= has_arrived
        return self._get_observation(), 0.5 * has_arrived - 0.02, is_delivered, False, {}

    def _get_observation(self) -> dict[str, np.ndarray]:
        return {
            "address": np.float32(self.address),
            "carrying": np.float32([self.is_carrying]),
            "courier": np.float32(self.courier),
            "parcel": np.float32(self.parcel),
        }


gymnasium.register("Courier-v0", Courier, max_episode_steps=MAX_EPISODE_STEPS)
