"""Watches for processes that find no node, and for new nodes that could run more actors."""

import logging
import math
from collections.abc import Callable

from qfleet.config.defaults import choose_actor_count
from qfleet.runners.base import IntervalTimer
from qfleet.runners.messages import Role
from qfleet.runners.ray.cluster import Cluster, format_resource_shortage
from qfleet.runners.ray.registry import WorkerHandle, WorkerRegistry
from qfleet.runners.ray.run_state import Phase, RunState
from qfleet_core.errors import RunError, UsageError
from qfleet_core.run_plan import RunPlan

logger = logging.getLogger("qfleet")

# A process gets this long to start, in addition to `cluster.wait_seconds`.
PROCESS_START_SECONDS = 60
WAIT_NOTICE_INTERVAL_SECONDS = 60
GROWTH_CHECK_INTERVAL_SECONDS = 2


class PlacementMonitor:
    """Compares the processes in `registry` with the resources of `cluster`."""

    def __init__(
        self,
        plan: RunPlan,
        state: RunState,
        registry: WorkerRegistry,
        cluster: Cluster,
        clock: Callable[[], float],
    ) -> None:
        self._plan = plan
        self._state = state
        self._registry = registry
        self._cluster = cluster
        self._clock = clock
        self._last_scaling_time = -math.inf
        self._notice_timer = IntervalTimer(WAIT_NOTICE_INTERVAL_SECONDS, clock)
        self._growth_timer = IntervalTimer(GROWTH_CHECK_INTERVAL_SECONDS, clock)

    def check_placement(self) -> None:
        """Log the processes that are waiting for a node, and fail if one has waited too long.

        Raises:
            UsageError: If any process times out while the run is starting.
            RunError: If a process that training cannot do without times out later.
        """
        timeout_seconds = self._plan.config.cluster.wait_seconds + PROCESS_START_SECONDS
        for worker in self._registry.get_all_workers():
            if worker.is_placed or not worker.spec.get_demand:
                continue
            waited_seconds = self._clock() - worker.last_call_time
            if waited_seconds > timeout_seconds and self._should_time_out(worker, timeout_seconds):
                error_class = UsageError if self._state.phase is Phase.STARTING else RunError
                raise error_class(
                    f"no node has the resources for {worker.name}: {self._format_shortage()}"
                )
            is_slow = waited_seconds > WAIT_NOTICE_INTERVAL_SECONDS
            if is_slow and self._notice_timer.reset_if_expired():
                logger.info("still waiting for %s: %s", worker.name, self._format_shortage())

    def propose_actor_count(self) -> int | None:
        """Return a higher `actors.count` if the run is elastic and the cluster has grown."""
        plan = self._plan
        can_grow = plan.is_elastic and not self._cluster.is_private and self._state.is_acting
        if not can_grow or not self._growth_timer.reset_if_expired():
            return None
        free_cpus = self._cluster.get_free_resources().get("CPU", 0)
        placed_count = sum(actor.is_placed for actor in self._registry.get_workers(Role.ACTOR))
        count = min(
            choose_actor_count(plan.config, self._cluster.get_planning_resources()),
            placed_count + int(free_cpus / plan.config.actors.cpus),
        )
        return count if count > plan.actor_count else None

    def _should_time_out(self, worker: WorkerHandle, timeout_seconds: float) -> bool:
        is_required = (
            self._state.phase is Phase.STARTING
            or worker.spec.needs_all_placed
            or not any(peer.is_placed for peer in self._registry.get_workers(worker.role))
        )
        if not is_required or self._cluster.is_private:  # A private Ray has the resources.
            return False
        if self._cluster.is_adding_nodes():
            self._last_scaling_time = self._clock()
        return self._clock() - self._last_scaling_time > timeout_seconds

    def _format_shortage(self) -> str:
        return format_resource_shortage(self._plan, self._cluster)
