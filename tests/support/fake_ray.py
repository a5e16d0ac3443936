"""A worker pool, a cluster and a clock with which supervision runs without Ray."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from qfleet.runners.base import RestartLog
from qfleet.runners.messages import Role, WorkerStatus
from qfleet.runners.ray.coordinator import CoordinatorState
from qfleet.runners.ray.messages import IntervalResult, Method
from qfleet.runners.ray.run_state import RunState
from qfleet.runners.ray.supervisor import Supervisor
from qfleet.runners.ray.worker_pool import ProcessRequest, WorkerError
from qfleet.system.resources import Resources
from qfleet.system.signals import StopRequest
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.weights import Weights
from tests.support.components import create_plan

# These stay pending until a test completes them. All other methods return at once.
LONG_RUNNING_METHODS = (
    Method.COLLECT_EXPERIENCE,
    Method.RUN_EPISODE_BATCH,
    Method.RUN_HEARTBEAT_LOOP,
    Method.TRAIN_FOR_INTERVAL,
)


def create_weights(version):
    """Return weights whose only value equals their `version`."""
    return Weights(version, np.float32([version]))


class FakeClock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


@dataclass
class FakeCluster:
    is_private: bool = False
    total: dict = field(default_factory=lambda: {"CPU": 8})
    free: dict = field(default_factory=lambda: {"CPU": 8})
    has_pending_nodes: bool = False
    requested_demands: list = field(default_factory=list)
    unreachable_node_ids: tuple = ()
    dead_node_ids: set = field(default_factory=set)

    def get_driver_node_id(self):
        return "driver-node"

    def is_node_alive(self, node_id):
        return node_id not in self.dead_node_ids

    def list_unreachable_nodes(self):
        return self.unreachable_node_ids

    def get_total_resources(self):
        return self.total

    def get_free_resources(self):
        return self.free

    def is_adding_nodes(self):
        return self.has_pending_nodes

    @contextmanager
    def request_resources(self, demands):
        self.requested_demands = demands
        yield lambda: sum(demand["CPU"] for demand in demands) <= self.free["CPU"]
        self.requested_demands = []

    def get_planning_resources(self):
        return Resources(self.total["CPU"], 10**10)


@dataclass(eq=False)
class FakeProcess:
    """`is_frozen` delays all its calls. `coordinator_state` is set only for a coordinator."""

    request: ProcessRequest
    node_id: str
    coordinator_state: CoordinatorState | None
    is_frozen: bool
    is_alive: bool = True
    calls: list = field(default_factory=list)

    def list_calls(self, method):
        return [call for call in self.calls if call.method is method]

    def list_pending_calls(self, method):
        return [call for call in self.list_calls(method) if not call.is_complete]

    @property
    def context(self):
        return self.list_calls(Method.SET_UP)[0].arguments[0]

    @property
    def setup_options(self):
        return self.list_calls(Method.SET_UP)[0].keyword_arguments


@dataclass(eq=False)
class FakeCall:
    process: FakeProcess
    method: Method
    arguments: tuple
    keyword_arguments: dict
    is_complete: bool = False
    result: object = None

    def complete(self, result=None):
        """Make the call return `result`, or raise it if it is an exception."""
        self.is_complete = True
        self.result = result


class FakeWorkerPool:
    """A wait that times out advances `clock`.

    Attributes:
        processes: Every process that was ever created.
        frozen_roles: New processes of these roles start frozen, as if no node had room for them.
        returns_newest_first: Whether completed calls are returned in reverse order.
    """

    def __init__(self, clock):
        self.processes = []
        self.frozen_roles = set()
        self.returns_newest_first = False
        self._clock = clock

    def create_process(self, request):
        coordinator_state = None
        if request.role is Role.COORDINATOR:
            coordinator_state = CoordinatorState(*request.arguments, self._clock)
        node_id = request.node_id or f"node-{len(self.processes)}"
        is_frozen = request.role in self.frozen_roles
        self.processes.append(FakeProcess(request, node_id, coordinator_state, is_frozen))
        return self.processes[-1]

    def kill_process(self, process):
        process.is_alive = False

    def submit_call(self, process, method, *arguments, **keyword_arguments):
        process.calls.append(FakeCall(process, method, arguments, keyword_arguments))
        return process.calls[-1]

    def wait_for_call(self, calls, timeout_seconds):
        for call in reversed(calls) if self.returns_newest_first else calls:
            if not call.is_complete:
                self._execute_call(call)
            if call.is_complete:
                return call
        self._clock.sleep(timeout_seconds)
        return None

    def get_result(self, call):
        if isinstance(call.result, Exception):
            raise call.result
        return call.result

    def call_and_wait(self, process, method, *arguments, timeout_seconds):
        return self.submit_call(process, method, *arguments)

    def _execute_call(self, call):
        process = call.process
        if not process.is_alive:
            call.complete(WorkerError("its process died"))
        elif process.is_frozen or call.method in LONG_RUNNING_METHODS:
            return
        elif call.method is Method.GET_NODE_ID:
            call.complete(process.node_id)
        elif call.method is Method.COLLECT_OVERVIEW:
            call.complete(process.coordinator_state.collect_overview())
        else:
            call.complete()


class FakeRun:
    """A `Supervisor` on fakes, with the actions of its workers as methods.

    `settings` are those of `create_plan`. By default there are two actors and one buffer.
    """

    def __init__(
        self, preset="apex", cluster=None, initial_state=None, checkpointer=None, **settings
    ):
        defaults = {"runner": "ray", "actors__count": 2}
        if preset == "apex":
            defaults["replay__shards"] = 1
        self.plan = create_plan(preset=preset, **defaults | settings)
        self.clock = FakeClock()
        self.pool = FakeWorkerPool(self.clock)
        self.cluster = cluster or FakeCluster()
        self.state = RunState(training_state=initial_state)
        self.restart_log = RestartLog()
        self.stop_request = StopRequest()
        self.supervisor = Supervisor(
            self.plan,
            self.state,
            self.pool,
            self.cluster,
            self.restart_log,
            self.stop_request,
            checkpointer,
            clock=self.clock,
        )

    def start_training(self):
        self.supervisor.start_training()
        return self

    def advance_for(self, seconds=0.5):
        """Supervise until `seconds` have passed without an event. Return the driver's events."""
        deadline = self.clock() + seconds
        events = []
        while self.clock() < deadline:
            if event := self.supervisor.advance():
                events.append(event)
        return events

    def get_process(self, role, index=0):
        worker = self.supervisor.registry.get_worker(role, index)
        return worker.process if worker else None

    def get_processes_by_name(self):
        return {
            worker.name: worker.process for worker in self.supervisor.registry.get_all_workers()
        }

    def crash_process(self, role, index=0):
        """End a process, and supervise until it has been handled."""
        process = self.get_process(role, index)
        process.is_alive = False
        if role is Role.EVALUATOR and not self.supervisor.is_evaluating:
            self.supervisor.start_evaluation()  # Only a pending call reveals a failure.
        self.advance_for()

    def send_status(self, role, index=0, env_failures=(), **stats):
        """Send the coordinator a status from the current process of `role` and `index`."""
        generation = self.supervisor.registry.get_worker(role, index).generation
        if role is Role.ACTOR:
            stats.setdefault("env_steps", 0)
        status = WorkerStatus(role, index, stats, generation=generation)
        status.env_failures = list(env_failures)
        self.get_process(Role.COORDINATOR).coordinator_state.record_status(status)

    def complete_interval(self, version=None, is_finished=False):
        """Complete learner 0's oldest pending interval, with a state unless `version` is None."""
        state = None if version is None else LearnerState(create_weights(version))
        call = self.get_process(Role.LEARNER).list_pending_calls(Method.TRAIN_FOR_INTERVAL)[0]
        call.complete(IntervalResult(state, is_finished))

    def list_commands(self):
        calls = self.get_process(Role.COORDINATOR).list_calls(Method.SET_COMMAND)
        return [call.arguments[0] for call in calls]
