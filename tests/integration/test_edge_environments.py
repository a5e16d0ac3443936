"""Environments that work in a plain Gymnasium loop reach their optima, or are refused by name."""

import socket
from contextlib import closing

import gymnasium
import numpy as np
import pytest

import qfleet
from tests.support import edge_envs
from tests.support.components import create_plan
from tests.support.runs import read_json, run_cli, run_training

MODULE = "tests.support.edge_envs"


@pytest.mark.parametrize("name", ["TimestampEnv", "TableEnv", "ParityEnv"])
def test_apex_with_hard_to_represent_task_reaches_optimum(tmp_path, name):
    run = run_training(tmp_path, f"{MODULE}:{name}", steps=8000, algorithm__gamma=0)
    assert run.eval_return > 9


@pytest.mark.parametrize("preset", ["apex", "ppo"])
def test_mask_in_observation_binds_training_evaluation_and_loaded_policy(tmp_path, preset):
    run = run_training(tmp_path, edge_envs.MaskedObservationEnv, preset, steps=2500)
    assert run.eval_return == read_json(tmp_path / "status.json")["train_return"] == 10
    observations = {"value": [[0.5], [0.5]], "action_mask": [[1, 0], [0, 1]]}
    assert qfleet.load_policy(run).act(observations).tolist() == [0, 1]


@pytest.mark.parametrize("preset", ["apex", "ppo"])
@pytest.mark.parametrize(("is_same_step", "mode"), [(True, "same-step"), (False, "next-step")])
def test_vector_env_with_undeclared_autoreset_learns_first_reward(
    tmp_path, preset, is_same_step, mode
):
    settings = {"env__kwargs": {"is_same_step": is_same_step}, "algorithm__gamma": 1}
    plan = create_plan(edge_envs.CountdownVectorEnv, preset, **settings)
    assert plan.config.env.autoreset == mode
    run = run_training(tmp_path, edge_envs.CountdownVectorEnv, preset, steps=12_000, **settings)
    assert run.eval_return == 52
    assert qfleet.load_policy(run).value([0]) == pytest.approx(52, abs=2)


@pytest.mark.parametrize("preset", ["apex", "ppo", "a3c"])
def test_same_step_truncation_bootstraps_from_final_observation(tmp_path, preset):
    class TwoStateEnv(gymnasium.Env):
        """The first step earns 0 and each later one 1, so with γ = 0.5 the values are 1 and 2."""

        observation_space = gymnasium.spaces.Box(0, 1, (1,))
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.float32([0]), {}

        def step(self, action):
            self.time += 1
            return np.float32([1]), float(self.time > 1), False, self.time == 2, {}

    def create_vector_env(num_envs):
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        return gymnasium.vector.SyncVectorEnv([TwoStateEnv] * num_envs, autoreset_mode=mode)

    run = run_training(
        tmp_path, create_vector_env, preset, steps=25_000, algorithm__gamma=0.5, actors__envs=4
    )
    assert qfleet.load_policy(run).value([[0], [1]]) == pytest.approx([1, 2], abs=0.1)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("TruncatedDtypeEnv", {}, "int16, cannot represent"),
        ("SharedStateEnv", {"actors__workers": 2}, r"cannot share a process.*actors\.workers"),
        ("FixedPortEnv", {}, "cannot run at once.*Address already in use.*`slot`"),
        ("SignEnv", {"env__wrappers": [edge_envs.RunningMeanWrapper]}, "RunningMeanWrapper"),
        (
            "SignEnv",
            {"env__wrappers": ["gymnasium.wrappers:NormalizeObservation"]},
            r"NormalizeObservation.*network\.normalize",
        ),
        ("BonusEnv", {"env__kwargs": {"bonus": "many"}}, r"ValueError.*edge_envs\.py, line \d+"),
    ],
)
def test_environment_that_would_give_wrong_result_is_refused_by_name(name, settings, message):
    with pytest.raises(qfleet.UsageError, match=message):
        create_plan(f"{MODULE}:{name}", **settings)


def test_shared_state_with_one_instance_per_process_is_accepted():
    assert create_plan(edge_envs.SharedStateEnv, runner="ray", actors__envs=1).env_count == 1


def test_ignored_seed_is_reported_by_check():
    result = run_cli("check", "apex", f"env.id={MODULE}:OwnGeneratorEnv")
    assert result.returncode == 0
    assert "different seeds play identical random episodes" in result.stdout


@pytest.mark.parametrize(
    ("preset", "runner"), [("apex", "local"), ("ppo", "local"), ("apex", "ray")]
)
def test_environment_that_needs_and_changes_process_state_trains_and_evaluates(
    tmp_path, monkeypatch, request, preset, runner
):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=":")
    (tmp_path / "model").mkdir()
    arguments = [f"env.id={MODULE}:ProcessStateEnv", f"env.kwargs.directory={tmp_path / 'model'}"]
    arguments += [f"runner={runner}", "steps=8000", "algorithm.gamma=0"]
    training = run_cli("train", preset, *arguments, "--out", "run", cwd=tmp_path)
    assert training.returncode == 0, training.stderr
    summary = read_json(tmp_path / "run" / "summary.json")
    assert summary["restarts"] == 0
    assert summary["eval_return"] > 9
    assert run_cli("eval", "run", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("env_count", [2, 16])
def test_ppo_with_steps_below_two_rollouts_shortens_last_one(tmp_path, env_count):
    run = run_training(tmp_path, preset="ppo", steps=2100, actors__envs=env_count)
    assert 2100 <= run.env_steps <= 2100 + 32 * env_count


def test_sweep_gives_concurrent_trials_distinct_slots_and_reports_failure(tmp_path):
    with closing(socket.create_server(("127.0.0.1", 0))) as server:
        first_port = server.getsockname()[1] - 30_000  # Below the range of ephemeral ports.
    result = run_cli(
        "sweep",
        "apex",
        f"env.id={MODULE}:PortEnv",
        "steps=300",
        "actors.envs=2",
        f"--grid=env.kwargs.first_port=[{first_port}, -100]",
        "--seeds=2",
        "--at-once=4",
        f"--out={tmp_path}",
    )
    assert result.stdout.count(": done") == 2
    assert result.returncode == 1
    assert "2 of 4 trials failed" in result.stderr
