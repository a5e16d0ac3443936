"""Assembles the runner, the sinks, the control channels and the driver of one run."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from qfleet.callbacks.link import CallbackLink
from qfleet.config.flattening import flatten_config
from qfleet.control.channel import ControlChannel
from qfleet.control.file_channel import FileChannel
from qfleet.metrics.prometheus import PrometheusSink
from qfleet.metrics.reporter import MetricsReporter, WarningLog
from qfleet.metrics.sink import MetricsLogSink, MetricsSink
from qfleet.metrics.tensorboard import TensorBoardSink
from qfleet.runners.base import Runner
from qfleet.storage.checkpoints import TrainingState
from qfleet.storage.replay_checkpoints import ReplayCheckpointer
from qfleet.storage.run_directory import RunDescription, RunDirectory
from qfleet.system.signals import StoppedBySignal, StopRequest
from qfleet.trainer.actor_planner import SLOW_STEP_SECONDS
from qfleet.trainer.driver import Driver
from qfleet.trainer.planner import format_seed_warning, format_slow_step_settings
from qfleet.trainer.replay_planner import format_replay_size
from qfleet_core.run_plan import RunPlan

logger = logging.getLogger("qfleet")


def execute_run(
    plan: RunPlan, directory: RunDirectory, console: MetricsSink, callbacks: CallbackLink | None
) -> dict[str, Any]:
    """Start or resume the run in `directory`, whose lock the caller holds. Return its summary.

    Raises:
        StoppedBySignal: After saving, if a signal stopped the run.
    """
    config = plan.config
    initial_state = _load_initial_state(plan, directory)
    run_id = directory.get_or_create_run_id()
    sinks = [console, MetricsLogSink(directory.metrics_log)]
    if callbacks:
        sinks.append(callbacks)
    with ExitStack() as stack:
        stop_request = stack.enter_context(StopRequest())
        startup = stack.enter_context(ExitStack())
        startup.enter_context(directory.backend.mark_resuming())
        metrics_url = None
        if config.metrics.port is not None:
            prometheus = PrometheusSink()
            sinks.append(prometheus)
            endpoint = prometheus.serve_metrics(config.metrics.host, config.metrics.port)
            metrics_url = stack.enter_context(endpoint)
        logger.info(format_plan(plan))
        logger.info("writing to %s", directory.location)
        if metrics_url:
            logger.info("metrics at %s", metrics_url)
        channels = _open_channels(stack, plan, directory, run_id)

        runner = _open_runner(stack, plan, directory, initial_state)
        is_resume = directory.contains_run()
        stale_files = directory.list_stale_files()
        if is_resume:
            runner.start(stop_request)  # If it fails, the stored run stays as it is.
            if stop_request.signal_number:
                raise StoppedBySignal(stop_request.signal_number)

        # Nothing in the directory has changed up to here.
        directory.initialize_run(config, plan.spec, run_id, plan.step_time)
        if plan.demonstrations:
            directory.write_demonstrations(plan.demonstrations)
        for name in stale_files:
            directory.backend.remove_file(name)
        startup.close()
        start = plan.start
        logged_seconds = directory.metrics_log.truncate_after(start.env_steps, start.updates)
        plan.start = replace(start, seconds=max(start.seconds, logged_seconds))
        if config.metrics.tensorboard:
            sinks.append(stack.enter_context(closing(TensorBoardSink(directory))))

        warning_log = WarningLog(directory.location)
        if plan.seed_fault == "ignored":
            warning_log.add_warning(str(format_seed_warning(plan)))
        reporter = MetricsReporter(runner, sinks, channels, warning_log, metrics_url)
        driver = Driver(runner, directory, reporter, channels, warning_log, stop_request, callbacks)
        summary = driver.run_training(is_runner_started=is_resume)
    if summary["status"] == "stopped":
        logger.info(
            f"stopped at step {summary['env_steps']:,}; resume with --out {directory.location}"
        )
        if stop_request.signal_number:
            raise StoppedBySignal(stop_request.signal_number)
    return summary


def format_plan(plan: RunPlan) -> str:
    """Return the line that describes a run when it starts."""
    config = plan.config
    text = (
        f"starting {config.algorithm.name} on {config.env.name}, runner {config.runner}: "
        f"actors {plan.actor_count} × {config.actors.envs} environments"
    )
    if workers := config.actors.workers:
        text += f" on {workers} {'threads' if plan.has_env_thread_pool else 'workers'}"
    if plan.shard:
        text += f", shards {plan.buffer_count}, replay {format_replay_size(plan)}"
    if {plan.learner_device, plan.actor_device} != {"cpu"}:
        text += f", learners {config.learner.count} on {plan.learner_device}"
        text += f", inference on {plan.actor_device}"
    if plan.step_time.wall_seconds >= SLOW_STEP_SECONDS:
        text += f"\n{format_slow_step_settings(plan)}"
    return text


def _load_initial_state(plan: RunPlan, directory: RunDirectory) -> TrainingState | None:
    """Return the state to resume or warm-start from. A checkpoint also sets `plan.start`."""
    if checkpoint := directory.checkpoints.load_latest_checkpoint():
        plan.start = checkpoint.counters
        plan.env_calls = checkpoint.env_calls
        logger.info(f"resuming from step {plan.start.env_steps:,} ({checkpoint.file_name})")
        return checkpoint.state
    if plan.config.init:
        from qfleet.trainer.warm_start import create_warm_start_state  # It imports torch.

        return TrainingState(create_warm_start_state(plan, plan.config.init))
    return None


def _open_channels(
    stack: ExitStack, plan: RunPlan, directory: RunDirectory, run_id: str
) -> list[ControlChannel]:
    channels: list[ControlChannel] = [FileChannel(directory)]
    if url := plan.config.redis.url:
        from qfleet.control.redis_channel import RedisChannel  # redis is slow to import.

        channel = RedisChannel(url, run_id)
        description = RunDescription(flatten_config(plan.config), plan.spec)
        stack.enter_context(channel.acquire_lease(description))
        logger.info("in Redis as %s", channel.address)
        channels.append(channel)
    return channels


def _open_runner(
    stack: ExitStack, plan: RunPlan, directory: RunDirectory, initial_state: TrainingState | None
) -> Runner:
    checkpointer = None
    if plan.shard and plan.config.checkpoint.replay:
        frame_capacity = plan.shard.frame_capacity
        checkpointer = ReplayCheckpointer(directory.backend, plan.buffer_count, frame_capacity)
    runner = get_runner_class(plan.config.runner)(plan, initial_state, checkpointer)
    stack.callback(runner.close)
    if checkpointer:
        stack.callback(checkpointer.close)  # It runs first, while the shards still exist.
    return runner


def get_runner_class(name: str) -> type[Runner]:
    """Import the runner that the `runner` setting names. Only the local one imports torch."""
    if name == "local":
        from qfleet.runners.local.runner import LocalRunner

        return LocalRunner
    from qfleet.runners.ray.runner import RayRunner

    return RayRunner
