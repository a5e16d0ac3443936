"""Chooses how many actors, environments and workers a run has, from the time that a step takes."""

import math
from typing import cast

from qfleet.config.defaults import (
    DEFAULT_SEGMENT_LENGTH,
    MIN_ROLLOUT_LENGTH,
    choose_actor_count,
    derive_segment_length,
)
from qfleet.system.resources import Resources
from qfleet.trainer.memory import WORKER_PROCESS_BYTES
from qfleet_actors.envs.profiler import EnvironmentProfile
from qfleet_core.errors import UsageError
from qfleet_core.settings import MAX_WORKERS, Config

# The default `actors.timeout` is this many times the environment's start-up time, or the minimum.
TIMEOUT_FACTOR = 20
MIN_TIMEOUT_SECONDS = 30
# From this step time, the other defaults change too.
SLOW_STEP_SECONDS = 0.005
# The CPU time of the messages to and from a worker, and the least work that repays them.
WORKER_OVERHEAD_SECONDS = 0.0001
MIN_WORKER_SECONDS = 0.002
# From this step time, a synchronous algorithm gains more from another actor than its start costs.
MIN_LENDING_STEP_SECONDS = 0.00008
# A run whose steps take less time in all does not repay the start of more processes.
MIN_TOTAL_STEP_SECONDS = 10
MAX_WORKER_MEMORY_FRACTION = 0.4
MIN_WAITING_ENV_COUNT = 32
# With slow steps, a segment takes about this long, so that weights and data stay recent.
SLOW_SEGMENT_SECONDS = 0.5
MIN_SEGMENT_LENGTH = 4
# While one waits for the GPU, the other's environments use the cores.
MIN_GPU_ACTOR_COUNT = 2
GPU_ENVS_PER_CORE = 8


def plan_actors(
    config: Config, profile: EnvironmentProfile, resources: Resources, uses_gpu: bool
) -> None:
    """Fill in the `actors.*` defaults of `config`.

    Args:
        config: The settings to change.
        profile: That of the training environment.
        resources: What the run may use.
        uses_gpu: Whether actors run their network on a GPU.

    Raises:
        UsageError: If instances that cannot share a process would have to.
    """
    actors = config.actors
    has_default_envs = "envs" not in actors.model_fields_set and not profile.has_fixed_env_count
    if profile.has_fixed_env_count:
        actors.envs = profile.env_count
    if actors.timeout is None:
        actors.timeout = max(MIN_TIMEOUT_SECONDS, round(TIMEOUT_FACTOR * profile.startup_seconds))
    if actors.count is None:
        actors.count = _choose_count(config, profile, resources, uses_gpu)
    if has_default_envs:
        actors.envs = max(actors.envs, _choose_min_env_count(config, profile, resources, uses_gpu))
    _plan_workers(config, profile, resources, uses_gpu)
    actors.segment = derive_segment_length(config)
    if actors.segment is None:
        actors.segment = DEFAULT_SEGMENT_LENGTH
        if adapts_to_slow_steps(config, profile):
            length = round_down_to_power_of_two(
                SLOW_SEGMENT_SECONDS / estimate_batch_seconds(config, profile)
            )
            actors.segment = min(max(length, MIN_SEGMENT_LENGTH), DEFAULT_SEGMENT_LENGTH)


def adapts_to_slow_steps(config: Config, profile: EnvironmentProfile) -> bool:
    """Return whether defaults that change results follow a slow step. Locally they never do."""
    return config.runner == "ray" and profile.step_time.wall_seconds >= SLOW_STEP_SECONDS


def estimate_batch_seconds(config: Config, profile: EnvironmentProfile) -> float:
    """Return the time in which an actor steps each of its environments once."""
    actors = config.actors
    return profile.step_time.wall_seconds * math.ceil(actors.envs / (actors.workers or 1))


def round_down_to_power_of_two(value: float) -> int:
    """Return the largest power of two up to `value`, and at least 1."""
    return 2 ** int(math.log2(max(value, 1)))


def _repays_processes(config: Config, profile: EnvironmentProfile) -> bool:
    return config.steps * profile.step_time.wall_seconds >= MIN_TOTAL_STEP_SECONDS


def _choose_count(
    config: Config, profile: EnvironmentProfile, resources: Resources, uses_gpu: bool
) -> int:
    if config.runner == "local":
        return 1
    if uses_gpu:
        return max(MIN_GPU_ACTOR_COUNT, resources.gpu_count - config.learner.count)
    # A synchronous learner is idle while the actors collect, so they can have its cores too.
    is_lending = config.algorithm.buffer_type.is_synchronous and not profile.step_time.is_waiting
    if (
        is_lending
        and _repays_processes(config, profile)
        and profile.step_time.cpu_seconds >= MIN_LENDING_STEP_SECONDS
    ):
        resources = resources._replace(cores=resources.cores + config.learner.count)
    return choose_actor_count(config, resources)


def _choose_min_env_count(
    config: Config, profile: EnvironmentProfile, resources: Resources, uses_gpu: bool
) -> int:
    total_count = 0
    if uses_gpu:
        total_count = GPU_ENVS_PER_CORE * resources.cores
    elif adapts_to_slow_steps(config, profile) and profile.step_time.is_waiting:
        can_use_workers = config.actors.workers is None and not profile.is_vector
        can_use_workers &= _repays_processes(config, profile)
        total_count = MIN_WAITING_ENV_COUNT if can_use_workers else 0
    if rollout_steps := config.algorithm.get_rollout_steps():
        total_count = min(total_count, rollout_steps // MIN_ROLLOUT_LENGTH)
    return total_count // cast(int, config.actors.count)


def _plan_workers(
    config: Config, profile: EnvironmentProfile, resources: Resources, uses_gpu: bool
) -> None:
    actors = config.actors
    core_count = _count_cores_per_actor(config, resources)
    if profile.sharing_fault:
        if profile.is_vector or (actors.workers is not None and actors.workers < actors.envs):
            raise UsageError(
                f"two instances of env.id={config.env.name} cannot share a process: "
                f"{profile.sharing_fault}. Each needs a worker of its own, so it must not be a "
                "VectorEnv, and actors.workers must be unset or equal to actors.envs."
            )
        actors.workers = actors.envs
    elif actors.workers is None:
        actors.workers = _choose_worker_count(config, profile, resources, core_count, uses_gpu)
    is_single_process = profile.is_vector and not profile.has_thread_pool
    actors.workers = min(actors.workers, 1 if is_single_process else actors.envs)
    if "cpus" not in actors.model_fields_set and not profile.step_time.is_waiting:
        actors.cpus = max(min(actors.workers, core_count), 1)


def _count_cores_per_actor(config: Config, resources: Resources) -> int:
    """Return the cores of its node that one actor can use without slowing anything else."""
    if config.runner == "local":
        return resources.cores  # The components take turns.
    node_count = max(resources.cores // resources.node_cores, 1)
    is_synchronous = config.algorithm.buffer_type.is_synchronous
    learner_cores = 0 if is_synchronous else math.ceil(config.learner.count / node_count)
    actors_per_node = math.ceil(cast(int, config.actors.count) / node_count)
    return max((resources.node_cores - learner_cores) // actors_per_node, 1)


def _choose_worker_count(
    config: Config,
    profile: EnvironmentProfile,
    resources: Resources,
    core_count: int,
    uses_gpu: bool,
) -> int:
    actors = config.actors
    if profile.has_thread_pool:
        overlaps = uses_gpu and config.runner == "ray"
        count = min(core_count * (MIN_GPU_ACTOR_COUNT if overlaps else 1), MAX_WORKERS)
        return count if count > 1 else 0
    if profile.is_vector or not _repays_processes(config, profile):
        return 0
    wall_seconds, cpu_seconds = profile.step_time
    count = min(core_count, int(actors.envs * wall_seconds / MIN_WORKER_SECONDS))
    if profile.step_time.is_waiting:
        saturating_count = core_count * wall_seconds / (cpu_seconds + WORKER_OVERHEAD_SECONDS)
        # The fullest worker sets the pace, so its environment count is rounded down.
        count = math.ceil(actors.envs / max(int(actors.envs / saturating_count), 1))
    pools_per_node = 1 + cast(int, actors.count) * resources.node_cores / resources.cores
    worker_bytes = WORKER_PROCESS_BYTES + profile.process_bytes
    fitting_count = MAX_WORKER_MEMORY_FRACTION * resources.memory_bytes / worker_bytes
    count = min(count, actors.envs, int(fitting_count / pools_per_node), MAX_WORKERS)
    if count < 2:
        return 0
    return math.ceil(actors.envs / math.ceil(actors.envs / count))  # More would be no faster.
