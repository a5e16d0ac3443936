"""Chooses the number and the sizes of the replay shards."""

import math
from typing import cast

from qfleet.config.defaults import choose_shard_count
from qfleet.system.resources import Resources
from qfleet.trainer.actor_planner import (
    adapts_to_slow_steps,
    estimate_batch_seconds,
    round_down_to_power_of_two,
)
from qfleet_actors.envs.profiler import EnvironmentProfile
from qfleet_core.algorithm_settings import OffPolicySettings
from qfleet_core.data.compression import BLOCK_OVERHEAD_BYTES
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import RunPlan, ShardPlan
from qfleet_core.settings import Config

MIN_DEFAULT_CAPACITY = 20_000
MAX_DEFAULT_CAPACITY = 1_000_000
MAX_DEFAULT_WARMUP = 2_000
# With slow steps: the limits on the warmup, and what the replay ratio asks of an idle learner.
MAX_WARMUP_SECONDS = 1
MIN_SLOW_WARMUP = 256
SPARE_SAMPLES_PER_SECOND = 40_000
MAX_DEFAULT_RATIO = 32
DEFAULT_MEMORY_FRACTION = 0.7
# The limits on one sample, unless it is a single batch.
MAX_SAMPLE_BATCHES = 16
MAX_SAMPLE_BYTES = 8_000_000
MAX_REFILL_SAMPLE_BYTES = 64_000_000
MAX_DECOMPRESSED_SAMPLE_BYTES = 128_000_000
# A trained policy's frames compress worse than those of the random policy that was profiled.
COMPRESSION_MARGIN = 1.5
# Per frame: a compressed input's block pointer and offset; the reward, discount, history length and
# bootstrap offset; and the sum tree's leaf with its share of the inner nodes.
BLOCK_REFERENCE_BYTES = 9
RECORD_BYTES = 10
SUM_TREE_BYTES = 8 * 8 / 7
GIGABYTE = 1e9


def plan_replay(plan: RunPlan, profile: EnvironmentProfile, resources: Resources) -> ShardPlan:
    """Fill in the `replay.*` defaults of `plan.config`, whose `actors.*` are planned already.

    Raises:
        UsageError: If the capacity is too small for a segment or for the warmup, or too large for
            the memory.
    """
    config = plan.config
    replay = config.replay
    spec = plan.replay_spec
    steps_per_item = plan.steps_per_replay_item
    may_cache_frames = plan.may_cache_frames
    algorithm = cast(OffPolicySettings, config.algorithm)
    actor_count = cast(int, config.actors.count)
    segment_length = cast(int, config.actors.segment)
    shard_count = replay.shards = replay.shards or choose_shard_count(config, may_cache_frames)
    has_small_images = spec.images and not spec.compressed_inputs
    small_image_ratio = algorithm.small_image_replay_ratio
    steps_per_second = math.inf
    if adapts_to_slow_steps(config, profile):
        steps_per_second = (
            actor_count * config.actors.envs / estimate_batch_seconds(config, profile)
        )
    if "ratio" not in replay.model_fields_set:
        if has_small_images and small_image_ratio:
            replay.ratio = small_image_ratio
        elif not spec.images:
            ratio = round_down_to_power_of_two(SPARE_SAMPLES_PER_SECOND / steps_per_second)
            replay.ratio = max(cast(float, replay.ratio), min(ratio, MAX_DEFAULT_RATIO))
    # Under same-step autoreset, each step may be truncated and bring a final frame of its own.
    frames_per_step = 2 if profile.is_same_step else 1
    capacity = replay.capacity = _choose_capacity(
        config, shard_count, segment_length * frames_per_step
    )
    # The last steps of each environment stay in its actor, as lookahead.
    lookahead_steps = actor_count * config.actors.envs * config.replay_lookahead
    max_stored = min(capacity, config.steps - lookahead_steps)
    warmup = replay.warmup = _choose_warmup(config, max_stored, steps_per_second)

    repeated_fraction = (spec.stack_size - 1 + algorithm.n_step) / segment_length
    frames_per_transition = 1 / steps_per_item if steps_per_item > 1 else 1 + repeated_fraction
    frame_capacity = math.ceil(capacity / shard_count * frames_per_transition)
    stored_frame_bytes = _estimate_stored_frame_bytes(plan, profile.compression_ratio)
    expected_bytes = math.ceil(frame_capacity * stored_frame_bytes)
    allowed_bytes = DEFAULT_MEMORY_FRACTION * resources.memory_bytes
    if replay.memory_gb:
        allowed_bytes = replay.memory_gb * GIGABYTE
    if expected_bytes * shard_count > allowed_bytes:
        raise UsageError(
            f"replay.capacity={capacity:,} needs {expected_bytes * shard_count / GIGABYTE:.3f} GB, "
            f"and {allowed_bytes / GIGABYTE:.3f} GB is allowed (replay.memory_gb). Its frames are "
            f"{capacity / steps_per_item * spec.frame_bytes / GIGABYTE:.3f} GB before compression. "
            "Lower the capacity."
        )

    max_sample_frames = min(
        MAX_SAMPLE_BYTES / stored_frame_bytes, MAX_DECOMPRESSED_SAMPLE_BYTES / spec.frame_bytes
    )
    if may_cache_frames:  # Samples then carry their frames only until the cache is filled.
        max_sample_frames = MAX_REFILL_SAMPLE_BYTES / stored_frame_bytes
    batch_frames = algorithm.batch_size / steps_per_item * 2 * spec.stack_size
    batch_count = int(max_sample_frames / batch_frames)
    return ShardPlan(
        frame_capacity=frame_capacity,
        warmup=max(1, warmup // shard_count // steps_per_item),
        batches_per_sample=min(max(batch_count, 1), MAX_SAMPLE_BATCHES),
        max_bytes=int(allowed_bytes / shard_count),
        expected_bytes=expected_bytes,
    )


def _choose_capacity(config: Config, shard_count: int, segment_length: int) -> int:
    segment_size = config.actors.envs * segment_length
    capacity = config.replay.capacity
    if capacity is None:
        default = min(max(config.steps // 4, MIN_DEFAULT_CAPACITY), MAX_DEFAULT_CAPACITY)
        return max(default, 4 * segment_size * shard_count, config.replay.warmup or 0)
    if capacity < segment_size * shard_count:
        raise UsageError(
            f"replay.capacity is {capacity:,}, but each of {shard_count} shards must hold a "
            f"segment of {segment_size:,} transitions (actors.envs × actors.segment)"
        )
    return capacity


def _choose_warmup(config: Config, max_stored: int, steps_per_second: float) -> int:
    warmup = config.replay.warmup
    if warmup is None:
        timely_count = max(steps_per_second * MAX_WARMUP_SECONDS, MIN_SLOW_WARMUP)
        return max(1, int(min(config.steps // 50, MAX_DEFAULT_WARMUP, max_stored, timely_count)))
    if warmup > max(max_stored, 1):
        raise UsageError(
            f"learning would never start: replay.warmup is {warmup:,}, but with these steps and "
            f"this replay.capacity, replay holds at most {max(max_stored, 0):,} transitions"
        )
    return warmup


def _estimate_stored_frame_bytes(plan: RunPlan, compression_ratio: float) -> float:
    """Return the memory that a shard needs for each frame of its capacity."""
    spec = plan.replay_spec
    compressed = spec.compressed_inputs
    raw_bytes = sum(spec.inputs[name].nbytes + BLOCK_OVERHEAD_BYTES for name in compressed)
    block_bytes = raw_bytes * min(compression_ratio * COMPRESSION_MARGIN, 1)
    ring_bytes = sum(
        BLOCK_REFERENCE_BYTES if name in compressed else frame.nbytes
        for name, frame in spec.inputs.items()
    )
    action_bytes = spec.action.size * (8 if spec.action.kind == "discrete" else 4)
    record_bytes = (action_bytes + RECORD_BYTES) * plan.steps_per_replay_item
    return block_bytes + ring_bytes + record_bytes + SUM_TREE_BYTES


def format_replay_size(plan: RunPlan) -> str:
    """Return the capacity and the expected memory of the plan's replay."""
    megabytes = cast(ShardPlan, plan.shard).expected_bytes * plan.buffer_count / 1e6
    return f"{plan.config.replay.capacity:,} transitions in about {megabytes:,.0f} MB"
