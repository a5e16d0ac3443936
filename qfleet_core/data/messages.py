"""The messages between actors, experience buffers and learners."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qfleet_core.data.batches import Batch, GradientBatch, RolloutBatch
from qfleet_core.data.compression import CompressedFrames, CompressedStacks
from qfleet_core.utils.running_statistics import RunningStatistics
from qfleet_core.utils.serialization import Arrays

# Scalar metrics by name.
Stats = dict[str, float]


@dataclass
class Segment:
    """N transitions for replay, with all the frames that they need.

    A segment is self-contained, so any shard can take it. Its frames are ordered by environment,
    then by time.

    Attributes:
        frames: The uncompressed inputs by name, each [frames, ...].
        compressed_frames: The compressed inputs by name.
        frame_indices: [N]. The index of the newest frame of each transition's observation.
        history_length: [N]. The number of earlier frames that belong in that observation's stack.
        bootstrap_offset: [N]. How many frames later the next observation is.
        action: [N, action size].
        reward: [N]. The n-step reward.
        discount: [N]. The factor on the next observation's value.
        priorities: [N] initial priorities, or None to use the highest priority so far.
    """

    frames: Arrays
    compressed_frames: dict[str, CompressedFrames]
    frame_indices: np.ndarray
    history_length: np.ndarray
    bootstrap_offset: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    priorities: np.ndarray | None

    @property
    def frame_count(self) -> int:
        """The number of frames, which exceeds the number of transitions."""
        for frames in self.frames.values():
            return len(frames)
        return len(next(iter(self.compressed_frames.values())).blocks)


type Experience = Segment | RolloutBatch[np.ndarray] | GradientBatch[np.ndarray]


@dataclass
class ExperienceMessage:
    """What an actor sends to a buffer.

    Attributes:
        actor_index: The sender.
        weights_version: The version of the weights that collected the experience.
        experience: What the adder built, or None if there is nothing to learn from.
        observation_statistics: The statistics of the vector observations that are new in it.
    """

    actor_index: int
    weights_version: int
    experience: Experience | None
    observation_statistics: RunningStatistics | None = None


@dataclass
class SampleKeys:
    """Identifies sampled transitions, so that a shard can drop priorities that arrive too late.

    Attributes:
        shard_index: The shard that they came from.
        instance_id: Tells that shard from one that it replaced, or that replaced it.
        sequence_numbers: [transitions]. Each one's position among all frames ever inserted.
    """

    shard_index: int
    instance_id: int
    sequence_numbers: np.ndarray


class CachePosition(NamedTuple):
    """A frame cache has the frames before `sequence_number` of the shard `instance_id`."""

    instance_id: int
    sequence_number: int


EMPTY_CACHE_POSITION = CachePosition(-1, 0)


@dataclass
class CacheUpdate:
    """What a sample carries for a learner's frame cache.

    Attributes:
        shard_index: The shard that it came from.
        end: The cache's position after this update.
        frames: By input name, the consecutive frames just before `end`, as a single stack.
        stack_indices: [transitions, 2 × stack size] indices into the shard's ring, which replace
            `Sample.compressed_stacks`. None while the cache still lacks frames.
    """

    shard_index: int
    end: CachePosition
    frames: dict[str, CompressedStacks]
    stack_indices: np.ndarray | None = None


@dataclass
class Sample:
    """What a buffer sends to a learner: `batch_count` batches of equal size.

    Attributes:
        data: The batches, concatenated along the first axis.
        batch_count: The number of batches in `data`.
        compressed_stacks: The inputs that `data`'s observations lack, by name. A transition's
            indices are those of its observation, then those of its next observation.
        keys: Set if the buffer expects new priorities.
        observation_statistics: The statistics of the observations inserted since the last sample.
        max_weights: [batch_count]. What each batch's importance weights were divided by.
        cache_update: Set if the learner has a frame cache.
    """

    data: Batch[np.ndarray]
    batch_count: int = 1
    compressed_stacks: dict[str, CompressedStacks] = field(default_factory=dict)
    keys: SampleKeys | None = None
    observation_statistics: RunningStatistics | None = None
    max_weights: np.ndarray | None = None
    cache_update: CacheUpdate | None = None


@dataclass
class PriorityUpdate:
    """New `priorities`, of shape [transitions], for the transitions of one sample."""

    keys: SampleKeys
    priorities: np.ndarray
