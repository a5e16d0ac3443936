"""Starts a coordinator or a buffer server without a run. Call these within `connect_to_ray`."""

from qfleet.runners.messages import Role
from qfleet.runners.ray.messages import ActorHandle, WorkerContext
from qfleet.runners.ray.worker_pool import ProcessRequest
from qfleet_core.run_plan import RunPlan

# Ray reads its settings when it is imported, so it must be imported after `connect_to_ray`.


def start_coordinator() -> ActorHandle:
    import ray

    coordinator = _create_process(ProcessRequest(Role.COORDINATOR, arguments=(0,)))
    ray.get(coordinator.collect_overview.remote())
    return coordinator


def start_buffer_server(plan: RunPlan, coordinator: ActorHandle) -> ActorHandle:
    import ray

    server = _create_process(ProcessRequest(Role.BUFFER))
    context = WorkerContext(plan, index=0, generation=0, coordinator=coordinator)
    ray.get(server.set_up.remote(context))
    return server


def _create_process(request: ProcessRequest) -> ActorHandle:
    from qfleet.runners.ray.backend import RayWorkerPool

    return RayWorkerPool().create_process(request)
