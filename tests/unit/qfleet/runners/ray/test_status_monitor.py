"""The statuses that the driver sees, and the detection of hung workers."""

import pytest

from qfleet.runners.messages import Role
from tests.support.fake_ray import FakeRun


def list_senders(run):
    statuses = run.supervisor.status_monitor.get_statuses()
    return [(status.role, status.index, status.pid != 0) for status in statuses]


def test_status_monitor_without_heartbeats_replaces_actor_after_timeout_and_confirmation(caplog):
    run = FakeRun(actors__timeout=10).start_training()
    run.send_status(Role.ACTOR, 1)
    run.advance_for(11.3)
    assert run.restart_log.count == 0
    run.advance_for(0.6)
    assert caplog.messages == ["replacing actor 1: no response in 10 seconds (actors.timeout)"]
    run.advance_for(30)  # The old status must not count against the replacement.
    assert run.restart_log.count == 1


def test_status_monitor_with_slow_heartbeats_keeps_actor():
    run = FakeRun(actors__timeout=10).start_training()
    for _ in range(4):
        run.send_status(Role.ACTOR)
        run.advance_for(9)
    assert run.restart_log.count == 0


def test_status_monitor_after_suspension_of_machine_keeps_actor():
    run = FakeRun(actors__timeout=10).start_training()
    run.send_status(Role.ACTOR)
    for _ in range(2):
        run.clock.sleep(3600)
        run.advance_for(1)
        run.send_status(Role.ACTOR)
        run.advance_for(1)
    assert run.restart_log.count == 0


def test_status_monitor_for_idle_evaluator_times_only_its_call(caplog):
    run = FakeRun(actors__timeout=10).start_training()
    run.send_status(Role.EVALUATOR)
    run.advance_for(30)
    run.supervisor.start_evaluation()
    run.advance_for(11)
    assert run.restart_log.count == 0
    run.advance_for(1)
    assert caplog.messages == [
        "replacing the evaluator: no response in 10 seconds (actors.timeout)"
    ]


def test_status_monitor_without_heartbeats_keeps_learner_and_shard():
    run = FakeRun(actors__timeout=10).start_training()
    run.send_status(Role.LEARNER, updates=1)
    run.send_status(Role.BUFFER)
    run.advance_for(30)
    assert run.restart_log.count == 0


def test_get_statuses_after_failures_keeps_only_learner_status_without_pid():
    run = FakeRun().start_training()
    run.send_status(Role.ACTOR, 0)
    run.send_status(Role.ACTOR, 1)
    run.send_status(Role.LEARNER, updates=8)
    run.crash_process(Role.ACTOR, 0)
    assert list_senders(run) == [(Role.ACTOR, 1, True), (Role.LEARNER, 0, True)]
    run.crash_process(Role.COORDINATOR)
    assert list_senders(run) == [(Role.LEARNER, 0, False)]
    run.send_status(Role.LEARNER, updates=3)
    run.advance_for()
    assert list_senders(run) == [(Role.LEARNER, 0, True)]
    assert run.state.update_count == 8


@pytest.mark.parametrize("role", [Role.LEARNER, Role.BUFFER])
def test_status_monitor_replaces_silent_learner_or_shard_but_not_busy_one(role):
    run = FakeRun().start_training()
    process = run.get_process(role)
    run.send_status(role, updates=0)
    generation = run.supervisor.registry.get_worker(role).generation
    for _ in range(3):
        run.advance_for(25)
        run.get_process(Role.COORDINATOR).coordinator_state.record_heartbeat(role, 0, generation)
    run.advance_for(31)
    assert process.is_alive
    run.advance_for(1)
    assert not process.is_alive
    assert run.get_process(role).is_alive


def test_supervisor_replaces_coordinator_that_does_not_answer():
    run = FakeRun().start_training()
    process = run.get_process(Role.COORDINATOR)
    process.is_frozen = True
    run.advance_for(28)
    assert process.is_alive
    run.advance_for(4)
    assert not process.is_alive
