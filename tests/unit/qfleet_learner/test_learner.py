import itertools

import numpy as np
import pytest
import torch

from qfleet_core.acceleration.precision import enable_mixed_precision
from qfleet_core.algorithms.base import build_network
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.errors import RunError, UsageError
from qfleet_core.utils.trees import list_leaves
from qfleet_learner.device_transfer import BatchLoader
from qfleet_learner.learner import Learner
from tests.support.components import collect_first_sample, copy_sample, create_plan
from tests.support.updaters import SMALL_REPLAY_SETTINGS, build_updater, run_learner

DQN_VARIANTS = [
    {"algorithm__distribution": kind, "algorithm__target": target, "exploration__kind": exploration}
    for kind, target, exploration in itertools.product(
        ["none", "categorical", "quantile"], ["periodic", "polyak", "none"], ["epsilon", "noisy"]
    )
]
OTHER_REPLAY_CASES = [
    {"env": "tests.support.envs:create_noise_env", "env__stack": 4},
    {"env": "FrozenLake-v1", "preset": "rainbow"},
    {"env": "FrozenLake-v1", "preset": "q-table"},
    *({"env": "Pendulum-v1", "preset": name} for name in ("naf", "q-sampling", "q-ascent", "sac")),
    {"preset": "bootstrapped-dqn"},
    {"preset": "r2d2", "algorithm__sequence_length": 2},
]


@pytest.mark.parametrize("settings", DQN_VARIANTS + OTHER_REPLAY_CASES, ids=str)
def test_replay_update_on_meta_device_never_reads_a_tensor_value(settings):
    """A meta tensor has no values, so an update that would wait for a GPU raises here."""
    plan = create_plan(**SMALL_REPLAY_SETTINGS | settings)
    meta = torch.device("meta")
    network = build_network(plan.config, plan.spec).to(meta)
    enable_mixed_precision(network, meta)
    updater = build_updater(plan, network)
    batch = next(BatchLoader(plan.replay_spec, meta).load_batches(collect_first_sample(plan)))
    for _ in range(16):  # The last update also rescales the value head.
        result = updater.update(batch)
    assert result.priorities.shape == (16 // plan.steps_per_replay_item,)
    tensors = list_leaves((result, updater.get_state_tensors()))
    assert {tensor.device for tensor in tensors} == {meta}


def test_learner_with_nan_loss_raises_and_refuses_to_return_its_state():
    plan = create_plan(learner__device="cpu", **SMALL_REPLAY_SETTINGS)
    learner = Learner(plan)
    sample = collect_first_sample(plan)
    sample.data.weight[3] = np.nan
    with pytest.raises(RunError, match="learner's loss became NaN"):
        learner.learn_from_sample(sample, 0)
    for read_state in (learner.get_state, learner.get_weights):
        with pytest.raises(RunError, match="learner's weights became NaN"):
            read_state()


@pytest.mark.parametrize("preset", ["apex", "noisy-dqn"])
def test_learner_restored_from_stored_state_continues_identically(preset):
    plan = create_plan(preset=preset, learner__device="cpu", **SMALL_REPLAY_SETTINGS)
    sample = collect_first_sample(plan)
    original, _ = run_learner(plan, sample)
    stored = original.get_state().to_arrays()
    original.learn_from_sample(copy_sample(sample), 0)
    restored = Learner(plan, LearnerState.from_arrays(stored))
    restored.learn_from_sample(copy_sample(sample), 0)
    np.testing.assert_equal(restored.get_state().to_arrays(), original.get_state().to_arrays())


def test_learner_with_state_of_another_network_raises():
    state = Learner(create_plan(network__hidden=[8])).get_state()
    with pytest.raises(UsageError, match=r"mlp.layers.0.weight of shape \[8, 4\] where"):
        Learner(create_plan(network__hidden=[9]), state)


@pytest.mark.parametrize(
    ("lr_decay", "env_steps", "expected"),
    [(True, 0, 0.5), (True, 750, 0.125), (True, 1000, 0.005), (False, 750, 0.5)],
)
def test_learning_rate_with_decay_falls_linearly_to_one_percent(lr_decay, env_steps, expected):
    settings = {"steps": 1000, "algorithm__lr": 0.5, "algorithm__lr_decay": lr_decay}
    plan = create_plan(preset="a2c", **settings)
    learner = Learner(plan)
    learner.learn_from_sample(collect_first_sample(plan), env_steps)
    assert learner.get_stats()["lr"] == pytest.approx(expected)
    assert learner.updater.main_group.learning_rate.item() == pytest.approx(expected)


def test_advance_version_with_lower_version_keeps_the_update_count():
    learner = Learner(create_plan())
    learner.advance_version(7)
    learner.advance_version(3)
    assert learner.get_weights().version == 7
