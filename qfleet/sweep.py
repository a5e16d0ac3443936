"""`qfleet sweep`, a grid search: it trains every combination of some settings, for some seeds."""

import hashlib
import itertools
import json
import math
import os
import queue
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any, NamedTuple

from qfleet.config.flattening import FlatConfig, flatten_config
from qfleet.config.loader import load_config
from qfleet.config.parser import parse_assignments
from qfleet.runners.ray.connection import connect_to_cluster
from qfleet.storage.run_directory import get_run_directory
from qfleet.system.process_cleanup import kill_children_on_exit
from qfleet.system.process_setup import claim_process
from qfleet.system.resources import CORES_VARIABLE, Resources, get_local_resources
from qfleet.trainer.memory import estimate_memory
from qfleet.trainer.planner import sketch_run
from qfleet.trainer.resume import is_run_complete
from qfleet_core.credentials import is_credential_name, redact_credentials
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import RunPlan
from qfleet_core.settings import Config

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
MAX_TRIALS = 10_000
MAX_NAME_LENGTH = 100
DIGEST_LENGTH = 8
# How long a trial waits for the process that a killed sweep left in its directory.
LOCK_RELEASE_TIMEOUT_SECONDS = 90
LOCK_POLL_INTERVAL_SECONDS = 0.5
# Unless they are swept, these do not affect a trial's name, so it resumes when they change.
_RESUMABLE_KEY_PREFIXES = ("steps", "stop.", "metrics.", "checkpoint.", "redis.")


class Trial(NamedTuple):
    """One run of a sweep.

    Attributes:
        location: Its run directory.
        arguments: The arguments of `qfleet train`, without `--out`.
        config: The config that `arguments` give.
    """

    location: str
    arguments: list[str]
    config: Config

    @property
    def name(self) -> str:
        """The name of its run directory."""
        return self.location.rpartition("/")[2]


class ResourceRequirements(NamedTuple):
    """What one trial needs."""

    cores: int
    gpus: int
    memory_bytes: int
    slot_count: int


def create_trials(
    source: str, assignments: list[str], grids: list[str], seed_count: int, output_directory: str
) -> list[Trial]:
    """Return the distinct trials of a sweep, after validating the config of each.

    Every combination of settings has its first seed before any has its second.

    Args:
        source: A preset or a config file.
        assignments: `KEY=VALUE` settings of every trial. The default runner is `local`.
        grids: `KEY=[A, B]` settings, each of which is one axis of the grid.
        seed_count: The number of consecutive seeds from `seed`, unless `grids` has that axis.
        output_directory: The directory or URL that holds the trials' run directories.

    Raises:
        UsageError: If an axis or a config is invalid, or there are over `MAX_TRIALS` trials.
    """
    fixed_settings = parse_assignments(assignments)
    axes = _parse_axes(grids, fixed_settings)
    if "seed" not in axes:
        first_point = {key: values[0] for key, values in axes.items()}
        first_seed = load_config(source, fixed_settings | first_point).seed
        axes["seed"] = range(first_seed, first_seed + seed_count)
        assignments = [text for text in assignments if "seed" not in parse_assignments([text])]
    trial_count = math.prod(map(len, axes.values()))
    if trial_count > MAX_TRIALS:
        raise UsageError(f"the grid has {trial_count:,} trials, over the limit of {MAX_TRIALS:,}")
    if "runner" not in fixed_settings and "runner" not in axes:
        assignments = ["runner=local", *assignments]
    axes = {"seed": axes.pop("seed")} | axes  # The first axis varies slowest.
    trials_by_location = {}
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        trial_assignments = assignments + [
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in point.items()
        ]
        config = load_config(source, parse_assignments(trial_assignments))
        location = f"{output_directory.rstrip('/')}/{_format_trial_name(point, config)}"
        trials_by_location[location] = Trial(location, [source, *trial_assignments], config)
    return list(trials_by_location.values())


def _parse_axes(grids: list[str], fixed_settings: FlatConfig) -> dict[str, Sequence[Any]]:
    axes = parse_assignments(grids)
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise UsageError(f"--grid needs a list of values, such as '{key}=[1, 2]'")
        if is_credential_name(key.rpartition(".")[2]):
            raise UsageError(f"{key} is a credential, so it cannot name a trial: set it instead")
        if key in fixed_settings:
            raise UsageError(f"{key} is both set and swept")
    return axes


def _format_trial_name(point: FlatConfig, config: Config) -> str:
    """Return the swept settings in `point`, with the seed last, and a digest of `config`.

    The digest keeps a trial with other settings out of this one's directory. The name is part of
    the stored format: if it changes, finished trials run again.
    """
    # Without defaults, so that a release that adds a setting keeps the digest.
    explicit_settings = flatten_config(config, explicit_only=True)
    hashed_settings = {
        key: value
        for key, value in explicit_settings.items()
        if key in point or not key.startswith(_RESUMABLE_KEY_PREFIXES)
    }
    digest = hashlib.sha256(json.dumps(hashed_settings, sort_keys=True).encode()).hexdigest()
    seed_label, *labels = [f"{key.rpartition('.')[2]}={value}" for key, value in point.items()]
    name = re.sub(r"[^A-Za-z0-9_=.,+-]", "", ",".join([*labels, seed_label]))
    return f"{name[:MAX_NAME_LENGTH]}-{digest[:DIGEST_LENGTH]}"


def estimate_requirements(trials: list[Trial], resources: Resources) -> ResourceRequirements:
    """Return the most of each resource that any valid trial needs.

    Raises:
        UsageError: If no trial can start. It is the error of the first one.
    """
    requirements = []
    errors = []
    for trial in trials:
        if trial.config.seed != trials[0].config.seed:
            continue
        try:
            # With one core and GPU, the planner chooses the fewest actors, threads and learners.
            plan = sketch_run(
                trial.config, resources._replace(cores=1, gpu_count=min(resources.gpu_count, 1))
            )
        except UsageError as error:
            errors.append(error)
        else:
            requirements.append(_estimate_plan_requirements(plan))
    if not requirements:
        raise errors[0]
    return ResourceRequirements(*map(max, zip(*requirements, strict=True)))


def _estimate_plan_requirements(plan: RunPlan) -> ResourceRequirements:
    learner = plan.config.learner
    cores = plan.learner_threads * learner.count
    if plan.config.runner == "ray":
        cores += plan.actor_count
    return ResourceRequirements(
        cores=cores,
        gpus=max(learner.count * (plan.learner_device != "cpu"), plan.actor_device != "cpu"),
        memory_bytes=int(sum(item.byte_count for item in estimate_memory(plan))),
        slot_count=plan.evaluator_first_env_index + plan.config.actors.envs,
    )


def run_trials(
    trials: list[Trial], max_concurrent_trials: int | None
) -> Iterator[tuple[Trial, str | None]]:
    """Run the trials that are not complete: on a Ray cluster if there is one, or else locally.

    Args:
        trials: The result of `create_trials`.
        max_concurrent_trials: None runs as many as the cores and the memory allow.

    Yields:
        Each trial when it ends, with its error message, or None if it succeeded.
    """
    pending_trials = [
        trial
        for trial in trials
        if not is_run_complete(get_run_directory(trial.location), trial.config)
    ]
    if not pending_trials:
        return
    with connect_to_cluster() as cluster_resources, kill_children_on_exit():
        resources = cluster_resources or get_local_resources()
        requirements = estimate_requirements(trials, resources)
        capacity = resources.cores // requirements.cores
        if cluster_resources:
            run_function = _create_remote_run_function(requirements)
        else:
            memory_capacity = resources.memory_bytes // requirements.memory_bytes
            capacity = min(capacity, memory_capacity)
            if requirements.gpus:
                capacity = min(capacity, resources.gpu_count // requirements.gpus)
        lane_count = min(max_concurrent_trials or max(capacity, 1), len(pending_trials))
        slot_count = requirements.slot_count
        if cluster_resources:  # There, a trial on Ray plans its actors for all cores.
            slot_count += resources.cores * max(trial.config.actors.envs for trial in trials)
        if not cluster_resources:
            core_count = requirements.cores
            if requirements.gpus:  # Otherwise most cores would be idle.
                core_count = max(core_count, resources.cores // lane_count)
            run_function = partial(_run_local_trial, core_count, requirements.gpus, resources)
        free_lanes = queue.SimpleQueue[int]()
        for lane in range(lane_count):
            free_lanes.put(lane)

        def run_in_free_lane(trial: Trial) -> str | None:
            lane = free_lanes.get()
            argument = f"env.first_slot={trial.config.env.first_slot + lane * slot_count}"
            try:
                return run_function(trial._replace(arguments=[*trial.arguments, argument]), lane)
            finally:
                free_lanes.put(lane)

        pool = ThreadPoolExecutor(lane_count)
        try:
            trials_by_future = {pool.submit(run_in_free_lane, t): t for t in pending_trials}
            for future in as_completed(trials_by_future):
                yield trials_by_future[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def select_lane_gpus(lane: int, count: int, visible_ids: list[str]) -> str:
    """Return the `CUDA_VISIBLE_DEVICES` of the trial in `lane`, which needs `count` GPUs."""
    indices = range(lane * count, (lane + 1) * count) if visible_ids else ()
    return ",".join(visible_ids[index % len(visible_ids)] for index in indices)


def _run_local_trial(
    core_count: int, gpu_count: int, resources: Resources, trial: Trial, lane: int
) -> str | None:
    variables = {}
    if gpu_count and ":" not in trial.config.learner.device + trial.config.actors.device:
        all_ids = ",".join(map(str, range(resources.gpu_count)))
        visible_ids = os.environ.get(GPUS_VARIABLE, all_ids).split(",")[: resources.gpu_count]
        variables[GPUS_VARIABLE] = select_lane_gpus(lane, gpu_count, visible_ids)
    return _run_trial(trial, core_count, variables)


def _run_trial(trial: Trial, core_count: int, variables: dict[str, str]) -> str | None:
    """Train in a subprocess, so that a crash ends only this trial. Return its error, if any."""
    _wait_for_previous_driver(trial.location)
    process = subprocess.run(
        [sys.executable, "-m", "qfleet", "train", *trial.arguments, "--out", trial.location],
        env=os.environ | variables | {CORES_VARIABLE: str(core_count)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    if not process.returncode:
        return None
    last_error_line = process.stderr.strip().rpartition("\n")[2]
    return last_error_line or f"exit status {process.returncode}"


def _wait_for_previous_driver(location: str) -> None:
    deadline = time.monotonic() + LOCK_RELEASE_TIMEOUT_SECONDS
    while get_run_directory(location).read_status()["status"] == "running":
        if time.monotonic() >= deadline:
            return
        time.sleep(LOCK_POLL_INTERVAL_SECONDS)


def _run_trial_in_ray_task(trial: Trial, core_count: int) -> str | None:
    claim_process()
    with kill_children_on_exit():
        return _run_trial(trial, core_count, {})


def _create_remote_run_function(
    requirements: ResourceRequirements,
) -> Callable[[Trial, int], str | None]:
    """Return a function that runs a trial as a Ray task, and returns its error, if any."""
    import ray

    remote_function: Any = ray.remote(_run_trial_in_ray_task)

    def run_remotely(trial: Trial, lane: int) -> str | None:
        # A trial with runner=ray reserves its own resources. If its task held them, it would hang.
        options = {"num_cpus": 0}
        if trial.config.runner == "local":
            options = {
                "num_cpus": requirements.cores,
                "num_gpus": requirements.gpus,
                "memory": requirements.memory_bytes,
            }
        try:
            return ray.get(remote_function.options(**options).remote(trial, requirements.cores))
        except ray.exceptions.RayError as error:
            last_line = str(error).strip().rpartition("\n")[2]
            return redact_credentials(f"{type(error).__name__}: {last_line}")

    return run_remotely


def summarize_sweep(
    trials: list[Trial], output_directory: str
) -> tuple[Sequence[Sequence[str]], str]:
    """Write `report.html` to `output_directory`.

    Returns:
        The ranking table with its header first, and the location of the report.

    Raises:
        UsageError: If no trial's run directory is visible from this machine.
    """
    # These are slow to import, and the Ray tasks that import this module do not need them.
    import fsspec

    from qfleet.report.builder import render_page
    from qfleet.report.ranking import build_ranking_table, group_runs
    from qfleet.report.run_data import read_runs

    runs = read_runs(
        trial.location for trial in trials if get_run_directory(trial.location).contains_run()
    )
    if not runs:
        raise UsageError(
            f"the trials' results are not in {output_directory}. Give --out a shared directory."
        )
    location = f"{output_directory.rstrip('/')}/report.html"
    with fsspec.open(location, "w", encoding="utf-8", errors="replace", expand=False) as file:
        file.write(render_page(runs))
    return build_ranking_table(group_runs(runs)), location
