"""Recurrent networks learn what needs memory, and keep their state wherever they run."""

from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import qfleet
from qfleet.inference.onnx_export import export_onnx
from qfleet_core.algorithms.policy_gradient import compute_actor_critic_loss
from qfleet_core.data.buffer import create_buffer
from qfleet_learner.learner import Learner
from tests.support.business_tasks import Auction
from tests.support.components import collect_first_sample, create_actor, create_plan
from tests.support.envs import ConstantEnv, ScriptedEnv
from tests.support.memory_tasks import DelayedRecall, create_cartpole_without_velocities
from tests.support.runs import run_training
from tests.support.stored_runs import save_actor_as_run


@pytest.mark.parametrize(
    ("preset", "cell"),
    [("r2d2", "gru"), ("recurrent-ppo", "lstm"), ("impala", "gru"), ("a3c", "gru")],
)
def test_recurrent_preset_recalls_cue_in_training_and_after_loading(tmp_path, preset, cell):
    settings = {"network__recurrent": cell, "steps": 100_000, "stop__return": 1}
    run = run_training(tmp_path, DelayedRecall, preset, **settings)
    assert run.status == "solved"
    policy = qfleet.load_policy(run)
    for observation in ([1, 2], [0, 0], [0, 0], [0, 0]):
        actions = policy.act(observation)
    assert actions.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("create_env", "preset", "settings"),
    [
        (Auction, "r2d2", {"network__recurrent": "lstm", "env__stack": 2}),
        (create_cartpole_without_velocities, "recurrent-ppo", {}),
    ],
)
def test_onnx_runtime_and_loaded_policy_agree_over_whole_episodes(
    tmp_path, create_env, preset, settings
):
    run = run_training(tmp_path / "run", create_env, preset, steps=2500, **settings)
    input_names = export_onnx(run, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    policy = qfleet.load_policy(run)
    spec = policy.spec
    env = create_env()
    for seed in range(3):
        observation, info = env.reset(seed=seed)
        policy.reset()
        state = np.zeros((1, spec.state_size), np.float32)
        stack = [observation] * spec.stack_size
        is_done = False
        while not is_done:
            masks = [np.array([info["action_mask"]], bool)] if spec.has_separate_mask else []
            inputs = [np.array([stack] if spec.stack_size > 1 else stack), *masks, state]
            feeds = dict(zip(input_names, inputs, strict=True))
            actions, values, state = session.run(["action", "value", "next_state"], feeds)
            expected_value = policy.value(observation, *masks)
            assert values[0] == pytest.approx(expected_value, rel=1e-3, abs=1e-4)
            assert actions[0] == policy.act(observation, *masks)
            np.testing.assert_allclose(state, policy.state, atol=1e-4)
            observation, _, terminated, truncated, info = env.step(actions[0])
            stack = [*stack[1:], observation]
            is_done = terminated or truncated
        assert state.any()


@pytest.mark.parametrize("stack_size", [1, 2])
def test_policy_reset_with_flags_restarts_only_those_environments(tmp_path, stack_size):
    actor = create_actor(create_plan(ScriptedEnv, "r2d2", env__stack=stack_size))
    policy = qfleet.load_policy(save_actor_as_run(tmp_path, actor))

    def compute_state(*observations):
        policy.reset()
        for observation in observations:
            policy.act([observation])
        return policy.state

    expected = torch.cat([compute_state(1, 3), compute_state(4)])
    policy.reset()
    policy.act([[1], [2]])
    policy.reset([False, True])
    policy.act([[3], [4]])
    torch.testing.assert_close(policy.state, expected)
    with pytest.raises(ValueError, match="batch size changed from 2 to 1: call reset first"):
        policy.act([1])
    with pytest.raises(ValueError, match=r"done has shape \(3,\), not \(2,\)"):
        policy.reset([True] * 3)


class FailingOnceEnv(ScriptedEnv):
    """Raises in its third step, if `failures` still has an entry."""

    def __init__(self, failures):
        super().__init__(rewards=[1] * 100)
        self.failures = failures

    def step(self, action):
        if self.step_count == 2 and self.failures:
            raise RuntimeError(self.failures.pop())
        return super().step(action)


def test_actor_after_environment_failure_restarts_state():
    failures = []
    settings = {"actors__envs": 1, "actors__workers": 0, "algorithm__rollout": 6}
    actor = create_actor(create_plan(lambda: FailingOnceEnv(failures), "recurrent-ppo", **settings))
    failures.append("simulator crashed")
    observation = actor.collect_segment(0).experience.observation
    assert observation["vector"].flatten().tolist() == [0, 1, 2, 0, 1, 2, 3]
    states = observation["state"][0, :, 0]
    assert states.any(axis=1).tolist() == [False, True, True, False, True, True, True]
    np.testing.assert_array_equal(states[:3], states[3:6])


def test_recurrent_ppo_with_uneven_sequences_starts_at_the_actors_probabilities():
    settings = {"algorithm__rollout": 16 * 25, "algorithm__sequence_length": 8}
    plan = create_plan("CartPole-v1", "recurrent-ppo", **settings)
    learner = Learner(plan)
    network = learner.updater.network
    network.policy_layer.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    actor = create_actor(plan)
    actor.load_weights(learner.get_weights())
    sample = collect_first_sample(plan)
    sample.data = actor.collect_segment(0).experience
    (rollout,) = learner.batch_loader.load_batches(sample)

    batch = learner.updater.prepare_batch(rollout)

    assert batch.valid.shape == (16 * 4, 7)
    assert batch.valid.sum() == rollout.valid.sum() < 16 * 25
    assert batch.log_prob.std() > 0.1
    assert compute_actor_critic_loss(network, batch, plan.config.algorithm)[1]["kl"].max() < 1e-6


@pytest.mark.parametrize("has_frame_cache", [False, True])
def test_r2d2_on_large_images_replays_what_the_actor_saw(has_frame_cache):
    space = gymnasium.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    settings = {"actors__envs": 1, "env__stack": 2, "learner__frame_cache": has_frame_cache}
    settings |= {"algorithm__batch_size": 32, "replay__warmup": 1}
    plan = create_plan(partial(ConstantEnv, space), "r2d2", **settings)
    shard = create_buffer(plan, 0)
    actor = create_actor(plan)
    shard.insert(actor.collect_segment(0))
    loader = Learner(plan).batch_loader
    batch = next(loader.load_batches(shard.sample(0, loader.get_cache_position(0))))
    stacks = batch.observation["image0"][0, 0].numpy()
    assert stacks.shape == (41, 2, 36, 36, 1)
    next_burn_in = actor.collector.trajectory.get_observations(slice(9))["image0"][:, 0]
    np.testing.assert_array_equal(stacks[-9:], next_burn_in)


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("naf", {"network__recurrent": "gru"}, "naf has no recurrent form"),
        ("ppo", {"algorithm__sequence_length": 8}, "network.recurrent is none"),
        ("r2d2", {"actors__segment": 8}, "algorithm.sequence_length sets it"),
    ],
)
def test_recurrent_setting_without_effect_raises_usage_error(preset, settings, message):
    with pytest.raises(qfleet.UsageError, match=message):
        create_plan("Pendulum-v1", preset, **settings)


@pytest.mark.ray
def test_r2d2_on_ray_with_two_shards_recalls_cue(tmp_path):
    settings = {"runner": "ray", "replay__shards": 2, "steps": 200_000, "stop__return": 1}
    assert run_training(tmp_path, DelayedRecall, "r2d2", **settings).status == "solved"
