"""The parts that all pictures from above are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from mmsparse.utils.boxes import footprint_corners

FORMATS = ("png", "jpg", "jpeg", "svg", "pdf")
MAX_DRAWN_POINTS = 500_000
BACKGROUND, INK, FAINT = "#0d1117", "#e6edf3", "#7d8590"
HEIGHT_COLOURS = LinearSegmentedColormap.from_list("height", ["#2f4f7f", "#3fa9d9", "#d6f6ff"])
SIDE = 8.0  # inches, of the longer side of a plot
MARGINS = (0.6, 1.0)  # inches beside it and above and below it
_LEGEND_ROW = 0.17  # inches


def plot_size(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The width and height, in inches, of a plot from (x, y) `low` to `high` with its margins."""
    return np.maximum(SIDE * (high - low) / (high - low).max(), 3) + MARGINS


def new_figure(width: float, height: float) -> Figure:
    # No pyplot: it would choose a window system and keep the figure alive.
    return Figure((width, height), dpi=150, facecolor=BACKGROUND, layout="constrained")


def look_down(axes: Axes, low: np.ndarray, high: np.ndarray, title: str, unit: str = "") -> None:
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    style_axes(axes, title, f"x{unit}", f"y{unit}")


def add_legend(figure: Figure | SubFigure, patches: Sequence[Patch], columns: int) -> float:
    """Puts it below the plots. Returns the inches that its rows after the first take."""
    if not patches:
        return 0
    style: dict[str, Any] = {"frameon": False, "labelcolor": INK, "fontsize": 8}
    # Names are set afterwards, or those that start with an underscore would be left out.
    blank = [" "] * len(patches)
    key = figure.legend(patches, blank, loc="outside lower center", ncols=columns, **style)
    for text, patch in zip(key.get_texts(), patches, strict=True):
        text.set(text=patch.get_label(), parse_math=False)
    return _LEGEND_ROW * ((len(patches) - 1) // columns)


def extent(points: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest (x, y) to show."""
    marks = footprint_corners(boxes[np.isfinite(boxes).all(1)]).reshape(-1, 2)
    if len(points):
        marks = np.concatenate([marks, np.percentile(points[:, :2], [0.2, 99.8], axis=0)])
    low, high = (marks.min(0), marks.max(0)) if len(marks) else np.zeros((2, 2))
    margin = 0.04 * (high - low).max() or 1.0
    return low - margin, high + margin


def style_axes(axes: Axes, title: str, across: str, up: str) -> None:
    axes.set_facecolor(BACKGROUND)
    axes.set_title(title, color=INK, loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel(across, color=FAINT, fontsize=8)
    axes.set_ylabel(up, color=FAINT, fontsize=8)
    axes.tick_params(colors=FAINT, labelsize=8, length=0)
    axes.grid(color="#1c232d", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)


def height_colours(z: np.ndarray) -> np.ndarray:
    """(N,) heights -> (N, 4) RGBA."""
    if not len(z):
        return np.zeros((0, 4))
    low, high = np.percentile(z, [5, 98])
    return HEIGHT_COLOURS((z - low) / max(high - low, 1e-6))


def draw_dots(axes: Axes, places: np.ndarray, colours: np.ndarray, size: float) -> None:
    """(N, 2) places, of which the last are on top. `size` is an area in square points."""
    axes.scatter(places[:, 0], places[:, 1], size, colours, linewidths=0, rasterized=True)


def draw_boxes(axes: Axes, boxes: np.ndarray, fill: str, edge: Any, width: float) -> None:
    corners = footprint_corners(boxes)
    headings = np.stack([boxes[:, :2], (corners[:, 0] + corners[:, 3]) / 2], 1)
    outlines = PolyCollection(list(corners), facecolors=fill, edgecolors=edge, linewidths=width)
    axes.add_collection(outlines).set_zorder(2)
    axes.add_collection(LineCollection(list(headings), colors=edge, linewidths=0.7 * width))


def draw_scores(axes: Axes, boxes: np.ndarray, scores: np.ndarray, colour: Any) -> None:
    tops = footprint_corners(boxes)[..., 1].max(1)
    style: dict[str, Any] = {"color": colour, "fontsize": 6, "ha": "center", "in_layout": False}
    for x, y, score in zip(boxes[:, 0], tops, scores, strict=True):
        axes.annotate(f"{score:.2f}", (x, y), (0, 2), textcoords="offset points", **style)
