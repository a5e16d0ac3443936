"""The stored form of a replay shard, and the operations that save and load it.

Frames never change once written, so each is saved once, in a *chunk* of about `CHUNK_BYTES`.
Everything that does change is in the shard's *metadata*, which is saved each time.

A chunk holds these arrays, with one entry per frame:

- `rows`: records with the fields `action`, `reward`, `discount`, `age` (the history length) and
  `span` (the bootstrap offset).
- `frames.NAME`: the frames of an input. For a compressed input, its LZ4 blocks, concatenated.
- `sizes.NAME`: for a compressed input, each block's size, or 0 for a frame that is in the previous
  frame's block.
- `frames.offset.NAME`: for a compressed input, each frame's position within its block.
"""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qfleet_core.data.compression import CompressedFrames
from qfleet_core.data.messages import Segment
from qfleet_core.utils.running_statistics import RunningStatistics
from qfleet_core.utils.serialization import (
    Arrays,
    add_prefix,
    decode_json,
    encode_json,
    strip_prefix,
)

if TYPE_CHECKING:  # The driver imports this module, and must not pay for importing Numba.
    from qfleet_replay.prioritized.shard import ReplayShard

CHUNK_BYTES = 8_000_000

# The stored name of each field of the ring's records.
_STORED_FIELD_NAMES = {
    "action": "action",
    "reward": "reward",
    "discount": "discount",
    "history_length": "age",
    "bootstrap_offset": "span",
}


@dataclass(frozen=True)
class ShardMetadata:
    """The part of a shard's state that changes.

    Attributes:
        leaf_values: The sum tree leaf of each stored frame, oldest first.
        capacity: The ring's capacity.
        oldest_sequence_number: That of the oldest stored frame.
        next_sequence_number: That of the next frame to be written.
        alpha: The priority exponent in `leaf_values`.
        max_priority: The highest priority so far.
        inserted_count: The rate limiter's count of inserts.
        sampled_count: The rate limiter's count of samples.
        sample_deficit: The rate limiter's deficit.
        warmup_credit: Transitions from an earlier checkpoint that count towards the warmup.
        rng_state: The state of the shard's generator.
        observation_statistics: Those that no sample has carried to the learner yet.
    """

    leaf_values: np.ndarray
    capacity: int
    oldest_sequence_number: int
    next_sequence_number: int
    alpha: float
    max_priority: float
    inserted_count: int
    sampled_count: int
    sample_deficit: float
    warmup_credit: int
    rng_state: Any
    observation_statistics: RunningStatistics | None

    def to_arrays(self) -> Arrays:
        """Return the stored form."""
        scalars = {
            "size": self.capacity,
            "oldest": self.oldest_sequence_number,
            "written": self.next_sequence_number,
            "alpha": self.alpha,
            "top_priority": self.max_priority,
            "gate": [
                self.inserted_count,
                self.sampled_count,
                self.sample_deficit,
                self.warmup_credit,
            ],
            "random": self.rng_state,
        }
        arrays = {"leaves": self.leaf_values, "facts": encode_json(scalars)}
        if self.observation_statistics:
            arrays |= add_prefix("moments.", self.observation_statistics.to_arrays())
        return arrays

    @staticmethod
    def from_arrays(arrays: Arrays) -> ShardMetadata:
        """Return the metadata that `to_arrays` stored."""
        scalars = decode_json(arrays["facts"])
        inserted_count, sampled_count, sample_deficit, warmup_credit = scalars["gate"]
        return ShardMetadata(
            leaf_values=arrays["leaves"],
            capacity=scalars["size"],
            oldest_sequence_number=scalars["oldest"],
            next_sequence_number=scalars["written"],
            alpha=scalars["alpha"],
            max_priority=scalars["top_priority"],
            inserted_count=inserted_count,
            sampled_count=sampled_count,
            sample_deficit=sample_deficit,
            warmup_credit=warmup_credit,
            rng_state=scalars["random"],
            observation_statistics=RunningStatistics.from_arrays(strip_prefix("moments.", arrays)),
        )


class ChunkExport(NamedTuple):
    """The result of `export_chunk`.

    Attributes:
        sequence_numbers: The frames in the chunk. It may be empty.
        chunk: The stored form of those frames.
        metadata: Set if the chunk reaches the newest frame, which completes the checkpoint.
    """

    sequence_numbers: range
    chunk: Arrays
    metadata: ShardMetadata | None


def export_chunk(shard: ReplayShard, start: int) -> ChunkExport:
    """Copy the next chunk, from sequence number `start` or from the oldest frame if later."""
    ring = shard.ring
    start = max(start, ring.oldest_sequence_number)
    bytes_per_frame = (ring.nbytes - ring.compressed_bytes) / ring.capacity
    bytes_per_frame += ring.compressed_bytes / max(ring.frame_count, 1)
    stop = min(ring.next_sequence_number, start + 1 + int(CHUNK_BYTES / max(bytes_per_frame, 1)))
    indices = ring.get_indices(start, stop)

    records = ring.records.take(indices)
    stored_dtype = [
        (_STORED_FIELD_NAMES[name], records.dtype[name]) for name in records.dtype.names or ()
    ]
    chunk = {"rows": records.view(stored_dtype) if stored_dtype else records}
    for name, frames in ring.frames.items():
        chunk[f"frames.{name}"] = frames.take(indices, axis=0)
    for name, compressed in ring.compressed_frames.items():
        blocks = compressed.blocks.take(indices)
        blocks[1:][blocks[1:] == blocks[:-1]] = b""
        chunk[f"sizes.{name}"] = np.fromiter(map(len, blocks), np.int32, len(blocks))
        chunk[f"frames.{name}"] = np.frombuffer(b"".join(blocks), np.uint8)
        chunk[f"frames.offset.{name}"] = compressed.offsets.take(indices)
    is_last = stop == ring.next_sequence_number
    return ChunkExport(range(start, stop), chunk, _export_metadata(shard) if is_last else None)


def _export_metadata(shard: ReplayShard) -> ShardMetadata:
    ring = shard.ring
    limiter = shard.rate_limiter
    return ShardMetadata(
        leaf_values=np.roll(shard.tree.leaves, -ring.oldest_sequence_number)[: ring.frame_count],
        capacity=ring.capacity,
        oldest_sequence_number=ring.oldest_sequence_number,
        next_sequence_number=ring.next_sequence_number,
        alpha=shard.alpha,
        max_priority=shard.max_priority,
        inserted_count=limiter.inserted_count,
        sampled_count=limiter.sampled_count,
        sample_deficit=limiter.sample_deficit,
        warmup_credit=shard.sizes.warmup - limiter.warmup,
        rng_state=shard.rng.bit_generator.state,
        observation_statistics=shard.observation_statistics,
    )


def set_first_sequence_number(shard: ReplayShard, sequence_number: int) -> None:
    """Make an empty shard start at `sequence_number`, so that frames get their old indices."""
    shard.ring.oldest_sequence_number = sequence_number
    shard.ring.next_sequence_number = sequence_number


def load_chunk(
    shard: ReplayShard,
    chunk: Arrays,
    window: slice,
    leaf_values: np.ndarray,
    stored_alpha: float,
    max_priority: float,
) -> None:
    """Append part of a chunk, which any shard may have saved.

    Transitions that need frames outside that part are left out.

    Args:
        shard: The shard to load into.
        chunk: What `export_chunk` returned.
        window: The frames of `chunk` to load.
        leaf_values: The stored sum tree leaves of those frames.
        stored_alpha: The priority exponent in `leaf_values`.
        max_priority: The highest priority of the shard that saved the chunk.
    """
    stored_frames = strip_prefix("frames.", chunk)
    compressed_frames = {}
    for name, sizes in strip_prefix("sizes.", chunk).items():
        blocks = _split_blocks(stored_frames.pop(name), sizes)
        # Without offsets, each frame has a block of its own.
        offsets = stored_frames.pop(f"offset.{name}", np.zeros(len(sizes), np.uint8))
        compressed_frames[name] = CompressedFrames(blocks[window], offsets[window])
    records = chunk["rows"][window]
    indices = np.arange(len(records))
    segment = Segment(
        frames={name: frames[window] for name, frames in stored_frames.items()},
        compressed_frames=compressed_frames,
        frame_indices=indices,
        history_length=records["age"],
        bootstrap_offset=records["span"],
        action=records["action"],
        reward=records["reward"],
        discount=records["discount"],
        priorities=None,
    )
    has_history = indices >= segment.history_length
    has_next_observation = indices + segment.bootstrap_offset < len(records)
    is_complete = (leaf_values > 0) & has_history & has_next_observation
    shard.store_segment(
        segment, _convert_alpha(leaf_values, stored_alpha, shard.alpha) * is_complete
    )
    shard.max_priority = max(shard.max_priority, max_priority)
    shard.rate_limiter.warmup = shard.sizes.warmup - shard.transition_count


def _split_blocks(concatenated: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return each frame's LZ4 block, as an array of dtype object."""
    data = concatenated.tobytes()
    boundaries = [0, *np.cumsum(sizes[sizes > 0]).tolist()]
    blocks = np.fromiter((data[a:b] for a, b in itertools.pairwise(boundaries)), object)
    return blocks[np.cumsum(sizes > 0) - 1]


def load_metadata(shard: ReplayShard, metadata: ShardMetadata) -> bool:
    """Restore the exact saved state, if the shard holds exactly the saved frames.

    Returns:
        Whether it did. If not, the shard keeps what `load_chunk` gave it.
    """
    ring = shard.ring
    if (
        ring.capacity != metadata.capacity
        or ring.oldest_sequence_number != metadata.oldest_sequence_number
        or ring.next_sequence_number != metadata.next_sequence_number
    ):
        return False
    indices = ring.get_indices(ring.oldest_sequence_number, ring.next_sequence_number)
    shard.tree.set_leaves(
        indices, _convert_alpha(metadata.leaf_values, metadata.alpha, shard.alpha)
    )
    shard.transition_count = int(np.count_nonzero(metadata.leaf_values))
    limiter = shard.rate_limiter
    limiter.inserted_count = metadata.inserted_count
    limiter.sampled_count = metadata.sampled_count
    limiter.warmup = shard.sizes.warmup - metadata.warmup_credit
    is_limiting = limiter.ratio and limiter.inserted_count >= limiter.warmup
    limiter.sample_deficit = metadata.sample_deficit if is_limiting else 0.0
    shard.rng.bit_generator.state = metadata.rng_state
    shard.observation_statistics = metadata.observation_statistics
    return True


def _convert_alpha(leaf_values: np.ndarray, stored_alpha: float, alpha: float) -> np.ndarray:
    """Return a copy of `leaf_values` for a run that resumes with another priority exponent."""
    if stored_alpha in (0, alpha):
        return np.array(leaf_values)
    return leaf_values ** (alpha / stored_alpha) * (leaf_values > 0)
