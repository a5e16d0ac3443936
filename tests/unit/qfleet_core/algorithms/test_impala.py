import math

import pytest
import torch

from qfleet_core.data.batches import RolloutBatch
from tests.support.envs import ConstantEnv
from tests.support.updaters import create_updater


def create_rollout(behavior_probabilities, weights_version=0):
    """Return three steps with rewards 1, 2 and 4. The actor's values must be ignored."""
    flags = torch.zeros(1, 3, dtype=torch.bool)
    return RolloutBatch(
        observation={"index": torch.zeros(1, 4, 1, 1, dtype=torch.int64)},
        action=torch.zeros(1, 3, 1, dtype=torch.int64),
        log_prob=torch.tensor([behavior_probabilities]).log(),
        reward=torch.tensor([[1.0, 2, 4]]),
        valid=~flags,
        terminated=flags,
        done=flags,
        value=torch.full((1, 4), 100.0),
        weights_version=torch.tensor([weights_version]),
    )


def test_impala_targets_use_ratios_of_current_to_behavior_policy():
    settings = {"algorithm__gamma": 0.5, "algorithm__gae_lambda": 1}
    updater = create_updater(ConstantEnv, "impala", **settings)
    # The new network is uniform over two actions, so the ratios are 2, 0.5 and 1.
    batch = updater.prepare_batch(create_rollout([0.25, 1, 0.5]))
    assert batch.value_target.tolist() == pytest.approx([1 + 2 / 2, 0.5 * (2 + 4 / 2), 4])
    assert batch.log_prob.tolist() == pytest.approx([math.log(0.5)] * 3)


def test_impala_above_max_staleness_drops_and_counts_the_rollout():
    updater = create_updater(ConstantEnv, "impala", algorithm__max_staleness=3, algorithm__epochs=2)
    metrics = [updater.update(create_rollout([0.5] * 3, v)).metrics for v in (0, 0, 0, 1)]
    assert [line.get("staleness") for line in metrics] == [0, 2, None, 3]
    assert (updater.update_count, metrics[-1]["stale_dropped"]) == (6, 1)
