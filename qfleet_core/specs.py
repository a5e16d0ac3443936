"""An environment's spaces as plain data, so that a saved policy needs no environment.

An observation is a tree of leaves: the arrays inside its `Dict` and `Tuple` spaces. Networks and
replay see it as named inputs: all numbers in `vector`, all categories in `index`, each image in
`image0`, `image1`, ..., and the legal actions in `mask`. A recurrent network also gets its `state`
from before the observation, which is 0 at the start of an episode.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np

from qfleet_core.action_spec import ActionSpec
from qfleet_core.errors import UsageError

# Compressing a smaller frame costs more time than its bytes are worth.
MIN_COMPRESSED_FRAME_BYTES = 1024

# The version of the preprocessing for new runs. Version 1 narrows every number to float32 and clips
# outliers. A stored run keeps its version.
PREPROCESSING_VERSION = 2
# The dtypes whose values float32 cannot tell apart.
WIDE_DTYPES = ("float64", "int32", "uint32", "int64", "uint64")
STATE_INPUT = "state"

ObservationKind = Literal["vector", "index", "image"]


@dataclass(frozen=True)
class ObservationSpec:
    """One leaf of an observation, and how it is preprocessed.

    Attributes:
        path: The `Dict` keys and `Tuple` indices that lead to the leaf.
        kind: `vector` for numbers, `index` for categories, or `image`.
        shape: The shape that the environment returns.
        dtype: The NumPy dtype that the environment returns.
        category_counts: For `index`, the number of categories of each element.
        category_starts: For `index`, the lowest category of each element.
        channels_first: For `image`, whether the environment returns [channels, height, width].
        max_pixel_value: For `image`, the pixel value that the network sees as 1.
        crop: For `image`, the region to keep, as (top, left, height, width).
        grayscale: For `image`, whether to convert RGB to grayscale.
        resize: For `image`, the (height, width) to scale to.
        has_entities: For `vector`, whether it is a `Sequence`. `shape` is then that of the matrix
            from `pad_entities`.
    """

    path: tuple[str | int, ...]
    kind: ObservationKind
    shape: tuple[int, ...]
    dtype: str
    category_counts: tuple[int, ...] = ()
    category_starts: tuple[int, ...] = ()
    channels_first: bool = False
    max_pixel_value: float = 1.0
    crop: tuple[int, int, int, int] | None = None
    grayscale: bool = False
    resize: tuple[int, int] | None = None
    has_entities: bool = False

    @property
    def name(self) -> str:
        """The leaf as a Python expression, such as `observation['image']`."""
        return format_leaf_name(self.path)

    @property
    def raw_frame_shape(self) -> tuple[int, ...]:
        """An image's (height, width, channels) before preprocessing."""
        if len(self.shape) == 2:
            return (*self.shape, 1)
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """An image's (height, width, channels) after preprocessing."""
        *raw_size, channels = self.raw_frame_shape
        cropped_size = self.crop[2:] if self.crop else raw_size
        return (*(self.resize or cropped_size), 1 if self.grayscale else channels)

    @property
    def frame_dtype(self) -> str:
        """An image's dtype after preprocessing: uint8, unless rounding would lose information."""
        is_interpolated = self.grayscale or self.resize
        can_round = self.max_pixel_value == 255 or not is_interpolated
        return "uint8" if self.dtype in ("uint8", "bool") and can_round else "float32"

    def pad_entities(self, entities: Any) -> np.ndarray:
        """Convert a sequence of entities, or a batch of sequences, to matrices of `shape`.

        Each entity's row has its features and then a 1. The remaining rows are 0.

        Raises:
            UsageError: If there are more entities than rows, or one has another size.
        """
        first = entities[0] if len(entities) else None
        if isinstance(first, list | tuple | np.ndarray) and (not len(first) or np.ndim(first[0])):
            return np.stack([self.pad_entities(sequence) for sequence in entities])
        max_count, column_count = self.shape
        if len(entities) > max_count:
            raise UsageError(
                f"{self.name} has {len(entities)} entities, and env.max_entities is {max_count}"
            )
        matrix = np.zeros(self.shape, self.dtype)
        if len(entities):
            if np.shape(entities)[1:] != (column_count - 1,):
                raise UsageError(f"each entity of {self.name} must have {column_count - 1} numbers")
            matrix[: len(entities), :-1] = entities
            matrix[: len(entities), -1] = 1
        return matrix

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "path": self.path,
            "kind": self.kind,
            "shape": self.shape,
            "dtype": self.dtype,
            "sizes": self.category_counts,
            "starts": self.category_starts,
            "channels_first": self.channels_first,
            "peak": self.max_pixel_value,
            "crop": self.crop,
            "grey": self.grayscale,
            "resize": self.resize,
        } | ({"entities": True} if self.has_entities else {})

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> ObservationSpec:
        """Return the spec that `to_dict` stored."""
        return ObservationSpec(
            path=tuple(stored["path"]),
            kind=stored["kind"],
            shape=tuple(stored["shape"]),
            dtype=stored["dtype"],
            category_counts=tuple(stored["sizes"]),
            category_starts=tuple(stored["starts"]),
            channels_first=stored["channels_first"],
            max_pixel_value=stored["peak"],
            crop=stored["crop"] and tuple(stored["crop"]),
            grayscale=stored["grey"],
            resize=stored["resize"] and tuple(stored["resize"]),
            has_entities=stored.get("entities", False),
        )


def _remove_padding(matrices: np.ndarray) -> Any:
    if matrices.ndim > 2:
        return [_remove_padding(matrix) for matrix in matrices]
    return matrices[matrices[:, -1] != 0, :-1]


def format_leaf_name(path: tuple[str | int, ...]) -> str:
    """Return the Python expression for the observation leaf at `path`."""
    return "observation" + "".join(f"[{key!r}]" for key in path)


class TensorSpec(NamedTuple):
    """The shape and dtype of one frame of a network input."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        """The size of one frame."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class EnvironmentSpec:
    """Everything that a network needs to know about an environment.

    Attributes:
        observations: The leaves of an observation, in a fixed order.
        action: The action space.
        has_action_mask: Whether the environment reports which actions are legal.
        stack_size: The number of consecutive observations that the network sees.
        mask_leaf_index: If the action mask is a leaf of the observation, its index.
        version: The version of the preprocessing.
        state_size: The size of a recurrent network's state, or 0 if it is not recurrent.
    """

    observations: tuple[ObservationSpec, ...]
    action: ActionSpec
    has_action_mask: bool = False
    stack_size: int = 1
    mask_leaf_index: int | None = None
    version: int = PREPROCESSING_VERSION
    state_size: int = 0

    @property
    def has_separate_mask(self) -> bool:
        """Whether there is an action mask that is not part of the observation."""
        return self.has_action_mask and self.mask_leaf_index is None

    def has_same_spaces(self, other: EnvironmentSpec) -> bool:
        """Return whether `other` describes the same environment, however it is preprocessed."""

        def get_spaces(spec: EnvironmentSpec) -> tuple:
            leaves = [
                (leaf.path, leaf.shape, leaf.dtype, leaf.category_counts, leaf.category_starts)
                for leaf in spec.observations
            ]
            action = replace(spec.action, is_joint=False)
            return leaves, action, spec.has_separate_mask, spec.stack_size

        return get_spaces(self) == get_spaces(other)

    def flatten_observation(self, observation: Any) -> list[Any]:
        """Return the leaves of one observation or of a batch, in the order of `observations`."""
        leaves = []
        for leaf in self.observations:
            values = reduce(getitem, leaf.path, observation)
            leaves.append(leaf.pad_entities(values) if leaf.has_entities else values)
        return leaves

    def unflatten_observation(self, leaves: list[Any]) -> Any:
        """Return an observation whose `flatten_observation` is `leaves`."""
        root: dict[Any, Any] = {}
        for leaf, values in zip(self.observations, leaves, strict=True):
            *parent_keys, last_key = ("observation", *leaf.path)
            node = root
            for key in parent_keys:
                node = node.setdefault(key, {})
            node[last_key] = _remove_padding(values) if leaf.has_entities else values
        return root["observation"]

    def select_observations(self, kind: ObservationKind) -> list[ObservationSpec]:
        """Return the leaves of one `kind`."""
        return [leaf for leaf in self.observations if leaf.kind == kind]

    def get_leaf_columns(self, leaf: ObservationSpec) -> slice:
        """Return the elements of the `vector` or `index` input that come from `leaf`."""
        leaves = self.select_observations(leaf.kind)
        start = sum(math.prod(other.shape) for other in leaves[: leaves.index(leaf)])
        return slice(start, start + math.prod(leaf.shape))

    @cached_property
    def category_counts(self) -> tuple[int, ...]:
        """The number of categories of each element of the `index` input."""
        leaves = self.select_observations("index")
        return tuple(count for leaf in leaves for count in leaf.category_counts)

    @cached_property
    def images(self) -> dict[str, ObservationSpec]:
        """The image leaves, by input name."""
        leaves = self.select_observations("image")
        return {f"image{index}": leaf for index, leaf in enumerate(leaves)}

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        """One frame of each network input, by name."""
        inputs = {}
        vector_leaves = self.select_observations("vector")
        if vector_size := sum(math.prod(leaf.shape) for leaf in vector_leaves):
            # Wide values are narrowed only after the network has standardized them.
            is_wide = self.version > 1 and any(leaf.dtype in WIDE_DTYPES for leaf in vector_leaves)
            dtype = np.dtype(np.float64 if is_wide else np.float32)
            inputs["vector"] = TensorSpec((vector_size,), dtype)
        if self.category_counts:
            inputs["index"] = TensorSpec((len(self.category_counts),), np.dtype(np.int64))
        for name, leaf in self.images.items():
            inputs[name] = TensorSpec(leaf.frame_shape, np.dtype(leaf.frame_dtype))
        if self.has_action_mask:
            mask_shape = (len(self.action.head_sizes), max(self.action.head_sizes))
            inputs["mask"] = TensorSpec(mask_shape, np.dtype(bool))
        if self.state_size:
            inputs[STATE_INPUT] = TensorSpec((self.state_size,), np.dtype(np.float32))
        return inputs

    @cached_property
    def compressed_inputs(self) -> list[str]:
        """The names of the images that are large enough for replay to compress."""
        return [
            name for name in self.images if self.inputs[name].nbytes >= MIN_COMPRESSED_FRAME_BYTES
        ]

    @property
    def frame_bytes(self) -> int:
        """The uncompressed size of one frame of all inputs."""
        return sum(tensor_spec.nbytes for tensor_spec in self.inputs.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which is the `spaces` entry of `run.json`."""
        return {
            "leaves": [leaf.to_dict() for leaf in self.observations],
            "actions": self.action.to_dict(),
            "masked": self.has_action_mask,
            "stack": self.stack_size,
            "mask_leaf": self.mask_leaf_index,
            "preprocessing": self.version,
        } | ({"state": self.state_size} if self.state_size else {})

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> EnvironmentSpec:
        """Return the spec that `to_dict` stored."""
        return EnvironmentSpec(
            observations=tuple(ObservationSpec.from_dict(leaf) for leaf in stored["leaves"]),
            action=ActionSpec.from_dict(stored["actions"]),
            has_action_mask=stored["masked"],
            stack_size=stored["stack"],
            mask_leaf_index=stored.get("mask_leaf"),
            version=stored.get("preprocessing", 1),
            state_size=stored.get("state", 0),
        )
