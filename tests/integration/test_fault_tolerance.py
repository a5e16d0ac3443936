"""Real processes fail, and the run continues or ends cleanly."""

import os
import random
import signal
import time
from contextlib import closing, suppress

import psutil
import pytest

import qfleet
from qfleet.runners.messages import Role
from qfleet.storage.replay_checkpoints import ReplayCheckpointer
from qfleet.storage.run_directory import get_run_directory
from qfleet.system.signals import StopRequest
from qfleet_core.algorithm_settings import QSettings
from qfleet_core.algorithms.base import Algorithm
from qfleet_core.algorithms.q_learning import QPolicy, QUpdater
from qfleet_core.networks.q_network import QNetwork
from tests.support.components import create_plan
from tests.support.envs import ConstantEnv
from tests.support.fault_injection import kill_random_workers
from tests.support.processes import start_training, wait_until
from tests.support.ray_runs import InstrumentedRayRunner, start_ray_runner
from tests.support.runs import read_json, run_training


@pytest.mark.ray
def test_train_command_with_random_kills_reaches_target_return(tmp_path):
    recovery_seconds = kill_random_workers(tmp_path / "run", "cartpole/a3c", 3, random.Random(1))
    assert len(recovery_seconds) == 3


def check_actor_recovery(runner):
    epsilons = runner.list_stat(Role.ACTOR, "epsilon")
    version = runner.update_count
    runner.kill_and_wait_for_replacement(Role.ACTOR, 1)
    runner.advance_until(lambda: runner.list_stat(Role.ACTOR, "version")[1] >= version)
    assert runner.list_stat(Role.ACTOR, "epsilon") == epsilons


def check_shard_recovery(runner):
    (transition_count,) = runner.list_stat(Role.BUFFER, "rows")
    runner.replay_checkpointer.start_save(runner.get_shard_callers())
    runner.advance_until(lambda: not runner.replay_checkpointer.is_saving)
    with runner.suspend_workers(Role.ACTOR, 0, 1):
        runner.kill_and_wait_for_replacement(Role.BUFFER)
        runner.advance_until(lambda: runner.list_stat(Role.BUFFER, "rows")[0] >= transition_count)
    runner.wait_for_progress()


def check_learner_recovery(runner):
    version = runner.get_weights().version
    (q_value,) = runner.list_stat(Role.LEARNER, "q")
    runner.kill_and_wait_for_replacement(Role.LEARNER)
    assert runner.get_weights().version > version
    runner.advance_until(lambda: runner.list_stat(Role.LEARNER, "q")[0])
    assert runner.list_stat(Role.LEARNER, "q")[0] > q_value / 2 > 2


def check_coordinator_recovery(runner):
    import ray

    env_steps = runner.env_steps
    shard = runner.supervisor.registry.get_worker(Role.BUFFER)
    pid = ray.get(runner.get_process(Role.COORDINATOR).__ray_call__.remote(lambda _: os.getpid()))
    os.kill(pid, signal.SIGKILL)
    runner.advance_until(lambda: shard not in runner.supervisor.registry)
    runner.wait_for_progress()
    assert runner.env_steps > env_steps


@pytest.mark.ray
def test_ray_runner_after_kill_of_each_role_restores_its_state(tmp_path, caplog):
    plan = create_plan(
        runner="ray",
        steps=10**9,
        actors__count=2,
        replay__capacity=10**6,
        network__hidden=[256, 128],
    )
    backend = get_run_directory(tmp_path).backend
    checkpointer = ReplayCheckpointer(backend, plan.buffer_count, plan.shard.frame_capacity)
    with closing(InstrumentedRayRunner(plan, None, checkpointer)) as runner, closing(checkpointer):
        runner.start(StopRequest())
        runner.advance_until(lambda: runner.update_count > 1000)
        check_actor_recovery(runner)
        check_shard_recovery(runner)
        check_learner_recovery(runner)
        check_coordinator_recovery(runner)
        assert runner.restart_log.count >= 4
    for name in ("actor 1", "shard 0", "learner 0", "the coordinator"):
        assert f"replacing {name}" in caplog.text


@pytest.mark.ray
def test_ray_runner_after_kill_of_synchronous_actor_continues_and_replaces_it():
    with start_ray_runner(preset="a2c", actors__count=2) as runner:
        runner.advance_until(lambda: runner.update_count > 10)
        old_pid = runner.get_pid(Role.ACTOR)
        update_count = runner.update_count
        env_steps = runner.env_steps
        os.kill(old_pid, signal.SIGKILL)
        runner.advance_until(lambda: runner.update_count > update_count + 20)
        runner.advance_until(lambda: runner.get_pid(Role.ACTOR) not in (0, old_pid))
        runner.advance_until(lambda: runner.list_stat(Role.ACTOR, "env_steps")[0])
        assert runner.restart_log.count == 1
        assert runner.env_steps > env_steps


@pytest.mark.ray
def test_ray_runner_after_kill_of_queue_or_second_learner_continues_ppo():
    with start_ray_runner(preset="ppo", learner__count=2, actors__count=1) as runner:
        for role, index in [(Role.BUFFER, 0), (Role.LEARNER, 1)]:
            runner.wait_for_progress()
            runner.kill_and_wait_for_replacement(role, index)
        runner.wait_for_progress()
        assert runner.restart_log.count == 2


class FailingUpdater(QUpdater):
    call_count = 0

    def update(self, batch):
        self.call_count += 1
        if self.call_count == 10:
            raise ZeroDivisionError("in update 10")
        return super().update(batch)


FAILING_ALGORITHM = Algorithm(QNetwork, QPolicy, FailingUpdater, QSettings)


@pytest.mark.ray
def test_train_with_learner_that_keeps_raising_fails_with_its_traceback(tmp_path):
    algorithm_name = "tests.integration.test_fault_tolerance:FAILING_ALGORITHM"
    expected_message = r"(?s)^learner 0 failed 5 times.*in update\b.*update 10"
    with pytest.raises(qfleet.RunError, match=expected_message):
        run_training(tmp_path, runner="ray", algorithm__name=algorithm_name, actors__count=1)
    assert read_json(tmp_path / "summary.json")["restarts"] == 4


@pytest.mark.ray
def test_ray_runner_with_hung_and_slow_actors_replaces_only_hung_one(tmp_path, caplog):
    class SlowOrHungEnv(ConstantEnv):
        def __init__(self, slot):
            super().__init__(step_seconds=0.5 if slot == 1 else 0.001)
            self.env_index = slot

        def reset(self, **options):
            if self.env_index == 2 and not (tmp_path / "hung").exists():
                (tmp_path / "hung").touch()
                time.sleep(3600)
            return super().reset(**options)

    with start_ray_runner(
        SlowOrHungEnv,
        actors__count=3,
        actors__envs=1,
        actors__segment=20,
        actors__timeout=2,
        replay__ratio=0.1,
    ) as runner:
        runner.advance_until(lambda: sum(map(bool, runner.list_stat(Role.ACTOR, "env_steps"))) == 3)
        assert runner.restart_log.count == 1
    assert "replacing actor 2: no response in 2 seconds" in caplog.text


@pytest.mark.ray
def test_train_with_environment_that_keeps_exiting_evaluator_finishes_evaluation(tmp_path):
    run = run_training(
        tmp_path,
        "tests.support.envs:FailingEnv",
        "ppo",
        runner="ray",
        env__kwargs={"failure_mode": "exit", "period": 10**9},
        eval__kwargs={"period": 700},
        env__max_episode_steps=25,
        stop__return=20,
        actors__count=1,
        actors__envs=2,
    )
    assert run.status == "solved"
    assert run.restarts > 0


@pytest.mark.parametrize(
    ("runner", "signal_number", "step_seconds", "expected_exit_code"),
    [
        ("local", None, 0, 0),
        ("local", signal.SIGINT, 600, 130),
        ("local", signal.SIGKILL, 0, -9),
        pytest.param("ray", signal.SIGTERM, 0.2, 143, marks=pytest.mark.ray),
        pytest.param("ray", signal.SIGKILL, 0, -9, marks=pytest.mark.ray),
    ],
)
def test_train_command_on_any_exit_closes_each_environment_once_and_leaves_no_process(
    tmp_path, runner, signal_number, step_seconds, expected_exit_code
):
    log_directory = tmp_path / "envs"
    log_directory.mkdir()
    arguments = [
        "apex",
        "env.id=tests.support.envs:SubprocessEnv",
        f"env.kwargs.directory={log_directory}",
        "actors.envs=2",
        "eval.max_steps=100",
        f"runner={runner}",
        f"steps={10**9 if signal_number else 3000}",
    ]
    with start_training(tmp_path / "run", *arguments) as run:
        wait_until(lambda: run.read_status()["updates"])
        if signal_number:
            (tmp_path / "step_seconds").write_text(str(step_seconds))
            time.sleep(0.2)
            run.record_descendants()
            run.process.send_signal(signal_number)
        assert run.process.wait(60) == expected_exit_code
    for pid in (pid for path in log_directory.iterdir() for pid in path.name.split("-")):
        with suppress(psutil.NoSuchProcess):
            run.known_processes.add(psutil.Process(int(pid)))
    try:
        wait_until(lambda: not run.list_surviving_processes(), 30)
    finally:
        for process in run.list_surviving_processes():
            process.kill()
    if signal_number != signal.SIGKILL:
        assert {path.read_text() for path in log_directory.iterdir()} == {"closed"}
        checkpoint = get_run_directory(tmp_path / "run").checkpoints.load_latest_checkpoint()
        assert checkpoint.state.learner.weights.version > 0
