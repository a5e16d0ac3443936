"""Whole runs whose environments step in worker processes."""

import numpy as np
import pytest
import yaml

import qfleet
from tests.support import pool_envs
from tests.support.components import create_plan
from tests.support.runs import read_json, run_training
from tests.support.stored_files import read_final_weights

MODULE = "tests.support.pool_envs"


def read_actor_settings(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())["actors"]


@pytest.mark.parametrize("preset", ["apex", "a2c"])
def test_local_run_resumed_with_other_worker_counts_gives_the_same_result(tmp_path, preset):
    def train_run(name, steps, worker_count):
        settings = {"algorithm__lr_decay": False, "actors__envs": 4, "eval__every": 10**6}
        if preset == "apex":
            settings |= {"replay__warmup": 100, "replay__beta": 1}
        env = f"{MODULE}:GlobalDrawEnv"
        return run_training(
            tmp_path / name, env, preset, steps=steps, actors__workers=worker_count, **settings
        )

    runs = []
    for name, worker_counts in (("process", (0, 0)), ("workers", (3, 2))):
        train_run(name, 1500, worker_counts[0])
        runs.append(train_run(name, 3000, worker_counts[1]))
    np.testing.assert_array_equal(*map(read_final_weights, runs))
    assert runs[0].eval_return == runs[1].eval_return


def test_environment_with_process_global_state_gets_a_process_for_each_instance(tmp_path):
    run = run_training(
        tmp_path, "tests.support.edge_envs:SharedStateEnv", actors__envs=3, steps=1000
    )
    assert read_actor_settings(run)["workers"] == 3
    assert run.eval_return == sum(range(1, 11))


@pytest.mark.parametrize("runner", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_environment_that_ends_its_process_costs_only_a_worker(tmp_path, runner, caplog):
    run = run_training(
        tmp_path,
        "tests.support.envs:FailingEnv",
        "ppo",
        runner=runner,
        env__kwargs={"failure_mode": "exit", "period": 700},
        env__max_episode_steps=20,
        actors__count=1,
        actors__envs=4,
        actors__workers=2,
        steps=8000,
    )
    assert run.status == "finished"
    assert run.restarts == caplog.text.count("replacing an environment of") >= 4


@pytest.mark.ray
def test_slow_environment_on_ray_gets_the_same_defaults_when_resumed(tmp_path):
    delay_path = tmp_path / "delay"

    def create_env():
        return pool_envs.WaitingEnv(float(delay_path.read_text()))

    settings = []
    for steps, seconds in ((1000, 0.02), (2000, 0)):
        delay_path.write_text(str(seconds))
        run = run_training(tmp_path / "run", create_env, runner="ray", steps=steps, actors__count=1)
        settings.append(read_actor_settings(run) | {"timeout": None})
    assert settings[0] == settings[1]
    assert (settings[0]["envs"], settings[0]["workers"]) == (32, 32)
    assert read_json(run.path / "run.json")["step_seconds"]["wall"] >= 0.02


def test_local_run_by_default_has_workers_only_if_they_see_what_the_caller_does(monkeypatch):
    assert create_plan(f"{MODULE}:WaitingEnv").config.actors.workers > 1
    assert create_plan(lambda: pool_envs.WaitingEnv()).config.actors.workers == 0
    monkeypatch.setattr(pool_envs, "REWARD_SCALE", 2.0)
    assert create_plan(f"{MODULE}:WaitingEnv").config.actors.workers == 0


@pytest.mark.parametrize("env", ["Hopper-v5", "envpool:Hopper-v5"])
def test_mujoco_preset_trains_and_its_policy_loads(tmp_path, env):
    run = run_training(tmp_path, env, "mujoco/ppo", steps=10_000, actors__workers=2)
    assert run.eval_return > 30  # Random actions earn under 20.
    assert qfleet.load_policy(run).act(np.zeros(11)).shape == (3,)
