import pytest
import torch
from torch import nn

from qfleet_core.algorithms.policy_gradient import PolicyGradientBatch
from qfleet_core.algorithms.ppo import compute_clipped_surrogate
from qfleet_core.data.messages import Sample
from qfleet_learner.learner import Learner
from tests.support.components import collect_first_sample, create_actor, create_plan
from tests.support.envs import ConstantEnv
from tests.support.updaters import create_constant_observation, create_updater, run_learner


def test_clipped_surrogate_clips_only_ratios_that_improve_the_objective():
    ratio = torch.tensor([2.0, 2.0, 0.5, 0.5, 1.125])
    advantage = torch.tensor([1.0, -1.0, 1.0, -1.0, 2.0])
    surrogate = compute_clipped_surrogate(ratio, advantage, clip_range=0.25)
    assert surrogate.tolist() == [1.25, -2, 0.5, -0.75, 2.25]


@pytest.mark.parametrize(
    ("preset", "advantage", "expected_surrogate"),
    [("ppo", 1.0, 1.2), ("ppo", -1.0, -2.0), ("a2c", 1.0, 2.0), ("reinforce", 1.0, 2.0)],
)
def test_compute_step_at_ratio_two_clips_only_in_ppo(preset, advantage, expected_surrogate):
    batch = PolicyGradientBatch(
        observation=create_constant_observation(),
        action=torch.tensor([[0]]),
        log_prob=torch.tensor([0.25]).log(),  # The current probability is 0.5.
        advantage=torch.tensor([advantage]),
        value_target=torch.zeros(1),
    )
    result = create_updater(ConstantEnv, preset, algorithm__entropy=0).compute_step(batch)
    assert result.metrics["loss"].item() == pytest.approx(-expected_surrogate)


def test_ppo_with_dropout_starts_at_a_ratio_of_one():
    settings = {"algorithm__epochs": 1, "algorithm__batch_size": 2048, "network__normalize": False}
    plan = create_plan(preset="ppo", learner__device="cpu", **settings)
    actor = create_actor(plan)
    learner = Learner(plan)
    learner.updater.main_group.optimizer.parameters.normal_(std=0.3)
    for network in (actor.network, learner.updater.network):
        network.policy_mlp.norms[0] = nn.Dropout().train(network.training)
    actor.load_weights(learner.get_weights())
    learner.learn_from_sample(Sample(actor.collect_segment(0).experience), 0)
    assert learner.get_stats()["kl"] == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(("kl_stop", "expected_epochs"), [(None, 8), (1e-9, 1)])
def test_ppo_above_kl_stop_skips_the_remaining_epochs(kl_stop, expected_epochs):
    plan = create_plan(preset="ppo", algorithm__kl_stop=kl_stop)
    learner, _ = run_learner(plan, collect_first_sample(plan))
    assert learner.update_count == expected_epochs * 8  # An epoch has 8 minibatches.
