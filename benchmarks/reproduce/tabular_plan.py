"""The plan of a Q-table, for reproductions that supply their own transitions."""

from typing import Any

import gymnasium
from gymnasium.spaces import Discrete

from qfleet.config.loader import load_config
from qfleet.trainer.planner import prepare_run
from qfleet_core.run_plan import RunPlan


class PlaceholderEnv(gymnasium.Env):
    """Only its spaces matter."""

    def __init__(self, state_count: int, action_count: int) -> None:
        self.observation_space = Discrete(state_count)
        self.action_space = Discrete(action_count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, 0.0, True, False, {}


def prepare_tabular_plan(state_count: int, action_count: int, overrides: dict[str, Any]) -> RunPlan:
    env_kwargs = {"state_count": state_count, "action_count": action_count}
    env_overrides = {"env.id": PlaceholderEnv, "env.kwargs": env_kwargs, "runner": "local"}
    return prepare_run(load_config("q-table", env_overrides | overrides))
