import numpy as np
import pytest

from qfleet.config.loader import load_config
from qfleet.trainer.planner import prepare_run
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.weights import ManifestEntry, Weights
from qfleet_core.utils.running_statistics import RunningStatistics
from qfleet_learner.learner import Learner
from tests.support.runs import STORED_DIRECTORY
from tests.support.stored_files import read_stored_arrays

COMMON_KEYS = {"weights", "updates", "random"}
ADAM_KEYS = {"adam_mean", "adam_square", "adam_decay"}
STATISTICS_KEYS = {"moments_count", "moments_mean", "moments_variance"}


def read_learner_arrays(run_name):
    checkpoint = read_stored_arrays(run_name, "checkpoints/*.npz")
    return {key: checkpoint[key] for key in checkpoint if not key.startswith(("run_", "local."))}


def restore_and_store(run_name, arrays):
    """Return the stored state of a learner of the stored run that was restored from `arrays`."""
    config = load_config(STORED_DIRECTORY / run_name / "config.yaml", {"learner.device": "cpu"})
    return Learner(prepare_run(config), LearnerState.from_arrays(arrays)).get_state().to_arrays()


def test_learner_state_in_stored_form_has_the_keys_of_format_1():
    manifest = (ManifestEntry("bias", (1,)),)
    state = LearnerState(
        weights=Weights(7, np.float32([1]), manifest),
        updater_arrays={"target": np.float32([2])},
        observation_statistics=RunningStatistics(3, np.array([4.0]), np.array([5.0])),
        cpu_rng_state=np.uint8([6]),
        cuda_rng_state=np.uint8([8]),
    )
    arrays = state.to_arrays()
    assert {key: array.tolist() for key, array in arrays.items()} == {
        "updates": 7,
        "weights": [1],
        "manifest": list(b'[{"name": "bias", "shape": [1]}]'),
        "target": [2],
        "moments_count": 3,
        "moments_mean": [4],
        "moments_variance": [5],
        "random": [6],
        "gpu_random": [8],
    }
    assert LearnerState.from_arrays(arrays) == state  # Each array has one element.


@pytest.mark.parametrize(
    ("run_name", "expected_keys"),
    [
        ("format-1-q-network", COMMON_KEYS | ADAM_KEYS | STATISTICS_KEYS | {"target"}),
        ("format-1-naf", COMMON_KEYS | ADAM_KEYS | STATISTICS_KEYS | {"target"}),
        ("format-1-actor-critic-image", COMMON_KEYS | ADAM_KEYS),
        ("format-1-actor-critic-discrete", COMMON_KEYS | ADAM_KEYS | STATISTICS_KEYS),
        ("format-1-q-table", COMMON_KEYS),
    ],
)
def test_learner_state_of_stored_run_passes_through_a_learner_unchanged(run_name, expected_keys):
    stored = read_learner_arrays(run_name)
    assert stored.keys() == expected_keys
    arrays = restore_and_store(run_name, stored)
    assert arrays.keys() == expected_keys | {"manifest"}
    for key in expected_keys:
        np.testing.assert_array_equal(arrays[key], stored[key], strict=True, err_msg=key)


def test_learner_state_with_rmsprop_keeps_its_moments_under_the_keys_of_adam():
    run_name = "format-1-q-network-huber-image"
    stored = read_learner_arrays(run_name)
    arrays = restore_and_store(run_name, stored)
    assert arrays.keys() == COMMON_KEYS | {"manifest", "target", "adam_mean", "adam_square"}
    for key in ("adam_mean", "adam_square"):
        assert stored[key].any()
        np.testing.assert_array_equal(arrays[key], stored[key], strict=True, err_msg=key)
