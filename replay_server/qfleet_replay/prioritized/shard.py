"""One shard of prioritized replay."""

import math
import uuid
from typing import cast

import numpy as np

from qfleet_core.algorithm_settings import OffPolicySettings
from qfleet_core.data.messages import (
    CachePosition,
    CacheUpdate,
    ExperienceMessage,
    PriorityUpdate,
    Sample,
    SampleKeys,
    Segment,
    Stats,
)
from qfleet_core.errors import RunError
from qfleet_core.run_plan import RandomStream, RunPlan, ShardPlan
from qfleet_core.utils.running_statistics import RunningStatistics, merge_statistics
from qfleet_replay.prioritized.ring_buffer import RingBuffer
from qfleet_replay.prioritized.sum_tree import SumTree
from qfleet_replay.rate_limiter import RateLimiter

MIN_PRIORITY = 1e-12
EVICTION_CHUNK_FRAMES = 64
MAX_CACHE_UPDATE_BYTES = 128_000_000  # After decompression.
_NO_OFFSETS = np.zeros(0, np.int64)


class ReplayShard:
    """An `ExperienceBuffer` that samples transitions in proportion to `priority ** alpha`.

    The sum tree has one leaf for each frame in the ring. A leaf is 0 unless its frame belongs to a
    transition whose frames are all still stored. For a recurrent network, a frame and its
    "transition" are a whole sequence.

    Args:
        plan: The run's plan.
        index: The shard's index.

    Attributes:
        instance_id: A random number that tells this shard from others with the same index.
        max_update_frames: The most frames that one sample carries for a frame cache.
        transition_count: The number of transitions that can be sampled.
        max_priority: The highest priority so far.
        observation_statistics: Those of the observations inserted since the last sample.
    """

    def __init__(self, plan: RunPlan, index: int) -> None:
        self.index = index
        self.instance_id = uuid.uuid4().int >> 65
        self.settings = plan.config.replay
        self.sizes = cast(ShardPlan, plan.shard)
        self.alpha = self.settings.alpha if self.settings.prioritized else 0.0
        spec = plan.replay_spec
        learner_count = plan.config.learner.count
        self._steps_per_item = plan.steps_per_replay_item
        batch_steps = cast(OffPolicySettings, plan.config.algorithm).batch_size // learner_count
        self.batch_size = math.ceil(batch_steps / self._steps_per_item)
        self.rng = plan.create_rng(RandomStream.SHARD, index)
        self.ring = RingBuffer(self.sizes.frame_capacity, spec.stack_size)
        self.tree = SumTree(self.sizes.frame_capacity)
        tolerance = self.sizes.batches_per_sample * self.batch_size * learner_count
        self.rate_limiter = RateLimiter(self.settings.ratio, tolerance, self.sizes.warmup)
        segment_items = plan.segment_length // self._steps_per_item
        # It must exceed what arrives between two samples, or an empty cache would never catch up.
        all_segments_frames = plan.env_count * (segment_items + spec.stack_size)
        self.max_update_frames = max(
            MAX_CACHE_UPDATE_BYTES // spec.frame_bytes, 2 * all_segments_frames
        )
        self.transition_count = 0
        self.max_priority = 0.0
        self.observation_statistics: RunningStatistics | None = None
        self.late_priority_count = 0
        self.early_eviction_count = 0

    def insert(self, message: ExperienceMessage) -> bool:
        """Store the message's segment. Return False if the rate limiter refuses it for now."""
        self.rate_limiter.set_ratio(self.settings.ratio)
        if not self.rate_limiter.can_insert:
            return False
        segment = cast(Segment | None, message.experience)
        if segment is None or not len(segment.frame_indices):
            return True
        if segment.priorities is None:
            self.store_segment(segment, self._apply_alpha(self.max_priority or 1.0))
        else:
            leaf_values, max_priority = self._compute_leaf_values(segment.priorities)
            self.max_priority = max(self.max_priority, max_priority)
            self.store_segment(segment, leaf_values)
        self.rate_limiter.record_insert(len(segment.frame_indices))
        self.observation_statistics = merge_statistics(
            self.observation_statistics, message.observation_statistics
        )
        return True

    def store_segment(self, segment: Segment, leaf_values: np.ndarray | float) -> None:
        """Store `segment`, bypassing the rate limiter, with each transition's sum tree leaf."""
        ring = self.ring
        old_first_valid = self._first_valid_sequence_number
        start = ring.next_sequence_number
        ring.write_segment(segment)
        self._enforce_memory_limit(first_kept=start)
        # The leaves of overwritten frames are replaced below, with the new segment's range.
        first_not_overwritten = ring.next_sequence_number - ring.capacity
        self._invalidate_range(
            max(old_first_valid, first_not_overwritten),
            min(self._first_valid_sequence_number, start),
        )
        self.transition_count += self.tree.replace_range(
            start, ring.next_sequence_number - start, segment.frame_indices, leaf_values
        )

    def sample(self, progress: float, cache_position: CachePosition | None = None) -> Sample | None:
        """Return several batches, or None if the rate limiter refuses for now.

        Sampling is stratified: each batch has one transition from each equal slice of the total
        priority. Each batch's importance weights are divided by their maximum.

        Args:
            progress: From 0 to 1 over the run. It anneals β to 1.
            cache_position: That of the learner's frame cache, if it has one.
        """
        if not self.rate_limiter.can_sample:
            return None
        shape = (self.sizes.batches_per_sample, self.batch_size)
        strata = self.rng.random(shape) + np.arange(self.batch_size)
        indices = self.tree.find_leaves((strata * (self.tree.total / self.batch_size)).ravel())

        leaf_values = self.tree.leaves.take(indices).astype(np.float32).reshape(shape)
        beta = self.settings.beta + (1 - self.settings.beta) * progress
        min_leaf_values = leaf_values.min(axis=1, keepdims=True)
        weights = ((min_leaf_values / leaf_values) ** beta).ravel()
        max_weights = (self.tree.total / self.transition_count / min_leaf_values[:, 0]) ** beta

        data, stack_indices = self.ring.read_transitions(indices, weights)
        cache_update = self._create_cache_update(cache_position) if cache_position else None
        is_cached = (
            cache_update and cache_update.end.sequence_number == self.ring.next_sequence_number
        )
        if cache_update and is_cached and stack_indices is not None:
            cache_update.stack_indices = (stack_indices % self.ring.capacity).astype(np.int32)
        compressed_stacks = {} if is_cached else self.ring.read_compressed_stacks(stack_indices)
        self.rate_limiter.record_sample(len(indices))
        keys = None
        if self.settings.prioritized:
            keys = SampleKeys(self.index, self.instance_id, self.ring.get_sequence_numbers(indices))
        statistics = self.observation_statistics
        self.observation_statistics = None
        return Sample(
            data, shape[0], compressed_stacks, keys, statistics, max_weights, cache_update
        )

    def update_priorities(self, update: PriorityUpdate) -> None:
        """Set new priorities. Those of evicted transitions, or of another shard's, are dropped."""
        keys = update.keys
        sequence_numbers = keys.sequence_numbers
        leaf_values, max_priority = self._compute_leaf_values(update.priorities)
        is_current = sequence_numbers >= self._first_valid_sequence_number
        if (keys.shard_index, keys.instance_id) != (self.index, self.instance_id):
            is_current[:] = False
        late_count = len(is_current) - int(np.count_nonzero(is_current))
        if late_count:
            self.late_priority_count += late_count
            sequence_numbers = sequence_numbers[is_current]
            leaf_values, max_priority = self._compute_leaf_values(update.priorities[is_current])
        self.max_priority = max(self.max_priority, max_priority)
        self.tree.set_leaves(sequence_numbers % self.ring.capacity, leaf_values)

    def get_stats(self) -> Stats:
        """Return the shard's metrics, as `status.json` shows them."""
        return {
            "rows": self.transition_count * self._steps_per_item,
            "fill": self.ring.frame_count / self.ring.capacity,
            "bytes": self.ring.nbytes + self.tree.nbytes,
            "inserted": self.rate_limiter.inserted_count * self._steps_per_item,
            "sampled": self.rate_limiter.sampled_count * self._steps_per_item,
            "late_priorities": self.late_priority_count,
            "evicted_early": self.early_eviction_count,
        }

    @property
    def _first_valid_sequence_number(self) -> int:
        """The oldest frame whose stack is certain to be complete."""
        return self.ring.oldest_sequence_number + self.ring.stack_size - 1

    def _create_cache_update(self, position: CachePosition) -> CacheUpdate:
        """Return the oldest frames that a cache at `position` lacks, up to `max_update_frames`."""
        ring = self.ring
        start = ring.oldest_sequence_number
        if position.instance_id == self.instance_id:
            start = max(start, position.sequence_number)
        stop = min(start + self.max_update_frames, ring.next_sequence_number)
        indices = start % ring.capacity + np.arange(stop - start)
        frames = ring.read_compressed_stacks(indices[None])
        return CacheUpdate(self.index, CachePosition(self.instance_id, stop), frames)

    def _compute_leaf_values(self, priorities: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `(abs(priorities) + MIN_PRIORITY) ** alpha` and the maximum absolute priority.

        Raises:
            RunError: If `priorities` contains NaN or infinity.
        """
        magnitudes = np.abs(priorities)
        max_priority = float(magnitudes.max(initial=0))
        if not math.isfinite(max_priority):
            raise RunError(f"shard {self.index} received a priority that is NaN or infinite")
        return self._apply_alpha(magnitudes), max_priority

    def _apply_alpha[T: (float, np.ndarray)](self, priority: T) -> T:
        return (priority + MIN_PRIORITY) ** self.alpha

    def _invalidate_range(self, start: int, stop: int) -> None:
        """Stop sampling the transitions with sequence numbers in `range(start, stop)`."""
        if stop > start:
            self.transition_count += self.tree.replace_range(start, stop - start, _NO_OFFSETS, 0)

    def _enforce_memory_limit(self, first_kept: int) -> None:
        """If frames compress worse than planned, evict frames before `first_kept` early."""
        ring = self.ring
        while ring.compressed_bytes and ring.nbytes + self.tree.nbytes > self.sizes.max_bytes:
            count = min(EVICTION_CHUNK_FRAMES, first_kept - ring.oldest_sequence_number)
            if count <= 0:
                return
            ring.evict_before(ring.oldest_sequence_number + count)
            self.early_eviction_count += count
