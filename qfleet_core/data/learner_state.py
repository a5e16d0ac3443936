"""A learner's complete state, as checkpoints store it and as Ray hands it to a replacement."""

from dataclasses import dataclass, field

import numpy as np

from qfleet_core.data.weights import Weights, manifest_to_json, read_manifest
from qfleet_core.utils.running_statistics import RunningStatistics
from qfleet_core.utils.serialization import Arrays, add_prefix, encode_json, strip_prefix

_STATISTICS_PREFIX = "moments_"
_OWN_KEYS = ("updates", "weights", "manifest", "random", "gpu_random")


@dataclass(frozen=True)
class LearnerState:
    """Everything that a learner needs to continue.

    Attributes:
        weights: The online network. Its version is the update count.
        updater_arrays: The updater's other tensors by stored key: the target network and the
            optimizers' state. A tensor that is missing keeps its initial value.
        observation_statistics: The statistics of all vector observations so far.
        cpu_rng_state: The state of the updater's generator.
        cuda_rng_state: The state of torch's CUDA generator, if custom code may draw from it.
    """

    weights: Weights
    updater_arrays: Arrays = field(default_factory=dict)
    observation_statistics: RunningStatistics | None = None
    cpu_rng_state: np.ndarray | None = None
    cuda_rng_state: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        """The size of the weights and of the updater's tensors."""
        arrays = [self.weights.values, *self.updater_arrays.values()]
        return sum(array.nbytes for array in arrays)

    def to_arrays(self) -> Arrays:
        """Return the stored form."""
        arrays = self.updater_arrays | {
            "updates": np.array(self.weights.version),
            "weights": self.weights.values,
            "manifest": encode_json(manifest_to_json(self.weights.manifest)),
        }
        if self.cpu_rng_state is not None:
            arrays["random"] = self.cpu_rng_state
        if self.cuda_rng_state is not None:
            arrays["gpu_random"] = self.cuda_rng_state
        if self.observation_statistics:
            arrays |= add_prefix(_STATISTICS_PREFIX, self.observation_statistics.to_arrays())
        return arrays

    @staticmethod
    def from_arrays(arrays: Arrays) -> LearnerState:
        """Return the state that `to_arrays` stored."""
        statistics = RunningStatistics.from_arrays(strip_prefix(_STATISTICS_PREFIX, arrays))
        return LearnerState(
            weights=Weights(int(arrays["updates"]), arrays["weights"], read_manifest(arrays)),
            updater_arrays={
                key: array
                for key, array in arrays.items()
                if key not in _OWN_KEYS and not key.startswith(_STATISTICS_PREFIX)
            },
            observation_statistics=statistics,
            cpu_rng_state=arrays.get("random"),
            cuda_rng_state=arrays.get("gpu_random"),
        )
