"""A sum tree, for sampling in proportion to priority in O(log n).

The nodes are in one array, level after level from the root. `level_starts` holds the index of each
level's first node; the last level is the leaves.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

BRANCHING_FACTOR = 8  # A node's children fill one cache line.
CACHE_LINE_BYTES = 64


def _compile_kernel(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # There is no writable directory for the cache.
        return numba.njit(nogil=True)(function)


@numba.njit(inline="always")
def _sum_children(nodes: np.ndarray, level_starts: np.ndarray, level: int, parent: int) -> None:
    # Recomputed rather than adjusted by a difference, so that rounding error cannot accumulate.
    # Unsigned indices spare Numba its check for negative ones.
    first_child = np.uint64(level_starts[level] + parent * BRANCHING_FACTOR)
    total = 0.0
    for child in range(BRANCHING_FACTOR):
        total += nodes[first_child + np.uint64(child)]
    nodes[level_starts[level - 1] + parent] = total


@_compile_kernel
def _set_leaves(
    nodes: np.ndarray, level_starts: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> None:
    for i in range(len(indices)):
        nodes[level_starts[-1] + indices[i]] = values[i]
    parents = indices.copy()
    count = len(indices)
    for level in range(len(level_starts) - 1, 0, -1):
        # Consecutive entries with the same parent are merged, so that it is summed once.
        unique_count = 0
        previous_parent = -1
        for i in range(count):
            parent = parents[i] // BRANCHING_FACTOR
            parents[unique_count] = parent
            unique_count += parent != previous_parent
            previous_parent = parent
        count = unique_count
        for i in range(count):
            _sum_children(nodes, level_starts, level, parents[i])


@_compile_kernel
def _set_leaf_range(
    nodes: np.ndarray, level_starts: np.ndarray, start: int, values: np.ndarray
) -> int:
    leaves = nodes[level_starts[-1] + start :][: len(values)]
    nonzero_change = 0
    for i in range(len(values)):
        nonzero_change += (values[i] > 0) - (leaves[i] > 0)
        leaves[i] = values[i]
    first = start
    last = start + len(values) - 1
    for level in range(len(level_starts) - 1, 0, -1):
        first //= BRANCHING_FACTOR
        last //= BRANCHING_FACTOR
        for parent in range(first, last + 1):
            _sum_children(nodes, level_starts, level, parent)
    return nonzero_change


@_compile_kernel
def _find_leaves(
    nodes: np.ndarray, level_starts: np.ndarray, prefix_sums: np.ndarray, indices: np.ndarray
) -> None:
    # All queries descend one level at a time, so that their cache misses overlap.
    for level in range(1, len(level_starts)):
        for i in range(len(prefix_sums)):
            first_child = np.uint64(level_starts[level] + indices[i] * BRANCHING_FACTOR)
            target = prefix_sums[i]
            chosen_child = 0
            sum_before_chosen = 0.0
            running_sum = 0.0
            for child in range(BRANCHING_FACTOR):
                value = nodes[first_child + np.uint64(child)]
                is_reached = (value > 0) & (running_sum <= target)
                chosen_child = child if is_reached else chosen_child
                sum_before_chosen = running_sum if is_reached else sum_before_chosen
                running_sum += value
            indices[i] = indices[i] * BRANCHING_FACTOR + chosen_child
            prefix_sums[i] = target - sum_before_chosen


class SumTree:
    """`capacity` non-negative leaves, initially 0, and their partial sums.

    Attributes:
        leaves: A view of the leaves. Change them only through the methods.
    """

    def __init__(self, capacity: int) -> None:
        level_sizes = [_round_up_to_full_node(capacity)]
        while level_sizes[0] > BRANCHING_FACTOR:
            level_sizes.insert(0, _round_up_to_full_node(level_sizes[0] // BRANCHING_FACTOR))
        self._level_starts = np.cumsum([0, BRANCHING_FACTOR, *level_sizes[:-1]])
        unaligned = np.zeros(2 * BRANCHING_FACTOR + sum(level_sizes))
        self._nodes = unaligned[-unaligned.ctypes.data % CACHE_LINE_BYTES // unaligned.itemsize :]
        self.leaves = self._nodes[self._level_starts[-1] :][:capacity]
        self.find_leaves(np.zeros(0))  # Start Numba now, while the other processes start too.

    @property
    def total(self) -> float:
        """The sum of all leaves."""
        return float(self._nodes[0])

    @property
    def nbytes(self) -> int:
        """The tree's memory use."""
        return self._nodes.nbytes

    def set_leaves(self, indices: np.ndarray, values: np.ndarray) -> None:
        """Set the leaves at `indices`. If an index repeats, its last value is kept."""
        _set_leaves(self._nodes, self._level_starts, indices, values.astype(np.float64, copy=False))

    def replace_range(
        self, start: int, count: int, offsets: np.ndarray, values: np.ndarray | float
    ) -> int:
        """Overwrite `count` leaves from `start`, wrapping around: `values` at `offsets`, else 0.

        Returns:
            The change in the number of nonzero leaves.
        """
        dense_values = np.zeros(count)
        dense_values[offsets] = values
        start %= len(self.leaves)
        count_before_wrap = len(self.leaves) - start
        nodes = self._nodes
        change = _set_leaf_range(nodes, self._level_starts, start, dense_values[:count_before_wrap])
        if count > count_before_wrap:
            change += _set_leaf_range(
                nodes, self._level_starts, 0, dense_values[count_before_wrap:]
            )
        return change

    def find_leaves(self, prefix_sums: np.ndarray) -> np.ndarray:
        """Return the index of the leaf in which the cumulative sum reaches each of `prefix_sums`.

        A leaf of 0 is never returned, even for a value beyond `total`.
        """
        indices = np.zeros(len(prefix_sums), np.int64)
        _find_leaves(self._nodes, self._level_starts, prefix_sums.astype(np.float64), indices)
        return indices


def _round_up_to_full_node(count: int) -> int:
    return math.ceil(count / BRANCHING_FACTOR) * BRANCHING_FACTOR
