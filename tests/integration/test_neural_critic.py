"""`qfleet.estimate_values` on a trained run."""

import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete

import qfleet
from qfleet.evaluation import neural_critic
from tests.support.components import create_actor, create_plan
from tests.support.envs import BanditEnv
from tests.support.runs import run_training
from tests.support.stored_runs import save_actor_as_run
from tests.support.tasks import Chain

CHAIN_SETTINGS = {"env__kwargs": {"length": 2, "reward": 1000}, "algorithm__gamma": 0.5}


class MaskedBanditEnv(BanditEnv):
    """Its two heads have different sizes. The legal actions are (1, 0) and (1, 2)."""

    def __init__(self):
        super().__init__(action_space=MultiDiscrete([2, 3]))

    def action_masks(self):
        return np.array([0, 1, 1, 0, 1], bool)

    def step(self, action):
        assert action.tolist() in ([1, 0], [1, 2])
        return super().step(action)


class ContinuousBanditEnv(BanditEnv):
    def __init__(self):
        super().__init__(action_space=Box(2, 10, (1,)))


@pytest.fixture
def short_fit(monkeypatch):
    """Fit with fewer iterations, which suffice for episodes of one or two steps."""
    monkeypatch.setattr(neural_critic, "ITERATION_COUNT", 60)


@pytest.mark.parametrize("method", ["td", "monte-carlo"])
def test_estimate_values_on_chain_run_returns_epsilon_greedy_values(tmp_path, method):
    run = run_training(tmp_path, Chain, "q-table", steps=5000, **CHAIN_SETTINGS)

    critic = qfleet.estimate_values(run, method, epsilon=0.4)

    # The policy moves right with probability 0.8: V0 = 0.4 V1 + 0.1 V0, and V1 = 800 + 0.1 V0.
    first_value = 320 / 0.86
    second_value = 720 / 0.86
    assert critic.v([0, 1]) == pytest.approx([first_value, second_value], rel=0.05)
    expected_q_values = [second_value / 2, first_value / 2, 1000]
    assert critic.q([0, 1, 1], [1, 0, 1]) == pytest.approx(expected_q_values, rel=0.05)


def test_estimate_values_with_clipped_rewards_agrees_with_policy_value(tmp_path, short_fit):
    settings = CHAIN_SETTINGS | {"env__clip_rewards": True}
    run = run_training(tmp_path, Chain, "q-table", steps=5000, **settings)

    critic = qfleet.estimate_values(run, steps=800, epsilon=0)

    policy_values = qfleet.load_policy(run).value([0, 1])
    assert policy_values == pytest.approx([0.5, 1], rel=0.05)  # Without clipping, 500 and 1000.
    assert critic.v([0, 1]) == pytest.approx(policy_values, rel=0.05)


@pytest.mark.parametrize(
    ("env", "mean_reward", "action"), [(MaskedBanditEnv, 2, [1, 2]), (ContinuousBanditEnv, 6, [9])]
)
def test_estimate_values_with_epsilon_one_samples_legal_actions_uniformly(
    tmp_path, short_fit, env, mean_reward, action
):
    run = save_actor_as_run(tmp_path, create_actor(create_plan(env, "ppo")))
    critic = qfleet.estimate_values(run, "monte-carlo", steps=4000, epsilon=1)
    assert critic.v(0) == pytest.approx(mean_reward, rel=0.05)
    assert critic.q(0, action) == pytest.approx(sum(action), rel=0.05)
