import json
import shutil

import numpy as np
import pytest

from qfleet import UsageError
from qfleet.storage.checkpoints import BestWeights, Checkpoint, TrainingState
from qfleet.storage.run_directory import get_run_directory
from qfleet_core.data.evaluation import Score
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.weights import ManifestEntry, Weights
from qfleet_core.run_plan import ResumeState
from qfleet_core.utils.running_statistics import RunningStatistics
from tests.support.runs import STORED_DIRECTORY
from tests.support.saved_state import read_archive, read_learner_state

MANIFEST = (ManifestEntry("head.weight", (1, 2)), ManifestEntry("head.bias", (1,)))
STORED_MANIFEST = [{"name": "head.weight", "shape": [1, 2]}, {"name": "head.bias", "shape": [1]}]
WEIGHTS = Weights(7, np.float32([0.5, 1.5, 2.5]), MANIFEST)
CHECKPOINT_NAME = "checkpoints/000000000001200.npz"
# The entries that every checkpoint has.
REQUIRED_ENTRIES = {
    "weights": [0.5, 1.5, 2.5],
    "updates": 7,
    "run_env_steps": 1200,
    "run_seconds": 3.5,
    "run_progress": 0.25,
}


@pytest.fixture
def checkpoints(tmp_path):
    return get_run_directory(tmp_path).checkpoints


@pytest.fixture
def full_checkpoint():
    learner = LearnerState(
        weights=WEIGHTS,
        updater_arrays={"target": np.float32([4, 5, 6])},
        observation_statistics=RunningStatistics(9, np.float64([1]), np.float64([2])),
        cpu_rng_state=np.uint8([11]),
        cuda_rng_state=np.uint8([12]),
    )
    counters = ResumeState(
        env_steps=1200, updates=7, progress=0.25, seconds=3.5, episodes=40, restarts=2
    )
    return Checkpoint(TrainingState(learner, {"runner": np.uint8([13])}), counters)


def read_entries(path):
    """Return an archive's arrays as Python values, and its manifest as parsed JSON."""
    arrays = read_archive(path)
    manifest = json.loads(arrays["manifest"].tobytes())
    return {key: array.tolist() for key, array in arrays.items()} | {"manifest": manifest}


def test_save_checkpoint_with_full_state_writes_literal_keys(
    tmp_path, checkpoints, full_checkpoint
):
    checkpoints.save_checkpoint(full_checkpoint, keep_count=1)
    assert read_entries(tmp_path / CHECKPOINT_NAME) == REQUIRED_ENTRIES | {
        "manifest": STORED_MANIFEST,
        "target": [4, 5, 6],
        "moments_count": 9,
        "moments_mean": [1],
        "moments_variance": [2],
        "random": [11],
        "gpu_random": [12],
        "local.runner": [13],
        "run_episodes": 40,
        "run_restarts": 2,
    }


def test_load_latest_checkpoint_after_save_returns_every_field(checkpoints, full_checkpoint):
    checkpoints.save_checkpoint(full_checkpoint, keep_count=1)
    loaded = checkpoints.load_latest_checkpoint()
    assert loaded.counters == full_checkpoint.counters
    assert loaded.state.learner.weights.manifest == MANIFEST
    assert loaded.state.learner.updater_arrays.keys() == {"target"}
    assert loaded.state.local_runner.keys() == {"runner"}
    np.testing.assert_equal(loaded.to_arrays(), full_checkpoint.to_arrays())


def test_load_latest_checkpoint_without_manifest_or_optional_keys_uses_defaults(
    tmp_path, checkpoints
):
    (tmp_path / "checkpoints").mkdir()
    np.savez(tmp_path / CHECKPOINT_NAME, **REQUIRED_ENTRIES)
    checkpoint = checkpoints.load_latest_checkpoint()
    assert checkpoint.counters == ResumeState(env_steps=1200, updates=7, progress=0.25, seconds=3.5)
    assert checkpoint.state.learner.weights.values.tolist() == [0.5, 1.5, 2.5]
    assert checkpoint.state.learner.weights.manifest == ()
    assert checkpoint.state.learner.observation_statistics is None
    assert checkpoint.state.local_runner == {}


def test_save_best_weights_writes_literal_keys_that_load_back(tmp_path, checkpoints):
    score = Score(-3.0, 0.5, 20.0, episode_count=10, independent_count=9, cut_count=1)
    checkpoints.save_best_weights(BestWeights(WEIGHTS, score, "key"))
    best = checkpoints.load_best_weights()
    assert (best.score, best.evaluation_key) == (score, "key")
    entries = read_entries(tmp_path / "best.npz")
    del entries["score"]
    assert entries == {
        "version": 7,
        "values": [0.5, 1.5, 2.5],
        "manifest": STORED_MANIFEST,
        "eval_return": -3.0,
    }
    assert checkpoints.load_best_weights().weights.manifest == MANIFEST


def test_load_best_weights_without_manifest_returns_empty_manifest(tmp_path, checkpoints):
    np.savez(tmp_path / "best.npz", version=7, values=np.float32([0.5]), eval_return=-3.0)
    best = checkpoints.load_best_weights()
    assert best.score is None  # The one that format 1 stored is biased.
    assert best.weights.version == 7
    assert best.weights.values.tolist() == [0.5]
    assert best.weights.manifest == ()


def test_load_latest_checkpoint_with_truncated_newest_file_returns_previous_one(
    tmp_path, checkpoints, caplog
):
    for env_steps in (100, 200, 300):
        state = TrainingState(LearnerState(WEIGHTS))
        checkpoints.save_checkpoint(Checkpoint(state, ResumeState(env_steps)), keep_count=3)
    newest_path = tmp_path / "checkpoints/000000000000300.npz"
    newest_path.write_bytes(newest_path.read_bytes()[:1000])
    assert checkpoints.load_latest_checkpoint().counters.env_steps == 200
    assert newest_path.name in caplog.text


def test_load_latest_checkpoint_with_one_changed_byte_raises_or_returns_same_state(tmp_path):
    shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob("checkpoints/*")
    original = path.read_bytes()
    expected_state = read_learner_state(tmp_path)
    offsets = range(0, len(original), 3)
    detected_count = 0
    for offset in offsets:
        corrupted = bytearray(original)
        corrupted[offset] ^= 0x14
        path.write_bytes(corrupted)
        try:
            assert read_learner_state(tmp_path) == expected_state
        except UsageError as error:
            assert "is corrupt" in str(error)
            detected_count += 1
    assert detected_count > len(offsets) / 2
