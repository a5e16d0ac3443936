"""The resources that a run asks for, and the wait for them."""

import pytest

from qfleet.runners.ray.cluster import compute_run_demand, wait_for_resources
from qfleet.system.signals import StopRequest
from qfleet_core.errors import UsageError
from tests.support.components import create_plan
from tests.support.fake_ray import FakeClock, FakeCluster


@pytest.fixture
def plan():
    return create_plan(runner="ray", actors__count=4, replay__shards=1, cluster__wait_seconds=10)


@pytest.mark.parametrize(
    ("cpu_count", "devices", "expected_demand"),
    [
        (5, ("cpu", "cpu"), {"CPU": 5, "GPU": 0}),
        (4, ("cpu", "cpu"), {"CPU": 4, "GPU": 0}),
        (5, ("cuda", "cpu"), {"CPU": 5, "GPU": 1}),
        (5, ("cuda", "cuda"), {"CPU": 5, "GPU": pytest.approx(0.6 + 4 * 0.1)}),
    ],
)
def test_compute_run_demand_by_cluster_gives_learner_spare_cpu_and_gpu(
    plan, cpu_count, devices, expected_demand
):
    plan.auto_learner_device, plan.actor_device = devices
    assert compute_run_demand(plan, FakeCluster(total={"CPU": cpu_count})) == expected_demand


def test_wait_for_resources_once_they_are_free_returns(plan):
    clock = FakeClock()
    cluster = FakeCluster(free={"CPU": 4})

    def sleep(seconds):
        clock.sleep(seconds)
        if clock() >= 3:
            cluster.free = {"CPU": 5}

    wait_for_resources(plan, cluster, StopRequest(), clock, sleep)
    assert clock() == 3


def test_wait_for_resources_on_small_cluster_raises_after_timeout(plan):
    clock = FakeClock()
    cluster = FakeCluster(total={"CPU": 3}, free={"CPU": 2})
    with pytest.raises(UsageError, match=r"asks for 4 CPUs .* 2 of 3 CPUs .*wait_seconds=10"):
        wait_for_resources(plan, cluster, StopRequest(), clock, clock.sleep)
    assert clock() == 10.5


def test_wait_for_resources_while_nodes_start_keeps_its_demand_past_the_timeout(plan):
    clock = FakeClock()
    cluster = FakeCluster(total={"CPU": 0}, free={"CPU": 0}, has_pending_nodes=True)

    def sleep(seconds):
        assert [demand["CPU"] for demand in cluster.requested_demands] == [0, 1, 1, 1, 1]
        clock.sleep(seconds)
        if clock() >= 100:
            cluster.free = {"CPU": 4}

    wait_for_resources(plan, cluster, StopRequest(), clock, sleep)
    assert (clock(), cluster.requested_demands) == (100, [])


def test_wait_for_resources_with_stop_request_returns_at_once(plan):
    clock = FakeClock()
    stop_request = StopRequest()
    stop_request.is_commanded = True
    wait_for_resources(plan, FakeCluster(free={"CPU": 3}), stop_request, clock, clock.sleep)
    assert clock() == 0
