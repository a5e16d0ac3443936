"""Frame stacking: which frames make up the observation that a network sees."""

import numpy as np


def compute_stack_indices(
    newest_indices: np.ndarray, history_lengths: np.ndarray, stack_size: int
) -> np.ndarray:
    """Return the indices of the frames of each stack, oldest first.

    A stack never reaches into the previous episode: early in an episode, its first frame repeats.

    Args:
        newest_indices: The index of each stack's newest frame, in a sequence of frames.
        history_lengths: The number of earlier frames of the same episode. It broadcasts with
            `newest_indices` to a shape [...].
        stack_size: The number of frames in a stack.

    Returns:
        Indices of shape [..., stack_size].
    """
    offsets = np.minimum(np.arange(stack_size - 1, -1, -1), history_lengths[..., None])
    return newest_indices[..., None] - offsets
