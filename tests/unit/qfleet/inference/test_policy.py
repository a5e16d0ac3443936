import gc
import math
import shutil
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import qfleet
from qfleet.control.channel import open_channel
from qfleet.storage.run_directory import open_run_directory
from tests.support.components import create_actor, create_plan
from tests.support.envs import ScriptedEnv
from tests.support.processes import wait_until
from tests.support.runs import STORED_DIRECTORY
from tests.support.stored_runs import save_actor_as_run

CARTPOLE_RUN = STORED_DIRECTORY / "format-1-replay"
PENDULUM_RUN = STORED_DIRECTORY / "format-1-naf"
OBSERVATION = [0, 0, 0.1, 0.5]
RANDOM_OBSERVATIONS = np.random.default_rng(0).normal(0, 0.2, (50, 4))


def test_act_on_single_observations_matches_batch():
    policy = qfleet.load_policy(CARTPOLE_RUN)
    actions = policy.act(RANDOM_OBSERVATIONS).tolist()
    assert set(actions) == {0, 1}
    assert [policy.act(observation) for observation in RANDOM_OBSERVATIONS] == actions


def test_policy_with_frame_stack_adds_history_only_in_act(tmp_path):
    actor = create_actor(create_plan(ScriptedEnv, env__stack=3))
    policy = qfleet.load_policy(save_actor_as_run(tmp_path, actor))

    def get_stack(value):
        return policy.preprocess_observation([value])[0]["vector"].flatten().tolist()

    stacks = []
    for value in [1, 2, 3, 4]:
        policy.value([99])
        stacks.append(get_stack(value))
        policy.act([value])
    assert stacks == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]
    policy.reset()
    assert get_stack(5) == [5, 5, 5]


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [
        ([0, 0], None, r"observation should have shape \(3,\)"),
        (0, None, r"observation should have shape \(3,\)"),
        ([0, 0, math.nan], None, "observation contains a NaN or an infinity"),
        ([0, 0, 0], [1], "only discrete actions can be masked"),
    ],
)
def test_act_with_invalid_input_raises_value_error(observation, mask, message):
    with pytest.raises(ValueError, match=message):
        qfleet.load_policy(PENDULUM_RUN).act(observation, mask)


def test_load_policy_leaves_global_generator_unchanged():
    state = torch.get_rng_state()
    qfleet.load_policy(CARTPOLE_RUN)
    assert torch.equal(torch.get_rng_state(), state)


def test_follow_policy_without_published_weights_raises_usage_error():
    with pytest.raises(qfleet.UsageError, match="has published no weights yet"):
        qfleet.follow_policy(CARTPOLE_RUN)


def test_follow_policy_loads_published_weights_until_it_is_released(tmp_path):
    shutil.copytree(CARTPOLE_RUN, tmp_path, dirs_exist_ok=True)
    channel = open_channel(tmp_path)
    weights = open_run_directory(tmp_path).checkpoints.load_policy_weights()
    channel.publish_status({}, replace(weights, version=1, values=np.zeros_like(weights.values)))
    other_threads = set(threading.enumerate())
    policy = qfleet.follow_policy(tmp_path, seconds=0.01)
    (thread,) = set(threading.enumerate()) - other_threads
    assert (policy.version, policy.value(OBSERVATION), policy.act(OBSERVATION)) == (1, 0, 0)

    channel.publish_status({}, replace(weights, version=2))

    wait_until(partial(policy.value, OBSERVATION))  # It is 0 until the new weights are loaded.
    assert policy.version == 2
    expected_policy = qfleet.load_policy(tmp_path)
    assert policy.value(OBSERVATION) == expected_policy.value(OBSERVATION)
    actions = [policy.act(observation) for observation in RANDOM_OBSERVATIONS]
    assert actions == expected_policy.act(RANDOM_OBSERVATIONS).tolist()
    del policy
    gc.collect()
    wait_until(lambda: not thread.is_alive())
