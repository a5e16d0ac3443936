"""A trained network with its preprocessing and action decoding, as one torch module."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from qfleet.storage.run_directory import RunDirectory
from qfleet_core.algorithms.base import build_network
from qfleet_core.data.weights import Weights
from qfleet_core.networks.adapters import ActionDecoder, ObservationPreprocessor, Tensors
from qfleet_core.networks.base import Network
from qfleet_core.optim.flat_weights import FlatWeights
from qfleet_core.settings import Config
from qfleet_core.specs import STATE_INPUT, EnvironmentSpec


@dataclass(frozen=True)
class PolicySnapshot:
    """Everything that defines a trained policy: a run's `config` and `spec`, and `weights`.

    `is_sampled` says whether its saved score is that of sampled actions, instead of greedy ones.
    """

    config: Config
    spec: EnvironmentSpec
    weights: Weights
    is_sampled: bool = False


def read_policy_snapshot(directory: RunDirectory) -> PolicySnapshot:
    """Return the best policy in `directory`. Raises `UsageError` if it has no weights yet."""
    best = directory.checkpoints.load_best_weights()
    return PolicySnapshot(
        config=directory.read_config(),
        spec=directory.read_spec(),
        weights=best.weights if best else directory.checkpoints.load_policy_weights(),
        is_sampled=bool(best and best.score and best.score.is_sampled),
    )


def load_network(config: Config, spec: EnvironmentSpec, weights: Weights) -> Network:
    """Return the network with `weights`, on the CPU."""
    network = build_network(config, spec).eval()
    FlatWeights(network).load_weights(weights)
    return network


def _list_mask_flag_indices(spec: EnvironmentSpec) -> np.ndarray:
    if spec.mask_leaf_index is None:
        return np.arange(0)
    counts = np.array(spec.action.choice_counts)
    if math.prod(spec.observations[spec.mask_leaf_index].shape) == counts.sum():
        return np.arange(counts.sum())
    return np.flatnonzero(np.arange(counts.max()) < counts[:, None])  # The short rows are padded.


class InferenceModel(nn.Module):
    """Maps raw observations to the environment's actions. Policies run it, and ONNX files hold it.

    Its *inputs* are one tensor for each leaf in `spec.observations`, optionally followed by flat
    action masks of shape [batch, choices]. A leaf has shape [batch, *leaf.shape] or, if
    `spec.stack_size` is above 1, [batch, stack_size, *leaf.shape] with the oldest frame first. A
    recurrent network's last input is its state, [batch, spec.state_size].

    Attributes:
        spec: The environment's spaces.
        network: The trained network, without gradients.
        flat_weights: Loads other weights into `network`, in place.
        preprocessor: Converts one raw frame to the network's inputs.
        action_decoder: Converts between the network's actions and the environment's.
        mask_flag_indices: If a leaf is the action mask, the index in it of each choice's flag.
        takes_noise: Whether `forward` samples, with the noise as a further, last input.
    """

    def __init__(self, snapshot: PolicySnapshot) -> None:
        super().__init__()
        self.spec = snapshot.spec
        self.network = load_network(snapshot.config, snapshot.spec, snapshot.weights)
        # The order of the flat vector depends on `requires_grad`, so it must be created first.
        self.flat_weights = FlatWeights(self.network)
        self.network.requires_grad_(False)
        self.preprocessor = ObservationPreprocessor(snapshot.spec)
        self.action_decoder = ActionDecoder(snapshot.spec.action)
        self.mask_flag_indices = torch.from_numpy(_list_mask_flag_indices(snapshot.spec))
        self.takes_noise = False
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the actions or each of their parts, the values [batch], and any next state."""
        noise = inputs[-1] if self.takes_noise else None
        observation = self.preprocess_inputs(inputs[:-1] if self.takes_noise else inputs)
        features, state = self.network.advance_state(observation)
        observation |= features
        action_spec = self.spec.action
        outputs = [self._decode_action(observation, noise)]
        if action_spec.parts:
            parts = zip(action_spec.split_parts(outputs[0]), action_spec.parts, strict=True)
            outputs = [values.to(getattr(torch, part.spec.dtype)) for values, part in parts]
        outputs.append(self.network.compute_value(observation))
        return tuple(outputs) if state is None else (*outputs, state)

    def compute_action(self, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the greedy `select_action` for raw `inputs`."""
        return self.select_action(self.preprocess_inputs(inputs))

    def select_action(
        self, observation: Tensors, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the actions [batch, *spec.action.shape], and the next state or None.

        They are greedy, or else sampled with standard normal `noise` [batch, spec.action.size].
        """
        features, state = self.network.advance_state(observation)
        return self._decode_action(observation | features, noise), state

    def _decode_action(self, observation: Tensors, noise: Tensor | None) -> Tensor:
        if noise is None:
            return self.action_decoder(self.network.select_greedy_action(observation))
        return self.action_decoder(self.network.sample_action(observation, noise))

    def preprocess_inputs(self, inputs: Sequence[Tensor]) -> Tensors:
        """Return the network's observation, [batch, stack_size, ...] by input name."""
        if not self.spec.state_size:
            return self._preprocess_frames(inputs)
        return self._preprocess_frames(inputs[:-1]) | {STATE_INPUT: inputs[-1][:, None]}

    def _preprocess_frames(self, inputs: Sequence[Tensor]) -> Tensors:
        stack_size = self.spec.stack_size
        mask_index = self.spec.mask_leaf_index
        if mask_index is not None and len(inputs) == len(self.spec.observations):
            masks = inputs[mask_index] if stack_size == 1 else inputs[mask_index][:, -1]
            inputs = [*inputs, masks.flatten(1)[:, self.mask_flag_indices] != 0]
        if stack_size == 1:
            frames = self.preprocessor(list(inputs))
            return {name: frame.unsqueeze(1) for name, frame in frames.items()}
        leaf_count = len(self.spec.observations)
        leaves = [leaf.flatten(0, 1) for leaf in inputs[:leaf_count]]
        frames = self.preprocessor([*leaves, *inputs[leaf_count:]])
        # Only the current mask is given, and a network reads only the newest one.
        return {
            name: frame.unflatten(0, (-1, 1 if name == "mask" else stack_size))
            for name, frame in frames.items()
        }
