"""The interface through which supervision controls processes. `backend.py` implements it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from qfleet.runners.messages import Role
from qfleet.runners.ray.cluster import ResourceAmounts
from qfleet.runners.ray.messages import ActorHandle, Method, ObjectRef


class WorkerError(Exception):
    """A call failed in a way that a replacement process might not repeat."""


@dataclass(frozen=True)
class ProcessRequest:
    """Describes a process to create.

    Attributes:
        role: Selects its `RoleSpec`.
        arguments: The arguments of its class's constructor.
        demand: The resources that it reserves.
        node_id: The node that it must run on, if any.
        excluded_node_ids: The nodes that it must not run on.
    """

    role: Role
    arguments: tuple[Any, ...] = ()
    demand: ResourceAmounts = field(default_factory=dict)
    node_id: str | None = None
    excluded_node_ids: tuple[str, ...] = ()


class WorkerPool(Protocol):
    """Creates processes and calls their methods."""

    def create_process(self, request: ProcessRequest) -> ActorHandle:
        """Return the handle of a new process at once. Calls to it wait until it has a node."""
        ...

    def kill_process(self, process: ActorHandle) -> None:
        """Kill `process`, without letting it clean up."""
        ...

    def submit_call(
        self, process: ActorHandle, method: Method, *arguments: Any, **keyword_arguments: Any
    ) -> ObjectRef:
        """Start a call. As an argument of another call, the reference stands for its result."""
        ...

    def wait_for_call(self, calls: Sequence[ObjectRef], timeout_seconds: float) -> ObjectRef | None:
        """Return one of `calls` that has completed, in no guaranteed order, or None on timeout."""
        ...

    def get_result(self, call: ObjectRef) -> Any:
        """Return the result of a completed `call`.

        Raises:
            WorkerError: If the process has ended or the method raised. A `RunError` or a
                `UsageError` is raised unchanged, because a replacement would only repeat it.
        """
        ...

    def call_and_wait(
        self, process: ActorHandle, method: Method, *arguments: Any, timeout_seconds: float
    ) -> Any:
        """Return the result of a blocking call. It is thread-safe.

        Raises:
            RunError: If the call fails or times out.
        """
        ...
