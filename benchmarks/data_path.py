"""The host's work on Atari's data path, in items per CPU second. It is what bounds a GPU.

Usage: python -m benchmarks.data_path [--list] [GROUP...]
"""

import itertools
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv

from benchmarks.components import (
    collect_messages,
    count_transitions,
    create_filled_shard,
    prepare_plan,
    prepare_replay_plan,
)
from benchmarks.groups import Group, run_groups
from benchmarks.tables import format_number, print_row
from qfleet_core.data.compression import CompressedStacks, decompress_frames
from qfleet_core.data.messages import PriorityUpdate
from qfleet_learner.device_transfer import BatchLoader
from qfleet_learner.frame_cache import FrameCache
from tests.support.components import create_actor

BATCH_SIZE = 512
REPLAY_RATIO = 8
REPLAY_CAPACITY = 100_000
SAMPLE_COUNT = 40
ENV_COUNT = 64
ALE_STEP_COUNT = 64
ROUND_COUNT = 5
ACTION_COUNT = 6


def create_ale_stepper(env_count: int, thread_count: int) -> Callable[[], None]:
    """Return a function that takes `ALE_STEP_COUNT` random steps in each game of Pong."""
    options = {"repeat_action_probability": 0.25, "stack_num": 1, "num_threads": thread_count}
    envs = AtariVectorEnv("pong", env_count, **options)
    envs.reset(seed=0)
    rng = np.random.default_rng(0)

    def take_steps() -> None:
        for _ in range(ALE_STEP_COUNT):
            envs.step(rng.integers(ACTION_COUNT, size=env_count))

    return take_steps


def measure_seconds(function: Callable[[], Any], clock: Callable[[], float]) -> float:
    start_time = clock()
    function()
    return clock() - start_time


def measure_ale_rate(env_count: int, thread_count: int, clock: Callable[[], float]) -> float:
    take_steps = create_ale_stepper(env_count, thread_count)
    seconds = median(measure_seconds(take_steps, clock) for _ in range(ROUND_COUNT))
    return env_count * ALE_STEP_COUNT / seconds


def print_replay_rates() -> None:
    """Time inserts, sampling, priorities, decompression, and one copy in place of the upload."""
    overrides = {"algorithm.batch_size": BATCH_SIZE, "learner.frame_cache": True}
    plan = prepare_replay_plan("atari/apex", overrides | {"learner.threads": 1}, REPLAY_CAPACITY)
    messages = collect_messages(plan)
    shard = create_filled_shard(plan, messages)
    device = torch.device("cpu")
    loader = BatchLoader(plan.spec, device, FrameCache(plan, range(1), device))
    while shard.ring.next_sequence_number > loader.get_cache_position(0).sequence_number:
        loader.update_cache(shard.sample(0, loader.get_cache_position(0)))
    repeated_messages = itertools.cycle(messages)
    sample_size = BATCH_SIZE * plan.shard.batches_per_sample

    def transfer_samples(has_cache: bool) -> None:
        missing_count = 0.0
        for _ in range(SAMPLE_COUNT):
            missing_count += sample_size / REPLAY_RATIO
            while missing_count > 0:
                shard.insert(message := next(repeated_messages))
                missing_count -= count_transitions(message)
            sample = shard.sample(0, loader.get_cache_position(0) if has_cache else None)
            loader.upload_sample(sample)
            for name, stacks in sample.compressed_stacks.items():
                for indices in np.split(stacks.indices, sample.batch_count):
                    batch_stacks = CompressedStacks(stacks.blocks, indices)
                    decompress_frames(batch_stacks, plan.spec.inputs[name])[0].copy()
            shard.update_priorities(PriorityUpdate(sample.keys, sample.data.weight))

    for has_cache in (True, False):
        seconds = measure_seconds(lambda: transfer_samples(has_cache), time.process_time)  # noqa: B023
        label = f"Transitions from shard to device, learner.frame_cache={has_cache}"
        print_row(label, format_number(SAMPLE_COUNT * sample_size / seconds))


def print_actor_rates() -> None:
    """Compare ALE alone with an actor, less the time of its network and of stacking its inputs."""
    overrides = {"actors.envs": ENV_COUNT, "actors.workers": 0, "learner.threads": 1}
    actor = create_actor(prepare_plan("atari/apex", overrides))
    take_steps = create_ale_stepper(ENV_COUNT, 1)
    inference_seconds = 0.0

    def exclude_time(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_function(*arguments: Any) -> Any:
            nonlocal inference_seconds
            start_time = time.process_time()
            result = function(*arguments)
            inference_seconds += time.process_time() - start_time
            return result

        return call_function

    actor.network.q = exclude_time(actor.network.q)
    actor.inference.load_observation = exclude_time(actor.inference.load_observation)
    actor.collect_segment(0)
    ale_rates = []
    actor_rates = []
    for _ in range(ROUND_COUNT):
        ale_rates.append(
            ENV_COUNT * ALE_STEP_COUNT / measure_seconds(take_steps, time.process_time)
        )
        inference_seconds = 0.0
        seconds = measure_seconds(lambda: actor.collect_segment(0), time.process_time)
        actor_rates.append(ENV_COUNT * actor.plan.segment_length / (seconds - inference_seconds))
    print_row("Steps of ALE alone", format_number(median(ale_rates)))
    fraction = median(np.divide(actor_rates, ale_rates))
    print_row(
        "Steps of an actor, without inference",
        f"{format_number(median(actor_rates))}, {fraction:.0%}",
    )


GROUPS = [Group("replay", 120, print_replay_rates), Group("actor", 180, print_actor_rates)]

if __name__ == "__main__":
    run_groups(GROUPS, __doc__, ["Work", "Per CPU second"])
