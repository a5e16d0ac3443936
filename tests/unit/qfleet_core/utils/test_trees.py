from typing import NamedTuple

import numpy as np
import pytest

from qfleet_core.utils.trees import (
    list_leaves,
    list_matching_leaves,
    map_leaves,
    merge_trees,
    replace_leaves,
    split_tree,
)


class Pair(NamedTuple):
    first: object
    second: object


TREE = Pair({"b": 1, "a": (2, None)}, 3)


def test_map_leaves_on_nested_tree_keeps_types_and_skips_none():
    result = map_leaves(lambda leaf: 10 * leaf, TREE)
    assert result == Pair({"b": 10, "a": (20, None)}, 30)
    assert type(result) is Pair
    assert type(result.first["a"]) is tuple


def test_map_leaves_with_identity_returns_new_containers():
    map_leaves(lambda leaf: leaf, TREE).first["c"] = 4
    assert list(TREE.first) == ["b", "a"]


@pytest.mark.parametrize(
    ("tree", "expected"), [(TREE, [1, 2, 3]), (None, []), ({}, []), (0, [0]), ([1, 2], [[1, 2]])]
)
def test_list_leaves_returns_leaves_in_insertion_order(tree, expected):
    assert list_leaves(tree) == expected


def test_replace_leaves_with_new_leaves_inverts_list_leaves():
    assert replace_leaves(TREE, "xyz") == Pair({"b": "x", "a": ("y", None)}, "z")


def test_list_matching_leaves_with_reordered_keys_follows_the_template():
    assert list_matching_leaves(TREE, Pair({"a": (5, None), "b": 4}, 6)) == [4, 5, 6]


def test_list_matching_leaves_with_other_structure_raises():
    with pytest.raises(KeyError, match="'b'"):
        list_matching_leaves({"b": 1}, {"a": 1})
    with pytest.raises(ValueError, match="longer"):
        list_matching_leaves((1, 2), (1, 2, 3))


def test_split_tree_yields_one_tree_for_each_chunk():
    tree = Pair({"a": "ab", "b": None}, "cd")
    assert list(split_tree(list, tree)) == [
        Pair({"a": "a", "b": None}, "c"),
        Pair({"a": "b", "b": None}, "d"),
    ]


def test_split_tree_with_unequal_chunk_counts_raises():
    with pytest.raises(ValueError, match="shorter"):
        list(split_tree(list, ("ab", "c")))


def test_merge_trees_with_reordered_keys_merges_leaves_by_key():
    trees = [Pair({"a": [1], "b": [2]}, None), Pair({"b": [4], "a": [3]}, None)]
    merged = merge_trees(np.concatenate, trees)
    assert map_leaves(np.ndarray.tolist, merged) == Pair({"a": [1, 3], "b": [2, 4]}, None)
