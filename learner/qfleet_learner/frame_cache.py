"""A copy of the replay shards' large frames on the learner's device."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.data.compression import decompress_frames
from qfleet_core.data.messages import EMPTY_CACHE_POSITION, CachePosition, CacheUpdate
from qfleet_core.networks.adapters import Tensors
from qfleet_core.run_plan import RunPlan, ShardPlan

WORD_BYTES = 8


class FrameCache:
    """Mirrors the rings of the shards `shard_indices`, so that each frame is uploaded only once.

    Attributes:
        frames: The compressed inputs by name, decompressed: [shards × frame capacity, ...].
        positions: How far it has followed each shard, by index.
    """

    def __init__(self, plan: RunPlan, shard_indices: range, device: torch.device) -> None:
        self._spec = plan.replay_spec
        self._capacity = cast(ShardPlan, plan.shard).frame_capacity
        self._shard_indices = shard_indices
        self.positions: dict[int, CachePosition] = dict.fromkeys(
            shard_indices, EMPTY_CACHE_POSITION
        )
        self.frames: Tensors = {}
        for name in self._spec.compressed_inputs:
            shape, dtype = self._spec.inputs[name]
            self.frames[name] = torch.empty(
                (len(shard_indices) * self._capacity, *shape),
                dtype=torch.from_numpy(np.zeros(0, dtype)).dtype,
                device=device,
            )

    def get_offset(self, shard_index: int) -> int:
        """Return the index in `frames` of the start of a shard's ring."""
        return self._shard_indices.index(shard_index) * self._capacity

    def apply_update(self, update: CacheUpdate, upload: Callable[[Any], Tensor]) -> None:
        """Write the new frames of `update`, unless it was applied already."""
        if self.positions[update.shard_index] == update.end:
            return
        self.positions[update.shard_index] = update.end
        offset = self.get_offset(update.shard_index)
        for name, stacks in update.frames.items():
            host_frames, (indices,) = decompress_frames(stacks, self._spec.inputs[name])
            is_contiguous = indices[-1] - indices[0] + 1 == len(indices)
            selection = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
            frames = upload(host_frames[selection])
            ring = self.frames[name][offset : offset + self._capacity]
            start = (update.end.sequence_number - len(frames)) % self._capacity
            count_before_wrap = min(len(frames), self._capacity - start)
            ring[start : start + count_before_wrap] = frames[:count_before_wrap]
            ring[: len(frames) - count_before_wrap] = frames[count_before_wrap:]


def gather_frames(frames: Tensor, indices: Tensor) -> Tensor:
    """Return `frames[indices]`, for contiguous `frames` [count, ...] and `indices` of any shape."""
    rows = frames.flatten(1)
    if rows[0].nbytes % WORD_BYTES == 0:
        rows = rows.view(torch.int64)  # A GPU copies one element per thread.
    selected = rows.index_select(0, indices.flatten()).view(frames.dtype)
    return selected.view(*indices.shape, *frames.shape[1:])
