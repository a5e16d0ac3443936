"""Sampled actions in evaluation, in a loaded policy and in its ONNX file."""

import numpy as np
import onnxruntime
import pytest

import qfleet
from qfleet.inference.onnx_export import export_onnx
from tests.support.hybrid_tasks import AliasedCorridor
from tests.support.runs import STORED_DIRECTORY, read_json, run_training


def test_run_whose_greedy_policy_loops_is_scored_and_exported_with_sampling(tmp_path):
    run = run_training(tmp_path / "run", AliasedCorridor, "ppo", steps=10_000)
    assert run.eval_deterministic is read_json(tmp_path / "run/summary.json")["eval_deterministic"]
    assert (run.eval_deterministic, run.eval_return) == (False, pytest.approx(-12, abs=2.5))
    assert qfleet.evaluate(run, 200)["mean_return"] == pytest.approx(-12, abs=2.5)
    assert qfleet.evaluate(run, 2, overrides={"eval.deterministic": True})["mean_return"] == -50

    policy = qfleet.load_policy(run)
    policy.rng = np.random.default_rng(0)
    probabilities = policy.compute_probabilities(0)
    observations = np.zeros(10_000, np.int64)
    assert (policy.deterministic, probabilities.sum()) == (False, pytest.approx(1))
    assert set(policy.act(observations)) == {probabilities.argmax()}
    sampled_mean = policy.act(observations, deterministic=False).mean()
    assert sampled_mean == pytest.approx(probabilities[1], abs=0.02)
    assert policy.act(observations, [[True, False]] * 10_000, deterministic=False).max() == 0

    export_onnx(run, tmp_path / "policy.onnx", is_sampled=True)
    noise = policy.rng.standard_normal((10_000, 1), np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["action"], {"observation": observations, "noise": noise})
    assert actions.mean() == pytest.approx(probabilities[1], abs=0.02)


@pytest.mark.parametrize(
    ("deterministic", "status"), [(None, "solved"), (False, "solved"), (True, "finished")]
)
def test_stop_return_is_reached_by_sampling_unless_greedy_is_required(
    tmp_path, deterministic, status
):
    settings = {"steps": 25_000, "stop__return": -20, "eval__deterministic": deterministic}
    run = run_training(tmp_path, AliasedCorridor, "ppo", **settings)
    assert (run.status, run.eval_deterministic) == (status, bool(deterministic))
    assert (run.env_steps < 20_000) == (status == "solved")


def test_q_learner_gives_q_values_and_refuses_to_sample():
    policy = qfleet.load_policy(STORED_DIRECTORY / "format-1-replay")
    observation = [0, 0, 0.1, 0.5]
    q_values = policy.compute_q_values(observation)
    assert (q_values.argmax(), q_values.max()) == (
        policy.act(observation),
        policy.value(observation),
    )
    assert policy.compute_q_values([observation], [[True, False]]).tolist() == [
        [q_values[0], -np.inf]
    ]
    with pytest.raises(ValueError, match="has only a greedy policy"):
        policy.act(observation, deterministic=False)
    with pytest.raises(ValueError, match="probabilities need a policy gradient algorithm"):
        policy.compute_probabilities(observation)
