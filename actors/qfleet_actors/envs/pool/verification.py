"""Checks how an environment behaves in worker processes, before a run relies on them."""

from contextlib import ExitStack, closing

from qfleet_actors.envs.base import BatchedEnv
from qfleet_actors.envs.diagnostics import (
    ENV_SEED,
    TraceRecorder,
    is_affected_by_other_instance,
    limit_steps,
)
from qfleet_actors.envs.pool.environment_pool import create_parallel_envs
from qfleet_actors.envs.recovery import ENV_FAILURES, FailFastPolicy
from qfleet_core.run_plan import RunPlan
from qfleet_core.utils.working_directory import preserve_working_directory

STEP_COUNT = 10


@preserve_working_directory()
def is_reproduced_by_worker(plan: RunPlan) -> bool:
    """Return whether an instance gives the same first steps in a worker as in this process."""
    traces = []
    for worker_count in (0, 1):
        try:
            with closing(_create_instance(plan, 0, worker_count)) as envs:
                trace = TraceRecorder(envs, None).record_trace(ENV_SEED, limit_steps(STEP_COUNT))
        except ENV_FAILURES:  # Most often, it cannot be pickled.
            return False
        traces.append((trace.observations, trace.rewards))
    return traces[0] == traces[1]


def find_conflict_between_workers(plan: RunPlan) -> str | None:
    """Return why two instances cannot run even in separate processes, or None if they can."""
    with ExitStack() as stack:
        try:
            first, second = (
                stack.enter_context(closing(_create_instance(plan, index, 1))) for index in range(2)
            )
            recorder = TraceRecorder(first, None)
            trace = recorder.record_trace(ENV_SEED, limit_steps(STEP_COUNT))
            is_repeatable = trace == recorder.record_trace(ENV_SEED, limit_steps(STEP_COUNT))
            is_affected = is_affected_by_other_instance(recorder, second, trace, STEP_COUNT)
        except ENV_FAILURES as error:
            return f"one fails with {str(error).strip().splitlines()[-1]}"
    return "stepping one changes the episodes of another" if is_repeatable and is_affected else None


def _create_instance(plan: RunPlan, env_index: int, worker_count: int) -> BatchedEnv:
    config = plan.config.copy_sections()
    config.actors.workers = worker_count
    policy = FailFastPolicy(report_failure=lambda cause: None)
    return create_parallel_envs(
        config, config.env, 1, env_index, policy, private_generators=plan.private_generators
    )
