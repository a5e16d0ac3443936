"""The resources of a Ray cluster, and whether a run fits into them."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from qfleet.system.resources import Resources
from qfleet.system.signals import StopRequest
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import RunPlan

logger = logging.getLogger("qfleet")

RESOURCE_POLL_SECONDS = 0.5
# Fractional `actors.cpus` do not add up exactly.
RESOURCE_TOLERANCE = 1e-6
# A learner's share is over half, so that two never get the same GPU.
LEARNER_GPU_SHARE = 0.6
ACTOR_GPU_SHARE = 0.1

# Amounts by Ray's resource name, such as "CPU" or "GPU".
type ResourceAmounts = dict[str, float]


class Cluster(Protocol):
    """The nodes of a cluster.

    Attributes:
        is_private: Whether this run started Ray on this machine, for itself alone.
    """

    is_private: bool

    def get_driver_node_id(self) -> str:
        """Return the id of this process's node."""
        ...

    def is_node_alive(self, node_id: str) -> bool:
        """Return whether the node `node_id` is still in the cluster."""
        ...

    def list_unreachable_nodes(self) -> tuple[str, ...]:
        """Return the nodes that do not answer, which Ray counts as alive for about a minute."""
        ...

    def get_total_resources(self) -> ResourceAmounts:
        """Return the resources of all live nodes."""
        ...

    def get_free_resources(self) -> ResourceAmounts:
        """Return the resources that no process has reserved."""
        ...

    def is_adding_nodes(self) -> bool:
        """Return whether an autoscaler is starting a node."""
        ...

    def request_resources(
        self, demands: list[ResourceAmounts]
    ) -> AbstractContextManager[Callable[[], bool]]:
        """Return a context in which an autoscaler sees `demands`. It yields whether they fit."""
        ...

    def get_planning_resources(self) -> Resources:
        """Return the cores and GPUs of all nodes, and the memory of the largest."""
        ...


def compute_learner_demand(plan: RunPlan, cluster: Cluster) -> ResourceAmounts:
    """Return what one learner reserves. If no core is spare, it shares those of the actors."""
    actor_cpus = plan.config.actors.cpus
    spare_cpus = cluster.get_total_resources().get("CPU", 0) - plan.actor_count * actor_cpus
    lends_cores = plan.buffer_type.is_synchronous and actor_cpus > 1
    gpu_share = 1 if plan.actor_device == "cpu" else LEARNER_GPU_SHARE
    return {
        "CPU": int(spare_cpus >= plan.config.learner.count and not lends_cores),
        "GPU": 0 if plan.learner_device == "cpu" else gpu_share,
    }


def compute_actor_demand(plan: RunPlan, index: int) -> ResourceAmounts:
    """Return what the actor `index` reserves."""
    uses_gpu = plan.get_actor_device(index) != "cpu"
    return {"CPU": plan.config.actors.cpus, "GPU": ACTOR_GPU_SHARE if uses_gpu else 0}


def list_process_demands(plan: RunPlan, cluster: Cluster) -> list[ResourceAmounts]:
    """Return what each learner and each actor reserves."""
    demands = [compute_learner_demand(plan, cluster)] * plan.config.learner.count
    return demands + [compute_actor_demand(plan, index) for index in range(plan.actor_count)]


def compute_run_demand(plan: RunPlan, cluster: Cluster) -> ResourceAmounts:
    """Return what all learners and actors reserve together."""
    demands = list_process_demands(plan, cluster)
    return {name: sum(demand[name] for demand in demands) for name in ("CPU", "GPU")}


def wait_for_resources(
    plan: RunPlan,
    cluster: Cluster,
    stop_request: StopRequest,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> None:
    """Wait until the run's demand fits into the cluster. Meanwhile an autoscaler sees it.

    Raises:
        UsageError: If it does not fit, and no node has been starting for `cluster.wait_seconds`.
    """
    demand = compute_run_demand(plan, cluster)
    free = cluster.get_free_resources()
    if all(demand[name] <= free.get(name, 0) + RESOURCE_TOLERANCE for name in demand):
        return
    logger.info("waiting for resources: %s", format_resource_shortage(plan, cluster))
    wait_seconds = plan.config.cluster.wait_seconds
    deadline = clock() + wait_seconds
    with cluster.request_resources(list_process_demands(plan, cluster)) as has_resources:
        while not (stop_request.is_requested or has_resources()):
            if cluster.is_adding_nodes():
                deadline = clock() + wait_seconds
            elif clock() > deadline:
                shortage = format_resource_shortage(plan, cluster)
                raise UsageError(
                    f"{shortage}. Timed out after cluster.wait_seconds={wait_seconds:g}."
                )
            sleep(RESOURCE_POLL_SECONDS)


def format_resource_shortage(plan: RunPlan, cluster: Cluster) -> str:
    """Return a description of the run's demand and of the cluster's free resources."""
    config = plan.config
    demand = compute_run_demand(plan, cluster)
    free = cluster.get_free_resources()
    total = cluster.get_total_resources()
    availability = " and ".join(
        f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}s" for name in ("CPU", "GPU")
    )
    return (
        f"the run asks for {demand['CPU']:g} CPUs and {demand['GPU']:g} GPUs "
        f"(actors {plan.actor_count} × {config.actors.cpus:g} CPU, "
        f"learners {config.learner.count}; shards {plan.buffer_count} and the evaluator reserve "
        f"none), and {availability} are free"
    )
