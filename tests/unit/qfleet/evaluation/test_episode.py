import pytest

import qfleet
from qfleet.evaluation.episode import concatenate_observations, run_episode
from qfleet.inference.model import PolicySnapshot
from tests.support.components import create_actor, create_plan
from tests.support.envs import ScriptedEnv


def create_snapshot(**settings):
    plan = create_plan(ScriptedEnv, env__kwargs={"rewards": [5, -3, 0.5]}, **settings)
    return PolicySnapshot(plan.config, plan.spec, create_actor(plan).flat_weights.get_weights(0))


@pytest.mark.parametrize(
    ("clip_rewards", "expected_rewards"), [(False, [0, 5, -3, 0.5]), (True, [0, 1, -1, 0.5])]
)
def test_run_episode_until_termination_yields_training_rewards(clip_rewards, expected_rewards):
    steps = list(run_episode(create_snapshot(env__clip_rewards=clip_rewards), seed=0))
    assert [step.reward for step in steps] == expected_rewards
    assert [step.terminated for step in steps] == [False, False, False, True]
    assert concatenate_observations(steps)["vector"].flatten().tolist() == [0, 1, 2, 3]


def test_run_episode_at_max_steps_ends_without_termination():
    steps = list(run_episode(create_snapshot(eval__max_steps=2), seed=0))
    assert [step.terminated for step in steps] == [False, False, False]


def test_run_episode_with_changed_spaces_raises_usage_error():
    snapshot = create_snapshot()
    snapshot.config.env.stack = 2
    with pytest.raises(qfleet.UsageError, match="have changed since the run was trained"):
        next(run_episode(snapshot, seed=0))
