"""Encoders, which turn the inputs of an observation into one feature vector."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.errors import UsageError, format_user_error
from qfleet_core.networks.adapters import Tensors, concatenate_features
from qfleet_core.networks.entities import EntityEncoder
from qfleet_core.networks.layers import ConvReLU
from qfleet_core.networks.normalizer import ObservationNormalizer
from qfleet_core.networks.recurrent import RECURRENT_CORES
from qfleet_core.networks.residual import append_residual_layers
from qfleet_core.settings import NetworkSettings
from qfleet_core.specs import STATE_INPUT, EnvironmentSpec, ObservationSpec
from qfleet_core.utils.imports import import_object
from qfleet_core.utils.running_statistics import RunningStatistics

# Convolutions as (output channels, kernel size, stride).
NATURE_CNN = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # Mnih et al., 2015
MEDIUM_CNN = [(16, 4, 2), (32, 3, 2)]
MINATAR_CNN = [(16, 3, 1)]  # Young and Tian, 2019, arXiv:1903.03176
DOWNSAMPLING_CONVOLUTION = (64, 3, 2)
MIN_NATURE_IMAGE_SIZE = 36
MAX_MINATAR_IMAGE_SIZE = 16
# A larger feature map is downsampled further, or the next linear layer would be too large.
MAX_FEATURE_MAP_SIZE = 14
MAX_BACKGROUND_FRAMES = 512
# Later scenes may differ far more from the background than the first frames did.
MAX_PIXEL_GAIN = 32


def _merge_stack_into_channels(frames: Tensor) -> Tensor:
    """Convert [batch, stack, height, width, channels] to NCHW, with channels-last strides."""
    image = frames.squeeze(1) if frames.shape[1] == 1 else torch.cat(frames.unbind(1), dim=3)
    return image.permute(0, 3, 1, 2)


class BackgroundSubtractor(nn.Module):
    """Subtracts a mean image of `leaf`, and amplifies what remains. It starts as the identity.

    A few moving pixels on a constant background, as in Pong, otherwise give almost no gradient.
    """

    offset: Tensor
    gain: Tensor

    def __init__(self, leaf: ObservationSpec, stack_size: int) -> None:
        super().__init__()
        height, width, channels = leaf.frame_shape
        self.max_pixel_value = leaf.max_pixel_value
        self.register_buffer("offset", torch.zeros(height, width, channels * stack_size))
        self.register_buffer("gain", torch.ones(1))

    def forward(self, image: Tensor) -> Tensor:
        """Transform `image` [batch, channels × stack_size, height, width]."""
        offset = self.offset.permute(2, 0, 1)[None].to(image.dtype)
        return torch.addcmul(offset, image, self.gain.to(image.dtype))

    def fit_frames(self, frames: Tensor, average: Callable[[Tensor], Tensor]) -> None:
        """Fit `frames` [count, height, width, channels]. `average` takes a mean over learners."""
        frames = frames[:: math.ceil(len(frames) / MAX_BACKGROUND_FRAMES)].float()
        mean = average(frames.mean(0))
        deviation = average((frames - mean).square().mean()).sqrt()
        self.gain.copy_((self.max_pixel_value / deviation).clamp(max=MAX_PIXEL_GAIN))
        stack_size = self.offset.shape[2] // mean.shape[2]
        self.offset.copy_(-self.gain * mean.repeat(1, 1, stack_size))


class ImageEncoder(nn.Module):
    """A convolutional network whose depth follows the size of the image.

    Args:
        leaf: The image.
        stack_size: The number of stacked frames.
        settings: Supplies `convolutions` and `pad`.
        subtracts_background: Whether it starts with a `BackgroundSubtractor`.

    Attributes:
        output_size: The number of output features.
    """

    def __init__(
        self,
        leaf: ObservationSpec,
        stack_size: int,
        settings: NetworkSettings,
        subtracts_background: bool = False,
    ) -> None:
        super().__init__()
        self.compute_dtype = torch.float32
        self.background = BackgroundSubtractor(leaf, stack_size) if subtracts_background else None
        self.layers = nn.Sequential()
        if settings.convolutions == "residual":
            self.output_size = append_residual_layers(self.layers, leaf, stack_size)
        else:
            self.output_size = self._append_plain_layers(leaf, stack_size, settings.pad)

    def _append_plain_layers(self, leaf: ObservationSpec, stack_size: int, pad: bool) -> int:
        height, width, channels = leaf.frame_shape
        channels *= stack_size
        remaining = list(_choose_convolutions(min(height, width)))
        while remaining:
            output_channels, kernel_size, stride = remaining.pop(0)
            pad_height = _compute_padding(height, kernel_size, stride) if pad else 0
            pad_width = _compute_padding(width, kernel_size, stride) if pad else 0
            padding = (pad_height, pad_width)
            input_scale = 1 if self.layers else 1 / leaf.max_pixel_value
            self.layers.append(
                ConvReLU(channels, output_channels, kernel_size, stride, padding, input_scale)
            )
            height = (height + 2 * pad_height - kernel_size) // stride + 1
            width = (width + 2 * pad_width - kernel_size) // stride + 1
            channels = output_channels
            if not remaining and min(height, width) > MAX_FEATURE_MAP_SIZE:
                remaining.append(DOWNSAMPLING_CONVOLUTION)
        return channels * height * width

    def forward(self, frames: Tensor) -> Tensor:
        """Encode `frames` [batch, stack_size, height, width, channels] as [batch, output_size]."""
        if self.compute_dtype == torch.bfloat16:
            frames = frames.to(self.compute_dtype)  # When compiled, casting first is much faster.
        image = _merge_stack_into_channels(frames).to(self.compute_dtype)
        if self.background:
            image = self.background(image)
        return self.layers(image).permute(0, 2, 3, 1).flatten(1)

    def enable_bfloat16(self) -> None:
        """Compute the convolutions in bfloat16."""
        self.compute_dtype = torch.bfloat16


def _choose_convolutions(image_size: int) -> list[tuple[int, int, int]]:
    if image_size >= MIN_NATURE_IMAGE_SIZE:
        return NATURE_CNN
    return MINATAR_CNN if image_size <= MAX_MINATAR_IMAGE_SIZE else MEDIUM_CNN


def _compute_padding(size: int, kernel_size: int, stride: int) -> int:
    """Return the least symmetric padding with which the last window covers the last pixel."""
    return ((kernel_size - size) % stride + 1) // 2


class CustomEncoder(nn.Module):
    """Wraps the module that `network.encoder` names.

    That module is built with the shapes of its inputs, and called with a dict of batches.

    Args:
        settings: Supplies the import path of the module's class, and its keyword arguments.
        spec: The environment's spaces.
        vector_size: The number of normalized and one-hot features, over the whole stack.
        leaf_shapes: The shapes of the other inputs that are not images, by key.

    Raises:
        UsageError: If the module cannot be built, or fails on a batch of zeros.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        spec: EnvironmentSpec,
        vector_size: int,
        leaf_shapes: dict[str, tuple[int, ...]],
    ) -> None:
        super().__init__()
        self.images = spec.images
        shapes: dict[str, tuple[int, ...]] = {"vector": (vector_size,)} if vector_size else {}
        for name, leaf in spec.images.items():
            height, width, channels = leaf.frame_shape
            shapes[name] = (channels * spec.stack_size, height, width)
        self.image_keys = {
            name: key for name, leaf in spec.images.items() if (key := _get_leaf_key(spec, leaf))
        }
        shapes = leaf_shapes | {key: shapes[name] for name, key in self.image_keys.items()} | shapes
        module_class = import_object(cast(str, settings.encoder))
        try:
            self.module = module_class(shapes, **settings.encoder_kwargs)
            zeros = {name: torch.zeros(2, *shape) for name, shape in shapes.items()}
            self.output_size = self.module.eval()(zeros).flatten(1).shape[1]
        except Exception as error:
            raise UsageError(
                f"network.encoder fails on {shapes}. {format_user_error(error)}"
            ) from error
        self.module.train()

    def forward(
        self, observation: Tensors, vector_features: list[Tensor], leaves: Tensors
    ) -> Tensor:
        """Encode the images of `observation`, and the other inputs, as [batch, output_size]."""
        inputs = {"vector": concatenate_features(vector_features)} if vector_features else {}
        for name, leaf in self.images.items():
            image = _merge_stack_into_channels(observation[name]).float()
            inputs[name] = image / leaf.max_pixel_value
        images = {key: inputs[name] for name, key in self.image_keys.items()}
        return self.module(leaves | images | inputs).flatten(1)


def _get_leaf_key(spec: EnvironmentSpec, leaf: ObservationSpec) -> str:
    """Return the key under which a custom encoder gets `leaf` on its own, or "" if it does not."""
    return ".".join(map(str, leaf.path)) if spec.version > 1 else ""


class ObservationEncoder(nn.Module):
    """Concatenates convolved images, normalized vectors, one-hot categories and entities.

    With `network.recurrent`, the result passes through `recurrent_core`. Its features may be
    computed beforehand, as for a whole sequence, and put in the observation under `features_key`.

    Attributes:
        recurrent_core: The recurrent layer, or None.
        features_key: It differs between a network and its target, which get the same observation.
        output_size: The number of output features.
        hidden_sizes: `network.hidden`, or its default for these inputs.
    """

    category_offsets: Tensor
    number_columns: Tensor

    def __init__(self, spec: EnvironmentSpec, settings: NetworkSettings) -> None:
        super().__init__()
        vector_size = spec.inputs["vector"].shape[0] if "vector" in spec.inputs else 0
        normalizes = vector_size and settings.normalize
        self.normalizer = ObservationNormalizer(spec) if normalizes else nn.Identity()
        counts = torch.tensor(spec.category_counts, dtype=torch.int64)
        self.register_buffer("category_offsets", counts.cumsum(0) - counts, persistent=False)
        self.one_hot_size = sum(spec.category_counts)
        self.image_encoders = nn.ModuleDict()
        self.custom_encoder = None
        self._spec = spec
        entity_leaves = [leaf for leaf in spec.observations if leaf.has_entities]
        is_entity = torch.zeros(vector_size, dtype=torch.bool)
        for leaf in entity_leaves:
            is_entity[spec.get_leaf_columns(leaf)] = True
        self.register_buffer("number_columns", (~is_entity).nonzero()[:, 0], persistent=False)
        context_size = (len(self.number_columns) + self.one_hot_size) * spec.stack_size
        self.entity_encoders = nn.ModuleList(
            EntityEncoder(spec, leaf, context_size, settings) for leaf in entity_leaves
        )
        self.output_size = context_size + sum(
            cast(EntityEncoder, encoder).output_size for encoder in self.entity_encoders
        )
        if settings.encoder:
            zeros = {
                name: torch.from_numpy(np.zeros((1, spec.stack_size, *shape), dtype))
                for name, (shape, dtype) in spec.inputs.items()
            }
            shapes = {key: tuple(x.shape[1:]) for key, x in self._split_leaves(zeros).items()}
            self.custom_encoder = CustomEncoder(settings, spec, self.output_size, shapes)
            self.output_size = self.custom_encoder.output_size
        else:
            for name, leaf in spec.images.items():
                is_large = min(leaf.frame_shape[:2]) >= MIN_NATURE_IMAGE_SIZE
                subtracts_background = is_large and settings.normalize and spec.version > 1
                image_encoder = ImageEncoder(leaf, spec.stack_size, settings, subtracts_background)
                self.image_encoders[name] = image_encoder
                self.output_size += image_encoder.output_size
        default_sizes = _choose_hidden_sizes(spec)
        self.hidden_sizes = default_sizes if settings.hidden is None else settings.hidden
        self.features_key = "features"
        self.recurrent_core = None
        if core_class := RECURRENT_CORES.get(settings.recurrent):
            embedding_size = (self.hidden_sizes or default_sizes)[0]
            self.recurrent_core = core_class(self.output_size, embedding_size, settings)
            self.output_size = self.recurrent_core.output_size

    def fit_backgrounds(self, observation: Tensors, average: Callable[[Tensor], Tensor]) -> None:
        """Fit each `BackgroundSubtractor` to `observation`, which may have any leading axes."""
        for name, encoder in self.image_encoders.items():
            if isinstance(background := encoder.background, BackgroundSubtractor):
                background.fit_frames(observation[name].flatten(0, -5)[:, -1], average)

    def forward(self, observation: Tensors) -> Tensor:
        """Encode `observation` as [batch, output_size]."""
        if not self.recurrent_core:
            return self._encode_inputs(observation)
        if self.features_key in observation:
            return observation[self.features_key]
        return self.advance_state(observation)[0]

    def advance_state(self, observation: Tensors) -> tuple[Tensor, Tensor]:
        """Return the recurrent features of `observation`, and the state after it."""
        assert self.recurrent_core
        state = observation[STATE_INPUT][:, -1]
        return self.recurrent_core(self._encode_inputs(observation), state)

    def unroll_sequences(
        self, observation: Tensors, continues: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `RecurrentCore.unroll_sequences`, for inputs of shape [batch, time, ...]."""
        assert self.recurrent_core
        steps = {name: stacks.flatten(0, 1) for name, stacks in observation.items()}
        inputs = self._encode_inputs(steps).unflatten(0, continues.shape)
        return self.recurrent_core.unroll_sequences(inputs, state, continues)

    def _encode_inputs(self, observation: Tensors) -> Tensor:
        images = [encoder(observation[name]) for name, encoder in self.image_encoders.items()]
        features = []
        if len(self.number_columns):
            numbers = self.normalizer(observation["vector"]).float()
            if self.entity_encoders:
                numbers = numbers.index_select(2, self.number_columns)
            features.append(numbers.flatten(1))
        if self.one_hot_size:
            features.append(self._encode_categories(observation).flatten(1))
        features += [encoder(observation["vector"], features) for encoder in self.entity_encoders]
        if self.custom_encoder:
            return self.custom_encoder(observation, features, self._split_leaves(observation))
        return concatenate_features(images + features)

    def _encode_categories(self, observation: Tensors) -> Tensor:
        indices = observation["index"] + self.category_offsets
        zeros = indices.new_zeros((*indices.shape[:2], self.one_hot_size), dtype=torch.float32)
        return zeros.scatter(2, indices, 1.0)

    def _split_leaves(self, observation: Tensors) -> Tensors:
        """Return the normalized parts of a `Dict` or `Tuple` that are not images, by key."""
        spec = self._spec
        entity_encoders: Any = iter(self.entity_encoders)
        leaves = {}
        for leaf in spec.observations:
            if leaf.kind == "image" or not (key := _get_leaf_key(spec, leaf)):
                continue
            columns = spec.get_leaf_columns(leaf)
            if leaf.has_entities:
                stacks = next(entity_encoders).normalize_entities(observation["vector"])
            elif leaf.kind == "vector":
                numbers = self.normalizer(observation["vector"]).float()[:, :, columns]
                stacks = numbers.unflatten(2, leaf.shape or (1,))
            else:
                start = sum(spec.category_counts[: columns.start])
                stop = start + sum(leaf.category_counts)
                stacks = self._encode_categories(observation)[:, :, start:stop]
            leaves[key] = stacks if spec.stack_size > 1 else stacks[:, 0]
        return leaves

    def set_statistics(self, statistics: RunningStatistics) -> None:
        """Normalize the `vector` input with `statistics` from now on."""
        for module in (self.normalizer, *self.entity_encoders):
            if isinstance(module, ObservationNormalizer | EntityEncoder):
                module.set_statistics(statistics)


def _choose_hidden_sizes(spec: EnvironmentSpec) -> list[int]:
    if not spec.images:
        return [128, 128]
    largest_image_size = max(min(leaf.frame_shape[:2]) for leaf in spec.images.values())
    return [512] if largest_image_size >= MIN_NATURE_IMAGE_SIZE else [128]
