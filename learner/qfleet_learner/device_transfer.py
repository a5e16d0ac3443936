"""Moves samples to the learner's device, and results back to the host."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from qfleet_core.data.batches import Batch, RolloutBatch
from qfleet_core.data.compression import CompressedStacks, decompress_frames
from qfleet_core.data.frame_stack import compute_stack_indices
from qfleet_core.data.messages import CachePosition, Sample
from qfleet_core.specs import EnvironmentSpec
from qfleet_core.utils.trees import list_leaves, map_leaves, split_tree
from qfleet_learner.frame_cache import FrameCache, gather_frames


class DeviceSample(NamedTuple):
    """A sample's `data` on the device, and its frames' `stack_indices` in the cache, if any."""

    data: Batch[Tensor]
    stack_indices: Tensor | None


class BatchLoader:
    """Splits samples into batches on `device`, with their frames from `frame_cache` if it has them.

    On CUDA, uploads go through pinned memory on their own stream, so they overlap with updates.
    """

    def __init__(
        self, spec: EnvironmentSpec, device: torch.device, frame_cache: FrameCache | None = None
    ) -> None:
        self.spec = spec
        self.device = device
        self.frame_cache = frame_cache
        self._upload_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def get_cache_position(self, shard_index: int) -> CachePosition | None:
        """Return the position to send with a request for a sample, or None without a cache."""
        return self.frame_cache.positions[shard_index] if self.frame_cache else None

    def update_cache(self, sample: Sample) -> None:
        """Cache the new frames of `sample`. No earlier sample may be loaded after this."""
        if self.frame_cache and sample.cache_update:
            self.frame_cache.apply_update(sample.cache_update, self._upload)

    def upload_sample(self, sample: Sample) -> DeviceSample:
        """Move all of `sample` to the device, except for its `compressed_stacks`."""
        self.update_cache(sample)
        data = sample.data
        update = sample.cache_update
        indices = None
        if self.frame_cache and update and update.stack_indices is not None:
            indices = update.stack_indices + self.frame_cache.get_offset(update.shard_index)
        if isinstance(data, RolloutBatch) and data.history_length is not None:
            return DeviceSample(self._upload_unstacked_rollout(data, data.history_length), None)
        return self._upload(DeviceSample(cast(Any, data), cast(Any, indices)))

    def split_batches(self, sample: DeviceSample, count: int) -> Iterator[Batch[Tensor]]:
        """Yield `count` batches, with their frames from the cache. It is a static function."""
        for batch, indices in split_tree(lambda tensor: tensor.chunk(count), sample):
            if self.frame_cache and indices is not None:
                for name, frames in self.frame_cache.frames.items():
                    stacks = [gather_frames(frames, half) for half in indices.chunk(2, dim=1)]
                    batch.observation[name], batch.next_observation[name] = stacks
            yield batch

    def load_batches(self, sample: Sample) -> Iterator[Batch[Tensor]]:
        """Yield the sample's batches. Each one's frames are decompressed only when it is needed."""
        count = sample.batch_count
        indices_by_input = {
            name: np.split(stacks.indices, count)
            for name, stacks in sample.compressed_stacks.items()
        }
        batches: Iterator[Any] = self.split_batches(self.upload_sample(sample), count)
        for batch_index, batch in enumerate(batches):
            for name, indices in indices_by_input.items():
                blocks = sample.compressed_stacks[name].blocks
                stacks = self._load_stacks(name, CompressedStacks(blocks, indices[batch_index]))
                batch.observation[name], batch.next_observation[name] = stacks
            yield batch

    def _load_stacks(self, name: str, stacks: CompressedStacks) -> list[Tensor]:
        """Return the stacks of input `name` for the observation and for the next observation."""
        host_frames, host_indices = decompress_frames(stacks, self.spec.inputs[name])
        frames, *index_tensors = self._upload((host_frames, *np.hsplit(host_indices, 2)))
        return [gather_frames(frames, indices) for indices in index_tensors]

    def _upload_unstacked_rollout(
        self, rollout: RolloutBatch[np.ndarray], history_length: np.ndarray
    ) -> RolloutBatch[Tensor]:
        env_count, time_count = history_length.shape
        stack_size = self.spec.stack_size
        frame_indices = np.arange(env_count * (stack_size - 1 + time_count)).reshape(env_count, -1)
        indices = compute_stack_indices(frame_indices[:, -time_count:], history_length, stack_size)
        uploaded, device_indices = self._upload((rollout._replace(history_length=None), indices))
        for name, frames in uploaded.observation.items():
            uploaded.observation[name] = gather_frames(frames.flatten(0, 1), device_indices)
        return uploaded

    def _upload(self, arrays: Any) -> Any:
        """Return a tree of tensors on the device, for a tree of arrays."""
        tensors = map_leaves(_convert_to_tensor, arrays)
        if not self._upload_stream:
            return map_leaves(lambda tensor: tensor.to(self.device), tensors)
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._upload_stream):
            tensors = map_leaves(
                lambda tensor: tensor.pin_memory().to(self.device, non_blocking=True), tensors
            )
        compute_stream.wait_stream(self._upload_stream)
        for tensor in list_leaves(tensors):
            tensor.record_stream(compute_stream)
        return tensors


def _convert_to_tensor(array: np.ndarray) -> Tensor:
    # Arrays in Ray's object store are read-only, and must be copied.
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


class DeviceToHostCopy:
    """An asynchronous copy of a tree of `tensors` from `device`. Only `wait_for_arrays` blocks."""

    def __init__(self, tensors: Any, device: torch.device) -> None:
        self._tensors = map_leaves(lambda tensor: tensor.to("cpu", non_blocking=True), tensors)
        self._finished = None
        if device.type == "cuda":
            self._finished = torch.cuda.current_stream(device).record_event()

    def wait_for_arrays(self) -> Any:
        """Return the tree as NumPy arrays, once the copy has finished."""
        if self._finished:
            self._finished.synchronize()
        return map_leaves(Tensor.numpy, self._tensors)
