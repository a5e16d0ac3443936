import gymnasium
import numpy as np
import pytest

from qfleet import UsageError
from qfleet.system.resources import Resources
from qfleet.trainer import memory, planner
from qfleet_core.algorithms.base import build_network
from tests.support.components import create_plan
from tests.support.edge_envs import SignEnv


class CameraEnv(SignEnv):
    observation_space = gymnasium.spaces.Box(0, 255, (600, 800, 3), np.uint8)

    def encode_value(self, value):
        return np.zeros((600, 800, 3), np.uint8)


class ManyActionsEnv(SignEnv):
    action_space = gymnasium.spaces.Discrete(20_000)


@pytest.fixture(autouse=True)
def limit_memory(monkeypatch):
    monkeypatch.setattr(planner, "get_local_resources", lambda: Resources(2, 4 * 10**9))


@pytest.mark.parametrize(
    ("env", "preset", "message"),
    [(CameraEnv, "ppo", r"env\.resize"), (ManyActionsEnv, "c51", "actions and atoms")],
)
def test_run_that_cannot_fit_is_refused_with_setting_to_lower(env, preset, message):
    with pytest.raises(UsageError, match=f"4.00 GB is available.*{message}"):
        create_plan(env, preset)


@pytest.mark.parametrize(
    ("env", "preset", "settings"),
    [(CameraEnv, "ppo", {"env__resize": [96, 128]}), (ManyActionsEnv, "dqn", {})],
)
def test_network_estimate_is_within_factor_two_of_parameters(env, preset, settings):
    plan = create_plan(env, preset, **settings)
    network_bytes = sum(p.nbytes for p in build_network(plan.config, plan.spec).parameters())
    copy_count = memory.LEARNER_WEIGHT_COPIES + 3 * memory.ACTOR_WEIGHT_COPIES
    (item,) = [item for item in memory.estimate_memory(plan) if item.name == "networks"]
    assert 0.5 < item.byte_count / (copy_count * network_bytes) < 2
