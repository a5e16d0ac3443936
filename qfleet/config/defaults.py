"""Defaults that depend on the hardware, and that are chosen again when a cluster grows."""

import math

from qfleet.system.resources import Resources
from qfleet_core.settings import Config

DEFAULT_SEGMENT_LENGTH = 32
ACTORS_PER_SHARD = 16
# The fewest steps of one environment in a rollout. Shorter ones rely too much on bootstrapping.
MIN_ROLLOUT_LENGTH = 32
# With fewer segments from each actor, a run would see too few different versions of the weights.
MIN_SEGMENTS_PER_ACTOR = 200


def choose_actor_count(config: Config, resources: Resources) -> int:
    """Return the default `actors.count`: as many as fit beside the learners and are useful."""
    actors = config.actors
    if rollout_steps := config.algorithm.get_rollout_steps():
        max_useful = rollout_steps // (actors.envs * MIN_ROLLOUT_LENGTH)
    else:
        segment_steps = actors.envs * (actors.segment or DEFAULT_SEGMENT_LENGTH)
        max_useful = config.steps // (MIN_SEGMENTS_PER_ACTOR * segment_steps)
    max_fitting = int((resources.cores - config.learner.count) / actors.cpus)
    return max(1, min(max_fitting, max_useful))


def choose_shard_count(config: Config, may_cache_frames: bool) -> int:
    """Return the default `replay.shards` for `actors.count`."""
    multiple = config.learner.count if may_cache_frames else 1  # Each caches its own shards.
    return multiple * math.ceil((config.actors.count or 1) / ACTORS_PER_SHARD / multiple)


def derive_segment_length(config: Config) -> int | None:
    """Return the `actors.segment` that a rollout or a sequence implies, or else the setting."""
    if rollout_steps := config.algorithm.get_rollout_steps():
        return math.ceil(rollout_steps / ((config.actors.count or 1) * config.actors.envs))
    return config.replay_sequence_length or config.actors.segment
