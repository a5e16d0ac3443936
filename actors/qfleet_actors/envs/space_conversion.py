"""Converts Gymnasium spaces to an `EnvironmentSpec`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from qfleet_core.action_spec import ActionPart, ActionSpec
from qfleet_core.errors import UsageError
from qfleet_core.settings import DEFAULT_MAX_ENTITIES, EnvSettings
from qfleet_core.specs import EnvironmentSpec, ObservationSpec, format_leaf_name

MIN_IMAGE_SIZE = 5
MAX_ACTION_CHOICES = 100_000
MAX_OBSERVATION_CATEGORIES = 10_000_000
# A larger bound, such as the maximum of float32, stands for infinity.
MAX_ACTION_BOUND = 1e12
MASK_KEYS = ("action_mask", "action_masks")

type LeafPath = tuple[str | int, ...]


def convert_spaces(
    settings: EnvSettings, observation_space: spaces.Space, action_space: spaces.Space
) -> EnvironmentSpec:
    """Return the spec of an environment, with the preprocessing that `settings` ask for.

    Raises:
        UsageError: If a space is unsupported or too large, or an image setting has no effect.
    """
    leaves = tuple(
        _apply_image_settings(leaf, settings)
        for leaf in convert_observation_space(
            observation_space, settings.has_image_options, max_entities=settings.max_entities
        )
    )
    if not leaves:
        raise UsageError(f"the observation space, {observation_space}, is empty")
    if not any(leaf.kind == "image" for leaf in leaves) and (settings.crop or settings.resize):
        key = "env.crop" if settings.crop else "env.resize"
        raise UsageError(f"{key} would be ignored: no part of the observation is an image")
    if settings.grey and not any(leaf.grayscale for leaf in leaves):
        raise UsageError("env.grey would be ignored: no part of the observation is an RGB image")
    spec = EnvironmentSpec(leaves, convert_action_space(action_space), stack_size=settings.stack)
    if sum(spec.category_counts) > MAX_OBSERVATION_CATEGORIES:
        raise UsageError(
            f"the observation space has more than {MAX_OBSERVATION_CATEGORIES:,} categories"
        )
    return spec


def _apply_image_settings(leaf: ObservationSpec, settings: EnvSettings) -> ObservationSpec:
    if leaf.kind != "image":
        return leaf
    height, width, channels = leaf.frame_shape
    if settings.crop:
        top, left, crop_height, crop_width = settings.crop
        is_inside = top + crop_height <= height and left + crop_width <= width
        if not is_inside or min(crop_height, crop_width) < MIN_IMAGE_SIZE:
            raise UsageError(
                f"env.crop must lie inside {leaf.name}, which is {height}×{width}, and be at "
                f"least {MIN_IMAGE_SIZE} pixels high and wide"
            )
    grayscale = settings.grey and channels == 3
    return replace(leaf, crop=settings.crop, grayscale=grayscale, resize=settings.resize)


def convert_observation_space(
    space: spaces.Space,
    prefers_images: bool = False,
    path: LeafPath = (),
    max_entities: int = DEFAULT_MAX_ENTITIES,
) -> Iterator[ObservationSpec]:
    """Yield the leaves of `space`, with `Dict` keys in sorted order.

    Args:
        space: The space.
        prefers_images: Treat an array as an image even if its elements have different bounds.
        path: The keys that lead to `space`.
        max_entities: The length to which a `Sequence` is padded.
    """
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from convert_observation_space(
                space[key], prefers_images, (*path, key), max_entities
            )
    elif isinstance(space, spaces.Tuple):
        for index, subspace in enumerate(space.spaces):
            yield from convert_observation_space(
                subspace, prefers_images, (*path, index), max_entities
            )
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, starts = _get_category_ranges(space)
        yield ObservationSpec(path, "index", space.shape or (), str(space.dtype), counts, starts)
    elif isinstance(space, spaces.Box) and (image := _detect_image(space, path, prefers_images)):
        yield image
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield ObservationSpec(path, "vector", space.shape, str(space.dtype))
    elif isinstance(space, spaces.Sequence) and _is_vector_box(space.feature_space):
        entity: Any = space.feature_space
        shape = (max_entities, entity.shape[0] + 1)
        yield ObservationSpec(path, "vector", shape, str(entity.dtype), has_entities=True)
    else:
        raise UsageError(
            f"{format_leaf_name(path)} is {space}, which qfleet does not support. "
            "It takes Box, Discrete, MultiDiscrete, MultiBinary, a Sequence of a Box with one "
            "axis, and Dict or Tuple of these."
        )


def _is_vector_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1


def _get_category_ranges(
    space: spaces.Discrete | spaces.MultiDiscrete,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the number of categories and the lowest category of each element."""
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(counts).tolist()), tuple(np.ravel(space.start).tolist())


def _detect_image(
    space: spaces.Box, path: LeafPath, prefers_images: bool
) -> ObservationSpec | None:
    """Return `space` as an image if its shape and bounds are those of one, otherwise None."""
    shape = space.shape
    max_value = float(space.high.max(initial=0))
    has_pixel_range = space.low.min(initial=0) == 0 and 0 < max_value <= 255
    has_image_shape = len(shape) == 3 or (len(shape) == 2 and space.dtype in (np.uint8, np.bool_))
    # Floats with different bounds are a table of features, each of which needs its own scale.
    is_table = np.issubdtype(space.dtype, np.floating) and (space.high != max_value).any()
    is_mask = bool(path) and path[-1] in MASK_KEYS
    if not (has_pixel_range and has_image_shape) or (is_table and not prefers_images) or is_mask:
        return None
    # Two equal axes are the height and width. Otherwise the shorter outer axis is the channels.
    channels_first = (
        len(shape) == 3 and shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
    )
    leaf = ObservationSpec(
        path,
        "image",
        shape,
        str(space.dtype),
        channels_first=channels_first,
        max_pixel_value=max_value,
    )
    return leaf if min(leaf.frame_shape[:2]) >= MIN_IMAGE_SIZE else None


def convert_action_space(space: spaces.Space) -> ActionSpec:
    """Return the spec of `space`. An integer `Box` is discrete, with one head per element."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _convert_composite_actions(space)
    shape = space.shape or ()
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box):
        low = space.low.ravel().tolist()
        high = space.high.ravel().tolist()
        if np.issubdtype(dtype, np.floating):
            max_bound = min(MAX_ACTION_BOUND, float(np.finfo(dtype).max))
            if not max(map(abs, low + high), default=0) < max_bound:
                raise UsageError(
                    f"the action space {space} needs finite bounds, below {max_bound:g}, because "
                    "actions are scaled to them. Declare the range of useful actions."
                )
            return ActionSpec("continuous", shape, dtype, tuple(low), tuple(high))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, starts = _get_category_ranges(space)
        low = list(starts)
        high = (np.add(starts, counts) - 1).tolist()
    elif isinstance(space, spaces.MultiBinary):
        low = [0] * math.prod(shape)
        high = [1] * math.prod(shape)
    else:
        raise UsageError(
            f"the action space is {space}, not Discrete, MultiDiscrete, MultiBinary, Box, or "
            "Dict or Tuple of these"
        )
    spec = ActionSpec("discrete", shape, dtype, tuple(low), tuple(high))
    if spec.size * max(spec.choice_counts) > MAX_ACTION_CHOICES:
        raise UsageError(f"the action space {space} has more than {MAX_ACTION_CHOICES:,} choices")
    return spec


def _convert_composite_actions(space: spaces.Dict | spaces.Tuple) -> ActionSpec:
    spec = ActionSpec.from_parts(list(_list_action_parts(space, ())))
    # The policy has an output for each element and each choice of an earlier element.
    row_counts = accumulate(spec.choice_counts, initial=1)
    column_counts = (*spec.choice_counts, spec.continuous_size)
    if math.sumprod(row_counts, column_counts) > MAX_ACTION_CHOICES:
        raise UsageError(
            f"the action space {space} needs more than {MAX_ACTION_CHOICES:,} outputs to condition "
            "its parts on each other. A MultiDiscrete space treats them as independent."
        )
    return spec


def _list_action_parts(space: spaces.Space, path: LeafPath) -> Iterator[ActionPart]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield ActionPart(path, convert_action_space(space))
        return
    is_dict = isinstance(space, spaces.Dict)
    children: Any = space.spaces if is_dict else dict(enumerate(space.spaces))
    if not children or (is_dict and not all(isinstance(key, str) for key in children)):
        raise UsageError(f"the action space {space} must have parts, and only strings as keys")
    for key, child in children.items():
        yield from _list_action_parts(child, (*path, key))


def find_mask_leaf(spec: EnvironmentSpec) -> int | None:
    """Return the index of the observation's `action_mask` leaf, if it has one.

    Raises:
        UsageError: If that leaf does not have one flag for each choice.
    """
    for index, leaf in enumerate(spec.observations):
        if leaf.path and leaf.path[-1] in MASK_KEYS:
            try:
                flags = spec.action.flatten_mask(np.ones(leaf.shape))
            except ValueError as error:
                raise UsageError(f"{leaf.name} cannot be used: {error}") from None
            if flags.ndim > 1:
                raise UsageError(f"{leaf.name} has shape {leaf.shape}, which is not one mask")
            return index
    return None
