"""Saliency maps of a dueling network's two streams (Wang et al., 2016, arXiv:1511.06581)."""

import numpy as np
import torch

from qfleet.report.plots import Panel, create_heatmap_trace, encode_image_url
from qfleet_core.networks.adapters import Tensors
from qfleet_core.networks.q_network import QNetwork

IMAGE_INPUT = "image0"
VECTOR_INPUT = "vector"
MAX_FRAMES = 5
MAX_FEATURES = 64
IMAGE_GRID_WIDTH = 900
# Frames are dimmed to this range of brightness, so that the overlay is visible on them.
MIN_BRIGHTNESS = 0.05
BRIGHTNESS_RANGE = 0.55
# Added to the red, green and blue of the most salient pixel. It turns gray into orange.
OVERLAY_COLOR = (1.0, 0.45, -0.3)


def create_saliency_panels(network: QNetwork, observations: Tensors) -> list[Panel]:
    """Return panels for an episode's first image input or, without one, its vector input."""
    if IMAGE_INPUT in observations:
        return [_plot_image_saliency(network, observations)]
    if VECTOR_INPUT in observations:
        return _plot_vector_saliency(network, observations)
    return []


def _plot_image_saliency(network: QNetwork, observations: Tensors) -> Panel:
    """Return a grid with one row for each stream, and one column for each of a few steps."""
    times = np.unique(np.linspace(0, len(observations[IMAGE_INPUT]) - 1, MAX_FRAMES).astype(int))
    selected = {name: stacks[times] for name, stacks in observations.items()}
    gray = selected[IMAGE_INPUT][:, -1].float().mean(-1).numpy()
    background = BRIGHTNESS_RANGE * (gray / max(gray.max(), 1e-9))[..., None] + MIN_BRIGHTNESS
    rows = []
    for saliency in _compute_saliency(network, selected, IMAGE_INPUT).values():
        tiles = background + _colorize_saliency(saliency.sum(axis=(1, 4)))
        bordered_tiles = np.pad(tiles, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1)
        rows.append(np.concatenate(bordered_tiles, axis=1))
    pixels = (255 * np.concatenate(rows).clip(0, 1)).astype(np.uint8)
    return Panel(
        "Saliency of the value and advantage streams",
        "Orange pixels affect the state value (top) and the best action's advantage (bottom).",
        image_url=encode_image_url([pixels], IMAGE_GRID_WIDTH),
    )


def _colorize_saliency(saliency: np.ndarray) -> np.ndarray:
    """Convert `saliency` [frames, height, width] to an RGB overlay, scaled for each frame."""
    maxima = saliency.max(axis=(1, 2), keepdims=True) + 1e-30
    return (saliency / maxima)[..., None] * np.array(OVERLAY_COLOR)


def _plot_vector_saliency(network: QNetwork, observations: Tensors) -> list[Panel]:
    """Return a heatmap of features against steps for each stream."""
    feature_std = observations[VECTOR_INPUT][:, -1].std(0, correction=0).numpy()
    panels = []
    for stream, saliency in _compute_saliency(network, observations, VECTOR_INPUT).items():
        scaled_saliency = (saliency.sum(1) * feature_std)[:, :MAX_FEATURES].T
        panel = Panel(
            f"Saliency of the {stream} stream",
            "Brightness is the absolute gradient times the input's standard deviation in the "
            "episode.",
            traces=[create_heatmap_trace(scaled_saliency)],
            axis_titles=("step", "input"),
            layout={"yaxis": {"type": "category"}},
        )
        panels.append(panel)
    return panels


def _compute_saliency(
    network: QNetwork, observations: Tensors, input_name: str
) -> dict[str, np.ndarray]:
    """Return the absolute gradients of the state `value` and of the best action's `advantage`.

    They are taken with respect to `observations[input_name]`, and have its shape.
    """
    inputs = observations[input_name].float().requires_grad_()
    head = network.value_head
    q_values = head.compute_mean(head(network(observations | {input_name: inputs})))
    value = q_values.mean(2)  # The advantages have a mean of 0.
    outputs = {"value": value, "advantage": q_values.amax(2) - value}
    return {
        stream: torch.autograd.grad(output.sum(), inputs, retain_graph=True)[0].abs().numpy()
        for stream, output in outputs.items()
    }
