from contextlib import closing

import numpy as np
import pytest
import torch

from qfleet.storage.replay_checkpoints import ReplayCheckpointer
from qfleet.storage.run_directory import get_run_directory
from qfleet_learner.device_transfer import BatchLoader
from qfleet_learner.frame_cache import FrameCache, gather_frames
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor, create_plan
from tests.support.envs import create_noise_env
from tests.support.processes import wait_until

CPU = torch.device("cpu")


class CacheComparison:
    """Feeds two copies of a shard, and samples one through a cache and the other without."""

    def __init__(self, plan, shard_index=0):
        self.plan = plan
        self.shard_index = shard_index
        self.actor = create_actor(plan)
        self.restart_shards()
        self.restart_learner()

    def restart_shards(self):
        self.shards = [ReplayShard(self.plan, self.shard_index) for _ in range(2)]
        self.shards[0].max_update_frames = 45  # A refill takes several samples, and splits blocks.

    def restart_learner(self):
        self.loader = BatchLoader(self.plan.spec, CPU, FrameCache(self.plan, range(2), CPU))

    def compare_samples(self, count):
        """Insert and sample `count` times. Return whether each sample came from the cache."""
        were_cached = []
        for _ in range(count):
            message = self.actor.collect_segment(0)
            assert all(shard.insert(message) for shard in self.shards)
            sample = self.shards[0].sample(0, self.loader.get_cache_position(self.shard_index))
            expected = BatchLoader(self.plan.spec, CPU).load_batches(self.shards[1].sample(0))
            batches = self.loader.load_batches(sample)
            torch.testing.assert_close(list(batches), list(expected), atol=0, rtol=0)
            were_cached.append(not sample.compressed_stacks)
        return were_cached


@pytest.fixture
def plan():
    return create_plan(
        lambda: create_noise_env((40, 40)),
        env__stack=3,
        env__max_episode_steps=7,
        actors__envs=2,
        actors__segment=5,
        algorithm__batch_size=8,
        replay__capacity=100,
        replay__shards=2,
        replay__warmup=1,
        replay__ratio=None,
        learner__frame_cache=True,
    )


@pytest.mark.parametrize("shard_index", [0, 1])
def test_cached_batches_equal_uncached_ones_through_wrap_around(plan, shard_index):
    comparison = CacheComparison(plan, shard_index)
    assert all(comparison.compare_samples(16))
    assert comparison.shards[0].ring.next_sequence_number > 3 * plan.shard.frame_capacity


def test_cached_batches_equal_uncached_ones_after_restart_of_shard_or_learner(plan):
    comparison = CacheComparison(plan)
    comparison.compare_samples(7)
    comparison.restart_shards()
    assert all(comparison.compare_samples(7))
    comparison.restart_learner()
    were_cached = comparison.compare_samples(6)
    assert were_cached == sorted(were_cached)
    assert (were_cached[0], were_cached[-1]) == (False, True)


def test_cached_batches_equal_uncached_ones_after_resume(plan, tmp_path):
    def bind_shard(shard):
        return lambda function, *arguments: function(shard, *arguments)

    def create_checkpointer():
        return ReplayCheckpointer(get_run_directory(tmp_path).backend, 1, plan.shard.frame_capacity)

    comparison = CacheComparison(plan)
    comparison.compare_samples(8)
    checkpointer = create_checkpointer()
    checkpointer.start_save([bind_shard(comparison.shards[0])])
    wait_until(lambda: not checkpointer.is_saving)
    checkpointer.close()
    comparison.restart_shards()
    comparison.restart_learner()
    for shard in comparison.shards:
        with closing(create_checkpointer()) as checkpointer:
            checkpointer.start_restore(0, bind_shard(shard)).result()
        assert shard.transition_count > 30
    were_cached = comparison.compare_samples(6)
    assert (were_cached[0], were_cached[-1]) == (False, True)


@pytest.mark.parametrize("shape", [(4, 4), (3, 3)])
def test_gather_frames_of_any_size_equals_indexing(shape):
    frames = torch.from_numpy(np.random.default_rng(0).integers(256, size=(5, *shape), dtype="u1"))
    indices = torch.tensor([[4, 0], [2, 2]])
    assert torch.equal(gather_frames(frames, indices), frames[indices])
