import numpy as np
import pytest

from qfleet_core.data.frame_stack import compute_stack_indices


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_stack_indices_early_in_episode_repeat_its_first_frame(dtype):
    history_lengths = np.array([0, 1, 2, 3], dtype)
    indices = compute_stack_indices(np.array([10, 11, 12, 13]), history_lengths, 3)
    assert indices.tolist() == [[10, 10, 10], [10, 10, 11], [10, 11, 12], [11, 12, 13]]


def test_stack_indices_with_stack_size_one_are_the_newest_indices():
    assert compute_stack_indices(np.array([4, 7]), np.array([0, 5]), 1).tolist() == [[4], [7]]


def test_stack_indices_with_one_index_per_time_step_broadcast_over_environments():
    indices = compute_stack_indices(np.array([[1], [2]]), np.array([[0, 1], [1, 0]]), 2)
    assert indices.tolist() == [[[1, 1], [0, 1]], [[1, 2], [2, 2]]]


def test_stack_indices_at_start_of_ring_are_negative_for_unsigned_history():
    indices = compute_stack_indices(np.array([0]), np.array([2], np.uint8), 3)
    assert indices.tolist() == [[-2, -1, 0]]
