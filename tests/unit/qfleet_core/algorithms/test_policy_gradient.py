import numpy as np
import torch
from gymnasium.spaces import Box

from qfleet_core.algorithms.policy_gradient import compute_rollout_values, select_valid_steps
from qfleet_core.data.messages import Sample
from qfleet_learner.device_transfer import BatchLoader
from tests.support.components import create_actor, create_plan
from tests.support.envs import ConstantEnv


def test_compute_rollout_values_of_large_observations_uses_chunks_in_order():
    observation = {"vector": torch.arange(12.0).view(3, 4, 1).repeat(1, 1, 2**18)}  # 1 MB each.
    chunk_sizes = []

    def compute_value(chunk):
        chunk_sizes.append(len(chunk["vector"]))
        return chunk["vector"][:, 0]

    values = compute_rollout_values(compute_value, observation)
    assert chunk_sizes == [5, 5, 2]
    assert values.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_select_valid_steps_with_extra_time_step_keeps_observations_and_actions_aligned():
    observation = torch.arange(12).view(3, 4, 1).repeat(1, 1, 2)
    valid = torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 1]]).bool()
    observations, actions = select_valid_steps(valid, (observation, observation[:, :3, 0]))
    assert observations[:, -1].tolist() == actions.tolist() == [0, 1, 5, 6, 8, 10]


def test_stochastic_policy_stores_the_unclipped_action_and_clips_it_for_the_environment():
    class ConstantGenerator:
        def standard_normal(self, shape, dtype):
            return np.full(shape, 2, dtype)

    plan = create_plan(
        lambda: ConstantEnv(action_space=Box(-1, 1, (1,))), "ppo", algorithm__rollout=16
    )
    actor = create_actor(plan)
    actor.policy.rng = ConstantGenerator()
    actor.network.distribution.log_std.data.zero_()
    rollout = actor.collect_segment(0).experience
    assert actor.envs.envs[0].unwrapped.received_actions == [1]
    assert (rollout.action == 2).all()
    np.testing.assert_allclose(rollout.log_prob, -2.9189, atol=1e-4)


def test_rollout_with_shared_hidden_layers_holds_the_values_of_its_observations():
    torch.manual_seed(0)
    plan = create_plan("MinAtar/Breakout-v1", "ppo", env__stack=2, learner__mixed_precision=False)
    actor = create_actor(plan)
    actor.network.value_layer.weight.data.normal_()
    loader = BatchLoader(plan.spec, torch.device("cpu"))
    for _ in range(2):
        (rollout,) = loader.load_batches(Sample(actor.collect_segment(0).experience))
        assert rollout.done.any()
        assert rollout.value.std() > 0.01
        expected = compute_rollout_values(actor.network.compute_value, rollout.observation)
        torch.testing.assert_close(rollout.value, expected, atol=1e-4, rtol=0)
