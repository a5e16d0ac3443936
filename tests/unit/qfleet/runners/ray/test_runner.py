"""The parts of the Ray runner that need no Ray."""

import pytest

from qfleet.config.loader import load_config
from qfleet.runners.ray.runner import RayRunner, estimate_object_store_bytes
from qfleet.system.resources import Resources
from qfleet.trainer.planner import prepare_run
from qfleet_core.run_plan import ResumeState, ShardPlan
from tests.support.components import create_plan


def test_estimate_object_store_bytes_with_replay_uses_stored_frame_size():
    settings = {"actors__count": 3, "actors__envs": 4, "actors__segment": 9, "replay__shards": 2}
    plan = create_plan(runner="ray", **settings)
    plan.shard = ShardPlan(
        frame_capacity=1000, warmup=1, batches_per_sample=1, max_bytes=10**6, expected_bytes=50_000
    )
    # One segment of each actor is 12 × 10 frames of 50 bytes. The priorities are 8,000 bytes.
    assert estimate_object_store_bytes(plan) == 2 * (5 * 6000 + 8000)


def test_estimate_object_store_bytes_without_replay_uses_stacked_frame_size():
    settings = {"actors__count": 2, "actors__envs": 4, "algorithm__rollout": 512, "env__stack": 3}
    plan = create_plan(preset="ppo", runner="ray", **settings)
    # One segment of each actor is 8 × 65 observations of 3 frames, each of 16 bytes.
    assert estimate_object_store_bytes(plan) == 2 * 4 * 24_960


def test_estimate_object_store_bytes_for_95_atari_actors_reflects_compression():
    config = load_config("atari/apex", {"actors.count": 95})
    plan = prepare_run(config, Resources(cores=96, memory_bytes=10**11))
    frames_in_flight = (6 + 3) * 95 * 16 * 65  # 6 shards, 16 environments, segments of 64 steps.
    stored_frame_bytes = 265  # A Pong frame has 7,056 bytes before compression.
    expected_bytes = 2 * frames_in_flight * stored_frame_bytes
    assert estimate_object_store_bytes(plan) == pytest.approx(expected_bytes, rel=0.15)


def test_ray_runner_before_start_reports_resumed_counters_and_closes():
    plan = create_plan(runner="ray", replay__shards=2)
    plan.start = ResumeState(env_steps=500, updates=20)
    runner = RayRunner(plan, None)
    assert (runner.env_steps, runner.update_count) == (500, 20)
    assert runner.stop_training() is None
    assert runner.get_weights() is None
    assert runner.get_worker_statuses() == []
    assert runner.get_shard_callers() == [None, None]
    runner.close()
