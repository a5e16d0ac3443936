from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from qfleet_core.algorithms.sequence_replay import compute_sequence_priorities, unroll_transitions
from qfleet_core.data.batches import TransitionBatch
from qfleet_core.data.buffer import create_buffer
from qfleet_core.utils.trees import map_leaves
from tests.support.components import create_actor, create_plan, read_all_transitions
from tests.support.envs import ScriptedEnv
from tests.support.updaters import build_updater

SETTINGS = {
    "actors__envs": 1,
    "algorithm__sequence_length": 4,
    "algorithm__burn_in": 2,
    "algorithm__n_step": 2,
    "algorithm__gamma": 0.5,
    "algorithm__cut_returns": False,
    "network__normalize": False,
}
# Observations are 0, 1, 2, 3 and 4, which is terminal. Then the next episode starts.
create_env = partial(ScriptedEnv, rewards=(1, 2, 4, 8))


def collect_sequences(actor, count):
    shard = create_buffer(actor.plan, 0)
    for _ in range(count):
        assert shard.insert(actor.collect_segment(0))
    return read_all_transitions(shard, actor.plan.replay_spec)


def test_sequence_priorities_mix_maximum_and_mean_of_valid_steps():
    priorities = torch.tensor([[1.0, 2, 6], [3, 100, 1], [5, 5, 5]])
    valid = torch.tensor([[True, True, True], [True, False, True], [False, False, False]])
    expected = [0.9 * 6 + 0.1 * 3, 0.9 * 3 + 0.1 * 2, 0]
    assert compute_sequence_priorities(priorities, valid).tolist() == pytest.approx(expected)


def test_sequences_overlap_by_their_burn_in_and_end_their_returns():
    batch = collect_sequences(create_actor(create_plan(create_env, "r2d2", **SETTINGS)), 2)
    fields = {name: array.reshape(2, -1).tolist() for name, array in batch.observation.items()}
    assert fields["vector"] == [[0, 1, 2, 3, 4, 0, 1], [4, 0, 1, 2, 3, 4, 0]]
    assert fields["continues"] == [[0, 1, 1, 1, 1, 0, 1], [1, 0, 1, 1, 1, 1, 0]]
    assert fields["valid"] == [[1, 1, 0, 1], [1, 1, 1, 0]]
    is_valid = np.array(fields["valid"])
    assert batch.reward[is_valid].tolist() == [4 + 8 / 2, 8, 1, 2 + 4 / 2, 4 + 8 / 2, 8]
    assert batch.discount[is_valid].tolist() == [0, 0, 0.5, 0.25, 0, 0]
    assert np.array(fields["bootstrap_index"])[is_valid].tolist() == [2, 2, 4, 2, 3, 3]


def test_burn_in_reproduces_actor_features_and_passes_no_gradient():
    plan = create_plan(partial(ScriptedEnv, rewards=[1] * 20), "r2d2", **SETTINGS)
    actor = create_actor(plan)
    encoder = actor.network.encoder
    batch = map_leaves(lambda array: torch.from_numpy(array[1:]), collect_sequences(actor, 2))
    inputs = batch.observation["vector"].requires_grad_()

    transitions, _ = unroll_transitions(batch, encoder, encoder)

    state = torch.zeros(1, plan.spec.state_size)
    features = []
    for time in range(11):
        step_features, state = encoder.recurrent_core(torch.tensor([[float(time)]]), state)
        features.append(step_features[0])
    features = torch.stack(features)
    torch.testing.assert_close(transitions.observation["features"], features[6:10])
    torch.testing.assert_close(transitions.next_observation["features"], features[[8, 9, 10, 10]])
    (gradient,) = torch.autograd.grad(transitions.observation["features"][-1].sum(), inputs)
    assert (gradient.flatten() != 0).tolist() == [False, False, True, True, True, True, False]


def test_burn_in_with_known_weights_decays_stored_state():
    settings = SETTINGS | {"network__recurrent_size": 1, "algorithm__sequence_length": 2}
    updater = build_updater(create_plan(create_env, "r2d2", **settings))
    # Every gate is then ½ and the candidate is 0, so each step halves the state.
    updater.weights.vector.zero_()
    observation = {
        "vector": torch.zeros(2, 1, 5, 1, 1),
        "state": torch.tensor([[[32.0]], [[32.0]]]),
        "continues": torch.tensor([[[1, 1, 1, 1, 1]], [[1, 0, 1, 1, 1]]]).bool(),
        "valid": torch.tensor([[[True, False]], [[True, True]]]),
        "bootstrap_index": torch.tensor([[[2, 2]], [[1, 2]]]),
    }
    zeros = torch.zeros(2, 2)
    batch = TransitionBatch(observation, zeros[..., None], zeros, zeros, {}, torch.tensor([0.5, 1]))
    encoder = updater.network.encoder
    transitions, _ = unroll_transitions(batch, encoder, encoder)
    assert transitions.observation["features"][:, -1].tolist() == [4, 2, 0, 0]
    assert transitions.next_observation["features"][:, -1].tolist() == [1, 1, 0, 0]
    assert transitions.weight.tolist() == [0.5, 0, 1, 1]


def test_target_network_gets_features_of_its_own_weights():
    plan = create_plan(create_env, "r2d2", **SETTINGS)
    updater = build_updater(plan)
    batch = map_leaves(torch.from_numpy, collect_sequences(create_actor(plan), 1))
    updater.weights.vector.zero_()
    encoders = (updater.network.encoder, updater.target.encoder)
    next_observation = unroll_transitions(batch, *encoders)[0].next_observation
    assert [bool(encoder(next_observation).any()) for encoder in encoders] == [False, True]


def test_sequence_with_same_step_truncation_bootstraps_from_final_frame():
    def create_vector_env(num_envs):
        factory = partial(ScriptedEnv, rewards=(1, 2, 4, 8), terminated=False, truncated=True)
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        return gymnasium.vector.SyncVectorEnv([factory] * num_envs, autoreset_mode=mode)

    actor = create_actor(create_plan(create_vector_env, "r2d2", **SETTINGS))
    actor.network.value_head.shift.fill_(100)
    batch = collect_sequences(actor, 1)
    assert batch.reward.tolist() == [[4 + (8 + 100 / 2) / 2, 8 + 100 / 2, 1 + 2 / 2, 2]]
    assert batch.discount.tolist() == [[0, 0, 0.25, 0.5]]
