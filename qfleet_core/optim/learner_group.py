"""The collective operations between data-parallel learners."""

import numpy as np
from torch import Tensor


class LearnerGroup:
    """A group of one learner. `DistributedLearnerGroup` extends it to several.

    Attributes:
        rank: This learner's index.
        world_size: The number of learners.
    """

    rank = 0
    world_size = 1

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` in place by its mean over all learners, and return it."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every learner's `tensor`, concatenated along the first axis in rank order."""
        return tensor

    def all_gather_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Return every learner's float64 vector `numbers` as rows, without waiting for a GPU."""
        return numbers[None]

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every learner's picklable `value`, in rank order."""
        return [value]
