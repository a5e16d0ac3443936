"""`qfleet.load_policy` and `qfleet.follow_policy`. They need neither Ray nor the environment."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qfleet.config.loader import build_config
from qfleet.control.channel import ControlChannel, open_channel
from qfleet.inference.model import InferenceModel, PolicySnapshot, read_policy_snapshot
from qfleet.storage.run_directory import open_run_directory
from qfleet.system.working_directory import allow_working_directory_imports
from qfleet_core.action_spec import ActionSpec
from qfleet_core.algorithms.base import load_algorithm
from qfleet_core.errors import UsageError
from qfleet_core.networks.actor_critic import ActorCritic
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.base import ILLEGAL_ACTION_SCORE
from qfleet_core.networks.distributions import MultiCategorical
from qfleet_core.networks.q_network import DiscreteQFunction
from qfleet_core.specs import STATE_INPUT, ObservationSpec


class TrainedPolicy:
    """A policy on the CPU. Create one with `load_policy` or `follow_policy`.

    Its methods take raw observations, as the environment returns them: either one, or a batch with
    an extra first axis. A batch of dicts is a dict of batches.

    With `env.stack` or `network.recurrent`, `act` remembers each environment's episode. Call
    `reset` when one ends.

    Attributes:
        version: The learner's update count when it produced the current weights.
        deterministic: The argument of `act` with which the run's `eval_return` was measured.
        rng: The source of sampled actions. Replace it to seed them.
        spec: The environment's spaces.
        model: The torch module that computes the actions.
        network: The trained network inside `model`.
        state: A recurrent network's state, [batch, spec.state_size], or None before the first step.
    """

    def __init__(self, snapshot: PolicySnapshot) -> None:
        self.version = snapshot.weights.version
        self.deterministic = not snapshot.is_sampled
        self.rng = np.random.default_rng()
        self._algorithm = snapshot.config.algorithm
        self.spec = snapshot.spec
        self.model = InferenceModel(snapshot)
        self.network = self.model.network
        self.state: Tensor | None = None
        self._previous_stacks: Tensors = {}
        self._starts_episode: Tensor | None = None  # [batch]. None: no environment does.
        # One observation is the hot path. A static function has fixed inputs, so it needs two.
        executor = load_algorithm(snapshot.config).create_cpu_executor(snapshot.config, self.spec)
        self._act_without_mask = executor.wrap_function(self.model.compute_action)
        self._act_with_mask = executor.wrap_function(self.model.compute_action)

    def act(self, observation: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """Return the greedy action, or a sampled one.

        Args:
            observation: One observation, or a batch.
            mask: For discrete actions, true where an action is legal: [choices] or
                [batch, choices]. With several heads, their flags are concatenated or given as a
                tuple, or as a matrix. None uses the observation's mask, if it has one, and
                otherwise allows every action.
            deterministic: False samples from the policy of a policy gradient algorithm or of `sac`.

        Returns:
            For one observation, the action as the environment's `step` takes it: a Python number
            for a scalar action space, otherwise an array. For a batch, [batch, *action shape].
            A `Dict` or `Tuple` space gives a dict or a tuple of these.

        Raises:
            ValueError: If `observation` has the wrong shape, is not finite or has a category
                outside its space, or if `mask` has the wrong shape or allows no action, or if the
                batch size changes within an episode, or if the policy cannot sample.
        """
        inputs, is_single = self._prepare_inputs(observation, mask)
        if self.spec.stack_size > 1 or not deterministic:
            noise = None if deterministic else self._sample_noise(len(inputs[0]))
            stacks = self._preprocess_inputs(inputs)
            actions, self.state = self.model.select_action(stacks, noise)
            self._previous_stacks = stacks if self.spec.stack_size > 1 else {}
        else:
            has_mask = len(inputs) > len(self.spec.observations)
            compute_action = self._act_with_mask if has_mask else self._act_without_mask
            if self.spec.state_size:
                inputs.append(self._get_state(len(inputs[0])))
            actions, self.state = (compute_action if is_single else self.model.compute_action)(
                *inputs
            )
        self._starts_episode = None
        array = actions.numpy()
        if self.spec.action.parts or not is_single:
            return self.spec.action.unflatten_action(array[0] if is_single else array)
        return array[0] if array.ndim > 1 else array.item()

    def value(self, observation: Any, mask: Any = None) -> Any:
        """Return the expected discounted return from `observation`.

        It changes neither the frame history nor the recurrent state, so call it before `act`.

        Args:
            observation: One observation, or a batch.
            mask: The legal actions, as for `act`.

        Returns:
            A float, or an array of shape [batch]. It is in reward units, which are the clipped
            rewards under `env.clip_rewards`.

        Raises:
            ValueError: As for `act`.
        """
        stacks, is_single = self.preprocess_observation(observation, mask)
        values = self.network.compute_value(stacks)
        return values.item() if is_single else values.numpy()

    def compute_q_values(self, observation: Any, mask: Any = None) -> np.ndarray:
        """Return a discrete Q-learner's value of each action, with -inf where it is illegal.

        The arguments are those of `value`. The result is [choices] or, with several heads,
        [heads, choices], after any batch axis. If an action's elements are learned jointly, the
        choices are their combinations in row-major order.

        Raises:
            ValueError: As for `act`, or if the algorithm has no such values.
        """
        if not isinstance(self.network, DiscreteQFunction):
            raise ValueError(f"{self._algorithm.name} has no Q-value for each discrete action")
        stacks, is_single = self.preprocess_observation(observation, mask)
        q_values = self.network.q(stacks)
        q_values = q_values.masked_fill(q_values < ILLEGAL_ACTION_SCORE / 2, -math.inf)
        return _remove_single_axes(q_values, is_single)

    def compute_probabilities(self, observation: Any, mask: Any = None) -> np.ndarray:
        """Return a policy gradient's probability of each action, shaped as `compute_q_values`.

        Raises:
            ValueError: As for `act`, or unless the policy is a softmax for each head.
        """
        network = self.network
        if not (
            isinstance(network, ActorCritic) and isinstance(network.distribution, MultiCategorical)
        ):
            raise ValueError(
                "probabilities need a policy gradient algorithm, and a Discrete, MultiDiscrete or "
                "MultiBinary action space"
            )
        stacks, is_single = self.preprocess_observation(observation, mask)
        logits = network.compute_distribution_parameters(stacks)
        return _remove_single_axes(logits.softmax(2), is_single)

    def reset(self, done: Any = None) -> None:
        """Clear the frame history and the recurrent state. Call it at the start of each episode.

        Args:
            done: For a batch, [batch] flags of the environments whose next observation is the
                first of an episode. Default: all of them.

        Raises:
            ValueError: If `done` does not have one flag for each environment of the last batch.
        """
        if done is None:
            self.state = None
            self._previous_stacks = {}
            self._starts_episode = None
        elif batch_size := self._get_remembered_batch_size():
            flags = torch.from_numpy(np.array(done, bool, ndmin=1))
            if flags.shape != (batch_size,):
                raise ValueError(f"done has shape {tuple(flags.shape)}, not ({batch_size},)")
            previous_flags = self._starts_episode
            self._starts_episode = flags if previous_flags is None else flags | previous_flags

    def preprocess_observation(self, observation: Any, mask: Any = None) -> tuple[Tensors, bool]:
        """Convert a raw `observation` and `mask` to the network's inputs, using the episode so far.

        Returns:
            Stacks of shape [batch, stack_size, ...] by input name, and whether `observation` was a
            single one, which becomes a batch of 1.
        """
        inputs, is_single = self._prepare_inputs(observation, mask)
        return self._preprocess_inputs(inputs), is_single

    def _sample_noise(self, batch_size: int) -> Tensor:
        if not self._algorithm.has_stochastic_policy:
            raise ValueError(f"{self._algorithm.name} has only a greedy policy")
        shape = (batch_size, self.spec.action.size)
        return torch.from_numpy(self.rng.standard_normal(shape, np.float32))

    def _get_remembered_batch_size(self) -> int:
        remembered = next(iter(self._previous_stacks.values()), self.state)
        return 0 if remembered is None else len(remembered)

    def _get_state(self, batch_size: int) -> Tensor:
        if self.state is None:
            return torch.zeros(batch_size, self.spec.state_size)
        if self._starts_episode is None:
            return self.state
        return self.state * ~self._starts_episode[:, None]

    def _preprocess_inputs(self, inputs: list[Tensor]) -> Tensors:
        state = [self._get_state(len(inputs[0]))] if self.spec.state_size else []
        if self.spec.stack_size == 1:
            return self.model.preprocess_inputs(inputs + state)
        frames = self.model.preprocessor(inputs)
        stacks = {name: self._extend_stack(name, frame[:, None]) for name, frame in frames.items()}
        return stacks | {STATE_INPUT: state[0][:, None]} if state else stacks

    def _extend_stack(self, name: str, newest: Tensor) -> Tensor:
        """Return the stack that ends with `newest`. An episode's first frame fills its stack."""
        filled = newest.repeat_interleave(self.spec.stack_size, dim=1)
        if name not in self._previous_stacks:
            return filled
        stack = torch.cat([self._previous_stacks[name][:, 1:], newest], dim=1)
        if self._starts_episode is not None:
            stack[self._starts_episode] = filled[self._starts_episode]
        return stack

    def _prepare_inputs(self, observation: Any, mask: Any) -> tuple[list[Tensor], bool]:
        """Return validated batches of the leaves and any mask, and whether it was no batch."""
        leaves = self.spec.observations
        arrays = [
            np.array(
                values, self.spec.inputs["vector"].dtype if leaf.kind == "vector" else leaf.dtype
            )
            for leaf, values in zip(leaves, self.spec.flatten_observation(observation), strict=True)
        ]
        is_single = arrays[0].ndim == len(leaves[0].shape)
        if is_single:
            arrays = [array[None] for array in arrays]
        for leaf, array in zip(leaves, arrays, strict=True):
            _validate_leaf(leaf, array)
        if (expected_size := self._get_remembered_batch_size()) not in (0, len(arrays[0])):
            raise ValueError(
                f"the batch size changed from {expected_size} to {len(arrays[0])}: call reset first"
            )
        if mask is None and self.spec.mask_leaf_index is not None:
            mask = arrays[self.spec.mask_leaf_index]
        if mask is not None:
            arrays.append(_convert_mask(self.spec.action, mask, batch_size=len(arrays[0])))
        return [torch.from_numpy(array) for array in arrays], is_single


def _remove_single_axes(scores: Tensor, is_single: bool) -> np.ndarray:
    """Convert `scores` [batch, heads, choices], and drop the axis of one head or observation."""
    array = scores.squeeze(1).numpy()
    return array[0] if is_single else array


def _validate_leaf(leaf: ObservationSpec, batch: np.ndarray) -> None:
    if batch.shape[1:] != leaf.shape or not batch.ndim:
        raise ValueError(f"{leaf.name} should have shape {leaf.shape}, or be a batch of that shape")
    # `count_nonzero` has less overhead than `all`.
    if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        raise ValueError(f"{leaf.name} contains a NaN or an infinity")
    if leaf.kind == "index":
        categories = batch.reshape(len(batch), -1) - leaf.category_starts
        if ((categories < 0) | (categories >= leaf.category_counts)).any():
            raise ValueError(f"{leaf.name} is outside its space")


def _convert_mask(action_spec: ActionSpec, mask: Any, batch_size: int) -> np.ndarray:
    """Return `mask` as validated booleans of shape [batch_size, choices]."""
    if not action_spec.choice_counts:
        raise ValueError("only discrete actions can be masked")
    masks = action_spec.flatten_mask(mask).reshape(batch_size, -1)
    if not action_spec.has_legal_action(masks).all():
        raise ValueError("the action mask allows no action")
    return masks


class FollowingPolicy(TrainedPolicy):
    """A `TrainedPolicy` with the latest weights of a running run. See `follow_policy`.

    A background thread polls for new weights, and the next call of `act` or `value` loads them. No
    call waits for the run. The thread ends when the policy is garbage-collected.
    """

    def __init__(self, channel: ControlChannel, poll_interval_seconds: float) -> None:
        description = channel.read_description()
        weights = channel.read_weights()
        if not weights:
            raise UsageError("the run has published no weights yet")
        config = build_config(description.config)
        super().__init__(PolicySnapshot(config, description.spec, weights))
        self._channel = channel
        self._latest_weights = weights
        arguments = (weakref.WeakMethod(self._fetch_weights), poll_interval_seconds)
        threading.Thread(target=_call_while_alive, args=arguments, daemon=True).start()

    def _fetch_weights(self) -> None:
        with suppress(UsageError, OSError):  # The run may be unreachable for a while.
            if weights := self._channel.read_weights(newer_than=self._latest_weights.version):
                self._latest_weights = weights

    def _prepare_inputs(self, observation: Any, mask: Any) -> tuple[list[Tensor], bool]:
        weights = self._latest_weights  # Read once, because the thread may replace it.
        if weights.version != self.version:
            self.model.flat_weights.load_weights(weights)
            self.version = weights.version
        return super()._prepare_inputs(observation, mask)


def _call_while_alive(
    reference: weakref.WeakMethod[Callable[[], None]], interval_seconds: float
) -> None:
    """Call a method periodically, until its object is garbage-collected."""
    while method := reference():
        method()
        del method  # It would keep its object alive during the sleep.
        time.sleep(interval_seconds)


@allow_working_directory_imports()
def load_policy(run: str | os.PathLike) -> TrainedPolicy:
    """Load a run's saved policy: its latest weights, unless earlier ones were clearly better.

    Until the run has saved a policy, it loads the latest checkpoint. It unpickles nothing.

    Args:
        run: A run directory, as a path or an fsspec URL, or the result of `train`.

    Returns:
        The policy, on the CPU.

    Raises:
        UsageError: If `run` is not a run directory, or contains no weights yet.
    """
    return TrainedPolicy(read_policy_snapshot(open_run_directory(run)))


@allow_working_directory_imports()
def follow_policy(run: str | os.PathLike, seconds: float = 1.0) -> FollowingPolicy:
    """Return a policy that keeps loading the latest weights of a run while it trains.

    Args:
        run: The run directory, or the `redis://…#ID` address that the run printed.
        seconds: The interval at which a background thread polls for new weights.

    Returns:
        The policy, on the CPU. Its `version` identifies the weights that it has loaded.

    Raises:
        UsageError: If `run` is not a run, is unreachable, or has published no weights yet.
    """
    return FollowingPolicy(open_channel(run), seconds)
