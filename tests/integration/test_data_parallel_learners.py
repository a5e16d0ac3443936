"""Several learners must compute what one learner computes on the whole batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import qfleet
from qfleet_core.utils.trees import map_leaves
from qfleet_learner.learner import Learner
from tests.support.components import collect_first_sample, copy_sample, create_plan
from tests.support.learner_groups import run_in_learner_group

# Adam would amplify rounding error to the size of its learning rate.
SETTINGS = {"algorithm__optimizer": "sgd", "learner__mixed_precision": False}
CASES = [
    {"preset": "apex"},
    {"preset": "rainbow"},
    {"preset": "apex", "learner__compile_after": 2},
    {"preset": "r2d2", "algorithm__batch_size": 256, "algorithm__sequence_length": 2},
    {"preset": "bootstrapped-dqn"},
    {"preset": "impala", "network__recurrent": "lstm"},
    {"preset": "ppo", "algorithm__lr": 0.05, "algorithm__kl_stop": 1e-4},
]


def select_half(sample, rank):
    """Return half of each batch as a shard would: with weights divided by their own maximum."""
    batch_count = sample.batch_count

    def select_transitions(array):
        item_shape = array.shape[1:]
        return array.reshape(batch_count, 2, -1, *item_shape)[:, rank].reshape(-1, *item_shape)

    data = map_leaves(select_transitions, sample.data)
    weights = data.weight.reshape(batch_count, -1)
    max_weights = weights.max(axis=1)
    return replace(
        sample,
        data=data._replace(weight=(weights / max_weights[:, None]).ravel()),
        max_weights=max_weights,
        observation_statistics=None if rank else sample.observation_statistics,
    )


def train_each_case(learner_group, device, samples):
    """Return the weights of each of `CASES` after one sample."""
    weights = []
    for case, sample in zip(CASES, samples, strict=True):
        plan = create_plan(learner__device=device, **SETTINGS | case)
        learner = Learner(plan, learner_group=learner_group)
        if learner_group and plan.buffer_type.is_replay:
            sample = select_half(sample, learner_group.rank)
        learner.learn_from_sample(copy_sample(sample), 0)
        assert "learner__compile_after" not in case or learner.executor.is_compiled
        weights.append(learner.get_weights())
    return weights


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_learners_with_half_a_batch_each_match_one_learner(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    samples = [collect_first_sample(create_plan(**case)) for case in CASES]
    for sample in samples[:5]:
        weights = (
            np.random.default_rng(0)
            .uniform(0.1, 1, len(sample.data.weight))
            .astype("f")
            .reshape(sample.batch_count, -1)
        )
        sample.data.weight[:] = (weights / weights.max(axis=1, keepdims=True)).ravel()
    expected_weights = train_each_case(None, device, samples)
    weights_by_rank = run_in_learner_group(2, device, train_each_case, samples)
    for expected, first, second in zip(expected_weights, *weights_by_rank, strict=True):
        assert expected.version == first.version == second.version
        np.testing.assert_array_equal(first.values, second.values)
        np.testing.assert_allclose(first.values, expected.values, atol=1e-5, rtol=1e-5)
    # PPO's KL limit skipped some of its 8 epochs of 8 minibatches, so every learner stopped alike.
    assert expected_weights[-1].version < 8 * 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "a3c"}, "a3c cannot use learner.count=2"),
        ({"preset": "q-table", "env": "Taxi-v4"}, "q-table cannot use learner.count=2"),
        ({"runner": "local"}, "needs runner=ray"),
        ({"algorithm__batch_size": 33}, "batch_size=33 must be divisible by learner.count=2"),
    ],
)
def test_two_learners_with_incompatible_settings_raise_usage_error(settings, message):
    with pytest.raises(qfleet.UsageError, match=message):
        create_plan(learner__count=2, **{"runner": "ray"} | settings)
