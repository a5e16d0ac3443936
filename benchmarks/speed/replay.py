"""Prioritized replay, in one process and behind a server. Compression counts as qfleet's work."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import gymnasium
import numpy as np
import torch

from benchmarks.components import (
    collect_messages,
    count_transitions,
    create_filled_shard,
    prepare_replay_plan,
)
from benchmarks.groups import Group
from benchmarks.ray_servers import start_buffer_server, start_coordinator
from benchmarks.speed.baseline_processes import BaselineProcess, start_baselines
from benchmarks.speed.interleaving import LocalWorkload, Workload, compare_rates
from benchmarks.speed.results import Row
from qfleet.runners.ray.connection import connect_to_ray
from qfleet_core.data.compression import (
    choose_frames_per_block,
    compress_frames,
    decompress_frames,
    select_blocks,
)
from qfleet_core.data.messages import ExperienceMessage, PriorityUpdate, Sample
from qfleet_learner.device_transfer import BatchLoader

BATCH_SIZE = 512
CAPACITIES = {"vector": (10**5, 10**7), "Atari": (10**5, 10**6)}
SERVER_CAPACITY = 100_000
SERVER_TARGET_SPEEDUPS = {"vector": 10, "Atari": 3}
SCALAR_FIELD_BYTES = 16  # A transition's action, reward and discount.
# For starting and filling every buffer, and the rounds. cpprb needs 90 s for 10⁶ Atari frames.
SECONDS_PER_BUFFER_SIZE = 300


class EightFloatsEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (8,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self.observation_space.sample(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        return self.observation_space.sample(), 1.0, False, False, {}


class ReplayClient:
    """Does the work of an actor before an insert, and that of a learner after a sample.

    Args:
        kind: The kind of observation: `vector` or `Atari`.
        capacity: `replay.capacity`.
    """

    def __init__(self, kind: str, capacity: int) -> None:
        if kind == "Atari":
            preset = "atari/apex"
            overrides = {"actors.envs": 8, "algorithm.n_step": 1}
        else:
            preset = "apex"
            overrides = {"env.id": EightFloatsEnv}
        overrides["algorithm.batch_size"] = BATCH_SIZE
        self.plan = prepare_replay_plan(preset, overrides, capacity)
        self.messages = collect_messages(self.plan)
        self.insert_size = count_transitions(self.messages[0])
        self.sample_size = self.plan.shard.batches_per_sample * BATCH_SIZE
        self._batch_loader = BatchLoader(self.plan.spec, torch.device("cpu"))
        priorities = np.random.default_rng(0).uniform(0.01, 1, (8, self.sample_size))
        self._priorities = itertools.cycle(priorities.astype(np.float32))
        self._raw_frames = {}
        for name, compressed in self.messages[0].experience.compressed_frames.items():
            stacks = select_blocks(compressed, np.arange(len(compressed.blocks))[:, None])
            frames, indices = decompress_frames(stacks, self.plan.spec.inputs[name])
            self._raw_frames[name] = frames[indices[:, 0]]

    def create_message(self) -> ExperienceMessage:
        """Return the first message, with its frames compressed again."""
        message = self.messages[0]
        if not self._raw_frames:
            return message
        spec = self.plan.spec
        compressed = {
            name: compress_frames(
                frames, choose_frames_per_block(spec.inputs[name], spec.stack_size)
            )
            for name, frames in self._raw_frames.items()
        }
        segment = replace(message.experience, compressed_frames=compressed)
        return replace(message, experience=segment)

    def process_sample(self, sample: Sample) -> PriorityUpdate:
        """Decompress and stack the frames of `sample`, and return new priorities for it."""
        if sample.compressed_stacks:
            for _ in self._batch_loader.load_batches(sample):
                pass
        return PriorityUpdate(sample.keys, next(self._priorities))


def compare_with_copy(
    label: str, workload: Workload, baselines: dict[str, BaselineProcess], transition_bytes: int
) -> Row:
    """Compare with `baselines`, and note the fraction of the rate of a plain memory copy."""
    source, destination = np.ones((2, BATCH_SIZE * transition_bytes), np.uint8)
    copy_workload = LocalWorkload(lambda: np.copyto(destination, source), BATCH_SIZE)
    row = compare_rates(label, workload, baselines | {"copy": copy_workload})
    fraction = median(row.qfleet.values) / median(row.baselines.pop("copy").values)
    row.notes.append(f"{fraction:.0%} of a memory copy's rate")
    return row


def measure_shard_rows(kind: str, capacity: int) -> Iterator[Row]:
    client = ReplayClient(kind, capacity)
    shard = create_filled_shard(client.plan, client.messages)
    spec = client.plan.spec
    frame_bytes = sum(tensor_spec.nbytes for tensor_spec in spec.inputs.values())

    def sample_and_update() -> None:
        shard.update_priorities(client.process_sample(shard.sample(0)))

    arguments = {"capacity": capacity, "is_atari": kind == "Atari", "batch_size": BATCH_SIZE}
    with start_baselines("replay_rate", ["cpprb", "tianshou"], **arguments) as baselines:
        yield compare_with_copy(
            f"Transitions added/s, {capacity:,} {kind}",
            LocalWorkload(lambda: shard.insert(client.create_message()), client.insert_size),
            baselines,
            frame_bytes + SCALAR_FIELD_BYTES,
        )
        for baseline in baselines.values():
            baseline.start_next_workload()
        yield compare_with_copy(
            f"Transitions sampled/s, {capacity:,} {kind}",
            LocalWorkload(sample_and_update, client.sample_size),
            baselines,
            2 * spec.stack_size * frame_bytes + SCALAR_FIELD_BYTES,
        )


def measure_local_rows(kind: str) -> Iterator[Row]:
    for capacity in CAPACITIES[kind]:
        yield from measure_shard_rows(kind, capacity)


def measure_server_pair(kind: str, baselines: dict[str, BaselineProcess]) -> Iterator[Row]:
    """Keep one call pending while preparing the next, as actors and learners do."""
    import ray

    client = ReplayClient(kind, SERVER_CAPACITY)
    server = start_buffer_server(client.plan, start_coordinator())
    pending_call = server.insert.remote(client.create_message())
    priority_updates = []

    def insert_message() -> None:
        nonlocal pending_call
        message = client.create_message()
        ray.get(pending_call)
        pending_call = server.insert.remote(message)

    def sample_and_update() -> None:
        nonlocal pending_call, priority_updates
        sample = ray.get(pending_call)  # At first it is the last insert, which returns None.
        pending_call = server.sample.remote(priority_updates, 0)
        priority_updates = [client.process_sample(sample)] if sample else []

    workload = LocalWorkload(insert_message, client.insert_size)
    yield compare_rates(f"Transitions added/s through Ray, {kind}", workload, baselines)
    baselines["reverb"].start_next_workload()
    workload = LocalWorkload(sample_and_update, client.sample_size)
    yield compare_rates(f"Transitions sampled/s through Ray, {kind}", workload, baselines)


def measure_server_rows() -> Iterator[Row]:
    for kind, target_speedup in SERVER_TARGET_SPEEDUPS.items():
        arguments = {"is_atari": kind == "Atari", "batch_size": BATCH_SIZE}
        with connect_to_ray(2), start_baselines("reverb_rate", ["reverb"], **arguments) as reverb:
            for row in measure_server_pair(kind, reverb):
                yield replace(row, target_speedup=target_speedup)


GROUPS = [
    Group("replay-vector", 2 * SECONDS_PER_BUFFER_SIZE, partial(measure_local_rows, "vector")),
    Group("replay-atari", 2 * SECONDS_PER_BUFFER_SIZE, partial(measure_local_rows, "Atari")),
    Group("replay-server", SECONDS_PER_BUFFER_SIZE, measure_server_rows),
]
