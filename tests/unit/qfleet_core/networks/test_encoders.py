import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from qfleet_core.networks.encoders import BackgroundSubtractor, ImageEncoder
from qfleet_core.settings import NetworkSettings
from qfleet_core.specs import ObservationSpec
from tests.support.components import collect_first_sample, create_actor, create_plan
from tests.support.envs import ConstantEnv
from tests.support.updaters import run_learner


@pytest.mark.parametrize(
    ("shape", "pixel_index", "dtype"),
    [
        ((84, 84, 3), (1, 2, 0), np.uint8),
        ((3, 84, 84), (0, 1, 2), np.uint8),
        ((5, 5, 3), (1, 2, 0), np.uint8),
        ((20, 30), (1, 2), np.uint8),
        ((3, 9, 9), (0, 1, 2), np.float32),
    ],
)
def test_image_encoder_with_any_layout_reads_the_same_pixel_and_trains(shape, pixel_index, dtype):
    max_pixel_value = 255 if dtype == np.uint8 else 1
    image = np.zeros(shape, dtype)
    image[pixel_index] = 0.2 * max_pixel_value
    plan = create_plan(
        lambda: ConstantEnv(Box(0, max_pixel_value, shape, dtype), observation=image),
        actors__envs=1,
        algorithm__batch_size=4,
        replay__warmup=1,
        learner__mixed_precision=False,
    )
    actor = create_actor(plan)
    first_layer = actor.network.encoder.image_encoders["image0"].layers[0]
    first_layer.weight.data.zero_()
    first_layer.weight.data[0, 0, 1, 2] = 1  # The first output reads that pixel.
    first_layer.bias.data.zero_()
    outputs = []
    first_layer.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    with torch.no_grad():
        actor.network.q(actor.collector.get_observation())
    assert outputs[0][0, 0, 0, 0].item() == outputs[0].sum().item() == pytest.approx(0.2)

    learner, _ = run_learner(plan, collect_first_sample(plan))
    assert learner.get_stats()["grad_norm"] > 0


def count_ignored_pixels(height, width, pad):
    encoder = ImageEncoder(
        ObservationSpec((), "image", (height, width, 1), "float32"), 1, NetworkSettings(pad=pad)
    )
    for parameter in encoder.parameters():
        parameter.data.fill_(0.01)
    image = torch.ones(1, 1, height, width, 1, requires_grad=True)
    features = encoder(image)
    assert features.shape == (1, encoder.output_size)
    features.sum().backward()
    return int((image.grad == 0).sum())


def test_image_encoder_with_padding_reads_every_pixel_at_any_size():
    for height, width in [*((size, size + 3) for size in range(3, 100)), (210, 160), (17, 300)]:
        assert count_ignored_pixels(height, width, pad=True) == 0, (height, width)


def test_image_encoder_without_padding_ignores_pixels_past_the_last_stride():
    assert count_ignored_pixels(64, 64, pad=False) == 64**2 - 60**2


@pytest.mark.parametrize(("size", "expected_size"), [((84, 84), (6, 6)), ((10, 5), (5, 3))])
def test_residual_encoder_pools_to_at_most_six_and_uses_every_corner(size, expected_size):
    torch.manual_seed(0)
    leaf = ObservationSpec((), "image", (*size, 1), "float32")
    encoder = ImageEncoder(leaf, 2, NetworkSettings(convolutions="residual"))
    frames = torch.rand(1, 2, *size, 1, requires_grad=True)
    features = encoder(frames)
    assert features.shape[1] == encoder.output_size == 64 * expected_size[0] * expected_size[1]
    features.sum().backward()
    assert frames.grad[0, :, [0, 0, -1, -1], [0, -1, 0, -1]].all()


@pytest.mark.parametrize(("brightness", "expected"), [(200, 32 * 50), (102, 32 * 1)])
def test_background_subtractor_centers_each_pixel_with_limited_gain(brightness, expected):
    subtractor = BackgroundSubtractor(ObservationSpec((), "image", (40, 40, 1), "uint8"), 1)
    subtractor.max_pixel_value = 255
    frames = torch.full((2, 40, 40, 1), 100, dtype=torch.uint8)
    frames[0, 0, 0] = brightness  # One pixel in 1,600 deviates from its mean, by half the change.
    subtractor.fit_frames(frames, lambda tensor: tensor)
    images = subtractor(frames.float().permute(0, 3, 1, 2))
    assert images[:, 0, 0, 0].tolist() == pytest.approx([expected, -expected])
    assert not images[:, :, 1:].any()
