"""Creates and sets up whichever processes are missing. A restart is the same as a first start."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from qfleet.runners.base import IntervalTimer
from qfleet.runners.messages import Role
from qfleet.runners.ray.cluster import Cluster
from qfleet.runners.ray.messages import BufferDirectory, Method, WorkerContext
from qfleet.runners.ray.registry import (
    WorkerEvent,
    WorkerFailed,
    WorkerHandle,
    WorkerReady,
    WorkerRegistry,
)
from qfleet.runners.ray.roles import ROLE_SPECS, Placement, count_role_processes
from qfleet.runners.ray.run_state import RunState
from qfleet.runners.ray.worker_pool import ProcessRequest
from qfleet.storage.replay_checkpoints import ReplayCheckpointer, ShardCaller
from qfleet_core.errors import RunError
from qfleet_core.run_plan import RunPlan

SHARD_CALL_TIMEOUT_SECONDS = 60
NODE_PROBE_INTERVAL_SECONDS = 2
# A process that cannot survive a batch of episodes may still survive one episode at a time.
EVALUATOR_FAILURES_BEFORE_SINGLE_ENV = 2


class WorkerLauncher:
    """Takes each process from its creation to `WorkerReady`.

    Args:
        plan: The run's plan.
        state: What new processes start from. The launcher only reads it.
        registry: Receives the processes.
        cluster: The nodes to place them on.
        replay_checkpointer: Restores the saved replay into each new shard.
        home_directory: The `HOME` that workers restore on a private Ray.
        clock: Returns the time in seconds.
    """

    def __init__(
        self,
        plan: RunPlan,
        state: RunState,
        registry: WorkerRegistry,
        cluster: Cluster,
        replay_checkpointer: ReplayCheckpointer | None = None,
        home_directory: str | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._plan = plan
        self._state = state
        self._registry = registry
        self._cluster = cluster
        self._replay_checkpointer = replay_checkpointer
        self._home_directory = home_directory
        self._launched_roles: set[Role] = set()
        self._learner_node_ids: dict[int, str] = {}
        self._restores: dict[WorkerHandle, Future] = {}
        self._pending_learners: list[WorkerHandle] = []  # They are not set up yet.
        self._replaces_learners = False
        self._exclusions: dict[WorkerHandle, tuple[str, ...]] = {}
        self._probe_timer = IntervalTimer(NODE_PROBE_INTERVAL_SECONDS, clock)
        self._buffers_version = 0
        self._evaluator_uses_single_env = False

    def launch_missing_workers(self) -> None:
        """Create every process that the current phase needs and that does not exist."""
        self._launch_coordinator()
        self._release_returned_nodes()
        if self._state.is_learning:
            self._launch_learners()
        self._launch_evaluator()
        # Actors could take the resources that learners need, and buffers follow the learners.
        learners = self._registry.get_workers(Role.LEARNER)
        if self._cluster.is_private or all(learner.is_placed for learner in learners):
            if self._state.is_acting:
                self._launch_actors()
            if self._state.is_learning:
                self._launch_buffers()

    def record_placement(self, worker: WorkerHandle, node_id: str) -> None:
        """Record that `worker` runs on the node `node_id`."""
        worker.is_placed = True
        if worker.role is Role.LEARNER:
            self._learner_node_ids[worker.index] = node_id

    def complete_setup(self, worker: WorkerHandle) -> list[WorkerEvent]:
        """Continue after `worker.set_up` has returned. A shard may still have replay to restore."""
        if worker.role is Role.BUFFER:
            self._registry.submit_call(worker, Method.RUN_HEARTBEAT_LOOP)
            if self._replay_checkpointer:
                caller = self._create_shard_caller(worker)
                self._restores[worker] = self._replay_checkpointer.start_restore(
                    worker.index, caller
                )
                return []
        return [WorkerReady(worker)]

    def collect_restore_events(self) -> list[WorkerEvent]:
        """Return an event for each current shard whose restore has ended since the last call."""
        events: list[WorkerEvent] = []
        for shard in [shard for shard, restore in self._restores.items() if restore.done()]:
            restore = self._restores.pop(shard)
            if shard not in self._registry:
                continue
            try:
                restore.result()
            except RunError as error:
                events.append(WorkerFailed(shard, str(error)))
            else:
                events.append(WorkerReady(shard))
        return events

    def mark_ready(self, worker: WorkerHandle) -> None:
        """Mark `worker` as ready. If it is a buffer, publish it to the actors and learners."""
        worker.is_ready = True
        if worker.role is Role.BUFFER:
            self._buffers_version += 1
            servers = tuple(buffer.process if buffer else None for buffer in self._list_buffers())
            directory = BufferDirectory(self._buffers_version, servers)
            self._registry.notify_coordinator(Method.SET_BUFFERS, directory)

    def get_shard_callers(self) -> list[ShardCaller | None]:
        """Return a thread-safe caller for each shard, or None if the shard is not ready."""
        shards = self._list_buffers()
        return [self._create_shard_caller(shard) if shard else None for shard in shards]

    def _release_returned_nodes(self) -> None:
        """Create again each process that still has no node, and excludes one that has returned."""
        self._exclusions = {
            worker: node_ids
            for worker, node_ids in self._exclusions.items()
            if worker in self._registry and not worker.is_placed
        }
        if not self._exclusions or not self._probe_timer.reset_if_expired():
            return
        unreachable_ids = self._cluster.list_unreachable_nodes()
        for worker, node_ids in self._exclusions.items():
            has_returned = any(
                node_id not in unreachable_ids and self._cluster.is_node_alive(node_id)
                for node_id in node_ids
            )
            if has_returned and worker in self._registry:
                peers = self._registry.get_workers(*worker.spec.get_restart_group(self._plan))
                self._registry.terminate_workers({worker, *peers})

    def _list_buffers(self) -> list[WorkerHandle | None]:
        """Return the buffers by index, with None for one that is not ready."""
        buffers = self._registry.get_workers(Role.BUFFER)
        ready_buffers = {buffer.index: buffer for buffer in buffers if buffer.is_ready}
        return [ready_buffers.get(index) for index in range(self._plan.buffer_count)]

    def _create_shard_caller(self, shard: WorkerHandle) -> ShardCaller:
        return partial(
            self._registry.pool.call_and_wait,
            shard.process,
            Method.APPLY_FUNCTION,
            timeout_seconds=SHARD_CALL_TIMEOUT_SECONDS,
        )

    def _launch_coordinator(self) -> None:
        state = self._state
        for coordinator in self._create_missing_workers(Role.COORDINATOR, state.env_steps):
            self._registry.submit_call(coordinator, Method.SET_UP, state.command, state.changes)

    def _launch_learners(self) -> None:
        if not self._registry.get_workers(Role.LEARNER):
            self._replaces_learners = Role.LEARNER in self._launched_roles
            self._pending_learners = self._create_missing_workers(Role.LEARNER)
        learners = self._pending_learners
        # Those that have a node would time out while they wait for one that has none.
        if len(learners) > 1 and not all(learner.is_placed for learner in learners):
            return
        self._pending_learners = []
        rendezvous_address = None
        if len(learners) > 1:
            rendezvous_address = self._registry.submit_call(learners[0], Method.CREATE_RENDEZVOUS)
        training_state = self._state.training_state
        for learner in learners:
            self._set_up_worker(
                learner,
                attempt=0,  # All learners need the same seed.
                state=training_state.learner if training_state else None,
                rendezvous_address=rendezvous_address,
                min_version=self._state.update_count + 1 if self._replaces_learners else 0,
            )

    def _launch_evaluator(self) -> None:
        for evaluator in self._create_missing_workers(Role.EVALUATOR):
            failure_count = evaluator.failure_counter.count
            if failure_count >= EVALUATOR_FAILURES_BEFORE_SINGLE_ENV:
                self._evaluator_uses_single_env = True
            self._set_up_worker(
                evaluator, attempt=failure_count, uses_single_env=self._evaluator_uses_single_env
            )

    def _launch_actors(self) -> None:
        for actor in self._create_missing_workers(Role.ACTOR):
            self._set_up_worker(actor, attempt=actor.failure_counter.count)

    def _launch_buffers(self) -> None:
        for buffer in self._create_missing_workers(Role.BUFFER):
            context = self._create_context(buffer, self._plan)
            self._registry.submit_call(buffer, Method.SET_UP, context)

    def _create_missing_workers(self, role: Role, *arguments: Any) -> list[WorkerHandle]:
        """Create the missing processes of `role`, with constructor `arguments`, and return them."""
        spec = ROLE_SPECS[role]
        all_indices = range(count_role_processes(role, self._plan))
        indices = [index for index in all_indices if not self._registry.get_worker(role, index)]
        if not indices:
            return []
        is_replacement = role in self._launched_roles
        self._launched_roles.add(role)
        unreachable_ids: tuple[str, ...] = ()
        if is_replacement and not self._cluster.is_private:
            unreachable_ids = self._cluster.list_unreachable_nodes()
        workers = []
        for index in indices:
            demand = {}
            if spec.get_demand:
                demand = spec.get_demand(self._plan, self._cluster, index, is_replacement)
            node_id = None
            if spec.placement is Placement.DRIVER_NODE:
                node_id = self._cluster.get_driver_node_id()
            elif spec.placement is Placement.LEARNER_NODE:
                node_id = self._learner_node_ids.get(index % self._plan.config.learner.count)
                if node_id and (
                    node_id in unreachable_ids or not self._cluster.is_node_alive(node_id)
                ):
                    continue  # It is created once that learner has a new node.
            request = ProcessRequest(role, arguments, demand, node_id, unreachable_ids)
            worker = self._registry.create_worker(request, index)
            if not spec.is_server:
                self._registry.submit_call(worker, Method.GET_NODE_ID)
                if unreachable_ids:
                    self._exclusions[worker] = unreachable_ids
            workers.append(worker)
        return workers

    def _set_up_worker(self, worker: WorkerHandle, attempt: int, **options: Any) -> None:
        """Set up `worker` at the run's current counters, which with `attempt` give it new seeds."""
        start = replace(
            self._plan.start,
            env_steps=self._state.env_steps,
            updates=self._state.update_count,
            progress=self._plan.compute_progress(self._state.env_steps),
            attempt=attempt,
        )
        context = self._create_context(worker, replace(self._plan, start=start))
        self._registry.submit_call(worker, Method.SET_UP, context, **options)

    def _create_context(self, worker: WorkerHandle, plan: RunPlan) -> WorkerContext:
        (coordinator,) = self._registry.get_workers(Role.COORDINATOR)
        return WorkerContext(
            plan if worker.role is Role.LEARNER else replace(plan, demonstrations={}),
            worker.index,
            worker.generation,
            coordinator.process,
            self._home_directory,
            self._cluster.is_private,
        )
