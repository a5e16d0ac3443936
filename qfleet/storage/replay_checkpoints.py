"""Saves and restores replay shards in a background thread, one chunk at a time.

Files under `replay/` are never rewritten. The index, which is written last, names the valid ones.
`qfleet_replay.prioritized.serialization` defines their content.
"""

import logging
import math
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from qfleet.storage.backend import StorageBackend
from qfleet_core.errors import RunError, format_error
from qfleet_core.utils.serialization import Arrays, decode_json, encode_json
from qfleet_replay.prioritized import serialization
from qfleet_replay.prioritized.serialization import ShardMetadata

logger = logging.getLogger("qfleet")

INDEX_FILE = "replay/index.npz"
# Disk space that replay leaves free for the learner's checkpoints.
RESERVED_DISK_BYTES = 200_000_000
# A save is abandoned once it has copied this many times a shard's capacity.
MAX_COPIED_CAPACITIES = 3

# Called as `caller(function, *arguments)`, it returns `function(shard, *arguments)` from wherever
# the shard lives. It raises `RunError` if the shard has failed.
type ShardCaller = Callable[..., Any]


class ChunkFile(NamedTuple):
    """A chunk's file `name`, and the `sequence_numbers` of its frames."""

    name: str
    sequence_numbers: range


@dataclass(frozen=True)
class ShardFiles:
    """One shard's entry in the index.

    Attributes:
        metadata_name: The file with its `ShardMetadata`.
        sequence_numbers: The frames that it held.
        chunks: The files that hold those frames.
    """

    metadata_name: str
    sequence_numbers: range
    chunks: list[ChunkFile]

    def to_json(self) -> list[Any]:
        """Return the stored form."""
        chunks = [[name, numbers.start, numbers.stop] for name, numbers in self.chunks]
        numbers = self.sequence_numbers
        return [self.metadata_name, [numbers.start, numbers.stop], chunks]

    @staticmethod
    def from_json(stored: list[Any]) -> ShardFiles:
        """Return the entry that `to_json` stored."""
        metadata_name, bounds, chunks = stored
        chunk_files = [ChunkFile(name, range(start, stop)) for name, start, stop in chunks]
        return ShardFiles(metadata_name, range(*bounds), chunk_files)


class ReplayCheckpointer:
    """Checkpoints the replay shards of one run.

    Args:
        backend: The run directory's files.
        shard_count: The number of shards now, which may differ from the number saved.
        frame_capacity: The capacity of each shard now.

    Attributes:
        saved_shards: The entries of the current index.
        is_last_save_complete: Whether the most recent save has written every shard.
    """

    def __init__(self, backend: StorageBackend, shard_count: int, frame_capacity: int) -> None:
        self._backend = backend
        self._shard_count = shard_count
        self._frame_capacity = frame_capacity
        index = backend.read_arrays(INDEX_FILE)
        entries = decode_json(index["shards"]) if index else []
        self.saved_shards = [ShardFiles.from_json(entry) for entry in entries]
        # Shards whose sequence numbers match their saved chunks, so that those can be kept.
        self._incremental_shards: set[int] = set()
        self._executor = ThreadPoolExecutor(1, "qfleet-replay-checkpoints")
        self._save_future: Future | None = None
        self._is_closing = False
        self.is_last_save_complete = False

    @property
    def is_saving(self) -> bool:
        """Whether a save is queued or running."""
        return bool(self._save_future and not self._save_future.done())

    def start_save(self, shards: list[ShardCaller | None]) -> Future:
        """Start saving `shards`. One that is None is unavailable, and keeps its last checkpoint."""
        self._save_future = self._executor.submit(self._save_shards, shards)
        return self._save_future

    def set_shard_sizes(self, shard_count: int, frame_capacity: int) -> None:
        """Restore into other shards from now on. No save or restore may be in progress."""
        self._shard_count = shard_count
        self._frame_capacity = frame_capacity
        self._incremental_shards.clear()

    def start_restore(self, index: int, shard: ShardCaller) -> Future:
        """Start loading the saved transitions into the new, empty `shard` number `index`."""
        return self._executor.submit(self._restore_shard, index, shard)

    def close(self) -> None:
        """Abandon any save or restore in progress. The previous checkpoint remains valid."""
        self._is_closing = True
        self._executor.shutdown(cancel_futures=True)

    @property
    def _has_same_shard_count(self) -> bool:
        return len(self.saved_shards) == self._shard_count

    def _save_shards(self, shards: list[ShardCaller | None]) -> None:
        self.is_last_save_complete = False
        try:
            new_entries = {}
            for index, shard in enumerate(shards):
                if shard and (entry := self._save_shard(index, shard)):
                    new_entries[index] = entry
            self._write_index(new_entries)
            self.is_last_save_complete = len(new_entries) == self._shard_count
        except Exception as error:
            logger.warning("replay was not saved: %s", format_error(error))
        self._remove_unreferenced_files()

    def _write_index(self, new_entries: dict[int, ShardFiles]) -> None:
        """Replace the index, if every shard has a new entry or a previous one."""
        previous_entries = dict(enumerate(self.saved_shards)) if self._has_same_shard_count else {}
        entries = previous_entries | new_entries
        if not new_entries or len(entries) < self._shard_count:
            return
        saved_shards = [entries[index] for index in range(self._shard_count)]
        stored = encode_json([entry.to_json() for entry in saved_shards])
        self._backend.write_arrays(INDEX_FILE, {"shards": stored})
        self.saved_shards = saved_shards
        self._incremental_shards.update(new_entries)

    def _remove_unreferenced_files(self) -> None:
        referenced = {INDEX_FILE}
        for entry in self.saved_shards:
            referenced |= {entry.metadata_name, *(chunk.name for chunk in entry.chunks)}
        for name in set(self._backend.list_files("replay/*.npz")) - referenced:
            self._backend.remove_file(name)

    def _save_shard(self, index: int, shard: ShardCaller) -> ShardFiles | None:
        """Write the frames that are not saved yet. Return None if the shard or the run ends."""
        chunks = []
        next_number = 0
        if index in self._incremental_shards:
            chunks = list(self.saved_shards[index].chunks)
            next_number = self.saved_shards[index].sequence_numbers.stop
        copied_count = 0
        metadata = None
        while not metadata:
            if self._is_closing:
                return None
            if copied_count > MAX_COPIED_CAPACITIES * self._frame_capacity:
                raise OSError(
                    f"replay shard {index} receives inserts faster than it can be saved: copied "
                    f"{copied_count:,} frames, over {MAX_COPIED_CAPACITIES} times its capacity of "
                    f"{self._frame_capacity:,}. Use faster storage or set checkpoint.replay=false."
                )
            try:
                numbers, chunk, metadata = shard(serialization.export_chunk, next_number)
            except RunError:
                return None
            if numbers:
                chunks.append(ChunkFile(self._write_new_file(chunk), numbers))
            next_number = numbers.stop
            copied_count += len(numbers)
        held = range(metadata.oldest_sequence_number, next_number)
        live_chunks = [chunk for chunk in chunks if chunk.sequence_numbers.stop > held.start]
        return ShardFiles(self._write_new_file(metadata.to_arrays()), held, live_chunks)

    def _write_new_file(self, arrays: Arrays) -> str:
        needed_bytes = RESERVED_DISK_BYTES + sum(array.nbytes for array in arrays.values())
        if self._backend.get_free_bytes() < needed_bytes:
            raise OSError(f"the disk is nearly full: under {needed_bytes / 1e6:,.0f} MB is free")
        name = f"replay/{uuid.uuid4().hex}.npz"
        self._backend.write_arrays(name, arrays)
        return name

    def _restore_shard(self, index: int, shard: ShardCaller) -> None:
        self._incremental_shards.discard(index)
        for entry, numbers in self._assign_frames(index):
            metadata_arrays = self._backend.read_arrays(entry.metadata_name)
            if not metadata_arrays:
                continue
            metadata = ShardMetadata.from_arrays(metadata_arrays)
            numbers = range(max(numbers.start, numbers.stop - self._frame_capacity), numbers.stop)
            if self._has_same_shard_count:
                shard(serialization.set_first_sequence_number, numbers.start)
            is_complete = self._load_chunks(shard, entry.chunks, numbers, metadata)
            can_be_exact = self._has_same_shard_count and is_complete
            if can_be_exact and shard(serialization.load_metadata, metadata):
                self._incremental_shards.add(index)

    def _load_chunks(
        self, shard: ShardCaller, chunks: list[ChunkFile], numbers: range, metadata: ShardMetadata
    ) -> bool:
        """Load the frames with sequence `numbers`. Return whether no chunk was lost."""
        is_complete = True
        for name, chunk_numbers in chunks:
            if self._is_closing:
                raise RunError("the run ended while replay was being restored")
            start = max(numbers.start, chunk_numbers.start)
            stop = min(numbers.stop, chunk_numbers.stop)
            if start >= stop:
                continue
            chunk = self._backend.read_arrays(name)
            if not chunk:
                is_complete = False
                continue
            oldest = metadata.oldest_sequence_number
            shard(
                serialization.load_chunk,
                chunk,
                slice(start - chunk_numbers.start, stop - chunk_numbers.start),
                metadata.leaf_values[start - oldest : stop - oldest],
                metadata.alpha,
                metadata.max_priority,
            )
        return is_complete

    def _assign_frames(self, index: int) -> Iterator[tuple[ShardFiles, range]]:
        """Yield a shard's own saved frames or, if the count has changed, an equal part of all."""
        if self._has_same_shard_count:
            yield self.saved_shards[index], self.saved_shards[index].sequence_numbers
            return
        total_count = sum(len(entry.sequence_numbers) for entry in self.saved_shards)
        frames_per_shard = math.ceil(total_count / self._shard_count)
        offset = frames_per_shard * index  # From the start of the current entry.
        for entry in self.saved_shards:
            numbers = entry.sequence_numbers[max(offset, 0) : max(offset + frames_per_shard, 0)]
            if numbers:
                yield entry, numbers
            offset -= len(entry.sequence_numbers)
