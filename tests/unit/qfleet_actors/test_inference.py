from contextlib import closing

import numpy as np
import pytest
import torch

from qfleet_actors.inference import TransferringExecutor, select_actor_gpu
from qfleet_core.acceleration.executors import EagerExecutor
from qfleet_core.algorithms.base import build_network, load_algorithm
from tests.support.components import create_actor, create_plan
from tests.support.pool_envs import MixedEnv


def test_load_observation_from_newest_frames_gives_the_stacks_of_the_trajectory():
    with closing(create_actor(create_plan(MixedEnv, env__stack=3, actors__envs=4))) as actor:
        collector = actor.collector
        while not collector.is_full:
            stacks = actor.inference.load_observation(collector.trajectory, collector.time)
            torch.testing.assert_close(stacks, collector.get_observation(), atol=0, rtol=0)
            collector.step(actor.policy.act(stacks, {}).action)
        assert collector.trajectory.done.sum() > 10


@pytest.mark.parametrize(
    ("env", "preset"), [(MixedEnv, "rainbow"), ("Pendulum-v1", "naf"), ("Pendulum-v1", "ppo")]
)
def test_policy_with_transferring_executor_acts_as_without_it(env, preset):
    plan = create_plan(env, preset)
    with closing(create_actor(plan)) as actor, torch.inference_mode():
        executor = TransferringExecutor(actor.inference.executor, torch.device("cpu"))
        policy = load_algorithm(plan.config).policy(actor.network, plan, 0, executor)
        arguments = (actor.collector.get_observation(), actor.policy_state)
        np.testing.assert_equal(policy.act(*arguments), actor.policy.act(*arguments))


@pytest.mark.parametrize(
    ("env", "preset"),
    [(MixedEnv, "rainbow"), (MixedEnv, "ppo"), ("Pendulum-v1", "naf"), ("Pendulum-v1", "q-ascent")],
)
def test_policy_on_meta_device_runs_up_to_the_download(env, preset):
    plan = create_plan(env, preset)
    network = build_network(plan.config, plan.spec).to("meta")
    with closing(create_actor(plan)) as actor, torch.inference_mode():
        executor = TransferringExecutor(EagerExecutor(), torch.device("meta"))
        policy = load_algorithm(plan.config).policy(network, plan, 0, executor)
        with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
            policy.act(actor.collector.get_observation(), actor.policy_state)


@pytest.mark.parametrize(
    ("gpu_count", "learner_count", "expected"), [(1, 1, "000"), (2, 1, "111"), (4, 2, "323")]
)
def test_select_actor_gpu_avoids_those_of_learners(monkeypatch, gpu_count, learner_count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    names = [select_actor_gpu("cuda", index, learner_count) for index in range(3)]
    assert names == [f"cuda:{digit}" for digit in expected]
