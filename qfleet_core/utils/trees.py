"""Operations on trees: dicts, tuples and named tuples whose leaves are arrays or tensors.

`None` is an empty subtree. These functions run in every update, so they handle only those types.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a tree of the same structure as `tree`, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [map_leaves(function, child) for child in tree])
    return None if tree is None else function(tree)


def list_leaves(tree: Any) -> list[Any]:
    """Return the leaves of `tree`, in the order in which `map_leaves` visits them."""
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def replace_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """Return a tree of the same structure as `tree` that holds `leaves`, in order."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), tree)


def list_matching_leaves(template: Any, tree: Any) -> list[Any]:
    """Return the leaves of `tree` in the order of `template`'s, matching dict entries by key."""
    if isinstance(template, dict):
        pairs: Iterable[Any] = [(child, tree[key]) for key, child in template.items()]
    elif isinstance(template, tuple):
        pairs = zip(template, tree, strict=True)
    else:
        return [] if template is None else [tree]
    leaves = []
    for template_child, child in pairs:
        leaves += list_matching_leaves(template_child, child)
    return leaves


def split_tree(split_leaf: Callable[[Any], Iterable[Any]], tree: Any) -> Iterator[Any]:
    """Yield one tree for each of the chunks into which `split_leaf` splits every leaf."""
    chunks_by_leaf = [split_leaf(leaf) for leaf in list_leaves(tree)]
    for chunks in zip(*chunks_by_leaf, strict=True):
        yield replace_leaves(tree, chunks)


def merge_trees(merge_leaves: Callable[[Any], Any], trees: list[Any]) -> Any:
    """Return one tree whose leaves are `merge_leaves` of the matching leaves of all `trees`."""
    leaves_by_tree = [list_matching_leaves(trees[0], tree) for tree in trees]
    return replace_leaves(trees[0], map(merge_leaves, zip(*leaves_by_tree, strict=True)))
