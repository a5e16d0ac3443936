"""What the A2C, REINFORCE and PPO updaters have in common."""

import math

import numpy as np
import pytest
import torch

from qfleet_core.data.batches import RolloutBatch
from qfleet_core.utils.trees import map_leaves
from tests.support.components import collect_first_sample, create_actor, create_plan
from tests.support.envs import ConstantEnv, ScriptedEnv
from tests.support.updaters import build_updater, create_updater, run_learner

SGD_SETTINGS = {
    "algorithm__optimizer": "sgd",
    "algorithm__lr": 0.1,
    "algorithm__max_grad_norm": None,
    "algorithm__rollout": 2,
    "actors__envs": 1,
}


def create_bandit_rollout(is_valid=True):
    """Return two one-step episodes of a uniform policy: actions 0 and 1 give rewards 1 and 3."""
    return RolloutBatch(
        observation={"index": torch.zeros(1, 3, 1, 1, dtype=torch.int64)},
        action=torch.tensor([[[0], [1]]]),
        log_prob=torch.full((1, 2), math.log(0.5)),
        reward=torch.tensor([[1.0, 3.0]]),
        valid=torch.full((1, 2), is_valid),
        terminated=torch.full((1, 2), True),
        done=torch.full((1, 2), True),
    )


@pytest.mark.parametrize(
    ("preset", "settings", "expected_targets", "expected_advantages"),
    [
        ("reinforce", {"algorithm__baseline": True}, [3, 4, 4], [-2, 1, 1]),
        ("reinforce", {"algorithm__baseline": False}, [3, 4, 4], [3, 4, 4]),
        ("a2c", {"algorithm__gae_lambda": 0}, [1, 2, 4], [-4, -1, 5]),
        ("a2c", {"algorithm__gae_lambda": 0.5}, [1.75, 3, 4], [-14, 1, 13]),
        ("ppo", {"algorithm__gae_lambda": 0.5}, [1.75, 3, 4], [-14, 1, 13]),
    ],
    ids=str,
)
def test_prepare_batch_with_zero_values_gives_lambda_returns_and_normalized_advantages(
    preset, settings, expected_targets, expected_advantages
):
    settings = settings | {"algorithm__gamma": 0.5, "algorithm__rollout": 3, "actors__envs": 1}
    plan = create_plan(lambda: ScriptedEnv([1, 2, 4]), preset, **settings)
    rollout = map_leaves(torch.from_numpy, create_actor(plan).collect_segment(0).experience)
    batch = build_updater(plan).prepare_batch(rollout)
    assert batch.value_target.tolist() == expected_targets
    root_mean_square = np.mean(np.square(expected_advantages)) ** 0.5
    np.testing.assert_allclose(batch.advantage, expected_advantages / root_mean_square, rtol=1e-3)


@pytest.mark.parametrize(
    ("preset", "settings", "advantages"),
    [
        ("a2c", {}, (-1, 1)),
        ("reinforce", {}, (-1, 1)),
        ("reinforce", {"algorithm__baseline": False}, (1 / 5**0.5, 3 / 5**0.5)),
        ("ppo", {"algorithm__epochs": 1}, (-1, 1)),
    ],
    ids=str,
)
def test_update_on_bandit_takes_one_step_along_the_policy_gradient(preset, settings, advantages):
    updater = create_updater(ConstantEnv, preset, **SGD_SETTINGS | settings)
    updater.update(create_bandit_rollout())
    # The gradient of log π(a) is 0.5 for the logit of a, and -0.5 for the other logit.
    step = 0.1 * np.mean([-0.5 * advantages[0], 0.5 * advantages[1]])
    assert updater.network.policy_layer.bias.tolist() == pytest.approx([-step, step], rel=1e-3)
    assert updater.update_count == 1


@pytest.mark.parametrize("preset", ["a2c", "reinforce", "ppo"])
def test_update_without_valid_steps_keeps_the_weights_and_advances_the_version(preset):
    updater = create_updater(ConstantEnv, preset, **SGD_SETTINGS)
    expected = updater.weights.vector.clone()
    assert updater.update(create_bandit_rollout(is_valid=False)).metrics == {}
    assert updater.weights.vector.equal(expected)
    assert updater.update_count == 1


@pytest.mark.parametrize("reward", [0, 1])
def test_update_with_uneven_minibatches_and_equal_advantages_stays_finite(reward):
    settings = {"actors__envs": 1, "algorithm__rollout": 65, "algorithm__batch_size": 64}
    plan = create_plan(lambda: ScriptedEnv([reward], terminated=False), "ppo", **settings)
    learner, _ = run_learner(plan, collect_first_sample(plan))
    assert np.isfinite(learner.get_stats()["loss"])
    assert np.isfinite(learner.get_weights().values).all()


def test_update_with_scaled_rewards_gives_the_same_parameters():
    def train_with_reward_scale(scale):
        plan = create_plan(preset="ppo")
        sample = collect_first_sample(plan)
        sample.data.reward[:] *= scale
        learner, _ = run_learner(plan, sample)
        return learner.updater.main_group.optimizer.parameters

    expected = train_with_reward_scale(1)
    torch.testing.assert_close(train_with_reward_scale(4096), expected, atol=1e-4, rtol=0)
