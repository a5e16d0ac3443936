"""Fills in the settings that depend on the environment and the hardware."""

import json
from dataclasses import replace
from typing import cast

from qfleet.config.argument_codec import UNSTORED
from qfleet.config.fingerprint import get_import_path
from qfleet.config.resolution import get_stored_arguments, resolve_arguments
from qfleet.config.validation import validate_config
from qfleet.system.process_setup import is_process_claimed
from qfleet.system.resources import Resources, get_local_resources
from qfleet.trainer.actor_planner import plan_actors
from qfleet.trainer.device_planner import plan_devices
from qfleet.trainer.memory import (
    WORKER_PROCESS_BYTES,
    check_memory,
    estimate_memory,
    estimate_update_bytes,
)
from qfleet.trainer.replay_planner import plan_replay
from qfleet_actors.envs.pool.verification import (
    find_conflict_between_workers,
    is_reproduced_by_worker,
)
from qfleet_actors.envs.profiler import EnvironmentProfile, profile_environment
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import RunPlan, StepTime
from qfleet_core.settings import Config
from qfleet_core.specs import EnvironmentSpec

# A layer this wide gains from several threads.
MIN_MULTITHREADED_LAYER_SIZE = 256
MAX_LEARNER_THREADS = 8


def prepare_run(
    config: Config,
    cluster_resources: Resources | None = None,
    stored_spec: EnvironmentSpec | None = None,
    stored_step_time: StepTime | None = None,
) -> RunPlan:
    """Check everything that can be checked before training, and return the plan.

    Args:
        config: The user's config. It is not modified.
        cluster_resources: Those of the Ray cluster to run on. Default: this machine's.
        stored_spec: That of the run to continue from. It is kept if the spaces are the same.
        stored_step_time: That of the run to resume, so that it gets the same defaults again.

    Raises:
        UsageError: If the environment, the network or the devices do not work with `config`, or
            the run cannot fit in memory.
    """
    config = resolve_arguments(config)
    resources = cluster_resources or get_local_resources()
    profile = _profile_all_environments(config)
    spec = config.algorithm.adapt_spec(profile.spec)
    if stored_spec and stored_spec.has_same_spaces(spec):
        spec = stored_spec
    profile = replace(profile, spec=spec, step_time=stored_step_time or profile.step_time)
    plan = create_plan(config, profile, resources)
    if _has_unsafe_default_workers(config, profile, plan):
        config.actors.workers = 0
        plan = create_plan(config, profile, resources)
    if profile.sharing_fault and (conflict := find_conflict_between_workers(plan)):
        raise UsageError(
            f"two instances of env.id={config.env.name} cannot run at once: {conflict}. Give its "
            "constructor a `slot` parameter, from which to derive each one's port or directory."
        )
    # On a cluster, the processes are spread over the nodes.
    if not cluster_resources:
        check_memory(estimate_memory(plan), resources.memory_bytes)
    # These checks import torch, which a driver on Ray otherwise never needs.
    if config.network.encoder:
        from qfleet_core.algorithms.base import build_network

        build_network(config, plan.spec)
    uses_gpu = {plan.learner_device, plan.actor_device} != {"cpu"}
    if uses_gpu and not cluster_resources:
        from qfleet_learner.devices import check_local_devices

        check_local_devices(plan)
    return plan


def sketch_run(config: Config, resources: Resources) -> RunPlan:
    """Return a plan for estimates. It takes only two steps, since a crash would end the caller."""
    config = resolve_arguments(config)
    profile = profile_environment(config.env, step_count=1, is_for_training=True)
    spec = config.algorithm.adapt_spec(profile.spec)
    return create_plan(config, replace(profile, spec=spec), resources)


def _has_unsafe_default_workers(config: Config, profile: EnvironmentProfile, plan: RunPlan) -> bool:
    """Return whether workers that only a timing chose could change the results of a local run."""
    is_default = config.actors.workers is None and not profile.sharing_fault
    if config.runner != "local" or not is_default or not plan.worker_process_count:
        return False
    if is_process_claimed():  # No code has run here that a worker would not run too.
        return False
    # A worker gets copies of the caller's objects, and no changes that the caller made to modules.
    stored_values = json.dumps(get_stored_arguments(config).values | {"env.id": ""})
    is_closure = callable(config.env.id) and not isinstance(config.env.id, type)
    if UNSTORED.search(stored_values) or (is_closure and not get_import_path(config.env.id)):
        return True
    return not is_reproduced_by_worker(plan)


def _profile_all_environments(config: Config) -> EnvironmentProfile:
    """Return the profile of the training environment, after checking the evaluator's too."""
    has_one_instance_per_process = config.runner == "ray" and config.actors.envs == 1
    profile = profile_environment(
        config.env, is_for_training=True, compares_instances=not has_one_instance_per_process
    )
    if config.eval.kwargs or config.env.train_wrappers:
        eval_env = config.eval_env.model_copy(update={"autoreset": profile.autoreset})
        if not profile_environment(eval_env).spec.has_same_spaces(profile.spec):
            key = "eval.kwargs" if config.eval.kwargs else "env.train_wrappers"
            raise UsageError(f"{key} changes the environment's spaces")
    return profile


def create_plan(config: Config, profile: EnvironmentProfile, resources: Resources) -> RunPlan:
    """Return a plan whose config is a copy of `config` with every default count filled in."""
    config = config.copy_sections()
    profile = replace(profile, spec=replace(profile.spec, state_size=config.network.state_size))
    if profile.autoreset:
        config.env.autoreset = profile.autoreset
    devices = plan_devices(config, profile, resources)
    validate_config(config, profile.spec)
    is_replay = config.algorithm.buffer_type.is_replay
    has_gpu_actors = devices.actors != "cpu"
    is_elastic = config.actors.count is None and not has_gpu_actors
    plan_actors(config, profile, resources, has_gpu_actors)
    # With large images, the rate limiter keeps the actors waiting for the learner most of the time.
    shares_cores = bool(profile.spec.compressed_inputs and is_replay and config.replay.ratio)
    shares_cores |= config.algorithm.buffer_type.is_synchronous
    if config.learner.threads is None:
        config.learner.threads = 1
        if devices.learner == "cpu":
            config.learner.threads = _choose_learner_threads(
                config, profile, resources, shares_cores
            )
    plan = RunPlan(
        config=config,
        spec=profile.spec,
        initial_actor_count=cast(int, config.actors.count),
        is_elastic=is_elastic,
        has_default_shard_count=config.replay.shards is None,
        learner_shares_actor_cores=shares_cores,
        global_generators=frozenset(profile.global_generators),
        auto_learner_device=devices.learner,
        actor_device=devices.actors,
        gpu_count=resources.gpu_count,
        step_time=profile.step_time,
        has_env_thread_pool=profile.has_thread_pool,
        env_worker_bytes=WORKER_PROCESS_BYTES
        + max(profile.process_bytes - profile.instance_bytes, 0),
        env_instance_bytes=profile.instance_bytes,
        seed_fault=profile.seed_fault,
    )
    if is_replay:
        plan.shard = plan_replay(plan, profile, resources)
    plan.update_bytes = estimate_update_bytes(plan)
    return plan


def _choose_learner_threads(
    config: Config, profile: EnvironmentProfile, resources: Resources, shares_cores: bool
) -> int:
    has_wide_layer = max(config.network.hidden or [0]) >= MIN_MULTITHREADED_LAYER_SIZE
    if not (profile.spec.compressed_inputs or has_wide_layer):
        return 1
    idle_cores = resources.cores
    if config.runner != "local" and not shares_cores:
        idle_cores -= cast(int, config.actors.count)
    return max(1, min(idle_cores // config.learner.count, MAX_LEARNER_THREADS))


def format_seed_warning(plan: RunPlan) -> str | None:
    """Return a warning if the environment's episodes do not follow from its seeds."""
    remedy = "Draw its random numbers from the np_random that reset(seed) seeds."
    if plan.seed_fault == "ignored":
        return f"instances with different seeds play identical random episodes. {remedy}"
    if plan.seed_fault == "insufficient":
        return f"the same seed gives different episodes, so runs will not repeat. {remedy}"
    return None


def format_slow_step_settings(plan: RunPlan) -> str:
    """Return the step time, and the settings whose defaults follow it."""
    keys = ["actors.envs", "actors.workers", "actors.segment"]
    keys += ["replay.warmup", "replay.ratio"] if plan.shard else []
    settings = " ".join(f"{key}={plan.config.get_value(key)}" for key in keys)
    activity = "waits" if plan.step_time.is_waiting else "computes"
    return f"a step {activity} for {1000 * plan.step_time.wall_seconds:,.0f} ms: {settings}"
