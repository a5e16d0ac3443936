"""The storage of a replay shard."""

import numpy as np

from qfleet_core.data.batches import TransitionBatch
from qfleet_core.data.compression import (
    CompressedFrames,
    CompressedStacks,
    count_compressed_bytes,
    select_blocks,
)
from qfleet_core.data.frame_stack import compute_stack_indices
from qfleet_core.data.messages import Segment
from qfleet_core.utils.serialization import Arrays


class RingBuffer:
    """A ring of frames. Most frames are also the newest frame of one transition's observation.

    A frame's *sequence number* counts all frames written before it, and its *index* is that number
    modulo `capacity`. A transition finds its two frame stacks by offsets from its index, so each
    frame is stored once. The first segment determines the dtypes and shapes.

    Args:
        capacity: The number of frames.
        stack_size: The number of frames in an observation.

    Attributes:
        oldest_sequence_number: That of the oldest frame that is still stored.
        next_sequence_number: That of the next frame to be written.
        frames: The uncompressed inputs by name, each [capacity, ...].
        compressed_frames: The compressed inputs by name.
        records: [capacity], structured. One record per transition, so reading it is one cache miss.
        compressed_bytes: The memory of the LZ4 blocks.
    """

    def __init__(self, capacity: int, stack_size: int) -> None:
        self.capacity = capacity
        self.stack_size = stack_size
        self.oldest_sequence_number = 0
        self.next_sequence_number = 0
        self.frames: Arrays = {}
        self.compressed_frames: dict[str, CompressedFrames] = {}
        self.records: np.ndarray = np.zeros(0)
        self.compressed_bytes = 0

    @property
    def frame_count(self) -> int:
        """The number of frames that are stored."""
        return self.next_sequence_number - self.oldest_sequence_number

    @property
    def nbytes(self) -> int:
        """The memory of the arrays and of the LZ4 blocks."""
        arrays = [self.records, *self.frames.values()]
        for ring in self.compressed_frames.values():
            arrays += ring
        return self.compressed_bytes + sum(array.nbytes for array in arrays)

    def write_segment(self, segment: Segment) -> None:
        """Append the frames and transitions of `segment`, overwriting the oldest."""
        fields = {
            "action": segment.action,
            "reward": segment.reward,
            "discount": segment.discount,
            "history_length": segment.history_length,
            "bootstrap_offset": segment.bootstrap_offset,
        }
        if not len(self.records):
            self._allocate(segment, fields)
        frame_count = segment.frame_count
        self.evict_before(self.next_sequence_number + frame_count - self.capacity)
        start = self.next_sequence_number % self.capacity
        for name, frames in segment.frames.items():
            _write_wrapped(self.frames[name], start, frames)
        for name, compressed in segment.compressed_frames.items():
            _write_wrapped(self.compressed_frames[name].blocks, start, compressed.blocks)
            _write_wrapped(self.compressed_frames[name].offsets, start, compressed.offsets)
            self.compressed_bytes += count_compressed_bytes(compressed)
        records = np.empty(len(segment.frame_indices), self.records.dtype)
        for name, values in fields.items():
            records[name] = values
        self.records.put(segment.frame_indices + start, records, mode="wrap")
        self.next_sequence_number += frame_count

    def evict_before(self, sequence_number: int) -> None:
        """Drop the frames before `sequence_number`, and release their LZ4 blocks."""
        if sequence_number <= self.oldest_sequence_number:
            return
        for blocks, offsets in self.compressed_frames.values():
            indices = self.get_indices(self.oldest_sequence_number, sequence_number)
            evicted = CompressedFrames(blocks[indices], offsets[indices])
            self.compressed_bytes -= count_compressed_bytes(evicted)
            blocks[indices] = None
        self.oldest_sequence_number = sequence_number

    def read_transitions(
        self, indices: np.ndarray, weights: np.ndarray
    ) -> tuple[TransitionBatch[np.ndarray], np.ndarray | None]:
        """Return the transitions at `indices`, without their compressed inputs.

        If there are such inputs, the second result has the indices of their frames, which wrap
        around: those of each observation, and then those of its next observation.

        Args:
            indices: Indices of transitions, of shape [count].
            weights: Their importance weights, which become the batch's `weight`.
        """
        records = self.records.take(indices)
        next_indices = indices + records["bootstrap_offset"]
        if self.stack_size == 1:
            stack_indices = indices[:, None]
            next_stack_indices = next_indices[:, None]
        else:
            history_length = records["history_length"].astype(np.int64)
            next_history_length = history_length + records["bootstrap_offset"]
            stack_indices = compute_stack_indices(indices, history_length, self.stack_size)
            next_stack_indices = compute_stack_indices(
                next_indices, next_history_length, self.stack_size
            )
        batch = TransitionBatch(
            observation=self._read_frames(stack_indices),
            action=records["action"].copy(),
            reward=records["reward"].copy(),
            discount=records["discount"].copy(),
            next_observation=self._read_frames(next_stack_indices),
            weight=weights,
        )
        has_compressed = bool(self.compressed_frames)
        return batch, np.hstack([stack_indices, next_stack_indices]) if has_compressed else None

    def read_compressed_stacks(self, indices: np.ndarray | None) -> dict[str, CompressedStacks]:
        """Return each compressed input's frames at `indices` [stacks, frames per stack]."""
        if indices is None or not indices.size:
            return {}
        return {name: select_blocks(ring, indices) for name, ring in self.compressed_frames.items()}

    def get_indices(self, start: int, stop: int) -> np.ndarray:
        """Return the indices of the sequence numbers in `range(start, stop)`."""
        first_index = start % self.capacity
        indices = np.arange(first_index, first_index + stop - start)
        indices[self.capacity - first_index :] -= self.capacity
        return indices

    def get_sequence_numbers(self, indices: np.ndarray) -> np.ndarray:
        """Return the sequence numbers of the frames that are now at `indices`."""
        write_index = self.next_sequence_number % self.capacity
        lap_start = self.next_sequence_number - write_index
        return indices + lap_start - self.capacity * (indices >= write_index)

    def _read_frames(self, indices: np.ndarray) -> Arrays:
        return {name: ring.take(indices, axis=0, mode="wrap") for name, ring in self.frames.items()}

    def _allocate(self, segment: Segment, fields: Arrays) -> None:
        for name, frames in segment.frames.items():
            self.frames[name] = np.empty((self.capacity, *frames.shape[1:]), frames.dtype)
        for name in segment.compressed_frames:
            self.compressed_frames[name] = CompressedFrames(
                np.empty(self.capacity, object), np.empty(self.capacity, np.uint8)
            )
        dtype = [(name, values.dtype, values.shape[1:]) for name, values in fields.items()]
        self.records = np.zeros(self.capacity, dtype)


def _write_wrapped(ring: np.ndarray, start: int, values: np.ndarray) -> None:
    count_before_wrap = min(len(values), len(ring) - start)
    ring[start : start + count_before_wrap] = values[:count_before_wrap]
    if count_before_wrap < len(values):
        ring[: len(values) - count_before_wrap] = values[count_before_wrap:]
