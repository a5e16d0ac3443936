"""Reads demonstrations, checks them against the environment's spaces, and preprocesses them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import chain
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qfleet_core.action_spec import ActionSpec
from qfleet_core.data.demonstrations import Demonstrations
from qfleet_core.errors import UsageError, format_error
from qfleet_core.networks.adapters import ActionDecoder, ObservationPreprocessor
from qfleet_core.run_plan import RunPlan
from qfleet_core.specs import EnvironmentSpec, ObservationSpec
from qfleet_core.utils.trees import merge_trees

EPISODE_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
# A continuous action may exceed its bounds by this fraction of their distance, from rounding.
BOUND_TOLERANCE = 1e-5
MAX_DEMONSTRATION_BYTES = 4_000_000_000


def load_demonstrations(
    plan: RunPlan, episodes: Iterable[Mapping[str, Any]] | None = None
) -> Demonstrations:
    """Return `episodes`, and those at `demonstrations.path`, as the plan's network sees them.

    Raises:
        UsageError: If they cannot be read, do not match the spaces, or cannot be used.
    """
    config = plan.config
    if plan.spec.state_size:
        raise UsageError("demonstrations cannot be used with network.recurrent")
    path = config.demonstrations.path
    all_episodes = chain(episodes or (), read_minari_episodes(path) if path else ())
    return convert_demonstrations(all_episodes, plan.spec, config.env.clip_rewards)


def read_minari_episodes(path: str) -> Iterator[dict[str, Any]]:
    """Yield the episodes of a dataset: its directory, or its id under `MINARI_DATASETS_PATH`."""
    try:
        import minari
    except ModuleNotFoundError:
        raise UsageError("demonstrations.path needs qfleet's `minari` extra: install it") from None
    directory = Path(path).expanduser()
    try:
        if directory.is_dir():
            data_directory = directory / "data" if (directory / "data").is_dir() else directory
            dataset = minari.MinariDataset(data_directory)
        else:
            dataset = minari.load_dataset(path, download=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"demonstrations.path={path} is not a local Minari dataset. {format_error(error)}"
        ) from None
    for episode in dataset.iterate_episodes():
        yield {name: getattr(episode, name) for name in (*EPISODE_FIELDS, "infos")}


def convert_demonstrations(
    episodes: Iterable[Mapping[str, Any]], spec: EnvironmentSpec, clips_rewards: bool
) -> Demonstrations:
    """Return `episodes`, which have Minari's fields, as the network sees them.

    Raises:
        UsageError: If there is no step, too many, or an episode that does not match `spec`.
    """
    converted = []
    byte_count = 0
    for index, episode in enumerate(episodes):
        try:
            converted.append(_convert_episode(episode, spec, clips_rewards))
        except (UsageError, ValueError, TypeError, LookupError) as error:
            cause = error if isinstance(error, UsageError) else format_error(error)
            raise UsageError(f"demonstration episode {index}: {cause}") from None
        byte_count += len(converted[-1].valid) * spec.frame_bytes
        if byte_count > MAX_DEMONSTRATION_BYTES:
            raise UsageError(
                f"the demonstrations exceed {MAX_DEMONSTRATION_BYTES / 1e9:g} GB at episode {index}"
            )
    if not converted:
        raise UsageError("the demonstrations have no episodes")
    return merge_trees(np.concatenate, converted)


def _convert_episode(
    episode: Mapping[str, Any], spec: EnvironmentSpec, clips_rewards: bool
) -> Demonstrations:
    if missing := [name for name in EPISODE_FIELDS if name not in episode]:
        raise UsageError(f"it has no {missing[0]!r}")
    step_count = len(episode["rewards"])
    if not step_count:
        raise UsageError("it has no steps")
    rewards, terminations, truncations = (
        _convert_array(episode[name], name, (step_count,)) for name in EPISODE_FIELDS[2:]
    )
    is_done = np.logical_or(terminations, truncations)
    _check_steps(is_done[:-1], "the episode ends before its last step")
    leaves = _convert_observations(episode["observations"], spec, step_count + 1)
    actions = _convert_actions(episode["actions"], spec.action, step_count)
    if spec.has_action_mask:
        leaves.append(_read_masks(episode, spec, leaves, actions))
    frames = ObservationPreprocessor(spec)([torch.from_numpy(leaf) for leaf in leaves])
    times = np.arange(step_count + 1)
    network_actions = ActionDecoder(spec.action).encode_actions(actions).numpy()
    return Demonstrations(
        frames={name: tensor.numpy() for name, tensor in frames.items()},
        history_length=times,
        action=np.pad(network_actions, ((0, 1), (0, 0))),
        reward=np.pad(rewards.clip(-1, 1) if clips_rewards else rewards, (0, 1)).astype(np.float32),
        terminated=np.pad(terminations.astype(bool), (0, 1)),
        done=times == step_count - 1,  # One that does not end counts as truncated.
        valid=times < step_count,
    )


def _check_steps(is_invalid: np.ndarray, problem: str) -> None:
    """Raise `UsageError` for the first step, on the first axis, at which `is_invalid` is true."""
    if is_invalid.any():
        raise UsageError(f"{problem}, at step {np.argwhere(is_invalid)[0, 0]}")


def _convert_array(values: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if len(values) != shape[0]:
        raise UsageError(f"{name} has {len(values)} entries, and the rewards imply {shape[0]}")
    if not isinstance(values, np.ndarray):
        has_other_shape = np.array([np.shape(value) != shape[1:] for value in values])
        _check_steps(has_other_shape, f"{name} does not have shape {shape[1:]}")
    array = np.asarray(values)
    if array.shape != shape:
        raise UsageError(f"{name} has shape {array.shape[1:]} instead of {shape[1:]}, at step 0")
    _check_steps(~np.isfinite(array), f"{name} contains NaN or infinity")
    return array


def _select_leaf(values: Any, path: tuple[str | int, ...]) -> Any:
    """Return a leaf's values over time, from a list of steps or from Minari's nested arrays."""
    if path and isinstance(values, list):
        return [reduce(getitem, path, step) for step in values]
    return reduce(getitem, path, values)


def _convert_observations(values: Any, spec: EnvironmentSpec, count: int) -> list[np.ndarray]:
    def convert_leaf(leaf: ObservationSpec) -> np.ndarray:
        steps = _select_leaf(values, leaf.path)
        if leaf.has_entities:
            steps = [leaf.pad_entities(entities) for entities in steps]
        array = _convert_array(steps, leaf.name, (count, *leaf.shape))
        if not leaf.dtype.startswith("float"):
            _check_steps(array.astype(leaf.dtype) != array, f"{leaf.name} is not {leaf.dtype}")
        if leaf.kind == "index":
            categories = array.reshape(count, -1) - leaf.category_starts
            is_outside = (categories < 0) | (categories >= leaf.category_counts)
            _check_steps(is_outside, f"{leaf.name} is outside its space")
        return array.astype(leaf.dtype)

    return [convert_leaf(leaf) for leaf in spec.observations]


def _convert_actions(values: Any, spec: ActionSpec, count: int) -> np.ndarray:
    """Return the actions as [count, elements]."""
    actions = np.hstack(
        [
            _convert_array(_select_leaf(values, path), "actions", (count, *part.shape)).reshape(
                count, -1
            )
            for path, part in spec.parts or [((), spec)]
        ],
        dtype=np.float64,
    )
    tolerance = BOUND_TOLERANCE * np.subtract(spec.high, spec.low)
    is_outside = (actions < spec.low - tolerance) | (actions > spec.high + tolerance)
    choices = actions[:, : len(spec.choice_counts)]
    is_outside[:, : choices.shape[1]] |= choices != choices.round()
    _check_steps(is_outside, "the action is outside its space")
    return actions


def _read_masks(
    episode: Mapping[str, Any], spec: EnvironmentSpec, leaves: list[np.ndarray], actions: np.ndarray
) -> np.ndarray:
    """Return the flat masks of all observations, after checking that they allow `actions`."""
    steps: Any
    if spec.mask_leaf_index is not None:
        steps = leaves[spec.mask_leaf_index]
    elif (steps := (episode.get("infos") or {}).get("action_mask")) is None:
        raise UsageError("the environment masks its actions, so it needs infos['action_mask']")
    counts = spec.action.choice_counts
    flat_steps = [spec.action.flatten_mask(mask) for mask in steps]
    masks = _convert_array(flat_steps, "the action mask", (len(actions) + 1, sum(counts)))
    choices = (actions - spec.action.low)[:, : len(counts)].astype(int) + np.cumsum(
        (0, *counts[:-1])
    )
    _check_steps(~np.take_along_axis(masks[:-1], choices, axis=1), "the action is masked")
    masks[~spec.action.has_legal_action(masks)] = True
    return masks
