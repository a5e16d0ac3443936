"""The coordinator's state and its long polls."""

import asyncio

import pytest

from qfleet.runners.messages import Role, WorkerStatus
from qfleet.runners.ray import coordinator as coordinator_module
from qfleet.runners.ray.coordinator import Coordinator, CoordinatorState
from qfleet.runners.ray.messages import BufferDirectory, Command, SyncRequest
from tests.support.fake_ray import FakeClock, create_weights

LEARNER_STATUS = WorkerStatus(Role.LEARNER, 0, {"updates": 0})


def create_actor_status(env_steps, index=0, generation=1, **fields):
    return WorkerStatus(
        Role.ACTOR, index, {"env_steps": env_steps}, generation=generation, **fields
    )


def test_record_status_across_actors_and_generations_counts_each_step_once():
    state = CoordinatorState(1000)
    state.record_status(create_actor_status(10))
    state.record_status(create_actor_status(30))
    state.record_status(create_actor_status(5, index=1))
    state.record_status(create_actor_status(7, generation=2))
    state.record_status(create_actor_status(90, generation=1, env_failures=["late"]))
    overview = state.collect_overview()
    assert overview.env_steps == 1000 + 30 + 5 + 7
    assert [status.generation for status in overview.statuses] == [2, 1]
    assert overview.failure_statuses == []


def test_collect_overview_with_two_senders_sorts_them_and_adds_heartbeat_age():
    clock = FakeClock()
    state = CoordinatorState(0, clock)
    state.record_status(LEARNER_STATUS)
    clock.sleep(3)
    state.record_status(create_actor_status(10))
    clock.sleep(2)
    assert [status.stats for status in state.collect_overview().statuses] == [
        {"env_steps": 10, "silence": 2},
        {"updates": 0, "silence": 5},
    ]


def test_collect_overview_after_newer_status_returns_environment_failure_once():
    state = CoordinatorState(0)
    failure_status = create_actor_status(10, env_failures=["traceback"])
    state.record_status(failure_status)
    state.record_status(create_actor_status(20))
    assert state.collect_overview().failure_statuses == [failure_status]
    assert state.collect_overview().failure_statuses == []


@pytest.mark.parametrize(("version", "is_kept"), [(4, False), (5, True), (6, True)])
def test_publish_weights_by_version_ignores_only_older_weights(version, is_kept):
    state = CoordinatorState(0)
    state.publish_weights(create_weights(5))
    weights = create_weights(version)
    state.publish_weights(weights)
    assert (state.weights is weights) == is_kept


@pytest.mark.parametrize(("known_version", "is_sent"), [(None, False), (4, True), (5, False)])
def test_create_response_by_known_version_sends_only_what_sender_lacks(known_version, is_sent):
    state = CoordinatorState(0)
    state.publish_weights(create_weights(5))
    state.buffers = BufferDirectory(5, ("server",))
    request = SyncRequest(
        LEARNER_STATUS, known_weights_version=known_version, known_buffers_version=known_version
    )
    response = state.create_response(request)
    assert response.weights is (state.weights if is_sent else None)
    assert response.buffers is (state.buffers if is_sent else None)


def publish_version(coordinator, version):
    return coordinator.synchronize(SyncRequest(LEARNER_STATUS, create_weights(version)))


def start_long_poll(coordinator):
    request = SyncRequest(
        create_actor_status(0), known_weights_version=5, known_buffers_version=0, long_poll=True
    )
    return asyncio.create_task(coordinator.synchronize(request))


@pytest.mark.parametrize(
    ("make_change", "ends_poll"),
    [
        (lambda coordinator: publish_version(coordinator, 6), True),
        (lambda coordinator: publish_version(coordinator, 5), False),
        (lambda coordinator: coordinator.set_command(Command.STOP), True),
        (lambda coordinator: coordinator.set_buffers(BufferDirectory(1)), True),
    ],
    ids=["new weights", "known weights", "command", "buffers"],
)
def test_synchronize_with_long_poll_returns_on_relevant_change(make_change, ends_poll, monkeypatch):
    monkeypatch.setattr(coordinator_module, "LONG_POLL_TIMEOUT_SECONDS", 3600)

    async def run_scenario():
        coordinator = Coordinator(0)
        polls = [start_long_poll(coordinator) for _ in range(2)]
        completed, _ = await asyncio.wait(polls, timeout=0.01)
        assert not completed
        await make_change(coordinator)
        for _ in range(10):
            await asyncio.sleep(0)
        return [poll.done() for poll in polls]

    assert asyncio.run(run_scenario()) == [ends_poll] * 2


def test_synchronize_with_long_poll_and_no_change_returns_after_timeout():
    async def run_scenario():
        coordinator = Coordinator(40)
        await coordinator.set_up(Command.RUN, {"algorithm.lr": 0.5})
        return await asyncio.wait_for(start_long_poll(coordinator), 60)

    response = asyncio.run(run_scenario())
    assert response.weights is None
    assert response.env_steps == 40
    assert response.changes == {"algorithm.lr": 0.5}
