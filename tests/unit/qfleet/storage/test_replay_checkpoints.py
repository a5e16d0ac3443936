import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from qfleet.storage import replay_checkpoints
from qfleet_core.algorithms import off_policy
from qfleet_core.errors import RunError
from qfleet_replay.prioritized import serialization
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor, create_message, create_plan, read_all_transitions
from tests.support.envs import ScriptedEnv
from tests.support.processes import wait_until
from tests.support.saved_state import (
    create_replay_checkpointer,
    create_shard_caller,
    read_archive,
    restore_shards,
)

MESSAGE_SIZE = 50


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(serialization, "CHUNK_BYTES", 1000)


def save_with_callers(checkpointer, *callers):
    checkpointer.start_save(list(callers))
    wait_until(lambda: not checkpointer.is_saving)


def save_shards(checkpointer, *shards):
    save_with_callers(checkpointer, *map(create_shard_caller, shards))


def read_columns(shards):
    """Return the fields and the sum tree leaf of every transition that can be sampled."""
    tables = []
    for shard in filter(lambda shard: shard.transition_count, shards):
        indices = shard.tree.leaves.nonzero()[0]
        assert len(indices) == shard.transition_count
        batch, _ = shard.ring.read_transitions(indices, np.ones(len(indices)))
        tables.append(
            {
                "observation": batch.observation["vector"],
                "next_observation": batch.next_observation["vector"],
                "action": batch.action,
                "reward": batch.reward,
                "discount": batch.discount,
                "leaf": shard.tree.leaves[indices],
            }
        )
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def create_replay_plan(shard_count=1, capacity=1000, **settings):
    settings |= {"replay__shards": shard_count, "replay__capacity": capacity, "replay__ratio": None}
    return create_plan(actors__envs=1, replay__warmup=100, **settings)


def create_filled_shards(plan, transition_count):
    """Return shards with transitions numbered from 1. The number is the priority and the reward."""
    shards = [ReplayShard(plan, index) for index in range(plan.buffer_count)]
    for message_index, first in enumerate(range(1, transition_count, MESSAGE_SIZE)):
        message = create_message(MESSAGE_SIZE, np.arange(first, first + MESSAGE_SIZE), first)
        shards[message_index % len(shards)].insert(message)
    return shards


def insert_uniform_message(shard, count=MESSAGE_SIZE, first_reward=0):
    shard.insert(create_message(count, np.ones(count), first_reward))


def save_filled_shards(output_directory, plan, transition_count):
    """Save new shards, and return the checkpointer and the shards."""
    checkpointer = create_replay_checkpointer(output_directory, plan)
    shards = create_filled_shards(plan, transition_count)
    save_shards(checkpointer, *shards)
    return checkpointer, shards


def test_save_writes_index_metadata_and_chunks_with_literal_keys(tmp_path):
    save_filled_shards(tmp_path, create_replay_plan(), 50)

    index = read_archive(tmp_path / "replay/index.npz")
    assert index.keys() == {"shards"}
    (entry,) = json.loads(index["shards"].tobytes())
    metadata_name, bounds, chunk_entries = entry
    assert bounds == [0, 50]
    # A frame takes 22 bytes, so a chunk exceeds 1,000 bytes with its 46th frame.
    assert [chunk_bounds for _, *chunk_bounds in chunk_entries] == [[0, 46], [46, 50]]

    metadata = read_archive(tmp_path / metadata_name)
    assert metadata.keys() == {"leaves", "facts"}
    scalars = json.loads(metadata["facts"].tobytes())
    assert scalars.pop("random")["bit_generator"] == "PCG64"
    assert scalars == {
        "size": 1094,  # 1,000 × (1 + n_step / segment), rounded up.
        "oldest": 0,
        "written": 50,
        "alpha": 0.6,
        "top_priority": 50,
        "gate": [50, 0, 0, 0],
    }

    chunk = read_archive(tmp_path / chunk_entries[1][0])
    assert chunk.keys() == {"rows", "frames.vector"}
    assert chunk["rows"].dtype.names == ("action", "reward", "discount", "age", "span")
    assert chunk["rows"]["reward"].tolist() == [47, 48, 49, 50]


@pytest.mark.parametrize(("saved_count", "restored_count"), [(1, 1), (1, 3), (3, 2), (2, 1)])
def test_restore_into_any_shard_count_returns_transitions_and_priorities(
    tmp_path, saved_count, restored_count
):
    save_filled_shards(tmp_path, create_replay_plan(saved_count), 600)
    shards = restore_shards(tmp_path, create_replay_plan(restored_count, replay__alpha=0.3))
    columns = read_columns(shards)
    assert sorted(columns["reward"]) == list(range(1, 601))
    np.testing.assert_allclose(columns["leaf"], columns["reward"] ** 0.3, rtol=1e-5)
    for shard in shards:
        assert shard.transition_count == 600 / restored_count
        assert shard.sample(0) is not None


def test_restore_into_smaller_capacity_keeps_newest_transitions(tmp_path):
    save_filled_shards(tmp_path, create_replay_plan(), 3000)
    plan = create_replay_plan(capacity=200)
    rewards = read_columns(restore_shards(tmp_path, plan))["reward"]
    assert sorted(rewards) == list(range(3001 - plan.shard.frame_capacity, 3001))


def test_restore_into_more_shards_keeps_frame_stacks_and_next_observations(tmp_path):
    def create_stacking_plan(shard_count):
        settings = {"env__stack": 3, "algorithm__cut_returns": False, "actors__envs": 2}
        settings |= {"replay__shards": shard_count, "replay__ratio": None}
        return create_plan(lambda: ScriptedEnv([1] * 9), **settings)

    def get_distinct_transitions(columns):
        pairs = zip(columns["observation"], columns["next_observation"], strict=True)
        return {(*stack.ravel(), *next_stack.ravel()) for stack, next_stack in pairs}

    plan = create_stacking_plan(1)
    actor = create_actor(plan)
    shard = ReplayShard(plan, 0)
    for _ in range(10):
        shard.insert(actor.collect_segment(0))
    save_shards(create_replay_checkpointer(tmp_path, plan), shard)

    columns = read_columns(restore_shards(tmp_path, create_stacking_plan(3)))
    assert get_distinct_transitions(columns) == get_distinct_transitions(read_columns([shard]))
    assert len(columns["leaf"]) > 0.8 * shard.transition_count
    assert len(read_columns(restore_shards(tmp_path, plan))["leaf"]) == shard.transition_count


class CounterImageEnv(ScriptedEnv):
    """Every pixel of its image equals its vector, which is a counter of observations."""

    observation_space = Dict(image=Box(0, 255, (40, 40), np.uint8), number=Box(0, 255, (1,)))
    counter = 0

    def get_observation(self):
        self.counter = (self.counter + 1) % 251
        image = np.full((40, 40), self.counter, np.uint8)
        return {"image": image, "number": np.float32([self.counter])}


def create_image_plan(shard_count):
    settings = {"replay__shards": shard_count, "replay__capacity": 300, "replay__ratio": None}
    settings |= {"env__stack": 4, "actors__envs": 1, "replay__warmup": 1}
    return create_plan(lambda: CounterImageEnv([1] * 13), **settings)


def assert_images_match_vectors(shards, spec):
    for shard in shards:
        batch = read_all_transitions(shard, spec)
        for observation in (batch.observation, batch.next_observation):
            assert (observation["image0"] == observation["vector"][..., None, None]).all()


def test_restore_with_compressed_blocks_split_across_chunks_keeps_images(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "CHUNK_BYTES", 7000)
    plan = create_image_plan(1)
    actor = create_actor(plan)
    shards = [ReplayShard(plan, 0)]
    for _ in range(15):  # The ring wraps around.
        shards[0].insert(actor.collect_segment(0))
    for shard_count in (1, 5, 2, 3, 1, 1):
        for shard in shards:
            shard.insert(actor.collect_segment(0))
        save_shards(create_replay_checkpointer(tmp_path, plan), *shards)
        plan = create_image_plan(shard_count)
        shards = restore_shards(tmp_path, plan)
        assert_images_match_vectors(shards, plan.spec)
        assert sum(shard.transition_count for shard in shards) > 150


def test_restore_from_chunks_without_offsets_gives_each_frame_its_own_block(tmp_path, monkeypatch):
    monkeypatch.setattr(off_policy, "choose_frames_per_block", lambda *_: 1)
    plan = create_image_plan(1)
    shard = ReplayShard(plan, 0)
    shard.insert(create_actor(plan).collect_segment(0))
    checkpointer = create_replay_checkpointer(tmp_path, plan)
    save_shards(checkpointer, shard)
    for name, _ in checkpointer.saved_shards[0].chunks:
        chunk = read_archive(tmp_path / name)
        assert not chunk.pop("frames.offset.image0").any()
        assert chunk.keys() == {"rows", "frames.vector", "frames.image0", "sizes.image0"}
        np.savez(tmp_path / name, **chunk)

    (restored,) = restore_shards(tmp_path, plan)

    assert_images_match_vectors([restored], plan.spec)
    assert restored.transition_count == shard.transition_count > 0


def test_save_after_inserts_writes_only_new_frames_and_removes_overwritten_ones(tmp_path):
    checkpointer, (shard,) = save_filled_shards(tmp_path, create_replay_plan(), 1000)
    first_paths = set(tmp_path.glob("replay/*"))

    insert_uniform_message(shard, count=40)  # It fits in one chunk.
    save_shards(checkpointer, shard)
    assert len(set(tmp_path.glob("replay/*")) - first_paths) == 2  # One chunk and the metadata.

    for _ in range(25):
        insert_uniform_message(shard)
    save_shards(checkpointer, shard)
    assert first_paths & set(tmp_path.glob("replay/*")) == {tmp_path / "replay/index.npz"}


def test_save_during_inserts_stores_final_state_of_shard(tmp_path):
    plan = create_replay_plan()
    (shard,) = create_filled_shards(plan, 2000)
    first_rewards = iter(range(5000, 9000, 20))

    def call_after_insert(function, *arguments):
        insert_uniform_message(shard, count=20, first_reward=next(first_rewards))
        return function(shard, *arguments)

    save_with_callers(create_replay_checkpointer(tmp_path, plan), call_after_insert)
    np.testing.assert_equal(read_columns(restore_shards(tmp_path, plan)), read_columns([shard]))


def test_save_with_unavailable_shard_keeps_its_previous_checkpoint(tmp_path):
    def call_failed_shard(*arguments):
        raise RunError("the shard has failed")

    plan = create_replay_plan(2)
    checkpointer, shards = save_filled_shards(tmp_path, plan, 400)
    for unavailable_caller in (None, call_failed_shard):
        insert_uniform_message(shards[0])
        save_with_callers(checkpointer, create_shard_caller(shards[0]), unavailable_caller)
    assert [shard.transition_count for shard in restore_shards(tmp_path, plan)] == [300, 200]


def test_restore_with_corrupt_chunk_loses_only_its_transitions(tmp_path, caplog):
    plan = create_replay_plan()
    checkpointer, _ = save_filled_shards(tmp_path, plan, 600)
    name, sequence_numbers = checkpointer.saved_shards[0].chunks[1]
    (tmp_path / name).write_bytes(b"PK")
    rewards = read_columns(restore_shards(tmp_path, plan))["reward"]
    assert set(range(1, 601)) - set(rewards) == {number + 1 for number in sequence_numbers}
    assert name in caplog.text


def test_save_on_nearly_full_disk_warns_and_keeps_previous_checkpoint(
    tmp_path, monkeypatch, caplog
):
    plan = create_replay_plan()
    checkpointer, _ = save_filled_shards(tmp_path, plan, 200)
    monkeypatch.setattr(replay_checkpoints, "RESERVED_DISK_BYTES", 10**18)
    save_shards(checkpointer, *create_filled_shards(plan, 600))
    assert "nearly full" in caplog.text
    assert restore_shards(tmp_path, plan)[0].transition_count == 200
