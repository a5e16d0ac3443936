"""A run's reported score is that of its saved policy, in the environment's own units."""

import json

import numpy as np
import pytest

import qfleet
from qfleet.evaluation.evaluate import evaluate
from qfleet.storage.run_directory import open_run_directory
from tests.support import edge_envs
from tests.support.runs import read_json, read_metric_lines, run_cli, run_training

MODULE = "tests.support.edge_envs"


def test_scores_on_pure_noise_are_unbiased_although_best_evaluations_are_not(tmp_path):
    scores = []
    best_evaluations = []
    for seed in range(20):
        run = run_training(
            tmp_path / str(seed),
            edge_envs.PureNoiseEnv,
            seed=seed,
            steps=3000,
            eval__every=500,
            replay__ratio=1,
            network__hidden=[8],
            checkpoint__replay=False,
        )
        scores.append(run.eval_return)
        lines = read_metric_lines(run)
        best_evaluations.append(max(line.get("eval_return", -np.inf) for line in lines))
    assert abs(np.mean(scores)) < 2 * np.std(scores, ddof=1) / 20**0.5
    assert np.mean(best_evaluations) > 0.5


def test_failed_episodes_are_counted_wherever_score_is_shown(tmp_path):
    arguments = [f"env.id={MODULE}:SometimesFailingEnv", "runner=local", "steps=600"]
    training = run_cli("train", "apex", *arguments, "eval.episodes=40", "--out", tmp_path / "run")
    failed_count = read_json(tmp_path / "run" / "summary.json")["eval_failed"]
    assert failed_count > 0
    assert f"({failed_count} lost to failures)" in training.stdout
    result = json.loads(run_cli("eval", tmp_path / "run", "--episodes", 60, "--json").stdout)
    assert result["returns"] == [10] * 60
    assert 8 <= result["failed"] <= 40
    run_cli("report", tmp_path / "run", "--out", tmp_path / "report.html")
    assert f"10 ({failed_count} lost to failures)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"env__train_wrappers": [f"{MODULE}:ShapingWrapper"]},
        {"env__wrappers": ["gymnasium.wrappers:NormalizeReward"]},
        {"env__wrappers": [{"gymnasium.wrappers:ClipReward": {"max_reward": 0.5}}]},
    ],
)
def test_training_reward_wrappers_do_not_change_reported_returns(tmp_path, settings):
    run = run_training(
        tmp_path, edge_envs.BonusEnv, steps=1000, env__kwargs={"bonus": 3}, **settings
    )
    assert run.eval_return == 30
    assert read_metric_lines(run)[-1]["train_return"] == 30
    assert evaluate(run, 5, 0, None)["mean_return"] == 30


def test_train_wrappers_change_learned_values(tmp_path):
    run = run_training(
        tmp_path,
        edge_envs.BonusEnv,
        steps=3000,
        algorithm__gamma=0,
        env__train_wrappers=[edge_envs.ShapingWrapper],
    )
    assert qfleet.load_policy(run).value([0.5]) == pytest.approx(7, rel=0.02)


@pytest.mark.parametrize("resumed_steps", [1000, 3000])
def test_resume_with_other_eval_kwargs_scores_last_weights_again(tmp_path, resumed_steps):
    first = run_training(tmp_path, edge_envs.BonusEnv, steps=1000, eval__kwargs={"bonus": 9})
    resumed = run_training(
        tmp_path, edge_envs.BonusEnv, steps=resumed_steps, eval__kwargs={"bonus": 2}
    )
    assert (first.eval_return, resumed.eval_return) == (90, 20)
    saved_weights = open_run_directory(resumed).checkpoints.load_policy_weights()
    assert saved_weights.version == resumed.updates


def test_stop_seconds_with_slow_environment_reduces_episodes_of_score(tmp_path):
    # The 500 requested episodes would take 50 seconds.
    run = run_training(
        tmp_path,
        edge_envs.SlowEnv,
        actors__envs=1,
        replay__warmup=1,
        algorithm__batch_size=8,
        eval__episodes=500,
        stop__seconds=1,
    )
    assert run.status == "finished"
    assert 1 <= run.eval_episodes <= 61  # Each takes at least 0.1 of the 6.1 seconds.


def test_evaluations_on_ray_are_logged_in_order_at_their_weights(tmp_path):
    run = run_training(
        tmp_path,
        f"{MODULE}:SignEnv",
        runner="ray",
        steps=30_000,
        eval__kwargs={},
        eval__episodes=2000,
        metrics__seconds=0.1,
    )
    lines = read_metric_lines(run)
    assert [line["env_steps"] for line in lines] == sorted(line["env_steps"] for line in lines)
    evaluation_lines = [line for line in lines if "eval_return" in line]
    assert len(evaluation_lines) >= 2
    # The counters are read just before the evaluator fetches the weights, never after its episodes.
    assert all(line["updates"] <= line["eval_updates"] + 100 for line in evaluation_lines)


def test_eval_of_environment_with_global_generators_repeats_for_same_seed(tmp_path):
    run = run_training(tmp_path, f"{MODULE}:GlobalGeneratorEnv", steps=600)
    outputs = [run_cli("eval", run.path, "--seed", seed, "--json").stdout for seed in (1, 1, 2)]
    assert outputs[0] == outputs[1] != outputs[2]
