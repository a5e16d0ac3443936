"""Real runs on a private Ray."""

import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import qfleet
from qfleet.runners.messages import EvaluationFinished, Role
from qfleet.runners.ray.messages import SyncRequest
from tests.support.components import create_actor, set_constant_output
from tests.support.envs import BanditEnv, ConstantEnv, NonFiniteEnv, create_noise_env
from tests.support.processes import is_alive, wait_until
from tests.support.ray_runs import ProcessInfoWrapper, start_ray_runner
from tests.support.runs import read_json, run_cli, run_training

pytestmark = pytest.mark.ray


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_private_ray_during_run_listens_on_loopback_only_and_leaves_no_process():
    earlier_processes = set(psutil.Process().children(recursive=True))
    earlier_variables = {name: os.environ.get(name) for name in ("HOME", "RAY_AUTH_TOKEN")}
    with start_ray_runner(actors__count=1) as runner:
        from ray._private.authentication.authentication_utils import is_token_auth_enabled

        runner.wait_for_progress()
        processes = set(psutil.Process().children(recursive=True)) - earlier_processes
        pids = {os.getpid()} | {process.pid for process in processes}
        listeners = [
            connection
            for connection in psutil.net_connections()
            if connection.pid in pids and not connection.raddr
        ]
        (raylet,) = (process for process in processes if process.name() == "raylet")
        assert {raylet.pid, runner.get_pid(Role.ACTOR)} <= {listener.pid for listener in listeners}
        assert [listener for listener in listeners if not is_loopback(listener.laddr.ip)] == []
        ray_variables = raylet.environ()
        assert ray_variables["HOME"] != earlier_variables["HOME"]
        assert Path(ray_variables["HOME"], "ray_bootstrap_config.yaml").exists()
        assert is_token_auth_enabled()
        assert len(ray_variables["RAY_AUTH_TOKEN"]) >= 32
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
    assert {name: os.environ.get(name) for name in earlier_variables} == earlier_variables
    wait_until(lambda: not any(map(is_alive, processes)), 30)


@pytest.mark.parametrize("preset", ["cartpole/apex", "cartpole/ppo"])
def test_train_command_on_ray_solves_cartpole(tmp_path, preset):
    result = run_cli("train", preset, "actors.count=2", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    summary = read_json(tmp_path / "summary.json")
    assert summary["status"] == "solved"
    assert summary["eval_return"] >= 475


@pytest.mark.parametrize(
    ("step_seconds", "hidden_size"), [(0, 512), (0.001, 8)], ids=["learner", "actors"]
)
def test_train_with_either_side_slow_keeps_replay_ratio_and_step_count(
    tmp_path, step_seconds, hidden_size
):
    run = run_training(
        tmp_path,
        lambda: ConstantEnv(step_seconds=step_seconds),
        runner="ray",
        steps=11_000,
        actors__count=2,
        actors__envs=4,
        replay__shards=2,
        replay__warmup=1000,
        algorithm__batch_size=32,
        network__hidden=[hidden_size],
        eval__max_steps=5,
    )
    assert 11_000 <= run.env_steps <= 11_000 + 2 * (4 * 32)
    # The tolerance is two samples per shard and one segment per actor.
    assert run.updates == pytest.approx(2500, abs=130)


def test_ray_runner_with_suspended_shard_continues_with_bounded_memory():
    with start_ray_runner(
        create_noise_env,
        actors__count=2,
        actors__envs=2,
        replay__shards=3,
        replay__ratio=0.25,
        replay__capacity=600,
        replay__warmup=100,
        algorithm__batch_size=4,
        network__hidden=[4],
    ) as runner:
        import ray
        from ray._private.internal_api import memory_summary

        def count_touched_store_bytes():
            pids = [status.pid for status in runner.list_statuses(Role.ACTOR)]
            return sum(psutil.Process(pid).memory_info().shared for pid in pids)

        runner.advance_until(lambda: runner.update_count > 200)
        with runner.suspend_workers(Role.BUFFER, 1):
            env_steps = runner.env_steps
            update_count = runner.update_count
            store_bytes = count_touched_store_bytes()
            runner.advance_until(lambda: runner.env_steps > env_steps + 12_000)
            runner.advance_until(lambda: runner.update_count > update_count + 200)
            # The frames of those steps are 85 MB.
            assert count_touched_store_bytes() - store_bytes < 30e6
            with runner.suspend_workers(Role.BUFFER, 0, 2):
                runner.advance()
                env_steps = runner.env_steps
                for _ in range(20):
                    runner.advance()
                assert runner.env_steps <= env_steps + 2 * 6 * 64
        address = ray.get_runtime_context().gcs_address
        assert "Spilled" not in memory_summary(address, stats_only=True)


def test_ray_runner_with_four_actors_gives_each_new_weights_and_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with start_ray_runner(
        lambda: ProcessInfoWrapper(BanditEnv()),
        "dqn",
        actors__count=4,
        actors__envs=1,
        exploration__start=1e-9,
        exploration__end=0,
        replay__warmup=10**6,
        replay__capacity=10**6,
    ) as runner:
        actor = create_actor(runner.plan)

        def publish_and_wait(version, q_values, expected_return):
            set_constant_output(actor.network, q_values)
            (status,) = runner.list_statuses(Role.LEARNER)
            request = SyncRequest(status, actor.flat_weights.get_weights(version))
            runner.get_process(Role.COORDINATOR).synchronize.remote(request)
            runner.advance_until(
                lambda: runner.list_stat(Role.ACTOR, "return") == [expected_return] * 4
            )

        publish_and_wait(1, [1.0, 0.0], expected_return=0)
        publish_and_wait(2, [0.0, 1.0], expected_return=1)
        assert runner.list_stat(Role.ACTOR, "version") == [2] * 4
        assert runner.list_stat(Role.ACTOR, "info.threads") == [1] * 4
        assert runner.stop_training().learner.weights.version == 0
        assert not runner.is_drained  # It was stopped before it reached `steps`.


@pytest.mark.parametrize("preset", ["a3c", "a2c"])
def test_ray_runner_with_suspended_actor_continues_learning(preset):
    with start_ray_runner(preset=preset, actors__count=2) as runner:

        def list_actor_steps():
            return runner.list_stat(Role.ACTOR, "env_steps")

        runner.advance_until(lambda: min(list_actor_steps()) > 1000)
        with runner.suspend_workers(Role.ACTOR, 0):
            update_count = runner.update_count
            runner.advance_until(lambda: runner.update_count > update_count + 20)
            suspended_steps = list_actor_steps()[0]
            runner.wait_for_progress()
            assert list_actor_steps()[0] == suspended_steps
        runner.advance_until(lambda: list_actor_steps()[0] > suspended_steps + 1000)
        if preset == "a3c":
            assert runner.list_stat(Role.LEARNER, "staleness")[0] <= 16 + 4 * 2


def test_train_with_infinite_observation_in_remote_actor_names_it(tmp_path):
    with pytest.raises(qfleet.RunError, match=r"^the observation is inf in actor 0"):
        run_training(
            tmp_path, lambda: NonFiniteEnv("observation", 200), runner="ray", actors__count=1
        )
    assert read_json(tmp_path / "summary.json")["status"] == "failed"


def test_train_command_with_module_in_working_directory_imports_it_in_actors(tmp_path):
    (tmp_path / "my_world.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'qfleet_actors.envs.catch:Catch', kwargs={'rows': 4})\n"
    )
    arguments = ["steps=3000", "actors.count=2", "--out", "run"]
    result = run_cli("train", "apex", "env.id=my_world:Mine-v0", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    result = run_cli("train", "apex", "env.id=my_word:Mine-v0", cwd=tmp_path)
    assert result.returncode == 2
    assert "my_word" in result.stderr


def test_train_with_environment_defined_in_script_solves_it_without_torch_in_driver(tmp_path):
    program = """
import sys
import qfleet
from qfleet_actors.envs.catch import Catch

class SmallCatch(Catch):
    def __init__(self):
        super().__init__(rows=4)

run = qfleet.train("q-table", {"env.id": SmallCatch, "stop.return": 1}, "run", quiet=True)
print(run.status, "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output == "solved False\n"


def test_ray_runner_with_two_learners_and_suspended_shard_solves_acrobot():
    with start_ray_runner(
        "Acrobot-v1",
        "acrobot/apex",
        actors__count=1,
        learner__count=2,
        replay__shards=3,
        replay__capacity=100_000,
    ) as runner:

        def have_equal_update_counts():
            runner.supervisor.refresh_statuses()
            return len(set(runner.list_stat(Role.LEARNER, "updates"))) == 1

        runner.advance_until(lambda: runner.update_count)
        with runner.suspend_workers(Role.BUFFER, 2):
            event = None
            while not (isinstance(event, EvaluationFinished) and event.evaluation.is_solved):
                assert runner.env_steps < 500_000
                if not runner.is_evaluating:
                    runner.start_evaluation()
                event = runner.advance()
            assert runner.stop_training().learner.weights.version == runner.update_count
        wait_until(have_equal_update_counts)


def test_train_with_two_ppo_learners_and_kl_stop_solves_with_fewer_updates(tmp_path):
    run = run_training(
        tmp_path,
        preset="cartpole/ppo",
        runner="ray",
        learner__count=2,
        algorithm__kl_stop=0.002,
        checkpoint__seconds=0.2,
    )
    assert run.status == "solved"
    assert run.updates < 0.9 * run.env_steps / 256 * 8
