"""The `WorkerPool` and the `Cluster` on Ray. Import this only after `connect_to_ray`."""

import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median_low
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.runners.ray import compat
from qfleet.runners.ray.cluster import ResourceAmounts
from qfleet.runners.ray.messages import ActorHandle, Method, ObjectRef
from qfleet.runners.ray.roles import ROLE_SPECS, Placement
from qfleet.runners.ray.worker_pool import ProcessRequest, WorkerError
from qfleet.system.resources import Resources
from qfleet_core.errors import RunError, UsageError
from qfleet_core.utils.imports import import_object

# A server holds one open call for each of its clients.
MAX_SERVER_CONCURRENCY = 10_000
MAX_CONCURRENT_PROBES = 64
PROBE_TIMEOUT_SECONDS = 1.0


class RayWorkerPool:
    """Runs each process as a Ray actor. Ray's own restarts are off: they would lose all state."""

    def __init__(self) -> None:
        # Ray would keep a record of every call, which costs time, and memory on the head node.
        options: dict[str, Any] = {"enable_task_events": False}
        decorator: Any = ray.remote(**options)
        self._actor_classes = {
            role: decorator(import_object(spec.class_path)) for role, spec in ROLE_SPECS.items()
        }

    def create_process(self, request: ProcessRequest) -> ActorHandle:
        """Create a Ray actor of the requested role."""
        spec = ROLE_SPECS[request.role]
        options: dict[str, Any] = {
            "num_cpus": request.demand.get("CPU", 0),
            "num_gpus": request.demand.get("GPU", 0),
        }
        if request.node_id:
            # Ray ignores a soft affinity for an actor that reserves nothing.
            affinity = NodeAffinitySchedulingStrategy(request.node_id, soft=False)
            options["scheduling_strategy"] = affinity
        elif spec.placement is Placement.SPREAD:
            options["scheduling_strategy"] = "SPREAD"
        if request.excluded_node_ids and not request.node_id:
            node_ids = ",".join(request.excluded_node_ids)
            options["label_selector"] = {"ray.io/node-id": f"!in({node_ids})"}
        if spec.is_server:
            options["max_concurrency"] = MAX_SERVER_CONCURRENCY
        return self._actor_classes[request.role].options(**options).remote(*request.arguments)

    def kill_process(self, process: ActorHandle) -> None:
        """Kill the Ray actor."""
        ray.kill(process)

    def submit_call(
        self, process: ActorHandle, method: Method, *arguments: Any, **keyword_arguments: Any
    ) -> ObjectRef:
        """Submit an actor task."""
        return getattr(process, method).remote(*arguments, **keyword_arguments)

    def wait_for_call(self, calls: Sequence[ObjectRef], timeout_seconds: float) -> ObjectRef | None:
        """Return one completed call, or None on timeout."""
        completed, _ = ray.wait(list(calls), timeout=timeout_seconds)
        return completed[0] if completed else None

    def get_result(self, call: ObjectRef) -> Any:
        """Return the result of `call`, and convert Ray's exceptions."""
        try:
            return ray.get(call)
        except RayError as error:
            raise _convert_error(error) from None

    def call_and_wait(
        self, process: ActorHandle, method: Method, *arguments: Any, timeout_seconds: float
    ) -> Any:
        """Return the result of a blocking call."""
        try:
            return ray.get(self.submit_call(process, method, *arguments), timeout=timeout_seconds)
        except RayError as error:
            raise RunError(str(error)) from None


def _convert_error(error: RayError) -> Exception:
    """Return the remote `RunError` or `UsageError`, or else a `WorkerError` with the cause."""
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, RunError | UsageError):
        return cause
    if isinstance(error, RayTaskError):
        remote_frames = str(error).partition("\n")[2]
        return WorkerError(f"Traceback (most recent call last):\n{remote_frames}")
    if isinstance(error, RayActorError):
        return WorkerError("its node was lost" if "its node" in str(error) else "its process died")
    return WorkerError(" ".join(str(error).split()))  # For example, it ran out of memory.


def _is_reachable(node: dict[str, Any]) -> bool:
    address = (node["NodeManagerAddress"], node["NodeManagerPort"])
    with suppress(OSError), socket.create_connection(address, PROBE_TIMEOUT_SECONDS):
        return True
    return False


class RayCluster:
    """The cluster that this process is connected to."""

    def __init__(self, is_private: bool) -> None:
        self.is_private = is_private

    def get_driver_node_id(self) -> str:
        """Return the id of this process's node."""
        return ray.get_runtime_context().get_node_id()

    def is_node_alive(self, node_id: str) -> bool:
        """Return whether the node `node_id` is still in the cluster."""
        return any(node["NodeID"] == node_id and node["Alive"] for node in ray.nodes())

    def list_unreachable_nodes(self) -> tuple[str, ...]:
        """Try to connect to the raylet of each live node."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        with ThreadPoolExecutor(MAX_CONCURRENT_PROBES) as executor:
            are_reachable = list(executor.map(_is_reachable, nodes))
        return tuple(
            node["NodeID"]
            for node, is_reachable in zip(nodes, are_reachable, strict=True)
            if not is_reachable
        )

    def get_total_resources(self) -> ResourceAmounts:
        """Return the resources of all live nodes."""
        return ray.cluster_resources()

    def get_free_resources(self) -> ResourceAmounts:
        """Return the resources that no process has reserved."""
        return ray.available_resources()

    def is_adding_nodes(self) -> bool:
        """Return whether an autoscaler is starting a node."""
        return compat.has_pending_nodes(ray.get_runtime_context().gcs_address)

    @contextmanager
    def request_resources(self, demands: list[ResourceAmounts]) -> Iterator[Callable[[], bool]]:
        """Use a placement group, which unlike a request to the autoscaler belongs to this job."""
        bundles = [{name: amount for name, amount in d.items() if amount} for d in demands]
        group = ray.util.placement_group([bundle for bundle in bundles if bundle])
        try:
            yield lambda: ray.util.placement_group_table(group)["state"] == "CREATED"
        finally:
            ray.util.remove_placement_group(group)

    def get_planning_resources(self) -> Resources:
        """Return the cores and GPUs of all nodes, and the memory of the largest."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return Resources(
            cores=int(sum(node.get("CPU", 0) for node in nodes)),
            memory_bytes=int(max(node.get("memory", 0) for node in nodes)),
            gpu_count=int(sum(node.get("GPU", 0) for node in nodes)),
            median_node_cores=int(median_low([n["CPU"] for n in nodes if n.get("CPU")] or [0])),
        )
