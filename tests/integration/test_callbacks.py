"""Callbacks see a run's events in order, and control it, on both runners."""

import os
import signal
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import qfleet
from qfleet_core.run_plan import EnvCall
from tests.support.callbacks import LevelEnv, RecordingCallback, create_vector_level_env
from tests.support.components import create_actor, create_plan
from tests.support.processes import wait_until
from tests.support.runs import read_json, read_metric_lines, run_cli, run_training
from tests.support.saved_state import load_latest_checkpoint
from tests.support.stored_files import read_final_weights

SHORT_RUN = {"preset": "ppo", "steps": 8192, "eval__every": 2048, "eval__episodes": 1}


def test_callback_gets_every_event_in_order(tmp_path):
    callback = RecordingCallback()
    run_training(tmp_path, callbacks=[callback], **SHORT_RUN)
    lines = read_metric_lines(tmp_path)
    assert [callback.events[0][0], callback.events[-1][0]] == ["start", "end"]
    assert callback.list_arguments("metrics") == lines
    evaluations = callback.list_arguments("evaluation")
    assert evaluations == [line for line in lines if "eval_return" in line]
    assert len(evaluations) >= 3
    assert [Path(path) for path in callback.list_arguments("checkpoint")] == [
        *(tmp_path / "checkpoints").iterdir()
    ]
    assert callback.list_arguments("end") == [read_json(tmp_path / "summary.json")]
    (run,) = callback.list_arguments("start")
    assert (os.fspath(run), run.config["steps"]) == (str(tmp_path), 8192)


def test_blocked_callback_does_not_stall_training(tmp_path):
    class BlockingCallback(RecordingCallback):
        def on_metrics(self, run, metrics):
            wait_until((tmp_path / "summary.json").exists)
            super().on_metrics(run, metrics)

    callback = BlockingCallback()
    assert run_training(tmp_path, callbacks=[callback], **SHORT_RUN).status == "finished"
    assert callback.list_arguments("metrics") == read_metric_lines(tmp_path)


def test_callback_that_raises_stops_the_run_after_saving(tmp_path):
    class FailingCallback(qfleet.Callback):
        def on_evaluation(self, run, evaluation):
            raise ZeroDivisionError("in my tracker")

    other = RecordingCallback()
    with pytest.raises(ZeroDivisionError) as caught:
        run_training(tmp_path, callbacks=[FailingCallback(), other], **SHORT_RUN | {"steps": 10**7})
    assert traceback.extract_tb(caught.tb)[-1].name == "on_evaluation"
    (summary,) = other.list_arguments("end")
    assert summary["status"] == "stopped"
    assert "FailingCallback.on_evaluation raised ZeroDivisionError" in summary["warnings"][0]
    assert load_latest_checkpoint(tmp_path).counters.updates == summary["updates"] > 0


def test_commands_from_on_evaluation_give_the_same_local_run_twice(tmp_path):
    class Scheduler(qfleet.Callback):
        def on_evaluation(self, run, evaluation):
            run.set_config({"algorithm.lr": run.config["algorithm.lr"] / 2})
            if run.config["algorithm.lr"] < 2e-4:
                run.stop()

    settings = SHORT_RUN | {"steps": 10**7, "algorithm__lr_decay": False}
    runs = [run_training(tmp_path / name, callbacks=[Scheduler()], **settings) for name in "ab"]
    assert runs[0].status == "stopped"
    assert read_metric_lines(runs[0])[-1]["lr"] == 1e-3 / 4
    np.testing.assert_array_equal(*map(read_final_weights, runs))


@pytest.mark.parametrize(
    ("control", "error_class", "message"),
    [
        (lambda run: run.set_config({"seed": 1}), qfleet.UsageError, "only actors.count"),
        (lambda run: run.call_envs("raise_level", {1}), qfleet.UsageError, "got a set"),
        (lambda run: run.call_envs("missing"), qfleet.RunError, r"call_envs\('missing'\) failed"),
    ],
)
def test_invalid_command_raises_with_its_cause(tmp_path, control, error_class, message):
    callback = qfleet.Callback()
    callback.on_start = control
    with pytest.raises(error_class, match=message):
        run_training(tmp_path, LevelEnv, callbacks=[callback], **SHORT_RUN)


@pytest.mark.parametrize(
    ("env", "worker_count"), [(LevelEnv, 0), (LevelEnv, 2), (create_vector_level_env, 0)]
)
def test_env_calls_reach_running_and_rebuilt_environments_once(tmp_path, env, worker_count):
    settings = {"actors__envs": 2, "actors__workers": worker_count, "algorithm__rollout": 16}
    plan = create_plan(env, "ppo", env__kwargs={"crash_path": str(tmp_path / "crash")}, **settings)
    plan.env_calls = (EnvCall("raise_level", [1]),)
    actor = create_actor(plan)

    def collect_rewards():
        rollout = actor.collect_segment(0).experience
        return set(rollout.reward[rollout.valid].tolist())

    try:
        assert collect_rewards() == {1}
        plan.env_calls += (EnvCall("raise_level", [2]),)
        assert collect_rewards() == {3}
        if worker_count:
            actor.envs.workers[0].kill()
        else:
            (tmp_path / "crash").touch()
        assert collect_rewards() == collect_rewards() == {3}
        assert actor.envs.recovery_policy.last_cause
    finally:
        actor.close()


class Curriculum(qfleet.Callback):
    """Raises the level from 0 to 1 to 3. On Ray it then replaces the actor. Then it stops."""

    def __init__(self):
        self.returns = []
        self.process_id = None

    def on_start(self, run):
        self.process_id = os.getpid()
        if not run.env_calls:
            run.call_envs("raise_level", np.int64(1))

    def on_metrics(self, run, metrics):
        self.returns.append(metrics.get("train_return"))
        if self.returns[-1] == 1 and len(run.env_calls) == 1:
            run.call_envs("raise_level", 2)
        if self.returns[-1] == 3:
            self.finish_run(run, metrics)

    def finish_run(self, run, metrics):
        run.stop()


def test_curriculum_survives_a_resume_and_leaves_evaluation_alone(tmp_path):
    settings = {"preset": "ppo", "steps": 10**7, "metrics__seconds": 0.01, "stop__seconds": 60}
    first, second = Curriculum(), Curriculum()
    run_training(tmp_path, LevelEnv, callbacks=[first], **settings)
    run = run_training(tmp_path, LevelEnv, callbacks=[second], **settings)
    assert set(filter(None, first.returns)) >= {1, 3}
    assert set(second.returns) - {None} == {3}
    assert (run.status, run.eval_return) == ("stopped", 0)


@pytest.mark.ray
def test_curriculum_on_ray_runs_in_the_caller_and_survives_an_actor_restart(tmp_path):
    class RestartingCurriculum(Curriculum):
        killed_id = None

        def finish_run(self, run, metrics):
            components = read_json(tmp_path / "status.json")["components"]
            (actor,) = [entry for entry in components if entry["role"] == "actor"]
            if not self.killed_id:
                self.killed_id = actor["pid"]
                os.kill(actor["pid"], signal.SIGKILL)
            elif actor["pid"] != self.killed_id and actor.get("return") == 3:
                run.stop()

    callback = RestartingCurriculum()
    callback.lock = threading.Lock()  # It cannot be pickled.
    settings = {"runner": "ray", "actors__count": 1, "steps": 10**8, "stop__seconds": 120}
    run = run_training(tmp_path, LevelEnv, "ppo", callbacks=[callback], **settings)
    assert (run.status, run.restarts, callback.process_id) == ("stopped", 1, os.getpid())
    assert 0 not in callback.returns


def test_callback_in_a_config_file_gets_its_arguments_and_stores_no_credential(tmp_path):
    arguments = f"{{path: {tmp_path / 'copy.json'}, api_key: hunter2-secret}}"
    (tmp_path / "config.yaml").write_text(
        "extends: cartpole/ppo\nrunner: local\nsteps: 1024\n"
        f"callbacks:\n- tests.support.callbacks:SummaryWriter: {arguments}\n"
    )
    process = run_cli("train", tmp_path / "config.yaml", "--out", tmp_path / "run")
    assert process.returncode == 0, process.stderr
    assert read_json(tmp_path / "copy.json") == read_json(tmp_path / "run/summary.json")
    assert "hunter2" not in (tmp_path / "run/config.yaml").read_text()
    assert len(qfleet.evaluate(tmp_path / "run", episodes=2)["returns"]) == 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (RecordingCallback, "must be an instance of qfleet.Callback"),
        ("tests.support.callbacks:SummaryWriter", "cannot create .*SummaryWriter"),
    ],
)
def test_invalid_callback_raises_before_anything_is_written(tmp_path, entry, message):
    with pytest.raises(qfleet.UsageError, match=message):
        run_training(tmp_path / "run", callbacks=[entry])
    assert not (tmp_path / "run").exists()
