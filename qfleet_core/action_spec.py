"""An environment's action space as plain data."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np

ActionKind = Literal["discrete", "continuous", "hybrid"]


class ActionPart(NamedTuple):
    """A leaf of a `Dict` or `Tuple` action: the keys and indices of its `path`, and its `spec`."""

    path: tuple[str | int, ...]
    spec: ActionSpec


@dataclass(frozen=True)
class ActionSpec:
    """An action space.

    Inside qfleet an action is a vector of length `size`. A discrete one holds a zero-based choice
    for each of the network's heads; a continuous one holds numbers in [-1, 1]. A hybrid one
    holds choices, as floats, followed by such numbers.

    A `Dict` or `Tuple` space is described as a vector of the elements of all its `parts`, so
    `shape` and `dtype` are those of that vector.

    Attributes:
        kind: `discrete`, `continuous`, or `hybrid` if it has parts of both kinds.
        shape: The shape that the environment takes.
        dtype: The NumPy dtype that the environment takes.
        low: The lowest value of each element, flattened.
        high: The highest value of each element, flattened. It is inclusive.
        is_joint: Whether the network has one head, with a choice for each combination of the
            elements' choices. Otherwise it has a head for each element.
        parts: The leaves of a `Dict` or `Tuple` space, with the discrete ones first.
    """

    kind: ActionKind
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    is_joint: bool = False
    parts: tuple[ActionPart, ...] = ()

    @staticmethod
    def from_parts(parts: list[ActionPart]) -> ActionSpec:
        """Return the spec of a `Dict` or `Tuple` space with the leaves `parts`."""
        parts = sorted(parts, key=lambda part: part.spec.kind != "discrete")
        kinds = {part.spec.kind for part in parts}
        kind = kinds.pop() if len(kinds) == 1 else "hybrid"
        low = tuple(bound for part in parts for bound in part.spec.low)
        high = tuple(bound for part in parts for bound in part.spec.high)
        dtype = "int64" if kind == "discrete" else "float64"
        return ActionSpec(kind, (len(low),), dtype, low, high, parts=tuple(parts))

    @property
    def size(self) -> int:
        """The length of the network's action: its heads if discrete, dimensions if continuous."""
        return 1 if self.is_joint else len(self.low)

    @cached_property
    def choice_counts(self) -> tuple[int, ...]:
        """The number of choices of each discrete element."""
        if self.parts:
            return tuple(count for part in self.parts for count in part.spec.choice_counts)
        if self.kind == "continuous":
            return ()
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @property
    def continuous_size(self) -> int:
        """The number of continuous elements, which follow the discrete ones."""
        return len(self.low) - len(self.choice_counts)

    @property
    def max_entropy(self) -> float:
        """The entropy of uniformly random choices."""
        return sum(map(math.log, self.choice_counts))

    @property
    def head_sizes(self) -> tuple[int, ...]:
        """The number of choices of each of the network's heads."""
        return (math.prod(self.choice_counts),) if self.is_joint else self.choice_counts

    def split_parts(self, actions: Any) -> list[Any]:
        """Split an array or tensor [..., elements] into `parts`, each [..., *its shape]."""
        stops = list(accumulate(len(part.spec.low) for part in self.parts))
        return [
            actions[..., stop - len(spec.low) : stop].reshape((*actions.shape[:-1], *spec.shape))
            for (_, spec), stop in zip(self.parts, stops, strict=True)
        ]

    def unflatten_action(self, actions: np.ndarray) -> Any:
        """Return one action or a batch as the environment takes it: nested, if it has `parts`."""
        if not self.parts:
            return actions
        root: dict[Any, Any] = {}
        for (path, spec), values in zip(self.parts, self.split_parts(actions), strict=True):
            parent = reduce(lambda node, key: node.setdefault(key, {}), path[:-1], root)
            parent[path[-1]] = values.astype(spec.dtype)[()]
        return _convert_to_tuples(root)

    def flatten_action(self, actions: Any) -> np.ndarray:
        """Return the array whose `unflatten_action` is `actions`."""
        if not self.parts:
            return np.array(actions)
        columns = []
        for path, spec in self.parts:
            values = np.asarray(reduce(getitem, path, actions))
            batch_shape = values.shape[: values.ndim - len(spec.shape)]
            columns.append(values.reshape(*batch_shape, len(spec.low)))
        return np.concatenate(columns, axis=-1)

    def list_joint_actions(self) -> np.ndarray:
        """Return every combination of zero-based choices, as [combinations, elements]."""
        return np.indices(self.choice_counts).reshape(len(self.low), -1).T.copy()

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """Return an action mask as booleans of shape [..., sum(choice_counts)].

        Args:
            mask: One flag for each choice, element after element; a tuple with each element's
                flags; or a matrix [..., elements, choices], whose short rows are padded. For a
                `Dict` action, it may be a dict with the mask of each discrete part.

        Raises:
            ValueError: If the number of flags is not the number of choices.
        """
        if isinstance(mask, dict):
            masks = [
                spec.flatten_mask(reduce(getitem, path, mask))
                for path, spec in self.parts
                if spec.choice_counts
            ]
            return np.concatenate(masks, axis=-1)
        counts = self.choice_counts
        has_rows = isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0])
        if has_rows and tuple(np.shape(row)[-1] for row in mask) == counts:
            is_batch = isinstance(mask, list) and len(counts) == 1
            mask = mask if is_batch else np.concatenate(mask, axis=-1)
        flags = np.array(mask, bool)
        if len(counts) > 1 and flags.shape[-2:] == (len(counts), max(counts)):
            flags = flags[..., np.arange(max(counts)) < np.array(counts)[:, None]]
        expected_shape = (sum(self.choice_counts),)
        if flags.shape[-1:] != expected_shape:
            raise ValueError(f"the action mask has shape {flags.shape}, not {expected_shape}")
        return flags

    def has_legal_action(self, masks: np.ndarray) -> np.ndarray:
        """Return, for flat `masks` [batch, choices], whether each leaves every element a choice."""
        head_starts = np.cumsum((0, *self.choice_counts[:-1]))
        return np.asarray(np.logical_or.reduceat(masks, head_starts, axis=1).all(axis=1))

    def sample_actions(
        self, count: int, rng: np.random.Generator, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `count` uniformly random legal actions, as the environment takes them.

        Args:
            count: The batch size.
            rng: The source of randomness.
            masks: Flat masks of shape [count, choices]. None allows every action.
        """
        columns: list[np.ndarray] = []
        if head_count := len(self.choice_counts):
            scores = rng.random((count, sum(self.choice_counts)))
            if masks is not None:
                scores += masks
            heads = np.split(scores, np.cumsum(self.choice_counts)[:-1], axis=1)
            choices = np.stack([head.argmax(axis=1) for head in heads], axis=1)
            columns.append(choices + self.low[:head_count])
        if self.continuous_size:
            bounds = (self.low[head_count:], self.high[head_count:])
            columns.append(rng.uniform(*bounds, (count, self.continuous_size)))
        actions = np.concatenate(columns, axis=1)
        return actions.astype(self.dtype).reshape(count, *self.shape)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        if self.parts:
            parts = [{"path": path} | spec.to_dict() for path, spec in self.parts]
            return {"parts": parts, "joint": self.is_joint}
        return {
            "kind": self.kind,
            "shape": self.shape,
            "dtype": self.dtype,
            "low": self.low,
            "high": self.high,
            "joint": self.is_joint,
        }

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> ActionSpec:
        """Return the spec that `to_dict` stored."""
        if "parts" in stored:
            parts = [ActionPart(tuple(p["path"]), ActionSpec.from_dict(p)) for p in stored["parts"]]
            return replace(ActionSpec.from_parts(parts), is_joint=stored["joint"])
        return ActionSpec(
            kind=stored["kind"],
            shape=tuple(stored["shape"]),
            dtype=stored["dtype"],
            low=tuple(stored["low"]),
            high=tuple(stored["high"]),
            is_joint=stored.get("joint", False),
        )


def _convert_to_tuples(node: Any) -> Any:
    """Replace each nested dict whose keys are indices by a tuple."""
    if not isinstance(node, dict):
        return node
    children = {key: _convert_to_tuples(child) for key, child in node.items()}
    is_tuple = isinstance(next(iter(children)), int)
    return tuple(children[index] for index in sorted(children)) if is_tuple else children
