"""Placement timeouts and elastic growth."""

import logging

import pytest

from qfleet.runners.messages import Role
from qfleet.runners.ray.messages import Method
from qfleet_core.errors import RunError, UsageError
from tests.support.fake_ray import FakeCluster, FakeRun


@pytest.mark.parametrize("role", [Role.ACTOR, Role.LEARNER])
def test_check_placement_during_startup_raises_usage_error_after_timeout(role):
    run = FakeRun(cluster__wait_seconds=5)
    run.pool.frozen_roles = {role}
    with pytest.raises(UsageError, match=f"no node has the resources for {role} 0: .* 3 CPUs"):
        run.start_training()
    assert run.clock() == pytest.approx(65, abs=0.11)


def test_check_placement_without_node_for_replacement_learner_raises_run_error():
    run = FakeRun(cluster__wait_seconds=5).start_training()
    run.pool.frozen_roles = {Role.LEARNER}
    run.crash_process(Role.LEARNER)
    run.advance_for(64)
    with pytest.raises(RunError, match="no node has the resources for learner 0"):
        run.advance_for(1)


def test_check_placement_with_unplaced_actors_raises_only_if_none_is_placed(caplog):
    caplog.set_level(logging.INFO, "qfleet")
    run = FakeRun(cluster__wait_seconds=5).start_training()
    run.pool.frozen_roles = {Role.ACTOR}
    run.crash_process(Role.ACTOR, 1)
    run.advance_for(130)
    assert caplog.text.count("still waiting for actor 1") == 2
    with pytest.raises(RunError, match="no node has the resources for actor 1"):
        run.crash_process(Role.ACTOR, 0)


@pytest.mark.parametrize(
    "cluster",
    [FakeCluster(is_private=True), FakeCluster(has_pending_nodes=True)],
    ids=["private", "autoscaler"],
)
def test_check_placement_when_resources_can_still_come_keeps_waiting(cluster):
    run = FakeRun(cluster=cluster, cluster__wait_seconds=5)
    run.pool.frozen_roles = {Role.LEARNER}
    run.advance_for(100)
    learner = run.supervisor.registry.get_worker(Role.LEARNER)
    assert not learner.is_placed
    assert learner.generation == 2  # It is still the first, created after the coordinator.


def start_elastic_run(cluster):
    run = FakeRun(cluster=cluster, steps=10**8).start_training()
    run.plan.is_elastic = True
    run.advance_for(2.1)
    return run


@pytest.mark.parametrize(
    ("total_cpus", "free_cpus", "expected_count"),
    [(3, 0, None), (8, 5, 7), (8, 2, 4), (8, 6, 7), (8, 0, None)],
)
def test_propose_actor_count_on_cluster_fills_free_cores_except_learners(
    total_cpus, free_cpus, expected_count
):
    run = start_elastic_run(FakeCluster(total={"CPU": total_cpus}, free={"CPU": free_cpus}))
    assert run.supervisor.placement_monitor.propose_actor_count() == expected_count
    assert run.supervisor.placement_monitor.propose_actor_count() is None  # Too soon again.


@pytest.mark.parametrize("reason", ["private", "fixed count", "draining"])
def test_propose_actor_count_when_run_cannot_grow_returns_none(reason):
    run = start_elastic_run(FakeCluster(is_private=reason == "private"))
    run.plan.is_elastic = reason != "fixed count"
    if reason == "draining":
        run.supervisor.start_draining()
    assert run.supervisor.placement_monitor.propose_actor_count() is None


def test_supervisor_after_actor_count_rises_starts_new_actors():
    run = FakeRun().start_training()
    run.plan.apply_changes({"actors.count": 3})
    run.advance_for()
    assert len(run.get_process(Role.ACTOR, 2).list_calls(Method.COLLECT_EXPERIENCE)) == 1
    assert run.restart_log.count == 0
