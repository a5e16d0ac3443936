"""The state machine that takes a run through its phases and replaces the workers that fail.

It imports no Ray. Everything that happens to a worker becomes an event in one queue. The `_poll_*`
methods wait and add events, and the `_handle_*` methods never wait, so no handler is re-entered.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from qfleet.config.flattening import FlatConfig
from qfleet.runners.base import IntervalTimer, RestartLog
from qfleet.runners.messages import CheckpointDue, EvaluationFinished, Role, RunnerEvent
from qfleet.runners.ray.cluster import Cluster
from qfleet.runners.ray.launcher import WorkerLauncher
from qfleet.runners.ray.messages import IntervalResult, Method, ObjectRef, RunOverview
from qfleet.runners.ray.placement import PlacementMonitor
from qfleet.runners.ray.registry import (
    CallCompleted,
    WorkerEvent,
    WorkerFailed,
    WorkerHandle,
    WorkerReady,
    WorkerRegistry,
)
from qfleet.runners.ray.roles import count_run_processes, format_worker_name
from qfleet.runners.ray.run_state import Phase, RunState
from qfleet.runners.ray.status_monitor import (
    NO_RESPONSE_CAUSE,
    RESPONSE_TIMEOUT_SECONDS,
    StatusMonitor,
)
from qfleet.runners.ray.worker_pool import WorkerPool
from qfleet.storage.checkpoints import TrainingState
from qfleet.storage.replay_checkpoints import ReplayCheckpointer
from qfleet.system.signals import StopRequest
from qfleet_core.data.evaluation import Evaluation
from qfleet_core.errors import RunError, UsageError
from qfleet_core.run_plan import RunPlan

POLL_TIMEOUT_SECONDS = 0.1
COORDINATOR_TIMEOUT_SECONDS = 0.5
MAX_POLL_GAP_SECONDS = 2  # A longer gap means that the driver itself was suspended or busy.
CLOSE_TIMEOUT_SECONDS = 5
# The wait for the final state, which a compiling learner returns late. After a signal, the run
# saves the learner's previous state instead of waiting that long.
SHUTDOWN_TIMEOUT_SECONDS = 120
SIGNAL_SHUTDOWN_TIMEOUT_SECONDS = 1.2
# One interval is queued behind the running one, so a learner never waits for a busy driver.
PENDING_INTERVALS_PER_LEARNER = 2


class Supervisor:
    """Supervises the processes of one run.

    Args:
        plan: The run's plan.
        state: The run's state, which only the supervisor modifies.
        pool: Runs the processes.
        cluster: The nodes that they run on.
        restart_log: Receives each replacement.
        stop_request: Ends start-up early. A signal also shortens the wait for the final state.
        replay_checkpointer: Restores the saved replay into each new shard.
        home_directory: The `HOME` that workers restore on a private Ray.
        clock: Returns the time in seconds.

    Attributes:
        registry: The current processes.
        launcher: Creates the missing processes.
        status_monitor: Has their statuses.
        placement_monitor: Watches the cluster's resources.
    """

    def __init__(
        self,
        plan: RunPlan,
        state: RunState,
        pool: WorkerPool,
        cluster: Cluster,
        restart_log: RestartLog,
        stop_request: StopRequest,
        replay_checkpointer: ReplayCheckpointer | None = None,
        home_directory: str | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.registry = WorkerRegistry(pool, clock)
        self.launcher = WorkerLauncher(
            plan, state, self.registry, cluster, replay_checkpointer, home_directory, clock
        )
        self.status_monitor = StatusMonitor(self.registry, plan.env_timeout_seconds, clock)
        self.placement_monitor = PlacementMonitor(plan, state, self.registry, cluster, clock)
        self._plan = plan
        self._state = state
        self._restart_log = restart_log
        self._stop_request = stop_request
        self._clock = clock
        self._checkpoint_timer = IntervalTimer(plan.config.checkpoint.seconds, clock)
        self._worker_events: deque[WorkerEvent] = deque()
        self._runner_events: deque[RunnerEvent] = deque()
        self._overview_call: ObjectRef | None = None
        self._overview_wait_seconds = 0.0
        self._overview_poll_time = clock()

    @property
    def is_evaluating(self) -> bool:
        """Whether an evaluation has started, and `advance` has not yet returned its result."""
        has_result = any(isinstance(event, EvaluationFinished) for event in self._runner_events)
        return self._state.is_evaluation_requested or has_result

    def start_training(self) -> None:
        """Launch all workers, and start them together. A stop request skips to `STOPPED`."""
        process_count = count_run_processes(self._plan)
        while not self._stop_request.is_requested and self._count_ready_workers() < process_count:
            self._supervise_workers()
        if self._stop_request.is_requested:
            self._enter_phase(Phase.STOPPED)
            return
        self._enter_phase(Phase.TRAINING)
        self._checkpoint_timer.reset()
        for worker in self.registry.get_all_workers():
            self._start_worker(worker)
        self.refresh_statuses()

    def advance(self) -> RunnerEvent | None:
        """Supervise for a short time. Return the oldest event for the driver, if there is one."""
        self._supervise_workers()
        return self._runner_events.popleft() if self._runner_events else None

    def refresh_statuses(self) -> None:
        """Update the counters and the statuses from the coordinator."""
        self._poll_coordinator()
        self._process_events()

    def start_evaluation(self, evaluation: Evaluation | None = None) -> None:
        """Start `evaluation`, or one of the newest weights, as soon as an evaluator is ready."""
        self._state.partial_evaluation = evaluation
        self._state.lost_episode_count = 0
        self._state.is_evaluation_requested = True
        self._submit_episode_batch()

    def publish_changes(self, changes: FlatConfig) -> None:
        """Send the workers `changes`, which are all settings that were changed during the run."""
        self._state.changes = changes
        self.registry.notify_coordinator(Method.SET_CHANGES, changes)

    def restart_roles(self, *roles: Role) -> None:
        """Replace the processes of `roles`, so that they get the current plan. It is no failure."""
        self.refresh_statuses()
        self.registry.terminate_workers(self.registry.get_workers(*roles))

    def start_draining(self) -> None:
        """Stop the actors, and let the learners use the remaining experience."""
        self._enter_phase(Phase.DRAINING)

    def stop_training(self) -> TrainingState | None:
        """Stop the learners. Return their final state or, after a timeout, their latest one."""
        if self._state.phase is Phase.STARTING:
            return None
        self._enter_phase(Phase.STOPPING)
        self._state.is_evaluation_requested = False
        start_time = self._clock()
        while self._should_wait_for_final_state(self._clock() - start_time):
            self._poll_workers(POLL_TIMEOUT_SECONDS)
            if self._clock() - start_time > SIGNAL_SHUTDOWN_TIMEOUT_SECONDS:
                self.refresh_statuses()
                self._process_events(self.status_monitor.detect_hung_workers())
        self._enter_phase(Phase.STOPPED)
        # A periodic checkpoint that is still queued is older than the state returned here.
        self._runner_events = deque(
            event for event in self._runner_events if not isinstance(event, CheckpointDue)
        )
        self.refresh_statuses()
        return self._state.training_state

    def close(self) -> None:
        """Let the workers close their environments, and then kill every process."""
        try:
            self._enter_phase(Phase.CLOSING)
            self._close_envs()
        finally:
            self.registry.terminate_workers(reversed(self.registry.get_all_workers()))

    def _enter_phase(self, phase: Phase) -> None:
        """Advance to `phase`, unless the run has already reached it."""
        state = self._state
        previous_command = state.command
        state.phase = max(state.phase, phase)
        if state.command is not previous_command:
            self.registry.notify_coordinator(Method.SET_COMMAND, state.command)

    def _count_ready_workers(self) -> int:
        return sum(worker.is_ready for worker in self.registry.get_all_workers())

    def _should_wait_for_final_state(self, waited_seconds: float) -> bool:
        if self._state.phase is not Phase.STOPPING or self._state.has_final_state:
            return False
        has_learner = any(learner.is_ready for learner in self.registry.get_workers(Role.LEARNER))
        if self._stop_request.signal_number:
            return has_learner and waited_seconds <= SIGNAL_SHUTDOWN_TIMEOUT_SECONDS
        return has_learner and waited_seconds <= SHUTDOWN_TIMEOUT_SECONDS

    def _close_envs(self) -> None:
        calls = [
            self.registry.submit_call(worker, Method.CLOSE_ENVS)
            for worker in self.registry.get_all_workers()
            if worker.spec.has_envs and worker.is_placed
        ]
        deadline = self._clock() + CLOSE_TIMEOUT_SECONDS
        while any(map(self.registry.is_pending, calls)) and self._clock() < deadline:
            with suppress(RunError, UsageError):
                self._poll_workers(POLL_TIMEOUT_SECONDS)

    def _supervise_workers(self) -> None:
        self.launcher.launch_missing_workers()
        self._process_events(self.launcher.collect_restore_events())
        self._poll_workers(0 if self._runner_events else POLL_TIMEOUT_SECONDS)
        self.refresh_statuses()
        self._process_events(self.status_monitor.detect_hung_workers())
        self.placement_monitor.check_placement()

    def _poll_workers(self, timeout_seconds: float) -> None:
        if event := self.registry.wait_for_event(timeout_seconds):
            self._process_events([event])

    def _poll_coordinator(self) -> None:
        """Queue the coordinator's overview, or its failure. A late call is not repeated."""
        coordinator = self.registry.get_worker(Role.COORDINATOR)
        if not coordinator:
            return
        if not self.registry.is_pending(self._overview_call):
            self._overview_call = self.registry.submit_call(coordinator, Method.COLLECT_OVERVIEW)
            self._overview_wait_seconds = 0.0
        event = self.registry.wait_for_event(COORDINATOR_TIMEOUT_SECONDS, self._overview_call)
        previous_poll_time, self._overview_poll_time = self._overview_poll_time, self._clock()
        if event:
            self._worker_events.append(event)
        elif coordinator.is_ready:
            gap_seconds = self._overview_poll_time - previous_poll_time
            self._overview_wait_seconds += min(gap_seconds, MAX_POLL_GAP_SECONDS)
            if self._overview_wait_seconds > RESPONSE_TIMEOUT_SECONDS:
                self._worker_events.append(WorkerFailed(coordinator, NO_RESPONSE_CAUSE))

    def _process_events(self, new_events: Iterable[WorkerEvent] = ()) -> None:
        """Queue `new_events`, then handle all events whose worker has not been terminated."""
        for event in new_events:
            if _needs_fresh_overview(event):
                self._poll_coordinator()
            self._worker_events.append(event)
        while self._worker_events:
            event = self._worker_events.popleft()
            if event.worker in self.registry:
                self._handle_event(event)

    def _handle_event(self, event: WorkerEvent) -> None:
        match event:
            case WorkerFailed(worker, cause):
                self._handle_failure(worker, cause)
            case WorkerReady(worker):
                self.launcher.mark_ready(worker)
                self._start_worker(worker)
            case CallCompleted(worker, Method.GET_NODE_ID, node_id):
                self.launcher.record_placement(worker, node_id)
            case CallCompleted(worker, Method.SET_UP):
                self._worker_events.extend(self.launcher.complete_setup(worker))
            case CallCompleted(_, Method.COLLECT_OVERVIEW, overview):
                self._handle_overview(overview)
            case CallCompleted(worker, Method.TRAIN_FOR_INTERVAL, result):
                self._handle_interval_result(worker, result)
            case CallCompleted(worker, Method.RUN_EPISODE_BATCH, evaluation):
                self._handle_episode_batch(worker, evaluation)
            case CallCompleted(worker, Method.COLLECT_EXPERIENCE):
                self._release_actor(worker)

    def _start_worker(self, worker: WorkerHandle) -> None:
        worker.initial_update_count = self._state.update_count
        if self._state.phase in (Phase.STARTING, Phase.CLOSING):
            return
        match worker.role:
            case Role.ACTOR:
                self.registry.submit_call(worker, Method.COLLECT_EXPERIENCE)
            case Role.EVALUATOR:
                self._submit_episode_batch()
            case Role.LEARNER:
                for _ in range(PENDING_INTERVALS_PER_LEARNER):
                    self.registry.submit_call(worker, Method.TRAIN_FOR_INTERVAL)

    def _handle_failure(self, worker: WorkerHandle, cause: str) -> None:
        """Terminate `worker` and its restart group. The launcher then creates the replacements.

        Raises:
            RunError: If `worker` has failed too many times without progress.
        """
        state = self._state
        spec = worker.spec
        restart_group = self.registry.get_workers(*spec.get_restart_group(self._plan))
        self.registry.terminate_workers({worker, *restart_group})
        if state.phase is Phase.CLOSING:
            return
        if worker.role is Role.EVALUATOR and worker.is_ready and state.is_evaluation_requested:
            state.lost_episode_count += 1
        if spec.is_server and state.update_count > worker.initial_update_count:
            worker.failure_counter.reset()
        worker.failure_counter.record_failure(worker.name, cause)
        if state.is_learning or spec.is_needed_after_training:
            self._restart_log.record_restart(worker.name, cause)

    def _handle_overview(self, overview: RunOverview) -> None:
        state = self._state
        state.env_steps = overview.env_steps
        self.status_monitor.record_statuses(overview.statuses)
        for status in overview.statuses:
            if status.role is Role.LEARNER:
                state.update_count = max(state.update_count, int(status.stats["updates"]))
            elif status.stats.get("env_steps") and (
                actor := self.status_monitor.find_sender(status)
            ):
                actor.failure_counter.reset()
        for status in overview.failure_statuses:
            owner_name = format_worker_name(status.role, status.index)
            for cause in status.env_failures:
                self._restart_log.record_restart(f"an environment of {owner_name}", cause)

    def _handle_interval_result(self, learner: WorkerHandle, result: IntervalResult) -> None:
        state = self._state
        # Results can arrive out of order. So only the one with the final state ends training, not
        # an empty one that overtook it, and no older state may replace the final one.
        if state.has_final_state:
            return
        if not result.is_finished:
            self.registry.submit_call(learner, Method.TRAIN_FOR_INTERVAL)
        if not result.state:
            return
        state.training_state = TrainingState(result.state)
        for peer in self.registry.get_workers(Role.LEARNER):
            peer.failure_counter.reset()
        if result.is_finished:
            state.has_final_state = True
            state.is_drained = state.phase is Phase.DRAINING
        elif self._checkpoint_timer.reset_if_expired():
            self._runner_events.append(CheckpointDue(state.training_state))

    def _handle_episode_batch(self, evaluator: WorkerHandle, evaluation: Evaluation | None) -> None:
        state = self._state
        evaluator.failure_counter.reset()
        is_cancelled = not state.is_learning and (not evaluation or evaluation.is_periodic)
        if is_cancelled or not state.is_evaluation_requested:
            return
        if evaluation:
            evaluation.log.failed_count += state.lost_episode_count
            state.lost_episode_count = 0
        if evaluation and not evaluation.remaining_episodes:
            state.is_evaluation_requested = False
            state.partial_evaluation = None
            self._runner_events.append(EvaluationFinished(evaluation))
        else:
            state.partial_evaluation = evaluation
            self._submit_episode_batch()

    def _submit_episode_batch(self) -> None:
        """Continue the requested evaluation. One batch per call bounds what a failure can lose."""
        state = self._state
        evaluator = self.registry.get_worker(Role.EVALUATOR)
        is_needed = state.is_evaluation_requested and state.phase is not Phase.CLOSING
        if is_needed and evaluator and evaluator.is_ready:
            self.registry.submit_call(evaluator, Method.RUN_EPISODE_BATCH, state.partial_evaluation)

    def _release_actor(self, actor: WorkerHandle) -> None:
        """Terminate an actor that is surplus. One that finished the run stays, for its status."""
        if self._state.is_acting and self._state.env_steps < self._plan.config.steps:
            self.registry.terminate_workers([actor])


def _needs_fresh_overview(event: WorkerEvent) -> bool:
    """Return whether the coordinator must be polled before `event` can be interpreted."""
    match event:
        case WorkerFailed(worker):  # It may have failed only because the coordinator did.
            return worker.role is not Role.COORDINATOR
        case CallCompleted(method=Method.COLLECT_EXPERIENCE):  # `steps` may have been reached.
            return True
    return False
