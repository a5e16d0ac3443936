"""Keeps the workers' latest statuses, and detects workers that have stopped sending them."""

from collections.abc import Callable
from dataclasses import replace

from qfleet.runners.messages import Role, WorkerStatus
from qfleet.runners.ray.messages import HEARTBEAT_AGE_STAT
from qfleet.runners.ray.registry import WorkerFailed, WorkerHandle, WorkerRegistry

# How long a worker must be observed past its timeout. Without this, a suspension of the whole
# machine would make every worker appear hung.
HANG_CONFIRMATION_SECONDS = 1.5
# For a learner, a buffer or the coordinator. They answer even while they compile or are slow.
RESPONSE_TIMEOUT_SECONDS = 30
NO_RESPONSE_CAUSE = f"no response in {RESPONSE_TIMEOUT_SECONDS} seconds"


class StatusMonitor:
    """Matches statuses to the processes in `registry`.

    Args:
        registry: The current processes.
        timeout_seconds: The heartbeat age from which a busy actor or evaluator counts as hung.
        clock: Returns the time in seconds.
    """

    def __init__(
        self, registry: WorkerRegistry, timeout_seconds: float, clock: Callable[[], float]
    ) -> None:
        self._registry = registry
        self._timeout_seconds = timeout_seconds
        self._clock = clock
        self._statuses: list[WorkerStatus] = []
        self._first_overdue_times: dict[WorkerHandle, float] = {}

    def record_statuses(self, statuses: list[WorkerStatus]) -> None:
        """Replace all statuses. Those of learners are kept until a new coordinator has one."""
        if not any(status.role is Role.LEARNER for status in statuses):
            statuses = statuses + [s for s in self._statuses if s.role is Role.LEARNER]
        self._statuses = statuses

    def get_statuses(self) -> list[WorkerStatus]:
        """Return the status of each current process that has sent one.

        The run's metrics need a learner's status, so that of a failed learner stays, with pid 0.
        """
        statuses = []
        for status in self._statuses:
            if self.find_sender(status):
                statuses.append(status)
            elif status.role is Role.LEARNER:
                statuses.append(replace(status, pid=0))
        return statuses

    def find_sender(self, status: WorkerStatus) -> WorkerHandle | None:
        """Return the process that sent `status`, or None if it has been terminated."""
        worker = self._registry.get_worker(status.role, status.index)
        return worker if worker and worker.generation == status.generation else None

    def detect_hung_workers(self) -> list[WorkerFailed]:
        """Return a failure for each worker that stayed overdue for `HANG_CONFIRMATION_SECONDS`."""
        now = self._clock()
        self._first_overdue_times = {
            worker: self._first_overdue_times.get(worker, now)
            for status in self._statuses
            if (worker := self.find_sender(status)) and self._is_overdue(worker, status, now)
        }
        env_cause = f"no response in {self._timeout_seconds:g} seconds (actors.timeout)"
        return [
            WorkerFailed(worker, env_cause if worker.spec.has_envs else NO_RESPONSE_CAUSE)
            for worker, first_overdue_time in self._first_overdue_times.items()
            if now - first_overdue_time > HANG_CONFIRMATION_SECONDS
        ]

    def _is_overdue(self, worker: WorkerHandle, status: WorkerStatus, now: float) -> bool:
        """An idle actor or evaluator sends no heartbeats, so only the time within a call counts."""
        if not worker.spec.has_envs:
            return status.stats.get(HEARTBEAT_AGE_STAT, 0) >= RESPONSE_TIMEOUT_SECONDS
        unresponsive_seconds = min(status.stats[HEARTBEAT_AGE_STAT], now - worker.last_call_time)
        is_late = unresponsive_seconds >= self._timeout_seconds
        return is_late and self._registry.has_pending_call(worker)
