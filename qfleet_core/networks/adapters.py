"""Converts between an environment's observations and actions and those of the network."""

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.action_spec import ActionSpec
from qfleet_core.networks.torch_state import use_standard_settings
from qfleet_core.specs import EnvironmentSpec, ObservationSpec
from qfleet_core.utils.serialization import Arrays

# Tensors by name. An observation maps input names to stacks of shape [batch, stack_size, ...].
Tensors = dict[str, Tensor]

# The weights of red, green and blue in luma (ITU-R BT.601).
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class ObservationPreprocessor(nn.Module):
    """Converts the leaves of raw observations to network inputs. It has no weights."""

    @use_standard_settings()
    def __init__(self, spec: EnvironmentSpec) -> None:
        super().__init__()
        self.spec = spec
        index_leaves = spec.select_observations("index")
        self.category_starts = torch.tensor(
            [start for leaf in index_leaves for start in leaf.category_starts]
        )
        self.image_preprocessors = nn.ModuleList(map(ImagePreprocessor, spec.images.values()))
        has_wide_vector = "vector" in spec.inputs and spec.inputs["vector"].dtype == np.float64
        self.vector_dtype = torch.float64 if has_wide_vector else torch.float32
        if spec.action.choice_counts:
            self.choice_mask = create_choice_mask(spec.action)
            self.flat_mask_indices = _compute_flat_mask_indices(spec.action)

    def forward(self, leaves: list[Tensor]) -> Tensors:
        """Return one frame of each input, [batch, *frame shape], by name.

        Args:
            leaves: A batch of each leaf in `spec.observations`, optionally followed by flat action
                masks of shape [batch, choices].
        """
        vectors = []
        categories = []
        inputs: Tensors = {}
        for leaf, values in zip(self.spec.observations, leaves, strict=False):
            if leaf.kind == "vector":
                vectors.append(values.reshape(values.shape[0], -1).to(self.vector_dtype))
            elif leaf.kind == "index":
                categories.append(values.reshape(values.shape[0], -1).long())
            else:
                image_index = len(inputs)
                inputs[f"image{image_index}"] = self.image_preprocessors[image_index](values)
        if vectors:
            inputs["vector"] = concatenate_features(vectors)
        if categories:
            inputs["index"] = concatenate_features(categories) - self.category_starts
        if len(leaves) > len(self.spec.observations):
            flags = leaves[-1].bool()[:, self.flat_mask_indices]
            is_joint = self.spec.action.is_joint
            inputs["mask"] = flags.all(2)[:, None] if is_joint else flags & self.choice_mask
        return inputs


def _compute_flat_mask_indices(spec: ActionSpec) -> Tensor:
    """Return indices into a flat mask: [heads, choices] or, if joint, [combinations, elements]."""
    if spec.is_joint:
        element_starts = np.cumsum((0, *spec.choice_counts[:-1]))
        return torch.from_numpy(spec.list_joint_actions() + element_starts)
    choice_mask = create_choice_mask(spec)
    return choice_mask.flatten().cumsum(0).view_as(choice_mask) - 1


class ImagePreprocessor(nn.Module):
    """Moves channels last, then crops, converts to grayscale and resizes, as `leaf` specifies."""

    def __init__(self, leaf: ObservationSpec) -> None:
        super().__init__()
        self.leaf = leaf
        self.dtype = getattr(torch, leaf.frame_dtype)
        self.luma_weights = torch.tensor(LUMA_WEIGHTS)[:, None]
        if leaf.resize:
            height, width = leaf.crop[2:] if leaf.crop else leaf.raw_frame_shape[:2]
            self.row_weights = _compute_area_weights(height, leaf.resize[0])
            self.column_weights = _compute_area_weights(width, leaf.resize[1])

    def forward(self, images: Tensor) -> Tensor:
        """Convert `images` [batch, *leaf.shape] to [batch, *leaf.frame_shape]."""
        leaf = self.leaf
        if len(leaf.shape) == 2:
            images = images.unsqueeze(3)
        elif leaf.channels_first:
            images = images.permute(0, 2, 3, 1)
        if leaf.crop:
            top, left, height, width = leaf.crop
            images = images[:, top : top + height, left : left + width]
        if leaf.grayscale:
            images = images.float() @ self.luma_weights
        if leaf.resize:
            channels = images.float().permute(0, 3, 1, 2)
            images = (self.row_weights @ channels @ self.column_weights.T).permute(0, 2, 3, 1)
        if self.dtype == torch.uint8 and images.is_floating_point():
            images = images.round()
        return images.to(self.dtype)


def _compute_area_weights(input_size: int, output_size: int) -> Tensor:
    """Return [output_size, input_size] weights that average the pixels each output pixel covers."""
    edges = torch.linspace(0, input_size, output_size + 1)[:, None]
    pixels = torch.arange(input_size)
    overlap = (edges[1:].minimum(pixels + 1) - edges[:-1].maximum(pixels)).relu()
    return overlap / overlap.sum(1, keepdim=True)


class ActionDecoder(nn.Module):
    """Converts the network's actions to the environment's, always within its bounds."""

    @use_standard_settings()
    def __init__(self, spec: ActionSpec) -> None:
        super().__init__()
        self.spec = spec
        self.dtype = getattr(torch, spec.dtype)
        bounds_dtype = torch.int64 if spec.kind == "discrete" else torch.float64
        self.low = torch.tensor(spec.low, dtype=torch.float64).to(bounds_dtype)
        self.high = torch.tensor(spec.high, dtype=torch.float64).to(bounds_dtype)
        is_choice = torch.arange(len(spec.low)) < len(spec.choice_counts)
        self.action_offset = ((self.high + self.low) / 2).where(~is_choice, self.low)
        self.action_scale = ((self.high - self.low) / 2).where(~is_choice, 1)
        if spec.is_joint:
            self.joint_actions = torch.from_numpy(spec.list_joint_actions())

    def forward(self, action: Tensor) -> Tensor:
        """Convert `action` [batch, spec.size] to [batch, *spec.shape] of `spec.dtype`."""
        if self.spec.is_joint:
            action = self.joint_actions[action[:, 0]]
        if self.spec.continuous_size:
            action = (self.action_offset + self.action_scale * action).clamp(self.low, self.high)
        elif any(self.spec.low):
            action = action + self.low
        return action.to(self.dtype).reshape(-1, *self.spec.shape)

    def encode_actions(self, env_actions: np.ndarray) -> Tensor:
        """Convert the environment's actions to the network's, [batch, spec.size]."""
        actions = torch.from_numpy(env_actions).reshape(-1, len(self.spec.low))
        if self.spec.is_joint:
            choices = (actions.long() - self.low).numpy().T
            indices = np.ravel_multi_index(tuple(choices), self.spec.choice_counts)
            return torch.from_numpy(indices)[:, None]
        if self.spec.kind == "discrete":
            return actions.long() - self.low
        return ((actions - self.action_offset) / self.action_scale).nan_to_num().float()


def create_choice_mask(spec: ActionSpec) -> Tensor:
    """Return [heads, choices] booleans that are False past the last choice of each head."""
    return torch.arange(max(spec.head_sizes)) < torch.tensor(spec.head_sizes)[:, None]


def concatenate_features(features: list[Tensor]) -> Tensor:
    """Concatenate [batch, n] tensors along the second axis, without copying a single one."""
    return features[0] if len(features) == 1 else torch.cat(features, dim=1)


def convert_to_tensors(arrays: Arrays) -> Tensors:
    """Return tensors that share memory with `arrays`."""
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
