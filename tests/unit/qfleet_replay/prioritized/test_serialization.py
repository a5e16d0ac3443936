import json

import lz4.block
import numpy as np
import pytest

from qfleet.config.loader import load_config
from qfleet.trainer.planner import prepare_run
from qfleet_core.utils.running_statistics import RunningStatistics
from qfleet_replay.prioritized.serialization import (
    ShardMetadata,
    export_chunk,
    load_chunk,
    load_metadata,
    set_first_sequence_number,
)
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor, create_plan
from tests.support.envs import ScriptedEnv, create_noise_env
from tests.support.runs import STORED_DIRECTORY
from tests.support.stored_files import read_stored_arrays

STATISTICS_KEYS = {"moments.count", "moments.mean", "moments.variance"}


def export_first_segment(plan):
    """Return the chunk of a shard that holds one segment, and that segment."""
    message = create_actor(plan).collect_segment(0)
    shard = ReplayShard(plan, 0)
    shard.insert(message)
    return export_chunk(shard, 0).chunk, message.experience


def test_shard_metadata_in_stored_form_has_the_keys_of_format_1():
    metadata = ShardMetadata(
        leaf_values=np.array([0.25]),
        capacity=10,
        oldest_sequence_number=11,
        next_sequence_number=12,
        alpha=0.5,
        max_priority=2.5,
        inserted_count=13,
        sampled_count=14,
        sample_deficit=-1.5,
        warmup_credit=15,
        rng_state={"state": 16},
        observation_statistics=RunningStatistics(3, np.array([4.0]), np.array([5.0])),
    )
    arrays = metadata.to_arrays()
    assert ShardMetadata.from_arrays(arrays) == metadata  # Each array has one element.
    assert json.loads(arrays.pop("facts").tobytes()) == {
        "size": 10,
        "oldest": 11,
        "written": 12,
        "alpha": 0.5,
        "top_priority": 2.5,
        "gate": [13, 14, -1.5, 15],
        "random": {"state": 16},
    }
    assert {key: array.tolist() for key, array in arrays.items()} == {
        "leaves": [0.25],
        "moments.count": 3,
        "moments.mean": [4],
        "moments.variance": [5],
    }


def test_chunk_of_uncompressed_input_has_the_keys_and_fields_of_format_1():
    plan = create_plan(
        lambda: ScriptedEnv([1, 2, 4]),
        env__stack=2,
        actors__envs=1,
        actors__segment=3,
        algorithm__gamma=0.5,
        algorithm__cut_returns=False,
    )
    chunk, segment = export_first_segment(plan)
    assert chunk.keys() == {"rows", "frames.vector"}
    assert chunk["rows"].dtype.names == ("action", "reward", "discount", "age", "span")
    # The transitions follow one frame of history.
    assert chunk["frames.vector"][1:5, 0].tolist() == [0, 1, 2, 3]
    records = chunk["rows"][1:4]
    assert records["action"].tolist() == segment.action.tolist()
    assert records["reward"].tolist() == [3, 4, 4]
    assert records["discount"].tolist() == [0, 0, 0]
    assert records["age"].tolist() == [0, 1, 1]
    assert records["span"].tolist() == [3, 2, 1]


def test_chunk_of_compressed_input_has_the_keys_of_format_1_and_stores_each_block_once():
    settings = {"env__stack": 2, "actors__envs": 1, "actors__segment": 2, "algorithm__n_step": 1}
    chunk, segment = export_first_segment(create_plan(create_noise_env, **settings))
    first_block, second_block = segment.compressed_frames["image0"].blocks[::2]
    assert chunk.keys() == {"rows", "frames.image0", "sizes.image0", "frames.offset.image0"}
    assert chunk["frames.image0"].tobytes() == first_block + second_block
    assert chunk["sizes.image0"].tolist() == [len(first_block), 0, len(second_block), 0]
    assert chunk["frames.offset.image0"].tolist() == [0, 1, 0, 1]
    assert len(lz4.block.decompress(first_block)) == 2 * 84 * 84


@pytest.mark.parametrize(
    ("run_name", "frames_key", "optional_metadata_keys"),
    [
        ("format-1-replay", "frames.vector", STATISTICS_KEYS),
        ("format-1-naf", "frames.vector", set()),
        ("format-1-q-table", "frames.index", set()),
        ("format-1-q-network-huber-image", "frames.image0", set()),
    ],
)
def test_shard_loaded_from_stored_run_exports_the_same_files(
    run_name, frames_key, optional_metadata_keys
):
    stored_chunk = read_stored_arrays(run_name, "replay/*.npz", required_key="rows")
    stored_metadata = read_stored_arrays(run_name, "replay/*.npz", required_key="facts")
    assert stored_chunk.keys() == {"rows", frames_key}
    assert stored_metadata.keys() == {"leaves", "facts"} | optional_metadata_keys

    metadata = ShardMetadata.from_arrays(stored_metadata)
    shard = ReplayShard(prepare_run(load_config(STORED_DIRECTORY / run_name / "config.yaml")), 0)
    set_first_sequence_number(shard, metadata.oldest_sequence_number)
    load_chunk(
        shard,
        stored_chunk,
        slice(None),
        metadata.leaf_values,
        metadata.alpha,
        metadata.max_priority,
    )
    assert load_metadata(shard, metadata)

    export = export_chunk(shard, 0)
    np.testing.assert_equal(export.chunk, stored_chunk, strict=True)
    np.testing.assert_equal(export.metadata.to_arrays(), stored_metadata, strict=True)
