"""Every algorithm learns, and its values converge to the exact ones."""

import pytest
from gymnasium.spaces import Box

import qfleet
from qfleet_core.algorithm_settings import ALGORITHMS
from tests.support.envs import ConstantEnv
from tests.support.runs import run_training
from tests.support.tasks import Lopsided
from tests.support.value_accuracy import measure_max_value_error

CONTINUOUS_PRESETS = [name for name in ALGORITHMS if "continuous" in ALGORITHMS[name].action_kinds]
DISCRETE_PRESETS = [name for name in ALGORITHMS if "discrete" in ALGORITHMS[name].action_kinds]
RECURRENT_PRESETS = ["r2d2", "recurrent-ppo"]
DEFAULT_CONVERGENCE_STEPS = 20_000
# Algorithms that rarely update their network or its target need more steps to reach a fixed point.
CONVERGENCE_STEPS = dict.fromkeys(["a2c", "ppo", "c51", "naf", "noisy-dqn"], 60_000)
CONVERGENCE_STEPS |= {"reinforce": 200_000, "a3c": 300_000, "impala": 150_000}


def train_on_catch(output_directory, preset, **settings):
    settings |= {"steps": 200_000, "stop__return": 0.98}
    return run_training(output_directory, "qfleet/Catch-v0", preset, **settings)


@pytest.mark.parametrize("preset", DISCRETE_PRESETS)
def test_discrete_preset_on_catch_reaches_target_return(tmp_path, preset):
    assert train_on_catch(tmp_path, preset).status == "solved"


@pytest.mark.parametrize("preset", CONTINUOUS_PRESETS)
def test_continuous_preset_with_asymmetric_action_bounds_reaches_target_return(tmp_path, preset):
    # A random policy scores about -66, and the optimal one about -1.3.
    run = run_training(tmp_path, Lopsided, preset, steps=400_000, stop__return=-5)
    assert run.status == "solved"


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("q-table", {"exploration__kind": "boltzmann", "algorithm__double": True}),
        ("dqn", {"exploration__kind": "boltzmann", "algorithm__target": "polyak"}),
        ("dqn", {"exploration__decay": "exponential", "algorithm__target": "none"}),
        ("apex", {"algorithm__distribution": "quantile", "algorithm__atoms": 11}),
        ("reinforce", {"algorithm__baseline": False}),
    ],
    ids=str,
)
def test_preset_with_non_default_options_on_catch_reaches_target_return(tmp_path, preset, settings):
    assert train_on_catch(tmp_path, preset, **settings).status == "solved"


@pytest.mark.parametrize("preset", [name for name in ALGORITHMS if name not in RECURRENT_PRESETS])
def test_preset_with_truncated_episodes_learns_infinite_horizon_value(tmp_path, preset):
    action_space = None if preset in DISCRETE_PRESETS else Box(-1, 1, (1,))
    settings = {"env__max_episode_steps": 5, "algorithm__gamma": 0.9}
    settings["steps"] = CONVERGENCE_STEPS.get(preset, DEFAULT_CONVERGENCE_STEPS)
    run = run_training(tmp_path, lambda: ConstantEnv(action_space=action_space), preset, **settings)
    assert qfleet.load_policy(run).value(0) == pytest.approx(10, rel=0.05)  # 1 / (1 − γ)


class RandomlyTruncatedEnv(ConstantEnv):
    """A fixed limit would leave a recurrent network's last state, and so its value, untrained."""

    def step(self, action):
        return *super().step(action)[:3], self.np_random.random() < 0.2, {}


@pytest.mark.parametrize(("preset", "steps"), [("r2d2", 35_000), ("recurrent-ppo", 60_000)])
def test_recurrent_preset_with_truncated_episodes_learns_infinite_horizon_value(
    tmp_path, preset, steps
):
    run = run_training(tmp_path, RandomlyTruncatedEnv, preset, steps=steps, algorithm__gamma=0.9)
    assert qfleet.load_policy(run).value(0) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize(
    ("preset", "task_name"),
    [
        ("apex", "chain with reward 5,000"),
        ("apex", "second chain with reward 100"),
        ("rainbow", "second chain with reward 100"),
        ("rainbow", "reward grows from 1 to 100"),
        ("rainbow", "constant reward 1"),
    ],
)
def test_untuned_preset_at_any_reward_scale_learns_values_within_5_percent(preset, task_name):
    assert measure_max_value_error(preset, task_name, seed=1) < 0.05


@pytest.mark.parametrize("preset", ["apex", "q-table"])
def test_q_learning_preset_on_cliff_walking_finds_shortest_path(tmp_path, preset):
    settings = {"steps": 100_000, "stop__return": -13, "eval__max_steps": 100}
    assert run_training(tmp_path, "CliffWalking-v1", preset, **settings).eval_return == -13
