"""Estimates the memory of a run from its plan. It needs no torch."""

import math
from itertools import pairwise
from typing import NamedTuple

from qfleet_core.errors import UsageError
from qfleet_core.run_plan import RunPlan

GIGABYTE = 1e9
FLOAT_BYTES = 4
# The private memory of a process with torch, of one without, of an environment worker, and of a
# private Ray's own processes.
TORCH_PROCESS_BYTES = 250_000_000
SERVER_PROCESS_BYTES = 80_000_000
WORKER_PROCESS_BYTES = 10_000_000
RAY_BYTES = 300_000_000
# In a learner: weights, gradients, optimizer moments, target network and those in a checkpoint.
LEARNER_WEIGHT_COPIES = 9
# In an actor, an evaluator or the driver: the weights in use, and those in a message.
ACTOR_WEIGHT_COPIES = 2
# Of each activation in an update: the online and target passes, the loss's terms and gradients.
ACTIVATION_COPIES = 8
# Of a rollout's observations: the actor's message, the queue's batch and the shuffled minibatches.
ROLLOUT_COPIES = 4
# The floats of a convolutional encoder's activations, for each pixel and for each pixel's channel.
ACTIVATIONS_PER_PIXEL = 12
ACTIVATIONS_PER_CHANNEL = 2
RESIDUAL_ACTIVATIONS_PER_PIXEL = 100
# The most features of a convolutional encoder: for each pixel, and for a square image of any size.
MAX_FEATURES_PER_PIXEL = 16
MAX_SQUARE_IMAGE_FEATURES = 64 * 14 * 14
MAX_RECURRENT_GATES = 4


class MemoryItem(NamedTuple):
    """The `byte_count` of one part of a run, with its `name` and the `settings` that lower it."""

    name: str
    byte_count: float
    settings: str


def estimate_memory(plan: RunPlan) -> list[MemoryItem]:
    """Return the host memory of each part of the run, largest first."""
    config = plan.config
    spec = plan.spec
    parameter_count, _ = _estimate_network_size(plan)
    observation_bytes = spec.frame_bytes * spec.stack_size
    segment_steps = plan.env_count * (plan.segment_length + spec.stack_size)
    evaluator_env_count = config.actors.envs
    weight_copies = LEARNER_WEIGHT_COPIES * config.learner.count
    weight_copies += ACTOR_WEIGHT_COPIES * (plan.actor_count + 2)
    process_bytes = TORCH_PROCESS_BYTES
    if config.runner == "ray":
        process_bytes = TORCH_PROCESS_BYTES * (plan.actor_count + config.learner.count + 1)
        process_bytes += RAY_BYTES + SERVER_PROCESS_BYTES * (plan.buffer_count + 2)
    is_on_cpu = plan.learner_device == "cpu"
    batch_bytes = _estimate_batch_bytes(plan) if is_on_cpu else 0
    worker_count = plan.worker_process_count * (plan.actor_count + 1)
    items = [
        MemoryItem("processes", process_bytes, "actors.count"),
        MemoryItem("workers", worker_count * plan.env_worker_bytes, "actors.workers"),
        MemoryItem(
            "environments",
            (plan.env_count + evaluator_env_count) * plan.env_instance_bytes,
            "actors.envs or actors.count",
        ),
        MemoryItem(
            "networks",
            FLOAT_BYTES * parameter_count * weight_copies,
            "network.hidden or the number of actions and atoms",
        ),
        MemoryItem(
            "batches",
            batch_bytes,
            "algorithm.batch_size, the number of actions and atoms, or the images with env.resize",
        ),
    ]
    if plan.shard:
        replay_bytes = plan.shard.expected_bytes * plan.buffer_count
        items.append(MemoryItem("replay", replay_bytes, "replay.capacity"))
        if plan.may_cache_frames and is_on_cpu:
            cache_bytes = plan.frame_cache_bytes * config.learner.count
            items.append(MemoryItem("frame cache", cache_bytes, "replay.capacity"))
        segment_bytes = segment_steps * 2 * spec.frame_bytes
        items.append(MemoryItem("segments", segment_bytes, "actors.envs or actors.segment"))
    else:
        rollout_bytes = segment_steps * (spec.frame_bytes + ROLLOUT_COPIES * observation_bytes)
        settings = "algorithm.rollout, or the images with env.resize"
        items.append(MemoryItem("rollouts", rollout_bytes, settings))
    return sorted(items, key=lambda item: -item.byte_count)


def estimate_update_bytes(plan: RunPlan) -> int:
    """Return the memory that one learner needs on its device, apart from a frame cache."""
    byte_count = FLOAT_BYTES * LEARNER_WEIGHT_COPIES * _estimate_network_size(plan)[0]
    byte_count += _estimate_batch_bytes(plan) / plan.config.learner.count
    if not plan.shard:
        observation_bytes = plan.spec.frame_bytes * plan.spec.stack_size
        byte_count += ROLLOUT_COPIES * observation_bytes * plan.env_count * plan.segment_length
    return int(byte_count)


def _estimate_batch_bytes(plan: RunPlan) -> float:
    segment_steps = plan.env_count * plan.segment_length
    batch_size = plan.config.algorithm.get_batch_size() or segment_steps
    batch_size = min(batch_size, max(plan.config.steps, segment_steps))
    return FLOAT_BYTES * _estimate_network_size(plan)[1] * batch_size


def _estimate_network_size(plan: RunPlan) -> tuple[float, float]:
    """Return the network's parameters, and the floats that an update needs per transition."""
    config = plan.config
    spec = plan.spec
    action = spec.action
    choice_count = action.size * (max(action.head_sizes) if action.kind == "discrete" else 1)
    output_count = choice_count * config.algorithm.get_outputs_per_choice()
    if not config.algorithm.uses_network:
        return math.prod(spec.category_counts * spec.stack_size) * output_count, output_count
    vector_size = spec.inputs["vector"].shape[0] if "vector" in spec.inputs else 0
    feature_count: float = (vector_size + sum(spec.category_counts)) * spec.stack_size
    image_activations = 0
    for leaf in spec.images.values():
        height, width, channels = leaf.frame_shape
        aspect_ratio = max(height, width) / min(height, width)
        feature_count += min(
            MAX_FEATURES_PER_PIXEL * height * width, MAX_SQUARE_IMAGE_FEATURES * aspect_ratio
        )
        per_pixel = ACTIVATIONS_PER_PIXEL + ACTIVATIONS_PER_CHANNEL * channels * spec.stack_size
        if config.network.convolutions == "residual":
            per_pixel += RESIDUAL_ACTIVATIONS_PER_PIXEL
        image_activations += height * width * per_pixel
    default_sizes = [512] if spec.compressed_inputs else [128, 128]
    hidden_sizes = default_sizes if config.network.hidden is None else config.network.hidden
    sizes = [feature_count, *hidden_sizes, output_count]
    parameter_count = sum(inputs * outputs for inputs, outputs in pairwise(sizes))
    if config.exploration.kind == "noisy":
        parameter_count *= 2  # Each weight has a noise scale.
    layer_units = sum(sizes)
    if spec.state_size:
        gate_units = MAX_RECURRENT_GATES * config.network.recurrent_size
        parameter_count += gate_units * (sizes[1] + config.network.recurrent_size)
        layer_units += 2 * gate_units
    network_count = config.algorithm.get_network_count()
    activation_count = 2 * image_activations + ACTIVATION_COPIES * layer_units * network_count
    return parameter_count * network_count, activation_count


def format_memory(items: list[MemoryItem]) -> str:
    """Return the total of `items`, and each that is not negligible."""
    total_bytes = sum(item.byte_count for item in items)
    parts = [
        f"{item.name} {item.byte_count / GIGABYTE:,.2f}"
        for item in items
        if item.byte_count >= 0.005 * GIGABYTE
    ]
    return f"about {total_bytes / GIGABYTE:,.2f} GB ({', '.join(parts)})"


def check_memory(items: list[MemoryItem], available_bytes: int) -> None:
    """Raise `UsageError` unless the result of `estimate_memory` fits in `available_bytes`."""
    if sum(item.byte_count for item in items) > available_bytes:
        raise UsageError(
            f"the run needs {format_memory(items)} of memory, and "
            f"{available_bytes / GIGABYTE:,.2f} GB is available. Lower {items[0].settings}."
        )
