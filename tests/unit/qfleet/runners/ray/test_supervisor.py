"""The supervisor's phases, failure handling and evaluations, on a fake pool and clock."""

import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from qfleet.runners.messages import CheckpointDue, EvaluationFinished, Role
from qfleet.runners.ray.messages import Command, Method
from qfleet.runners.ray.run_state import Phase
from qfleet.runners.ray.worker_pool import WorkerError
from qfleet.storage.checkpoints import TrainingState
from qfleet_core.data.evaluation import Episode, EpisodeLog, Evaluation
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.errors import RunError, UsageError
from tests.support.fake_ray import FakeRun, create_weights

ALL_NAMES = {"the coordinator", "the evaluator", "learner 0", "actor 0", "actor 1", "shard 0"}


def create_evaluation(finished_count):
    """Return an evaluation that has `finished_count` of its 2 episodes."""
    log = EpisodeLog([Episode(0, 1.0, {})] * finished_count)
    return Evaluation(create_weights(3), 2, is_periodic=True, log=log)


def get_episode_batch_call(run):
    (call,) = run.get_process(Role.EVALUATOR).list_pending_calls(Method.RUN_EPISODE_BATCH)
    return call


def get_version(training_state):
    return training_state.learner.weights.version


def test_supervisor_on_import_loads_neither_ray_nor_torch():
    program = "import sys, qfleet.runners.ray.runner; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_start_training_with_all_workers_ready_starts_each_role():
    run = FakeRun().start_training()
    assert run.state.phase is Phase.TRAINING
    pending_methods = {
        name: [call.method for call in process.calls if not call.is_complete]
        for name, process in run.get_processes_by_name().items()
        if name != "the coordinator"
    }
    assert pending_methods == {
        "learner 0": [Method.TRAIN_FOR_INTERVAL] * 2,
        "the evaluator": [],
        "actor 0": [Method.COLLECT_EXPERIENCE],
        "actor 1": [Method.COLLECT_EXPERIENCE],
        "shard 0": [Method.RUN_HEARTBEAT_LOOP],
    }


def test_supervisor_with_one_worker_not_ready_starts_none():
    run = FakeRun()
    run.pool.frozen_roles = {Role.EVALUATOR}
    run.advance_for()
    assert run.supervisor.registry.get_worker(Role.ACTOR).is_ready
    assert not run.get_process(Role.ACTOR).list_calls(Method.COLLECT_EXPERIENCE)
    assert not run.get_process(Role.LEARNER).list_calls(Method.TRAIN_FOR_INTERVAL)


def test_start_training_after_signal_skips_to_stopped_with_initial_state():
    initial_state = TrainingState(LearnerState(create_weights(7)))
    run = FakeRun(initial_state=initial_state)
    run.advance_for()
    run.stop_request.signal_number = signal.SIGTERM
    run.start_training()
    start_time = run.clock()
    assert run.supervisor.stop_training() is initial_state
    assert run.state.phase is Phase.STOPPED
    assert run.clock() == start_time
    assert not run.get_process(Role.LEARNER).list_calls(Method.TRAIN_FOR_INTERVAL)


def test_stop_training_after_failed_start_returns_no_state():
    run = FakeRun(initial_state=TrainingState(LearnerState(create_weights(7))))
    assert run.supervisor.stop_training() is None


@pytest.mark.parametrize(
    ("preset", "learner_count", "role", "index", "expected_names"),
    [
        ("apex", 1, Role.ACTOR, 1, {"actor 1"}),
        ("apex", 1, Role.EVALUATOR, 0, {"the evaluator"}),
        ("apex", 1, Role.BUFFER, 0, {"shard 0"}),
        ("apex", 1, Role.LEARNER, 0, {"learner 0"}),
        ("apex", 2, Role.LEARNER, 1, {"learner 0", "learner 1"}),
        ("ppo", 1, Role.BUFFER, 0, {"shard 0"}),
        ("ppo", 1, Role.LEARNER, 0, {"learner 0", "shard 0"}),
        ("a3c", 1, Role.LEARNER, 0, {"learner 0", "shard 0"}),
        ("apex", 1, Role.COORDINATOR, 0, ALL_NAMES),
    ],
)
def test_supervisor_on_crash_replaces_restart_group_and_counts_one_restart(
    preset, learner_count, role, index, expected_names
):
    settings = {"learner__count": learner_count} if learner_count > 1 else {}
    run = FakeRun(preset, **settings).start_training()
    old_processes = run.get_processes_by_name()
    run.crash_process(role, index)
    new_processes = run.get_processes_by_name()
    assert new_processes.keys() == old_processes.keys()
    replaced_names = {name for name in new_processes if new_processes[name] != old_processes[name]}
    assert replaced_names == expected_names
    assert {name for name in old_processes if not old_processes[name].is_alive} == expected_names
    assert all(worker.is_ready for worker in run.supervisor.registry.get_all_workers())
    assert len(run.get_process(Role.ACTOR, 1).list_calls(Method.COLLECT_EXPERIENCE)) == 1
    assert len(run.get_process(Role.LEARNER).list_calls(Method.TRAIN_FOR_INTERVAL)) == 2
    assert run.restart_log.count == 1


def test_supervisor_on_worker_failure_caused_by_coordinator_blames_only_coordinator(caplog):
    run = FakeRun().start_training()
    run.advance_for()  # No call to the coordinator is pending now.
    run.get_process(Role.COORDINATOR).is_alive = False
    (call,) = run.get_process(Role.ACTOR).list_calls(Method.COLLECT_EXPERIENCE)
    call.complete(WorkerError("the actor's call to the coordinator failed"))
    run.advance_for()
    assert caplog.messages == ["replacing the coordinator: its process died"]
    assert run.supervisor.registry.get_worker(Role.ACTOR).failure_counter.count == 0


def test_supervisor_with_slow_coordinator_keeps_one_overview_call_pending():
    run = FakeRun().start_training()
    coordinator = run.get_process(Role.COORDINATOR)
    coordinator.is_frozen = True
    run.advance_for(10)
    assert len(coordinator.list_pending_calls(Method.COLLECT_OVERVIEW)) == 1
    assert run.restart_log.count == 0


@pytest.mark.parametrize(
    ("role", "name"),
    [
        (Role.ACTOR, "actor 0"),
        (Role.BUFFER, "shard 0"),
        (Role.COORDINATOR, "the coordinator"),
        (Role.EVALUATOR, "the evaluator"),
        (Role.LEARNER, "learner 0"),
    ],
)
def test_supervisor_on_fifth_failure_without_progress_raises(role, name):
    run = FakeRun().start_training()
    for _ in range(4):
        run.crash_process(role)
    with pytest.raises(RunError, match=rf"(?s)^{name} failed 5 times.*its process died"):
        run.crash_process(role)
    assert run.restart_log.count == 4


@pytest.mark.parametrize("role", list(Role))
def test_supervisor_with_progress_between_failures_never_raises(role):
    run = FakeRun().start_training()
    for number in range(1, 8):
        if role is Role.ACTOR:
            run.send_status(Role.ACTOR, env_steps=10)
        elif role is Role.LEARNER:
            run.complete_interval(version=number)
        elif role is Role.EVALUATOR and number > 1:
            get_episode_batch_call(run).complete(create_evaluation(finished_count=1))
        else:
            run.send_status(Role.LEARNER, updates=number)
        run.advance_for()
        run.crash_process(role)
    assert run.restart_log.count == 7


@pytest.mark.parametrize("error_class", [RunError, UsageError])
def test_supervisor_on_permanent_error_raises_without_restart(error_class):
    run = FakeRun().start_training()
    (call,) = run.get_process(Role.ACTOR).list_calls(Method.COLLECT_EXPERIENCE)
    call.complete(error_class("the reward is nan"))
    with pytest.raises(error_class, match="the reward is nan"):
        run.advance_for()
    assert run.restart_log.count == 0


def test_supervisor_on_environment_failures_counts_each_once(caplog):
    run = FakeRun().start_training()
    run.send_status(Role.ACTOR, 1, env_failures=["first", "second"])
    run.send_status(Role.EVALUATOR, env_failures=["third"])
    run.advance_for()
    assert caplog.messages == [
        "replacing an environment of actor 1: first",
        "replacing an environment of actor 1: second",
        "replacing an environment of the evaluator: third",
    ]


def test_supervisor_on_interval_results_emits_checkpoint_only_when_due():
    run = FakeRun(checkpoint__seconds=10).start_training()
    run.complete_interval(version=1)
    assert run.advance_for(10) == []
    run.complete_interval(version=2)
    run.complete_interval(version=3)
    (event,) = run.advance_for()
    assert isinstance(event, CheckpointDue)
    assert get_version(event.state) == 2
    assert len(run.get_process(Role.LEARNER).list_pending_calls(Method.TRAIN_FOR_INTERVAL)) == 2


def test_start_draining_on_final_state_reports_drained_and_stops_without_waiting():
    run = FakeRun().start_training()
    run.supervisor.start_draining()
    run.supervisor.start_draining()
    run.complete_interval(version=5)
    run.advance_for()
    assert not run.state.is_drained
    run.complete_interval(version=9, is_finished=True)
    run.advance_for()
    assert run.state.is_drained
    start_time = run.clock()
    assert get_version(run.supervisor.stop_training()) == 9
    assert run.clock() == start_time
    assert run.state.is_drained
    run.supervisor.start_draining()
    assert run.list_commands() == [Command.DRAIN, Command.STOP]


def test_supervisor_while_draining_replaces_learner_but_not_actor():
    run = FakeRun().start_training()
    run.supervisor.start_draining()
    run.crash_process(Role.ACTOR)
    run.crash_process(Role.LEARNER)
    assert run.get_processes_by_name().keys() == ALL_NAMES - {"actor 0"}


def test_stop_training_before_drain_returns_final_state_and_is_not_drained():
    run = FakeRun(checkpoint__seconds=1).start_training()
    run.advance_for(2)
    run.complete_interval(version=5)
    run.complete_interval(version=9, is_finished=True)
    assert get_version(run.supervisor.stop_training()) == 9
    assert not run.state.is_drained
    assert run.advance_for() == []  # The checkpoint of version 5 was due, but is obsolete.


def test_stop_training_when_empty_result_overtakes_final_state_returns_final_state():
    run = FakeRun().start_training()
    run.complete_interval(version=5)
    run.advance_for()
    run.complete_interval(version=9, is_finished=True)
    run.complete_interval(version=None, is_finished=True)
    run.pool.returns_newest_first = True
    assert get_version(run.supervisor.stop_training()) == 9


def test_stop_training_when_final_state_overtakes_older_state_keeps_final_state():
    run = FakeRun().start_training()
    run.complete_interval(version=5)
    run.complete_interval(version=9, is_finished=True)
    run.pool.returns_newest_first = True
    assert get_version(run.supervisor.stop_training()) == 9
    run.advance_for()
    assert get_version(run.supervisor.stop_training()) == 9


@pytest.mark.parametrize(("signal_number", "expected_seconds"), [(0, 120), (signal.SIGTERM, 1.2)])
def test_stop_training_with_unresponsive_learner_returns_latest_state_after_timeout(
    signal_number, expected_seconds
):
    run = FakeRun().start_training()
    run.complete_interval(version=5)
    run.advance_for()
    run.stop_request.signal_number = signal_number
    start_time = run.clock()
    assert get_version(run.supervisor.stop_training()) == 5
    assert run.clock() - start_time == pytest.approx(expected_seconds, abs=0.11)


def test_stop_training_when_learner_dies_returns_latest_state_without_restart():
    run = FakeRun().start_training()
    run.complete_interval(version=5)
    run.advance_for()
    run.get_process(Role.LEARNER).is_alive = False
    start_time = run.clock()
    assert get_version(run.supervisor.stop_training()) == 5
    assert run.clock() == start_time
    run.advance_for()
    assert run.get_process(Role.LEARNER) is None
    assert run.restart_log.count == 0


def test_supervisor_after_stop_restores_only_coordinator_and_evaluator():
    run = FakeRun().start_training()
    run.complete_interval(version=9, is_finished=True)
    run.supervisor.stop_training()
    run.crash_process(Role.COORDINATOR)
    assert run.get_processes_by_name().keys() == {"the coordinator", "the evaluator"}
    assert run.restart_log.count == 1


def test_evaluation_over_two_batches_is_returned_once():
    run = FakeRun().start_training()
    run.supervisor.start_evaluation()
    assert get_episode_batch_call(run).arguments == (None,)
    get_episode_batch_call(run).complete(None)  # The coordinator had no weights yet.
    run.advance_for()
    get_episode_batch_call(run).complete(create_evaluation(finished_count=1))
    assert run.advance_for() == []
    assert run.supervisor.is_evaluating
    finished = create_evaluation(finished_count=2)
    get_episode_batch_call(run).complete(finished)
    assert run.advance_for() == [EvaluationFinished(finished)]
    assert not run.supervisor.is_evaluating
    assert not run.get_process(Role.EVALUATOR).list_pending_calls(Method.RUN_EPISODE_BATCH)


def test_evaluation_when_evaluator_dies_continues_on_replacement():
    run = FakeRun().start_training()
    run.supervisor.start_evaluation()
    partial_evaluation = create_evaluation(finished_count=1)
    get_episode_batch_call(run).complete(partial_evaluation)
    run.advance_for()
    old_call = get_episode_batch_call(run)
    run.crash_process(Role.EVALUATOR)
    new_call = get_episode_batch_call(run)
    assert new_call.process is not old_call.process
    assert new_call.arguments[0] is partial_evaluation
    new_call.complete(create_evaluation(finished_count=2))
    (event,) = run.advance_for()
    assert event.evaluation.log.failed_count == 1


def test_periodic_evaluation_that_finishes_during_stop_training_is_dropped():
    run = FakeRun().start_training()
    run.supervisor.start_evaluation()
    finished = create_evaluation(finished_count=2)
    get_episode_batch_call(run).complete(finished)
    run.supervisor.stop_training()
    assert not run.supervisor.is_evaluating
    assert run.advance_for() == []


def test_evaluation_after_stop_ignores_result_of_cancelled_periodic_one():
    run = FakeRun().start_training()
    run.supervisor.start_evaluation()
    periodic_call = get_episode_batch_call(run)
    run.complete_interval(version=9, is_finished=True)
    run.supervisor.stop_training()
    assert not run.supervisor.is_evaluating
    final = replace(create_evaluation(finished_count=2), is_periodic=False)
    run.supervisor.start_evaluation(final)
    periodic_call.complete(create_evaluation(finished_count=2))
    assert run.advance_for() == []
    get_episode_batch_call(run).complete(final)
    assert run.advance_for() == [EvaluationFinished(final)]


@pytest.mark.parametrize(("env_steps", "is_kept"), [(10, False), (50_000, True)])
def test_supervisor_when_actor_returns_keeps_it_only_if_steps_are_reached(env_steps, is_kept):
    run = FakeRun(steps=50_000).start_training()
    run.advance_for()
    run.plan.apply_changes({"actors.count": 1})
    actor = run.get_process(Role.ACTOR, 1)
    run.send_status(Role.ACTOR, 1, env_steps=env_steps)  # The supervisor has not seen it yet.
    actor.list_calls(Method.COLLECT_EXPERIENCE)[0].complete()
    run.advance_for()
    assert actor.is_alive == is_kept
    assert run.get_process(Role.ACTOR, 1) is (actor if is_kept else None)
    assert run.restart_log.count == 0


def test_close_during_training_closes_environments_and_kills_every_process():
    run = FakeRun().start_training()
    processes = run.get_processes_by_name()
    run.supervisor.close()
    closed_names = {
        name
        for name, process in processes.items()
        if [call.is_complete for call in process.list_calls(Method.CLOSE_ENVS)] == [True]
    }
    assert closed_names == {"actor 0", "actor 1", "the evaluator"}
    (command_call,) = processes["the coordinator"].list_calls(Method.SET_COMMAND)
    assert command_call.arguments == (Command.CLOSE,)
    assert not any(process.is_alive for process in run.pool.processes)


def test_close_with_hung_and_failing_workers_ends_after_timeout_without_restart():
    run = FakeRun().start_training()
    run.get_process(Role.ACTOR, 0).is_frozen = True
    (call,) = run.get_process(Role.ACTOR, 1).list_calls(Method.COLLECT_EXPERIENCE)
    call.complete(RunError("the reward is nan"))
    run.get_process(Role.EVALUATOR).is_alive = False
    start_time = run.clock()
    run.supervisor.close()
    assert run.clock() - start_time == pytest.approx(5, abs=0.11)
    assert not any(process.is_alive for process in run.pool.processes)
    assert run.restart_log.count == 0
