"""The panels of a report, and the Plotly traces and images that they hold."""

import base64
import html
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

# One trace of a Plotly figure, as JSON.
Trace = dict[str, Any]

# As "red,green,blue".
PALETTE = (
    "0,114,178",
    "213,94,0",
    "0,158,115",
    "204,121,167",
    "230,159,0",
    "86,180,233",
    "110,110,110",
    "120,60,170",
)
BAND_OPACITY = 0.18
# A line with fewer points also shows each one as a marker.
MIN_POINTS_WITHOUT_MARKERS = 30
DEFAULT_IMAGE_WIDTH = 480
ANIMATION_FRAME_MILLISECONDS = 60


@dataclass
class Panel:
    """One section of the page: a plot, an image or only text.

    Attributes:
        title: The heading.
        caption: The text below the plot or image.
        traces: The plot's data.
        axis_titles: The titles of the x and y axes.
        layout: Overrides of the page's default Plotly layout.
        image_url: A data URL, for a panel without traces.
    """

    title: str
    caption: str = ""
    traces: list[Trace] = field(default_factory=list)
    axis_titles: tuple[str, str] = ("", "")
    layout: dict[str, Any] = field(default_factory=dict)
    image_url: str = ""


def create_line_trace(name: str, x: Any, y: Any, color_index: int, **line_style: Any) -> Trace:
    """Return a line through the points (`x`, `y`). Traces of one `name` share a legend entry."""
    label = html.escape(name, quote=False)  # Plotly interprets some HTML tags in its labels.
    return {
        "name": label,
        "legendgroup": label,
        "x": _convert_to_json_numbers(x),
        "y": _convert_to_json_numbers(y),
        "mode": "lines+markers" if len(x) < MIN_POINTS_WITHOUT_MARKERS else "lines",
        "line": {"color": _format_color(color_index, opacity=1), "width": 2} | line_style,
    }


def create_scatter_trace(name: str, x: Any, y: Any, color_index: int) -> Trace:
    """Return unconnected markers at the points (`x`, `y`)."""
    return create_line_trace(name, x, y, color_index) | {"mode": "markers", "marker": {"size": 8}}


def create_band_trace(name: str, x: Any, low: Any, high: Any, color_index: int) -> Trace:
    """Return the shaded area between the curves `low` and `high`."""
    outline = create_line_trace(name, [*x, *x[::-1]], [*low, *high[::-1]], color_index, width=0)
    return outline | {
        "mode": "lines",
        "fill": "toself",
        "fillcolor": _format_color(color_index, BAND_OPACITY),
        "showlegend": False,
        "hoverinfo": "skip",
    }


def create_heatmap_trace(values: np.ndarray) -> Trace:
    """Return a heatmap of `values` [rows, columns], with its rows labeled by index."""
    return {
        "type": "heatmap",
        "y": [str(index) for index in range(len(values))],
        "z": [_convert_to_json_numbers(row) for row in values],
        "colorscale": "Viridis",
        "showscale": False,
    }


def encode_image_url(frames: list[np.ndarray], width: int = DEFAULT_IMAGE_WIDTH) -> str:
    """Return uint8 `frames`, scaled to `width`, as a WebP data URL. Several become an animation."""
    frame_height, frame_width = frames[0].shape[:2]
    size = (width, max(1, round(width * frame_height / frame_width)))
    resampling = Image.Resampling.NEAREST if frame_width < width else Image.Resampling.BOX
    images = [Image.fromarray(frame).resize(size, resampling) for frame in frames]
    file = io.BytesIO()
    images[0].save(
        file,
        "WEBP",
        save_all=True,
        append_images=images[1:],
        duration=ANIMATION_FRAME_MILLISECONDS,
        method=0,  # The fastest encoder.
        quality=85,
    )
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()


def _convert_to_json_numbers(values: Any) -> list[float | None]:
    """Round to 6 significant digits, which keeps the page small. NaN and infinity become None."""
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]


def _format_color(index: int, opacity: float) -> str:
    return f"rgba({PALETTE[index % len(PALETTE)]},{opacity})"
