import numpy as np
import pytest

from tests.support.components import create_actor, create_plan
from tests.support.updaters import create_three_action_env, create_transition_batch, create_updater


@pytest.mark.parametrize(("resample", "expected"), [("episode", [1, 0]), ("step", [1, 1])])
def test_noisy_policy_draws_new_noise_as_often_as_resample_says(resample, expected):
    settings = {"actors__envs": 2, "exploration__resample": resample}
    policy = create_actor(create_plan(create_three_action_env, "noisy-dqn", **settings)).policy
    state = policy.reset_state(policy.create_initial_state(2), np.array([True, True]))
    next_state = policy.reset_state(state, np.array([True, False]))
    assert (next_state["noise"] != state["noise"]).any(axis=1).tolist() == expected


@pytest.mark.parametrize("has_noise", [False, True])
def test_td_target_is_noisy_only_with_target_noise(has_noise):
    settings = {"exploration__target_noise": has_noise}
    updater = create_updater(create_three_action_env, "noisy-dqn", **settings)
    # The mean weights of a new network give a next value of 0.
    result = updater.take_step(create_transition_batch([1.0], [0.5]))
    assert (result.target_statistics["target"].item() != 1) == has_noise
