import numpy as np
import pytest
import torch
from torch import nn

from qfleet_core.networks.q_network import QNetwork
from tests.support.components import create_actor, create_plan
from tests.support.envs import ConstantEnv, ScriptedEnv
from tests.support.updaters import build_updater, create_transition_batch, create_updater


def test_n_step_adder_with_trained_weights_uses_td_errors_as_priorities():
    plan = create_plan(
        lambda: ScriptedEnv([1, 2, 4]),
        actors__envs=1,
        actors__segment=3,
        algorithm__n_step=1,
        algorithm__gamma=0.5,
        algorithm__cut_returns=False,
    )
    actor = create_actor(plan)
    actor.network.value_head.shift.fill_(10)  # Every Q-value is 10.
    actor.load_weights(actor.flat_weights.get_weights(1))
    np.testing.assert_allclose(actor.collect_segment(0).experience.priorities, [4.01, 3.01, 6.01])


def test_n_step_adder_with_untrained_weights_gives_no_priorities():
    assert create_actor(create_plan()).collect_segment(0).experience.priorities is None


def test_td_updater_with_importance_weights_scales_each_loss():
    # The unweighted losses are 1 and 3.
    batch = create_transition_batch([1.0, 3**0.5], [0.0, 0.0], weight=[1.0, 0.5])
    result = create_updater(ConstantEnv, "dqn").compute_step(batch)
    assert result.metrics["loss"].item() == pytest.approx(1.25)


def test_td_updater_with_huber_loss_keeps_reward_units():
    updater = create_updater(ConstantEnv, "dqn", algorithm__loss="huber", algorithm__lr=1e-20)
    for _ in range(20):  # PopArt would have rescaled by now.
        result = updater.update(create_transition_batch([0.5, 30.0], [0.0, 0.0]))
    assert result.metrics["loss"].item() == pytest.approx((0.125 + 29.5) / 2)


def test_td_updater_with_periodic_target_copies_weights_and_buffers_on_schedule():
    plan = create_plan(ConstantEnv, "dqn", algorithm__target_period=501, network__hidden=[4])
    network = QNetwork(plan.config, plan.spec)
    network.mlp.norms[0] = nn.BatchNorm1d(4)
    updater = build_updater(plan, network)
    state = updater.get_state_tensors()
    batch = create_transition_batch([1.0, 2.0], [0.5, 0.5])
    copy_update_counts = []
    for _ in range(5010):
        updater.update(batch)
        if state["target"].equal(state["weights"]):
            copy_update_counts.append(updater.update_count)
    assert copy_update_counts == list(range(501, 5011, 501))
    running_mean = updater.target.mlp.norms[0].running_mean
    assert running_mean.any()
    assert running_mean.equal(network.mlp.norms[0].running_mean)


def test_td_updater_with_polyak_target_moves_it_by_tau():
    updater = create_updater(ConstantEnv, "dqn", algorithm__target="polyak", algorithm__tau=0.25)
    target_weights = updater.get_state_tensors()["target"].fill_(1)
    updater.compute_step(create_transition_batch([1.0], [0.5]))
    torch.testing.assert_close(target_weights, 0.75 + 0.25 * updater.weights.vector)


def test_td_updater_without_target_network_stores_none():
    updater = create_updater(ConstantEnv, "dqn", algorithm__target="none")
    assert updater.target is updater.network
    assert "target" not in updater.get_state_tensors()
