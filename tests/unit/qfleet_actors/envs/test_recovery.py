"""An environment that raises is rebuilt, and its steps until then are kept."""

import pytest
from gymnasium.vector import SyncVectorEnv

from qfleet_core.returns import compute_gae
from tests.support.components import collect_transitions, create_actor, create_plan
from tests.support.controlled_envs import FailingScriptedEnv


def create_failing_env():
    return FailingScriptedEnv(at_step=4)


def create_failing_vector_env():
    return SyncVectorEnv([create_failing_env] * 2)


@pytest.mark.parametrize("segment_length", [1, 2, 3, 8])
@pytest.mark.parametrize("factory", [create_failing_env, create_failing_vector_env])
def test_transitions_before_a_failure_end_at_the_last_observation(factory, segment_length):
    settings = {"algorithm__gamma": 0.5, "algorithm__cut_returns": False, "actors__envs": 2}
    plan = create_plan(factory, actors__segment=segment_length, **settings)
    batch = collect_transitions(plan, segment_count=24 // segment_length)
    columns = [
        batch.observation["vector"],
        batch.reward,
        batch.discount,
        batch.next_observation["vector"],
    ]
    transitions = list(zip(*(column.ravel().tolist() for column in columns), strict=True))
    assert len(transitions) == 2 * 18
    assert set(transitions) == {(0, 3, 0.125, 3), (1, 4, 0.25, 3), (2, 4, 0.5, 3)}


def test_advantages_before_a_failure_bootstrap_from_the_last_observation():
    plan = create_plan(lambda: FailingScriptedEnv(3), "a2c", actors__envs=1, algorithm__rollout=5)
    rollout = create_actor(plan).collect_segment(0).experience
    values = 8 * rollout.observation["vector"][:, :, 0, 0]
    advantages = compute_gae(rollout.reward, values, rollout.terminated, rollout.done, 0.5, 1)
    assert rollout.valid.tolist() == [[True, True, False, True, True]]
    assert advantages[0, :2].tolist() == [1 + 0.5 * 2 + 0.25 * 16, 2 + 0.5 * 16 - 8]


def test_recovery_rebuilds_only_the_failed_instance_and_closes_each_once():
    envs = []  # The actor's two, and the replacement.

    def create_env(slot):
        should_fail = slot == 1 and len(envs) < 2
        envs.append(FailingScriptedEnv(at_step=5 if should_fail else 10**6))
        return envs[-1]

    plan = create_plan(create_failing_env, actors__envs=2)
    plan.config.env.id = create_env
    actor = create_actor(plan)
    actor.collect_segment(0)
    assert [env.close_count for env in envs] == [0, 1, 0]
    assert actor.get_stats()["episodes"] == 0
    actor.close()
    assert [env.close_count for env in envs] == [1] * 3
