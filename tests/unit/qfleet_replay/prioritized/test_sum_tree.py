import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qfleet_replay.prioritized.sum_tree import SumTree


def test_sum_tree_after_huge_leaf_has_an_exact_total_and_finds_only_nonzero_leaves():
    tree = SumTree(5)
    tree.set_leaves(np.arange(4), np.ones(4))
    tree.set_leaves(np.array([1]), np.array([1e17]))
    tree.set_leaves(np.array([1]), np.array([1.0]))
    assert tree.total == 4
    assert tree.find_leaves(np.array([0, 3.5, 4, 5])).tolist() == [0, 3, 3, 3]


@given(capacity=st.sampled_from([1, 7, 8, 9, 64, 65, 513, 5000]), data=st.data())
def test_sum_tree_after_any_updates_matches_a_cumulative_sum(capacity, data):
    tree = SumTree(capacity)
    leaves = np.zeros(capacity)
    assignment = st.tuples(st.integers(0, capacity - 1), st.integers(0, 9))
    update = st.lists(assignment, min_size=1, max_size=30)
    for assignments in data.draw(st.lists(update, min_size=1)):
        indices, values = zip(*assignments, strict=True)
        tree.set_leaves(np.array(indices), np.array(values))
        for index, value in assignments:
            leaves[index] = value
        assert tree.total == leaves.sum()
        prefix_sums = np.arange(0, leaves.sum(), 0.5)
        expected = np.searchsorted(leaves.cumsum(), prefix_sums, side="right")
        assert (tree.find_leaves(prefix_sums) == expected).all()
