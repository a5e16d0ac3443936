"""Each of a report's health messages appears for a run with that fault, and not for a sound one."""

import pytest

from qfleet.config.loader import load_config
from qfleet.report.health import diagnose_run
from qfleet.report.ranking import group_runs
from qfleet.report.run_data import read_runs
from qfleet.trainer.dry_run import check_config
from tests.support.envs import ScriptedEnv
from tests.support.hybrid_tasks import AliasedCorridor
from tests.support.runs import run_training

DENSE_LOG = {"metrics__seconds": 0.001, "eval__every": 2000, "steps": 16_000}
UNSTABLE_DQN = {"algorithm__target": "none", "algorithm__loss": "huber", "algorithm__lr": 0.1}
CASES = {
    "No reward was ever seen": {"env": lambda: ScriptedEnv([0, 0]), "preset": "ppo"},
    "Entropy collapsed": {"preset": "a2c", "algorithm__lr": 1, "algorithm__entropy": 0},
    "Values diverge": {"preset": "dqn", "network__layer_norm": False, **UNSTABLE_DQN},
    "Evaluation (-50) is far below training": {
        "env": AliasedCorridor,
        "preset": "ppo",
        "eval__deterministic": True,
    },
}


@pytest.mark.parametrize("message", CASES)
def test_run_with_a_fault_gets_its_message(tmp_path, message):
    (run,) = read_runs([run_training(tmp_path, **DENSE_LOG | CASES[message])])
    assert any(text.startswith(message) for text in diagnose_run(run)), diagnose_run(run)


@pytest.mark.parametrize("preset", ["ppo", "apex"])
def test_sound_run_gets_no_message(tmp_path, preset):
    (run,) = read_runs([run_training(tmp_path, "qfleet/Catch-v0", preset, **DENSE_LOG)])
    assert (run.status["status"], diagnose_run(run)) == ("finished", [])


@pytest.mark.parametrize(("rewards", "has_warning"), [([0, 0], True), ([1, -1], False)])
def test_check_warns_only_if_no_reward_is_seen(rewards, has_warning):
    config = load_config("ppo", {"env.id": ScriptedEnv, "env.kwargs.rewards": rewards})
    assert any("no reward" in text for _, text in check_config(config).lines) == has_warning


def test_labels_have_run_names_and_only_settings_that_a_user_set(tmp_path):
    settings = {"steps": 2500, "eval__episodes": 1}
    runs = [
        run_training(tmp_path / "ppo", preset="ppo", **settings),
        run_training(tmp_path / "fast", preset="dqn", algorithm__lr=0.01, **settings),
        run_training(tmp_path / "first", preset="apex", **settings),
    ]
    labels = {group.name for group in group_runs(read_runs(runs))}
    assert labels == {"ppo", "fast: dqn, algorithm.lr=0.01", "first: apex"}
