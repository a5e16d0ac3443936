"""The table of roles: how the processes of each are created, placed and replaced."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from qfleet.runners.messages import Role
from qfleet.runners.ray.cluster import (
    Cluster,
    ResourceAmounts,
    compute_actor_demand,
    compute_learner_demand,
)
from qfleet_core.run_plan import RunPlan


class Placement(Enum):
    """The nodes on which a role's processes run."""

    ANY_NODE = auto()
    SPREAD = auto()
    DRIVER_NODE = auto()
    LEARNER_NODE = auto()  # Process `i` is on the node of learner `i % learner.count`.


@dataclass(frozen=True)
class RoleSpec:
    """Everything that distinguishes one role from another in supervision.

    Attributes:
        class_path: The import path of its Ray actor class.
        placement: Where its processes run.
        get_count: Returns its number of processes. None means that it always has exactly one.
        get_demand: Returns what a process reserves, given its index and whether it replaces
            another. None means that it reserves nothing, so it never waits for a node.
        get_restart_group: Returns the roles whose processes all restart if one of its own fails.
        is_server: Whether it only serves concurrent calls. A server makes no progress of its own,
            so any learner update since it started resets its failure count.
        has_envs: Whether it has environments, which are closed before its process is killed. Then
            `actors.timeout` applies to its heartbeats.
        is_needed_after_training: Whether it is still replaced once training has stopped.
        needs_all_placed: If false, training continues as long as one process has a node.
    """

    class_path: str
    placement: Placement = Placement.ANY_NODE
    get_count: Callable[[RunPlan], int] | None = None
    get_demand: Callable[[RunPlan, Cluster, int, bool], ResourceAmounts] | None = None
    get_restart_group: Callable[[RunPlan], tuple[Role, ...]] = lambda plan: ()
    is_server: bool = False
    has_envs: bool = False
    is_needed_after_training: bool = False
    needs_all_placed: bool = True


def _get_actor_demand(
    plan: RunPlan, cluster: Cluster, index: int, is_replacement: bool
) -> ResourceAmounts:
    return {"CPU": 0} if cluster.is_private else compute_actor_demand(plan, index)


def _get_learner_demand(
    plan: RunPlan, cluster: Cluster, index: int, is_replacement: bool
) -> ResourceAmounts:
    demand = compute_learner_demand(plan, cluster)
    if is_replacement:
        demand["CPU"] = 0  # The actors of a failed node may have taken every remaining core.
    if cluster.is_private and plan.config.learner.device.startswith("cuda:"):
        demand["GPU"] = 0  # Ray would hide every GPU except one of its own choice.
    return demand


def _get_learner_restart_group(plan: RunPlan) -> tuple[Role, ...]:
    if plan.buffer_type.is_replay:
        return (Role.LEARNER,)
    # The failed learner's pending `sample` call would consume the on-policy queue's next batch.
    return (Role.LEARNER, Role.BUFFER)


ROLE_SPECS = {
    Role.COORDINATOR: RoleSpec(
        "qfleet.runners.ray.coordinator:Coordinator",
        placement=Placement.DRIVER_NODE,  # The run cannot outlive that node anyway.
        get_restart_group=lambda plan: tuple(Role),
        is_server=True,
        is_needed_after_training=True,
    ),
    Role.LEARNER: RoleSpec(
        "qfleet.runners.ray.workers.learner:LearnerWorker",
        get_count=lambda plan: plan.config.learner.count,
        get_demand=_get_learner_demand,
        get_restart_group=_get_learner_restart_group,
    ),
    Role.EVALUATOR: RoleSpec(
        "qfleet.runners.ray.workers.evaluator:EvaluatorWorker",
        has_envs=True,
        is_needed_after_training=True,
    ),
    Role.ACTOR: RoleSpec(
        "qfleet.runners.ray.workers.actor:ActorWorker",
        placement=Placement.SPREAD,
        get_count=lambda plan: plan.actor_count,
        get_demand=_get_actor_demand,
        has_envs=True,
        needs_all_placed=False,
    ),
    Role.BUFFER: RoleSpec(
        "qfleet.runners.ray.buffer_server:BufferServer",
        placement=Placement.LEARNER_NODE,
        get_count=lambda plan: plan.buffer_count,
        is_server=True,
    ),
}


def count_role_processes(role: Role, plan: RunPlan) -> int:
    """Return the number of processes that `role` should have now."""
    get_count = ROLE_SPECS[role].get_count
    return get_count(plan) if get_count else 1


def count_run_processes(plan: RunPlan) -> int:
    """Return the number of processes of all roles."""
    return sum(count_role_processes(role, plan) for role in ROLE_SPECS)


def format_worker_name(role: Role, index: int) -> str:
    """Return the name for messages, such as "actor 3" or "the evaluator"."""
    return f"{role} {index}" if ROLE_SPECS[role].get_count else f"the {role}"
