"""Builds the plans and replay shards that benchmarks use without a runner."""

import itertools
from typing import Any

from qfleet.config.loader import load_config
from qfleet.system.process_setup import configure_torch
from qfleet.trainer.planner import prepare_run
from qfleet_core.data.messages import ExperienceMessage
from qfleet_core.run_plan import RunPlan
from qfleet_learner.learner import Learner
from qfleet_replay.prioritized.shard import ReplayShard
from tests.support.components import create_actor

Overrides = dict[str, Any]

NO_EVALUATION = {"eval.every": 10**9, "eval.max_steps": 1}
# A shard is filled by repeating this many segments.
VECTOR_SEGMENT_COUNT = 19
IMAGE_SEGMENT_COUNT = 2


def get_plain_network_overrides(hidden_sizes: list[int]) -> Overrides:
    """Return the settings of a network without normalization, as the baselines have."""
    return {"network.hidden": hidden_sizes, "network.layer_norm": False, "network.normalize": False}


def prepare_plan(preset: str, overrides: Overrides) -> RunPlan:
    """Return a plan, by default of a local run, and configure torch as its learner would."""
    plan = prepare_run(load_config(preset, {"runner": "local"} | overrides))
    configure_torch(plan.learner_threads)
    return plan


def prepare_replay_plan(preset: str, overrides: Overrides, capacity: int) -> RunPlan:
    """Return a plan whose replay has no rate limit and no warmup."""
    replay = {"replay.ratio": None, "replay.warmup": 1, "replay.capacity": capacity}
    return prepare_plan(preset, replay | overrides)


def collect_messages(plan: RunPlan) -> list[ExperienceMessage]:
    """Return a few segments of an untrained actor, without its first."""
    actor = create_actor(plan)
    actor.collect_segment(0)
    count = IMAGE_SEGMENT_COUNT if plan.spec.compressed_inputs else VECTOR_SEGMENT_COUNT
    return [actor.collect_segment(0) for _ in range(count)]


def count_transitions(message: ExperienceMessage) -> int:
    return len(message.experience.frame_indices)


def create_filled_shard(
    plan: RunPlan, messages: list[ExperienceMessage], transition_count: int | None = None
) -> ReplayShard:
    """Insert `messages` repeatedly, up to `transition_count` or else `replay.capacity`."""
    shard = ReplayShard(plan, 0)
    repeated_messages = itertools.cycle(messages)
    while shard.rate_limiter.inserted_count < (transition_count or plan.config.replay.capacity):
        shard.insert(next(repeated_messages))
    return shard


def learn_from_shard(learner: Learner, shard: ReplayShard) -> None:
    """Train on one sample, and return the new priorities to `shard`."""
    sample = shard.sample(0, learner.batch_loader.get_cache_position(shard.index))
    for update in learner.learn_from_sample(sample, 0):
        shard.update_priorities(update)
