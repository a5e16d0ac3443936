from dataclasses import replace

import numpy as np
import pytest

from qfleet_core.data.messages import PriorityUpdate
from qfleet_core.errors import RunError
from qfleet_core.run_plan import ShardPlan
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor, create_message, create_plan
from tests.support.envs import create_noise_env


def create_shard(frame_capacity=4, batch_size=4, batches_per_sample=1, warmup=1, **settings):
    """Return a shard, by default without a rate limit."""
    plan = create_plan(algorithm__batch_size=batch_size, **{"replay__ratio": None} | settings)
    sizes = ShardPlan(frame_capacity, warmup, batches_per_sample, max_bytes=10**9, expected_bytes=0)
    return ReplayShard(replace(plan, shard=sizes), 0)


def insert_priorities(shard, priorities):
    """Insert one transition for each of `priorities`. Their rewards are 0, 1, 2, ..."""
    assert shard.insert(create_message(len(priorities), priorities))


def test_shard_with_priority_of_evicted_transition_drops_and_counts_it():
    shard = create_shard(batch_size=1, replay__alpha=1)
    insert_priorities(shard, [1])
    evicted_keys = shard.sample(0).keys
    insert_priorities(shard, [2, 2, 2, 2])
    shard.update_priorities(PriorityUpdate(evicted_keys, np.float32([100])))
    assert shard.tree.total == 8
    assert shard.get_stats()["late_priorities"] == 1
    shard.update_priorities(PriorityUpdate(shard.sample(0).keys, np.float32([100])))
    assert shard.tree.total == 106


def test_shard_with_priorities_of_its_predecessor_drops_and_counts_them():
    predecessor = create_shard(replay__alpha=1)
    shard = create_shard(replay__alpha=1)
    insert_priorities(predecessor, [1, 1, 1, 1])
    insert_priorities(shard, [1, 1, 1, 1])
    shard.update_priorities(PriorityUpdate(predecessor.sample(0).keys, np.full(4, 9.0)))
    assert shard.tree.total == pytest.approx(4)
    assert shard.late_priority_count == 4


def test_shard_without_initial_priority_uses_the_maximum_with_alpha_applied_once():
    shard = create_shard(replay__alpha=0.5)
    insert_priorities(shard, [16, 1])
    shard.insert(create_message(1))
    assert shard.tree.leaves.tolist() == pytest.approx([4, 1, 4, 0])


def test_shard_with_zero_negative_or_nan_priorities_keeps_a_valid_tree():
    shard = create_shard(replay__alpha=1)
    insert_priorities(shard, [0, -2])
    assert 0 < shard.tree.leaves[0] < 1e-6
    assert shard.tree.leaves[1] == pytest.approx(2)
    message = "shard 0 received a priority that is NaN or infinite"
    with pytest.raises(RunError, match=message):
        insert_priorities(shard, [np.nan])
    with pytest.raises(RunError, match=message):
        shard.update_priorities(PriorityUpdate(shard.sample(0).keys, np.full(4, np.nan)))
    assert shard.tree.total == pytest.approx(2)
    assert shard.transition_count == 2


@pytest.mark.parametrize("priorities", [[1, 1], [2, 4]])
def test_shard_with_beta_one_gives_weights_that_cancel_the_sampling_frequency(priorities):
    shard = create_shard(batch_size=600, replay__alpha=1, replay__beta=1)
    insert_priorities(shard, priorities)
    batch = shard.sample(0).data
    indices = batch.reward.astype(int)
    expected_counts = [600 * priority / sum(priorities) for priority in priorities]
    assert np.bincount(indices).tolist() == expected_counts
    first_total_weight, second_total_weight = np.bincount(indices, batch.weight)
    assert first_total_weight == pytest.approx(second_total_weight)


def test_shard_over_the_run_anneals_beta_to_one():
    shard = create_shard(batch_size=5, replay__alpha=1, replay__beta=0.5)
    insert_priorities(shard, [1, 4])
    min_weights = [shard.sample(progress).data.weight.min() for progress in (0, 0.5, 1)]
    assert min_weights == pytest.approx([0.5, 0.25**0.75, 0.25])


def test_shard_with_uniform_replay_ignores_priorities():
    shard = create_shard(batch_size=100, replay__prioritized=False)
    insert_priorities(shard, [1, 1000])
    sample = shard.sample(0)
    assert sample.data.reward.sum() == 50
    assert sample.keys is None
    assert (sample.data.weight == 1).all()


@pytest.mark.parametrize(("insert_attempts", "sample_attempts"), [(50, 1), (1, 50)])
def test_shard_with_either_side_slower_holds_the_replay_ratio(insert_attempts, sample_attempts):
    shard = create_shard(
        frame_capacity=5000, batch_size=32, batches_per_sample=16, warmup=1000, replay__ratio=8
    )
    update_count = 0
    for _ in range(1000):
        for _ in range(insert_attempts):
            if shard.rate_limiter.inserted_count < 11_000:
                shard.insert(create_message(100))
        update_count += sum(16 for _ in range(sample_attempts) if shard.sample(0))
    assert 2500 <= update_count <= 2500 + 2 * 16  # It may exceed by the tolerance and one sample.


def test_shard_with_incompressible_frames_evicts_early_to_stay_within_its_memory_limit():
    settings = {"actors__envs": 2, "replay__ratio": None, "replay__warmup": 1, "env__stack": 4}
    plan = create_plan(create_noise_env, **settings)
    plan.shard = replace(plan.shard, frame_capacity=2000, max_bytes=2_000_000)
    actor = create_actor(plan)
    shard = ReplayShard(plan, 0)
    for _ in range(10):
        shard.insert(actor.collect_segment(0))
        assert shard.get_stats()["bytes"] <= 2_000_000
        assert None not in shard.sample(0).compressed_stacks["image0"].blocks
    assert shard.get_stats()["evicted_early"] > 0
    assert shard.transition_count == np.count_nonzero(shard.tree.leaves) > 100
