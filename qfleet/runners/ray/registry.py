"""Tracks a run's processes and their pending calls, and turns completed calls into events."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from qfleet.runners.messages import Role
from qfleet.runners.ray.messages import ActorHandle, Method, ObjectRef
from qfleet.runners.ray.roles import ROLE_SPECS, RoleSpec, format_worker_name
from qfleet.runners.ray.worker_pool import ProcessRequest, WorkerError, WorkerPool
from qfleet_core.utils.retry import ConsecutiveFailureCounter


@dataclass(eq=False)
class WorkerHandle:
    """The driver's record of one process.

    Attributes:
        role: Its role.
        index: Its index among those of its role.
        generation: Higher than that of any earlier process.
        process: Its handle in the `WorkerPool`.
        failure_counter: Shared with the processes that it replaced.
        last_call_time: When the driver last submitted a call to it.
        is_placed: Whether it has reported its node. Servers do not report one.
        is_ready: Whether its setup is complete.
        initial_update_count: The run's update count when it started working.
    """

    role: Role
    index: int
    generation: int
    process: ActorHandle
    failure_counter: ConsecutiveFailureCounter
    last_call_time: float
    is_placed: bool = False
    is_ready: bool = False
    initial_update_count: float = math.inf

    @property
    def spec(self) -> RoleSpec:
        """The description of its role."""
        return ROLE_SPECS[self.role]

    @property
    def name(self) -> str:
        """Its name in messages."""
        return format_worker_name(self.role, self.index)


@dataclass(frozen=True)
class CallCompleted:
    """A call of `method` on `worker` returned `result`."""

    worker: WorkerHandle
    method: Method
    result: Any


@dataclass(frozen=True)
class WorkerReady:
    """`worker` is set up, and can start working."""

    worker: WorkerHandle


@dataclass(frozen=True)
class WorkerFailed:
    """`worker` died, raised or hung. `cause` is a traceback or a description."""

    worker: WorkerHandle
    cause: str


type WorkerEvent = CallCompleted | WorkerReady | WorkerFailed


class _PendingCall(NamedTuple):
    worker: WorkerHandle
    method: Method


class WorkerRegistry:
    """The current processes in `pool`: at most one for each role and index."""

    def __init__(self, pool: WorkerPool, clock: Callable[[], float]) -> None:
        self.pool = pool
        self._clock = clock
        self._workers: dict[tuple[Role, int], WorkerHandle] = {}
        self._pending_calls: dict[ObjectRef, _PendingCall] = {}
        self._generations = itertools.count(1)
        self._failure_counters: dict[tuple[Role, int], ConsecutiveFailureCounter] = defaultdict(
            ConsecutiveFailureCounter
        )

    def __contains__(self, worker: WorkerHandle) -> bool:
        return self.get_worker(worker.role, worker.index) is worker

    def get_worker(self, role: Role, index: int = 0) -> WorkerHandle | None:
        """Return the current process of `role` and `index`, if there is one."""
        return self._workers.get((role, index))

    def get_workers(self, *roles: Role) -> list[WorkerHandle]:
        """Return the current processes of `roles`, sorted by role and index."""
        return [self._workers[key] for key in sorted(self._workers) if key[0] in roles]

    def get_all_workers(self) -> list[WorkerHandle]:
        """Return all current processes, oldest first."""
        return list(self._workers.values())

    def create_worker(self, request: ProcessRequest, index: int) -> WorkerHandle:
        """Create process number `index` of the requested role."""
        key = (request.role, index)
        self._workers[key] = WorkerHandle(
            role=request.role,
            index=index,
            generation=next(self._generations),
            process=self.pool.create_process(request),
            failure_counter=self._failure_counters[key],
            last_call_time=self._clock(),
        )
        return self._workers[key]

    def terminate_workers(self, workers: Iterable[WorkerHandle]) -> None:
        """Kill `workers`. Their pending calls produce no events."""
        for worker in workers:
            del self._workers[worker.role, worker.index]
            self.pool.kill_process(worker.process)
        self._pending_calls = {
            call: pending for call, pending in self._pending_calls.items() if pending.worker in self
        }

    def submit_call(
        self, worker: WorkerHandle, method: Method, *arguments: Any, **keyword_arguments: Any
    ) -> ObjectRef:
        """Start a call, whose outcome `wait_for_event` returns later."""
        call = self.pool.submit_call(worker.process, method, *arguments, **keyword_arguments)
        self._pending_calls[call] = _PendingCall(worker, method)
        worker.last_call_time = self._clock()
        return call

    def notify_coordinator(self, method: Method, argument: Any) -> None:
        """Call `method` on the coordinator, if there is one. A new one is set up with the state."""
        if coordinator := self.get_worker(Role.COORDINATOR):
            self.submit_call(coordinator, method, argument)

    def is_pending(self, call: ObjectRef | None) -> bool:
        """Return whether `call` has yet to produce its event."""
        return call in self._pending_calls

    def has_pending_call(self, worker: WorkerHandle) -> bool:
        """Return whether any call to `worker` is pending."""
        return any(pending.worker is worker for pending in self._pending_calls.values())

    def wait_for_event(
        self, timeout_seconds: float, only_call: ObjectRef | None = None
    ) -> WorkerEvent | None:
        """Return the outcome of `only_call`, or else of any pending call, or None on timeout.

        Raises:
            RunError: If the remote method raised it. The same holds for `UsageError`.
        """
        calls = list(self._pending_calls) if only_call is None else [only_call]
        call = self.pool.wait_for_call(calls, timeout_seconds)
        if call is None:
            return None
        worker, method = self._pending_calls.pop(call)
        try:
            return CallCompleted(worker, method, self.pool.get_result(call))
        except WorkerError as error:
            return WorkerFailed(worker, str(error))
