import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from qfleet import UsageError
from qfleet.config.loader import load_config
from qfleet.trainer.dry_run import check_config
from tests.support.envs import ConstantEnv, NonFiniteEnv, ScriptedEnv


class FourTupleEnv(ScriptedEnv):
    """Has the `step` of the old Gym API."""

    def step(self, action):
        return self.get_observation(), 1, False, {}


def check_env(env):
    return check_config(load_config("apex", {"env.id": env}))


def test_check_config_on_cartpole_describes_plan_without_problems():
    result = check_env("CartPole-v1")
    lines = dict(result.lines)
    parameter_count = 5 * 128 + 129 * 128 + 4 * 128 + 129 * 3
    assert lines["observation"] == "float32 [4] as numbers"
    assert lines["network"] == f"apex, {parameter_count:,} parameters"
    assert {"speed", "replay", "actors", "shards", "learner"} < lines.keys()
    assert "warning" not in lines
    assert result.problems == []


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (FourTupleEnv, r"step\(\) returns 4 values"),
        (lambda: NonFiniteEnv("reward"), "the reward is nan at step 7"),
        (lambda: NonFiniteEnv("observation"), "observation contains NaN or infinity at step 7"),
        (lambda: ConstantEnv(Discrete(2), observation=2), "outside its space"),
        (lambda: ConstantEnv(Box(0, 1, (3,)), observation=np.zeros(1)), r"has shape \(1,\)"),
        (
            lambda: ConstantEnv(Dict(a=Discrete(2)), observation={"b": 0}),
            r"observation\['a'\] is missing",
        ),
    ],
)
def test_check_config_with_invalid_environment_names_cause(env, message):
    with pytest.raises(UsageError, match=message):
        check_env(env)


def test_check_config_with_value_outside_box_and_endless_episode_reports_both():
    result = check_env(lambda: ConstantEnv(Dict(heat=Box(0, 1, (1,))), observation={"heat": [5.0]}))
    (problem,) = result.problems
    assert "observation['heat'] is outside its space" in problem
    assert "did not end" in dict(result.lines)["warning"]
