"""Chooses a learner's executor."""

import torch

from qfleet_core.acceleration.cuda_graph import CudaGraphExecutor
from qfleet_core.acceleration.executors import EagerExecutor, Executor
from qfleet_core.algorithms.base import load_algorithm
from qfleet_core.run_plan import RunPlan
from qfleet_learner.executors.scheduled import ScheduledExecutor


def select_executor(plan: RunPlan, device: torch.device) -> Executor:
    """Return the fastest executor that is safe for the plan's algorithm."""
    algorithm = load_algorithm(plan.config)
    if not algorithm.static_step:
        return EagerExecutor()
    executor: Executor
    if device.type == "cuda":
        executor = CudaGraphExecutor()
    else:
        executor = algorithm.create_cpu_executor(plan.config, plan.spec)
    compile_threshold = get_compile_threshold(plan)
    if compile_threshold is None:
        return executor
    return ScheduledExecutor(executor, device, compile_threshold)


def get_compile_threshold(plan: RunPlan) -> int | None:
    """Return the update count after which to compile the step, or None to never compile it.

    Compilation costs about `learner.compile_after` updates, so it is enabled only if the run is
    expected to make at least twice that many.
    """
    config = plan.config
    compile_after = config.learner.compile_after
    if compile_after is None:
        return None
    # A resumed local run must switch where an uninterrupted one would. On Ray, a resumed or
    # replaced learner trains for a while first.
    first_update = 0 if config.runner == "local" else plan.start.updates
    remaining_updates = config.algorithm.estimate_update_count(config) - first_update
    return first_update + compile_after if remaining_updates >= 2 * compile_after else None
