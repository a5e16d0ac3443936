import numpy as np
import pytest
import torch

from qfleet_core.utils.trees import map_leaves
from tests.support.components import (
    collect_transitions,
    create_actor,
    create_plan,
    set_constant_output,
)
from tests.support.controlled_envs import MaskedEnv
from tests.support.envs import ConstantEnv, ScriptedEnv
from tests.support.updaters import (
    build_updater,
    create_constant_observation,
    create_three_action_env,
    create_transition_batch,
    create_updater,
)


@pytest.mark.parametrize(
    ("double", "cautious", "expected"), [(True, False, 3), (False, False, 4), (True, True, 2.5)]
)
def test_q_updater_target_follows_the_double_and_cautious_settings(double, cautious, expected):
    updater = create_updater(
        create_three_action_env, "dqn", algorithm__double=double, algorithm__cautious=cautious
    )
    set_constant_output(updater.network, [1.0, 3.0, 2.0])
    set_constant_output(updater.target, [5.0, 4.0, 6.0])
    result = updater.compute_step(create_transition_batch([1.0], [0.5]))
    assert result.target_statistics["target"].item() == expected


@pytest.mark.parametrize("preset", ["dqn", "double-dqn"])
def test_q_updater_with_action_mask_bootstraps_from_legal_actions_only(preset):
    plan = create_plan(MaskedEnv, preset, algorithm__gamma=0.5)
    updater = build_updater(plan)
    for network in (updater.network, updater.target):
        set_constant_output(network, [1.0, 9.0, 2.0])
    batch = map_leaves(torch.from_numpy, collect_transitions(plan))
    result = updater.compute_step(batch._replace(reward=torch.zeros_like(batch.reward)))
    assert set(result.target_statistics["target"].ravel().tolist()) == {1}


def test_q_policy_without_noisy_network_has_no_state():
    assert create_actor(create_plan(ConstantEnv, "dqn")).policy_state == {}


def test_q_policy_at_episode_start_resamples_only_that_environments_noise():
    policy = create_actor(create_plan(ConstantEnv, "noisy-dqn", actors__envs=2)).policy
    state = policy.reset_state(policy.create_initial_state(2), np.array([True, True]))
    noise = state["noise"].copy()
    new_noise = policy.reset_state(state, np.array([False, True]))["noise"]
    assert noise.shape == (2, policy.network.noise_size)
    assert (noise[0] != noise[1]).all()
    assert (new_noise[0] == noise[0]).all()
    assert (new_noise[1] != noise[1]).all()
    assert (state["noise"] == noise).all()


@torch.no_grad()
def test_q_policy_acts_on_one_noise_per_episode_and_reports_noise_free_q_values():
    policy = create_actor(create_plan(ConstantEnv, "noisy-dqn", actors__envs=1)).policy
    network = policy.network
    observation = create_constant_observation()
    state = policy.create_initial_state(1)
    noisy_q_values = []
    for step in range(100):
        state = policy.reset_state(state, np.array([step % 10 == 0]))
        action, extras, state = policy.act(observation, state)
        noisy_q_values.append(network.q(observation, torch.from_numpy(state["noise"])).numpy())
        assert action == noisy_q_values[-1].argmax()
        assert not extras["q"].any()  # The output layer's mean weights are still 0.
        assert not network.q(observation).any()
    by_episode = np.reshape(noisy_q_values, (10, 10, 2))
    assert (by_episode == by_episode[:, :1]).all()
    assert (by_episode[1:] != by_episode[:-1]).all()
    assert set(by_episode.argmax(2).ravel()) == {0, 1}


def test_q_policy_in_actor_resamples_noise_when_an_episode_starts():
    actor = create_actor(create_plan(ScriptedEnv, "noisy-dqn", actors__envs=1, actors__segment=1))
    noise_sums = []
    for _ in range(7):  # With one step of lookahead, these are the noises of time steps 1 to 7.
        actor.collect_segment(0)
        noise_sums.append(actor.policy_state["noise"].sum())
    assert [noise_sums.index(noise_sum) for noise_sum in noise_sums] == [0, 0, 0, 3, 3, 3, 3]


@pytest.mark.parametrize(("ladder", "expected_fraction"), [(True, 0.2), (False, 0)])
def test_q_policy_with_ladder_tries_an_action_that_noise_never_selects(ladder, expected_fraction):
    plan = create_plan(
        ConstantEnv,
        "rainbow",
        exploration__ladder=ladder,
        algorithm__distribution="none",
        algorithm__dueling=False,
        actors__envs=1,
        actors__segment=2000,
    )
    actor = create_actor(plan)
    set_constant_output(actor.network, [1000.0, 0.0])
    actions = actor.collect_segment(0).experience.action
    assert actions.mean() == pytest.approx(expected_fraction, rel=0.15)
