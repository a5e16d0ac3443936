"""Resolves `learner.device=auto` and `actors.device=auto`, and sizes the learners for a GPU."""

from itertools import pairwise
from typing import NamedTuple

from qfleet.system.resources import Resources
from qfleet.trainer.actor_planner import adapts_to_slow_steps, round_down_to_power_of_two
from qfleet_actors.envs.profiler import EnvironmentProfile
from qfleet_core.errors import UsageError
from qfleet_core.settings import Config

# An update with fewer multiplications in its forward pass takes under a millisecond on one core,
# so a GPU's start-up and transfers cost more than it saves.
MIN_GPU_UPDATE_MULTIPLICATIONS = 20_000_000
GPU_IMAGE_BATCH_SIZE = 512
MIN_BATCH_SIZE_PER_GPU = 256


class DevicePlan(NamedTuple):
    """The devices of the learners and of the actors: `cpu`, `cuda` or `cuda:N`."""

    learner: str
    actors: str


def plan_devices(config: Config, profile: EnvironmentProfile, resources: Resources) -> DevicePlan:
    """Return the devices, and fill in the defaults of `config` that depend on them.

    Raises:
        UsageError: If actors cannot use the device that `actors.device` names.
    """
    learner_device = config.learner.device
    if learner_device == "auto":
        is_useful = resources.gpu_count and _gains_from_gpu(config, profile)
        learner_device = "cuda" if is_useful else "cpu"
    has_large_images = bool(profile.spec.compressed_inputs)
    if learner_device != "cpu" and has_large_images and config.algorithm.buffer_type.is_replay:
        _size_learners(config, resources, learner_device)
    actor_device = config.actors.device
    if actor_device == "auto":
        gains = has_large_images and not adapts_to_slow_steps(config, profile)
        is_one_node = resources.node_cores == resources.cores
        # A custom policy may assume that its network is on the CPU.
        is_supported = ":" not in config.algorithm.name and config.algorithm.acts_on_gpu
        actor_device = learner_device if gains and is_one_node and is_supported else "cpu"
    if actor_device != "cpu" and not config.algorithm.acts_on_gpu:
        raise UsageError(f"the actors of {config.algorithm.name} need actors.device=cpu")
    return DevicePlan(learner_device, actor_device)


def _gains_from_gpu(config: Config, profile: EnvironmentProfile) -> bool:
    spec = profile.spec
    if spec.images or config.has_custom_torch_code or config.learner.count > 1:
        return True
    if not config.algorithm.uses_network:
        return False
    vector_size = spec.inputs["vector"].shape[0] if "vector" in spec.inputs else 0
    input_size = (vector_size + sum(spec.category_counts)) * spec.stack_size
    sizes = [input_size, *(config.network.hidden or [128, 128])]
    batch_size = config.algorithm.get_batch_size() or config.algorithm.get_rollout_steps() or 1
    weight_count = sum(inputs * outputs for inputs, outputs in pairwise(sizes))
    return (
        batch_size * weight_count * config.algorithm.get_network_count()
        >= MIN_GPU_UPDATE_MULTIPLICATIONS
    )


def _size_learners(config: Config, resources: Resources, device: str) -> None:
    """Use large batches and, if GPUs remain beside one for the actors, several learners."""
    algorithm = config.algorithm
    if "batch_size" not in algorithm.model_fields_set:
        config.set_value("algorithm.batch_size", GPU_IMAGE_BATCH_SIZE)
    batch_size = algorithm.get_batch_size() or 0
    can_split = config.runner == "ray" and device == "cuda" and not algorithm.single_learner_reason
    if can_split and "count" not in config.learner.model_fields_set:
        count = round_down_to_power_of_two(
            min(resources.gpu_count - 1, batch_size / MIN_BATCH_SIZE_PER_GPU)
        )
        config.learner.count = 1 if batch_size % count else count
