"""`qfleet export`: the ONNX file must act as the loaded policy does."""

from contextlib import closing

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import qfleet
from qfleet.inference.model import InferenceModel
from qfleet.inference.onnx_export import export_onnx
from qfleet_actors.envs.batching import create_batched_env
from qfleet_core.algorithm_settings import ALGORITHMS
from tests.support.business_tasks import Auction, Boiler, Dials
from tests.support.components import create_actor, create_plan
from tests.support.envs import ConstantEnv
from tests.support.runs import run_training
from tests.support.stored_runs import save_actor_as_run

ENV_COUNT = 50
STEP_COUNT = 20


class MixedObservationEnv(ConstantEnv):
    """Has every kind of observation leaf, and a reward that depends on the action."""

    def __init__(self, action_space):
        observation_space = Dict(
            camera=Box(0, 255, (3, 20, 24), np.uint8),
            tags=Tuple([MultiBinary(3), MultiDiscrete([2, 5], start=[1, -2])]),
            grid=Box(-5, 5, (2, 3), np.float64),
        )
        super().__init__(observation_space, action_space)

    def step(self, action):
        observation = super().step(action)[0]
        return observation, np.sum(action) * observation["grid"][0, 0], False, False, {}


class BatchNormEncoder(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.convolution = torch.nn.Conv2d(shapes["image0"][0], 2, 3)
        self.norm = torch.nn.BatchNorm1d(shapes["vector"][0])

    def forward(self, inputs):
        image_features = self.convolution(inputs["image0"]).flatten(1)
        return torch.cat([image_features, self.norm(inputs["vector"])], 1)


IMAGE_SETTINGS = {
    "env__crop": [2, 2, 16, 20],
    "env__grey": True,
    "env__resize": [9, 9],
    "env__stack": 2,
}
TIME_LIMIT = {"env__max_episode_steps": 20}
ENVS_BY_ALGORITHM = {
    "q-table": "Blackjack-v1",
    "naf": "Pendulum-v1",
    "sac": "Pendulum-v1",
    "q-sampling": "Pendulum-v1",
    "q-ascent": "Pendulum-v1",
}
FEEDFORWARD_PRESETS = [name for name in ALGORITHMS if name not in ("r2d2", "recurrent-ppo")]
# Each case is (environment, preset, settings).
CASES = {
    name: (ENVS_BY_ALGORITHM.get(name, "CartPole-v1"), name, {}) for name in FEEDFORWARD_PRESETS
} | {
    "unnormalized-dict": (Boiler, "apex", {}),
    "masked-stack": (Auction, "rainbow", {"env__stack": 2}),
    "masked-policy": (Auction, "ppo", {}),
    "masked-table": ("Taxi-v4", "q-table", {}),
    "multi-discrete": (Dials, "apex", {"algorithm__distribution": "quantile"}),
    "multi-binary-and-images": (
        lambda: MixedObservationEnv(MultiBinary([2, 2])),
        "a2c",
        IMAGE_SETTINGS | TIME_LIMIT,
    ),
    "box-and-images": (
        lambda: MixedObservationEnv(Box(-2, 7, (2, 1), np.float64)),
        "ppo",
        TIME_LIMIT,
    ),
    "one-hot": (
        lambda: ConstantEnv(Discrete(4, start=-2), Discrete(3, start=5)),
        "dqn",
        TIME_LIMIT,
    ),
}


def generate_random_steps(env_settings):
    """Yield (previous leaves, leaves, masks) under random actions. `masks` has 0 or 1 arrays."""
    rng = np.random.default_rng(0)
    with closing(create_batched_env(env_settings, ENV_COUNT)) as envs:
        arrays = envs.reset(0)
        leaf_count = len(envs.spec.observations)
        for _ in range(STEP_COUNT):
            previous_leaves = [leaf.copy() for leaf in arrays[:leaf_count]]
            actions = envs.spec.action.sample_actions(ENV_COUNT, rng, *arrays[leaf_count:])
            arrays = envs.step(actions).leaves
            yield previous_leaves, arrays[:leaf_count], arrays[leaf_count:]


@pytest.mark.parametrize("case", CASES)
def test_export_on_real_observations_agrees_with_loaded_policy(tmp_path, case):
    env, preset, settings = CASES[case]
    run = run_training(tmp_path / "run", env, preset, steps=2500, eval__episodes=1, **settings)

    input_names = export_onnx(run, tmp_path / "policy.onnx")

    assert sorted(path.name for path in tmp_path.iterdir()) == ["policy.onnx", "run"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    policy = qfleet.load_policy(run)
    spec = policy.spec
    env_settings = create_plan(env, preset, **settings).config.env
    match_count = 0
    for previous_leaves, leaves, masks in generate_random_steps(env_settings):
        observation = spec.unflatten_observation(leaves)
        inputs = leaves
        if spec.stack_size > 1:
            policy.reset()
            policy.act(spec.unflatten_observation(previous_leaves))
            inputs = [np.stack(pair, axis=1) for pair in zip(previous_leaves, leaves, strict=True)]
        actions, values = session.run(None, dict(zip(input_names, inputs + masks, strict=True)))
        np.testing.assert_allclose(values, policy.value(observation, *masks), rtol=1e-2, atol=1e-2)
        expected = policy.act(observation, *masks)
        assert (actions.dtype, actions.shape) == (expected.dtype, expected.shape)
        is_close = np.isclose(actions, expected, atol=1e-3).reshape(ENV_COUNT, -1)
        match_count += is_close.all(axis=1).sum()
        if masks:
            assert masks[0][np.arange(ENV_COUNT), actions].all()
    # A search for the best action can diverge where two candidates nearly tie.
    max_mismatch_count = 10 if preset in ("q-sampling", "q-ascent") else 0
    assert match_count >= ENV_COUNT * STEP_COUNT - max_mismatch_count


def test_export_with_known_weights_normalizes_and_scales_as_actor_and_policy_do(tmp_path):
    env = ConstantEnv(Box(0, 99, (1,)), Box(0, 10, (1,)), observation=np.float32([14]))
    plan = create_plan(lambda: env, "ppo", network__hidden=[], actors__envs=1, algorithm__rollout=1)
    actor = create_actor(plan)
    network = actor.network
    # The network sees (14 - 10) / 2 = 2, and returns 0.5, which is 7.5 in the action space.
    network.encoder.normalizer.mean.fill_(10)
    network.encoder.normalizer.inverse_std.fill_(1 / 2)
    network.policy_layer.weight.data.fill_(0.25)
    network.distribution.log_std.data.fill_(-30)
    actor.collect_segment(0)
    run = save_actor_as_run(tmp_path, actor)

    export_onnx(run, tmp_path / "policy.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [output.name for output in session.get_outputs()] == ["action", "value"]
    (actions,) = session.run(["action"], {"observation": np.float32([[14]])})
    assert actions.tolist() == [[7.5]]
    assert qfleet.load_policy(run).act([14]).tolist() == [7.5]
    assert env.received_actions[-1].tolist() == [7.5]


@pytest.mark.parametrize(
    "corrupt_outputs",
    [lambda action, value: (1 - action, value), lambda action, value: (action, value + 100)],
    ids=["action", "value"],
)
def test_export_with_wrong_output_raises_and_writes_no_file(tmp_path, monkeypatch, corrupt_outputs):
    run = run_training(tmp_path / "run", steps=600)
    forward = InferenceModel.forward
    monkeypatch.setattr(InferenceModel, "forward", lambda *args: corrupt_outputs(*forward(*args)))
    with pytest.raises(qfleet.RunError, match="disagrees with the policy on 100% of test inputs"):
        export_onnx(run, tmp_path / "policy.onnx")
    assert not (tmp_path / "policy.onnx").exists()


def test_custom_encoder_with_buffers_trains_loads_and_exports(tmp_path):
    settings = {"network__encoder": f"{__name__}:BatchNormEncoder", "steps": 2000} | TIME_LIMIT
    run = run_training(tmp_path, lambda: MixedObservationEnv(Discrete(3)), **settings)

    encoder = qfleet.load_policy(run).network.encoder.custom_encoder.module
    assert encoder.norm.running_mean.any()
    assert export_onnx(run, tmp_path / "policy.onnx") == [
        "observation.camera",
        "observation.grid",
        "observation.tags.0",
        "observation.tags.1",
    ]


def test_custom_encoder_without_its_input_raises_usage_error():
    with pytest.raises(qfleet.UsageError, match=r"network.encoder fails .* 'image0'"):
        create_plan("CartPole-v1", network__encoder=f"{__name__}:BatchNormEncoder")
