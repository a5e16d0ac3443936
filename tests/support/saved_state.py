"""Reads back what a run directory stores."""

import numpy as np

from qfleet.storage.backend import StorageBackend
from qfleet.storage.replay_checkpoints import ReplayCheckpointer
from qfleet.storage.run_directory import get_run_directory
from qfleet_replay.prioritized.shard import ReplayShard


def read_files(directory, pattern="**/*"):
    """Return the content of each file that matches `pattern`, by path."""
    return {path: path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


def read_archive(path):
    """Return the arrays in an `.npz` file, without using qfleet's reader."""
    with np.load(path) as archive:
        return dict(archive)


def load_latest_checkpoint(run):
    return get_run_directory(run).checkpoints.load_latest_checkpoint()


def read_learner_state(run):
    """Return the newest checkpoint's learner arrays as bytes, and its repeatable counters."""
    checkpoint = load_latest_checkpoint(run)
    arrays = {key: array.tobytes() for key, array in checkpoint.state.learner.to_arrays().items()}
    return arrays, checkpoint.counters.env_steps, checkpoint.counters.episodes


def create_replay_checkpointer(output_directory, plan):
    backend = StorageBackend(output_directory)
    return ReplayCheckpointer(backend, plan.buffer_count, plan.shard.frame_capacity)


def create_shard_caller(shard):
    return lambda function, *arguments: function(shard, *arguments)


def restore_shards(output_directory, plan):
    """Return new shards of `plan` that hold the replay saved in `output_directory`."""
    checkpointer = create_replay_checkpointer(output_directory, plan)
    shards = [ReplayShard(plan, index) for index in range(plan.buffer_count)]
    for shard in shards:
        checkpointer.start_restore(shard.index, create_shard_caller(shard)).result()
    return shards
