"""The checkpoints and the best weights of a run."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np

from qfleet.storage.backend import StorageBackend
from qfleet.storage.metrics_log import MetricsLog
from qfleet_core.data.evaluation import Score
from qfleet_core.data.learner_state import LearnerState
from qfleet_core.data.weights import Weights
from qfleet_core.errors import UsageError
from qfleet_core.run_plan import EnvCall, ResumeState
from qfleet_core.utils.serialization import (
    Arrays,
    add_prefix,
    decode_json,
    encode_json,
    strip_prefix,
)

BEST_WEIGHTS_FILE = "best.npz"
_CHECKPOINT_PATTERN = "checkpoints/" + "[0-9]" * 15 + ".npz"
_LOCAL_RUNNER_PREFIX = "local."


@dataclass(frozen=True)
class TrainingState:
    """What a runner saves and resumes from, apart from replay.

    Attributes:
        learner: The learner's state.
        local_runner: The state of the local runner and its actors, which makes a resume exact. It
            is empty on Ray, and in periodic checkpoints.
    """

    learner: LearnerState
    local_runner: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """A `state`, and the run's `counters` and `env_calls` when it was saved."""

    state: TrainingState
    counters: ResumeState
    env_calls: tuple[EnvCall, ...] = ()

    @property
    def file_name(self) -> str:
        """The checkpoint's path within the run directory."""
        return f"checkpoints/{self.counters.env_steps:015d}.npz"

    def to_arrays(self) -> Arrays:
        """Return the stored form."""
        return {
            **self.state.learner.to_arrays(),
            **add_prefix(_LOCAL_RUNNER_PREFIX, self.state.local_runner),
            "run_env_steps": np.array(self.counters.env_steps),
            "run_seconds": np.array(self.counters.seconds),
            "run_progress": np.array(self.counters.progress),
            "run_episodes": np.array(self.counters.episodes),
            "run_restarts": np.array(self.counters.restarts),
        } | ({"run_env_calls": encode_json(self.env_calls)} if self.env_calls else {})

    @staticmethod
    def from_arrays(arrays: Arrays) -> Checkpoint:
        """Return the checkpoint that `to_arrays` stored."""
        other_prefixes = ("run_", _LOCAL_RUNNER_PREFIX)
        learner = LearnerState.from_arrays(
            {key: array for key, array in arrays.items() if not key.startswith(other_prefixes)}
        )
        counters = ResumeState(
            env_steps=int(arrays["run_env_steps"]),
            updates=learner.weights.version,
            progress=float(arrays["run_progress"]),
            seconds=float(arrays["run_seconds"]),
            episodes=int(arrays.get("run_episodes", 0)),
            restarts=int(arrays.get("run_restarts", 0)),
        )
        local_runner = strip_prefix(_LOCAL_RUNNER_PREFIX, arrays)
        stored_calls = decode_json(arrays["run_env_calls"]) if "run_env_calls" in arrays else []
        env_calls = tuple(map(EnvCall._make, stored_calls))
        return Checkpoint(TrainingState(learner, local_runner), counters, env_calls)


@dataclass(frozen=True)
class BestWeights:
    """The policy that a run saves.

    Attributes:
        weights: Its weights.
        score: Its latest evaluation. It is None if there was none, and in format 1.
        evaluation_key: Identifies the settings that `score` was measured with.
    """

    weights: Weights
    score: Score | None = None
    evaluation_key: str = ""

    def to_arrays(self) -> Arrays:
        """Return the stored form."""
        if not self.score:
            return self.weights.to_arrays()
        return self.weights.to_arrays() | {
            "eval_return": np.array(self.score.mean),
            "score": encode_json(self.score.to_dict() | {"key": self.evaluation_key}),
        }

    @staticmethod
    def from_arrays(arrays: Arrays) -> BestWeights:
        """Return the policy that `to_arrays` stored."""
        weights = Weights.from_arrays(arrays)
        if "score" not in arrays:
            return BestWeights(weights)
        stored_score = decode_json(arrays["score"])
        return BestWeights(weights, Score.from_dict(stored_score), stored_score["key"])


class CheckpointManager:
    """Saves and loads the checkpoints and `best.npz` in `backend`."""

    def __init__(self, backend: StorageBackend, metrics_log: MetricsLog) -> None:
        self._backend = backend
        self._metrics_log = metrics_log

    def save_checkpoint(self, checkpoint: Checkpoint, keep_count: int) -> None:
        """Save `checkpoint`, and remove all but the newest `keep_count` up to it."""
        self._metrics_log.sync_to_disk()  # The log must reach at least as far as a checkpoint.
        self._backend.write_arrays(checkpoint.file_name, checkpoint.to_arrays())
        names = self._backend.list_files(_CHECKPOINT_PATTERN)
        # Later checkpoints are corrupt, or the run would have resumed from them.
        env_steps = checkpoint.counters.env_steps
        valid_names = [name for name in names if int(PurePosixPath(name).stem) <= env_steps]
        for name in set(names) - set(valid_names[-keep_count:]):
            self._backend.remove_file(name)

    def load_latest_checkpoint(self) -> Checkpoint | None:
        """Return the newest checkpoint that is not corrupt, or None if there are no checkpoints.

        Raises:
            UsageError: If every checkpoint is corrupt.
        """
        names = self._backend.list_files(_CHECKPOINT_PATTERN)
        for name in reversed(names):
            if arrays := self._backend.read_arrays(name):
                return Checkpoint.from_arrays(arrays)
        if names:
            raise UsageError(f"every checkpoint in {self._backend.location} is corrupt")
        return None

    def save_best_weights(self, best: BestWeights) -> None:
        """Replace `best.npz`."""
        self._backend.write_arrays(BEST_WEIGHTS_FILE, best.to_arrays())

    def load_best_weights(self) -> BestWeights | None:
        """Return the content of `best.npz`, or None if it is absent or corrupt."""
        arrays = self._backend.read_arrays(BEST_WEIGHTS_FILE)
        return BestWeights.from_arrays(arrays) if arrays else None

    def load_policy_weights(self) -> Weights:
        """Return the best weights or, if none were evaluated, those of the latest checkpoint.

        Raises:
            UsageError: If the run has saved no weights.
        """
        if best := self.load_best_weights():
            return best.weights
        if checkpoint := self.load_latest_checkpoint():
            return checkpoint.state.learner.weights
        raise UsageError(f"{self._backend.location} contains no weights yet")
