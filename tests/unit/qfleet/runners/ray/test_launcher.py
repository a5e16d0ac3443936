"""Where processes are placed, and what they start from."""

from concurrent.futures import Future

import pytest

from qfleet.runners.messages import Role
from qfleet.runners.ray.launcher import NODE_PROBE_INTERVAL_SECONDS
from qfleet.runners.ray.messages import Command, Method
from qfleet_core.errors import RunError
from tests.support.fake_ray import FakeCluster, FakeRun


class FakeCheckpointer:
    def __init__(self):
        self.restores = []

    def start_restore(self, index, shard):
        self.restores.append(Future())
        return self.restores[-1]


def list_directories(run):
    calls = run.get_process(Role.COORDINATOR).list_calls(Method.SET_BUFFERS)
    return [call.arguments[0] for call in calls]


def test_launcher_on_cluster_reserves_and_places_by_role():
    cluster = FakeCluster(total={"CPU": 8, "GPU": 2})
    run = FakeRun(cluster=cluster, learner__count=2, replay__shards=3, actors__cpus=0.5)
    run.plan.auto_learner_device = "cuda"
    run.start_training()
    learner_nodes = [run.get_process(Role.LEARNER, index).node_id for index in range(2)]
    requests = {
        name: (process.request.demand, process.request.node_id)
        for name, process in run.get_processes_by_name().items()
    }
    assert requests == {
        "the coordinator": ({}, "driver-node"),
        "learner 0": ({"CPU": 1, "GPU": 1}, None),
        "learner 1": ({"CPU": 1, "GPU": 1}, None),
        "the evaluator": ({}, None),
        "actor 0": ({"CPU": 0.5, "GPU": 0}, None),
        "actor 1": ({"CPU": 0.5, "GPU": 0}, None),
        "shard 0": ({}, learner_nodes[0]),
        "shard 1": ({}, learner_nodes[1]),
        "shard 2": ({}, learner_nodes[0]),
    }


@pytest.mark.parametrize(("device", "gpu_count"), [("cuda", 1), ("cuda:1", 0), ("cpu", 0)])
def test_launcher_on_private_ray_reserves_no_actor_cpu_and_no_named_gpu(device, gpu_count):
    run = FakeRun(cluster=FakeCluster(is_private=True, total={"CPU": 8, "GPU": 2}))
    run.plan.config.learner.device = device
    run.start_training()
    assert run.get_process(Role.ACTOR).request.demand == {"CPU": 0}
    assert run.get_process(Role.LEARNER).request.demand["GPU"] == gpu_count


@pytest.mark.parametrize("is_private", [False, True])
def test_launcher_before_learner_is_placed_delays_actors_and_buffers_only_on_cluster(is_private):
    run = FakeRun(cluster=FakeCluster(is_private=is_private))
    run.pool.frozen_roles = {Role.LEARNER}
    run.advance_for()
    assert (run.get_process(Role.ACTOR) is not None) == is_private
    assert (run.get_process(Role.BUFFER) is not None) == is_private


def test_launcher_with_two_learners_passes_both_one_rendezvous():
    run = FakeRun(learner__count=2).start_training()
    (rendezvous,) = run.get_process(Role.LEARNER, 0).list_calls(Method.CREATE_RENDEZVOUS)
    for index in range(2):
        options = run.get_process(Role.LEARNER, index).setup_options
        assert options == {"state": None, "rendezvous_address": rendezvous, "min_version": 0}


def test_launcher_for_replacement_learner_passes_latest_state_and_higher_version():
    run = FakeRun().start_training()
    run.complete_interval(version=5)
    run.send_status(Role.LEARNER, updates=8)
    run.advance_for()
    run.crash_process(Role.LEARNER)
    learner = run.get_process(Role.LEARNER)
    assert learner.setup_options["state"].weights.version == 5
    assert learner.setup_options["min_version"] == 9
    assert learner.request.demand["CPU"] == 0
    assert learner.context.plan.start.attempt == 0


def test_launcher_for_replacement_actor_passes_its_index_and_current_counters():
    run = FakeRun(steps=100_000).start_training()
    old_context = run.get_process(Role.ACTOR, 1).context
    run.send_status(Role.ACTOR, 0, env_steps=25_000)
    run.send_status(Role.LEARNER, updates=8)
    run.crash_process(Role.ACTOR, 1)
    context = run.get_process(Role.ACTOR, 1).context
    start = context.plan.start
    assert context.index == 1
    assert context.generation > old_context.generation
    assert (start.env_steps, start.updates, start.progress, start.attempt) == (25_000, 8, 0.25, 1)


def test_launcher_for_replacement_coordinator_passes_steps_command_and_changes():
    run = FakeRun().start_training()
    run.send_status(Role.ACTOR, env_steps=250)
    run.supervisor.publish_changes({"algorithm.lr": 0.5})
    run.supervisor.start_draining()
    run.advance_for()
    run.crash_process(Role.COORDINATOR)
    coordinator = run.get_process(Role.COORDINATOR)
    (setup_call,) = coordinator.list_calls(Method.SET_UP)
    assert setup_call.arguments == (Command.DRAIN, {"algorithm.lr": 0.5})
    assert run.state.env_steps == 250
    assert run.get_process(Role.LEARNER).context.coordinator is coordinator


def test_launcher_after_two_evaluator_failures_uses_single_env_from_then_on():
    run = FakeRun().start_training()
    run.crash_process(Role.EVALUATOR)
    assert not run.get_process(Role.EVALUATOR).setup_options["uses_single_env"]
    run.crash_process(Role.EVALUATOR)
    assert run.get_process(Role.EVALUATOR).setup_options["uses_single_env"]
    run.supervisor.registry.get_worker(Role.EVALUATOR).failure_counter.reset()
    run.crash_process(Role.EVALUATOR)
    assert run.get_process(Role.EVALUATOR).setup_options["uses_single_env"]


def test_launcher_when_learner_node_is_dead_creates_shard_after_learner_has_moved():
    run = FakeRun().start_training()
    run.cluster.dead_node_ids.add(run.get_process(Role.LEARNER).node_id)
    run.crash_process(Role.BUFFER)
    assert run.get_process(Role.BUFFER) is None
    run.crash_process(Role.LEARNER)
    assert run.get_process(Role.BUFFER).request.node_id == run.get_process(Role.LEARNER).node_id


def test_launcher_with_saved_replay_publishes_each_shard_after_its_restore():
    checkpointer = FakeCheckpointer()
    run = FakeRun(checkpointer=checkpointer, replay__shards=2)
    run.advance_for()
    assert list_directories(run) == []
    checkpointer.restores[1].set_result(None)
    run.advance_for()
    shards = [run.get_process(Role.BUFFER, index) for index in range(2)]
    first_caller, second_caller = run.supervisor.launcher.get_shard_callers()
    assert first_caller is None
    second_caller(len, "argument")
    assert shards[1].list_calls(Method.APPLY_FUNCTION)[0].arguments == (len, "argument")
    checkpointer.restores[0].set_result(None)
    run.advance_for()
    directories = [(directory.version, directory.servers) for directory in list_directories(run)]
    assert directories == [(1, (None, shards[1])), (2, (shards[0], shards[1]))]


def test_launcher_when_restore_fails_replaces_shard(caplog):
    checkpointer = FakeCheckpointer()
    run = FakeRun(checkpointer=checkpointer)
    run.advance_for()
    checkpointer.restores[0].set_exception(RunError("the call timed out"))
    run.advance_for()
    assert caplog.messages == ["replacing shard 0: the call timed out"]
    assert len(checkpointer.restores) == 2


def test_launcher_when_shard_dies_during_restore_counts_one_restart():
    checkpointer = FakeCheckpointer()
    run = FakeRun(checkpointer=checkpointer)
    run.advance_for()
    run.crash_process(Role.BUFFER)
    checkpointer.restores[0].set_exception(RunError("the shard died"))
    run.advance_for()
    assert run.restart_log.count == 1
    assert list_directories(run) == []


def test_launcher_excludes_unreachable_node_only_until_it_returns():
    run = FakeRun().start_training()
    run.cluster.unreachable_node_ids = ("lost",)
    run.pool.frozen_roles = {Role.LEARNER}  # No other node has room for it.
    run.crash_process(Role.LEARNER)
    assert run.get_process(Role.LEARNER).request.excluded_node_ids == ("lost",)
    run.cluster.unreachable_node_ids = ()
    run.advance_for(NODE_PROBE_INTERVAL_SECONDS + 1)
    assert run.get_process(Role.LEARNER).request.excluded_node_ids == ()
    assert run.restart_log.count == 1


def test_launcher_sets_up_several_learners_only_once_all_are_placed():
    run = FakeRun(learner__count=2)
    run.pool.frozen_roles = {Role.LEARNER}
    run.advance_for()
    first, second = (run.get_process(Role.LEARNER, index) for index in range(2))
    first.is_frozen = False
    run.advance_for()
    assert not first.list_calls(Method.SET_UP)
    second.is_frozen = False
    run.advance_for()
    assert len(first.list_calls(Method.SET_UP)) == len(second.list_calls(Method.SET_UP)) == 1
