"""Local runs whose environments raise or hang."""

import itertools

import pytest

import qfleet
from qfleet_actors.envs import recovery
from tests.support.envs import ScriptedEnv
from tests.support.runs import read_json, run_training


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(recovery, "RETRY_BACKOFF_SECONDS", 0)


def test_train_with_permanent_environment_failure_raises_the_first_traceback(tmp_path):
    step_counter = itertools.count()
    failure_counter = itertools.count(1)

    class PermanentlyFailingEnv(ScriptedEnv):
        def step(self, action):
            if next(step_counter) > 3000:
                raise KeyError(f"failure {next(failure_counter)}")
            return super().step(action)

    settings = {"actors__envs": 1, "steps": 10_000, "replay__warmup": 100}
    with pytest.raises(qfleet.RunError, match=r"(?s)5 times.*Traceback.*in step.*failure 1'$"):
        run_training(tmp_path, PermanentlyFailingEnv, **settings)
    summary = read_json(tmp_path / "summary.json")
    assert summary["status"] == "failed"
    assert summary["restarts"] == 4
    assert qfleet.load_policy(tmp_path).version == summary["updates"] > 0


@pytest.mark.parametrize("failure_mode", ["raise", "hang"])
def test_train_with_periodic_environment_failures_solves_cartpole(tmp_path, failure_mode, caplog):
    run = run_training(
        tmp_path,
        "tests.support.envs:FailingEnv",
        "cartpole/ppo",
        env__kwargs={"failure_mode": failure_mode, "period": 1200},
        actors__timeout=0.3,
        actors__envs=2,
        eval__episodes=2,
        env__max_episode_steps=100,
        stop__return=99,
        steps=50_000,
    )
    assert run.status == "solved"
    assert run.restarts == caplog.text.count("replacing an environment") > 10
    assert "of actor 0" in caplog.text
    assert "of the evaluator" in caplog.text
    assert caplog.text.count("Traceback") == 1
