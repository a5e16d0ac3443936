"""Rollouts and replay shards follow `actors.count` while a run trains."""

from contextlib import closing

import pytest

from qfleet.config import defaults
from qfleet.runners.local.runner import LocalRunner
from qfleet.runners.messages import Role
from qfleet.storage.replay_checkpoints import ReplayCheckpointer
from qfleet.storage.run_directory import get_run_directory
from qfleet.system.signals import StopRequest
from tests.support.components import create_plan
from tests.support.envs import ConstantEnv
from tests.support.ray_runs import InstrumentedRayRunner, start_ray_runner


def test_local_runner_with_more_actors_keeps_rollout_size_and_weights():
    plan = create_plan(ConstantEnv, "a2c", actors__envs=2, algorithm__rollout=24)
    with closing(LocalRunner(plan, None)) as runner:
        runner.start(StopRequest())
        runner.advance()
        weights = runner.get_weights()
        runner.apply_changes({"actors.count": 3})
        assert (runner.get_weights().values == weights.values).all()
        runner.advance()
        assert [actor.env_steps for actor in runner.actors] == [8, 8, 8]
        assert (runner.env_steps, runner.update_count) == (48, 2)


@pytest.mark.ray
def test_ray_runner_with_more_synchronous_actors_divides_rollout_without_failure():
    settings = {"actors__count": 1, "actors__envs": 2, "algorithm__rollout": 20}
    with start_ray_runner(ConstantEnv, "a2c", **settings) as runner:
        runner.wait_for_progress()
        runner.apply_changes({"actors.count": 2})
        runner.advance_until(
            lambda: len(list(filter(None, runner.list_stat(Role.ACTOR, "env_steps")))) == 2
        )
        runner.wait_for_progress()
        assert (runner.plan.segment_length, runner.restart_log.count) == (5, 0)


@pytest.mark.ray
def test_ray_runner_with_more_actors_divides_replay_among_more_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "ACTORS_PER_SHARD", 1)
    plan = create_plan(runner="ray", steps=10**9, actors__count=1, replay__capacity=200_000)
    frame_capacity = plan.shard.frame_capacity
    checkpointer = ReplayCheckpointer(get_run_directory(tmp_path).backend, 1, frame_capacity)
    with closing(InstrumentedRayRunner(plan, None, checkpointer)) as runner, closing(checkpointer):
        runner.start(StopRequest())
        runner.wait_for_progress()
        (row_count,) = runner.list_stat(Role.BUFFER, "rows")
        runner.apply_changes({"actors.count": 2})
        runner.advance_until(lambda: all(runner.get_shard_callers()))
        restored_counts = [
            call(lambda shard: shard.transition_count) for call in runner.get_shard_callers()
        ]
        assert len(restored_counts) == 2
        assert sum(restored_counts) >= 0.9 * row_count
        assert plan.shard.frame_capacity == pytest.approx(frame_capacity / 2, abs=1)
        runner.wait_for_progress()
        assert runner.restart_log.count == 0
