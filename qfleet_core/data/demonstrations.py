"""Recorded episodes that a run learns from, in addition to its own."""

from typing import NamedTuple

import numpy as np

from qfleet_core.data.frame_stack import compute_stack_indices
from qfleet_core.utils.serialization import Arrays, add_prefix, strip_prefix


class Demonstrations(NamedTuple):
    """Consecutive episodes, with a row for each observation. An episode's last is not `valid`.

    Attributes:
        frames: The network inputs by name, each [rows, ...].
        history_length: [rows]. The number of earlier observations of the same episode.
        action: [rows, action size], as the network has them.
        reward: [rows], clipped if `env.clip_rewards` is set.
        terminated: [rows]. True where the next state has no value.
        done: [rows]. True for an episode's last step.
        valid: [rows]. True where an action follows the observation.
    """

    frames: Arrays
    history_length: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    valid: np.ndarray

    def get_observations(self, rows: np.ndarray, stack_size: int) -> Arrays:
        """Return the frame stacks [rows, stack_size, ...] by input name."""
        indices = compute_stack_indices(rows, self.history_length[rows], stack_size)
        return {name: frames[indices] for name, frames in self.frames.items()}

    def to_arrays(self) -> Arrays:
        """Return the stored form."""
        fields = self._asdict()
        return add_prefix("frames.", fields.pop("frames")) | fields

    @staticmethod
    def from_arrays(arrays: Arrays) -> Demonstrations:
        """Return the episodes that `to_arrays` stored."""
        fields = [arrays[name] for name in Demonstrations._fields[1:]]
        return Demonstrations(strip_prefix("frames.", arrays), *fields)
