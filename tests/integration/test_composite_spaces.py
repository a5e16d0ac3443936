"""`Dict` and `Tuple` actions and `Sequence` observations, from training to ONNX."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import qfleet
from qfleet.inference.onnx_export import export_onnx
from qfleet_core.algorithms.base import build_network
from tests.support.components import create_plan
from tests.support.hybrid_tasks import LargestCrate, MatchingPair, ToolChoice
from tests.support.runs import run_training


@pytest.mark.parametrize(("preset", "worker_count"), [("ppo", 2), ("sac", 0)])
def test_hybrid_action_with_mask_is_learned_and_exported(tmp_path, preset, worker_count):
    settings = {"steps": 100_000, "stop__return": 0.95, "actors__workers": worker_count}
    run = run_training(tmp_path / "run", ToolChoice, preset, **settings)
    assert (run.status, run.restarts) == ("solved", 0)
    policy = qfleet.load_policy(run)
    action = policy.act([0.5, 0, 1], {"setup": {"tool": [False, True, True]}})
    assert ToolChoice.action_space.contains(action)
    assert (action["setup"]["tool"], action["force"][0]) == (2, pytest.approx(15, abs=3))

    export_onnx(run, tmp_path / "policy.onnx")
    inputs = {"observation": np.float32([[0.5, 0, 1]]), "action_mask": [[False, True, True]]}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    tools, forces = session.run(["action.setup.tool", "action.force"], inputs)
    assert (tools.tolist(), forces.dtype) == ([2], np.float32)
    np.testing.assert_allclose(forces[0], action["force"], atol=1e-3)


@pytest.mark.parametrize("preset", ["apex", "a2c"])
def test_nested_discrete_action_of_a_vector_env_is_learned(tmp_path, preset):
    def create_vector_env(num_envs):
        return gymnasium.vector.SyncVectorEnv([MatchingPair] * num_envs)

    run = run_training(tmp_path, create_vector_env, preset, steps=20_000, stop__return=1)
    first, (second,) = qfleet.load_policy(run).act(0)
    assert (run.status, first) == ("solved", second)


def test_conditional_distribution_adds_the_row_of_the_earlier_choice():
    plan = create_plan(MatchingPair, "ppo")
    distribution = build_network(plan.config, plan.spec).distribution
    first_logits = torch.tensor([1.0, 1, 2]).log()
    rows = torch.tensor([[1.0, 1, 1], [1, 1, 1], [1, 1, 1], [1, 6, 3]]).log()
    parameters = distribution(torch.cat([first_logits, rows.flatten()])[None], {})
    assert distribution.compute_mode(parameters).tolist() == [[2, 1]]
    actions = torch.tensor([[2, 1], [0, 1]])
    log_prob, _ = distribution.compute_log_prob_and_entropy(parameters.expand(2, -1), actions)
    assert log_prob.exp().tolist() == pytest.approx([0.5 * 0.6, 0.25 / 3])
    batch = parameters.expand(20_000, -1).numpy()
    samples = distribution.sample_action(batch.copy(), np.random.default_rng(0))
    assert (samples == [2, 1]).all(axis=1).mean() == pytest.approx(0.3, abs=0.01)


def test_entities_are_learned_in_any_order_and_exported(tmp_path):
    settings = {"steps": 100_000, "stop__return": 0.97, "env__max_entities": 6}
    run = run_training(tmp_path / "run", LargestCrate, "ppo", **settings)
    assert run.status == "solved"
    policy = qfleet.load_policy(run)
    crates = [[1000, 0], [4000, 1], [0, 0]]
    batch = {"crates": [crates, crates[::-1], [[3000, 0]], []], "day": [0] * 4}
    values = policy.value(batch)
    assert policy.act(batch).tolist()[:3] == [1, 1, 0]
    assert values[0] == pytest.approx(values[1], abs=1e-5)
    assert policy.value({"crates": crates, "day": 0}) == pytest.approx(values[0], abs=1e-5)
    assert export_onnx(run, tmp_path / "policy.onnx") == ["observation.crates", "observation.day"]


def test_more_entities_than_the_limit_raise_with_the_setting():
    with pytest.raises(qfleet.UsageError, match=r"entities, and env\.max_entities is 2"):
        create_plan(LargestCrate, env__max_entities=2)


class KeyedEncoder(torch.nn.Module):
    def __init__(self, shapes, scale):
        super().__init__()
        self.shapes = shapes
        self.scale = scale

    def forward(self, inputs):
        return self.scale * torch.cat([inputs["crates"].sum(1), inputs["day"]], dim=1)


def test_custom_encoder_gets_keyword_arguments_and_each_part_under_its_key():
    settings = {"network__encoder": f"{__name__}:KeyedEncoder", "network__normalize": False}
    plan = create_plan(LargestCrate, network__encoder_kwargs={"scale": 2}, **settings)
    encoder = build_network(plan.config, plan.spec).encoder
    shapes = encoder.custom_encoder.module.shapes
    assert (shapes["crates"], shapes["day"]) == ((32, 3), (2,))
    crates, _ = plan.spec.flatten_observation({"crates": [[5, 1], [7, 0]], "day": 1})
    observation = {
        "vector": torch.from_numpy(crates).view(1, 1, -1),
        "index": torch.tensor([[[1]]]),
    }
    assert encoder(observation).tolist() == [[24, 2, 4, 0, 2]]


def test_q_learner_on_hybrid_actions_raises_with_presets_that_fit():
    with pytest.raises(qfleet.UsageError, match=r"these are hybrid\. Presets that fit: sac, "):
        create_plan(ToolChoice, "apex")


def test_credential_in_encoder_kwargs_raises_before_anything_is_written(tmp_path):
    settings = {"network__encoder": f"{__name__}:KeyedEncoder", "steps": 600}
    kwargs = {"scale": 2, "api_key": "hunter2-secret"}
    with pytest.raises(qfleet.UsageError, match=r"encoder_kwargs\.api_key has a cred") as caught:
        run_training(tmp_path / "run", LargestCrate, network__encoder_kwargs=kwargs, **settings)
    assert "hunter2" not in str(caught.value)
    assert not (tmp_path / "run").exists()
