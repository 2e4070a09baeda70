"""A strip of a scene seen from the side, which shows whether boxes stand on their objects."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from mmsparse.utils.boxes import footprint_corners
from mmsparse.visualization import plots
from mmsparse.visualization.scene import Scene

SIDE_VIEW_HEIGHT = 2.8  # inches
_STRIPS = 24  # across the view from above
_MOST_STRETCH = 4


def draw_side_view(axes: Axes, above: Axes, scene: Scene, colours: np.ndarray, size: float) -> None:
    """Draws a strip along x, and marks it in the view from `above`. `colours` are (N, 4)."""
    south, north = _strip(scene, above.get_ylim())
    x, y, z = scene.xyz.T
    rows = np.flatnonzero((south <= y) & (y <= north))
    rows = rows[np.argsort(-y[rows])]  # the nearest on top
    plots.draw_dots(axes, np.column_stack([x[rows], z[rows]]), colours[rows], min(size, 3))
    heights = list(np.percentile(z[rows] if len(rows) else z, [0.1, 99.9]))
    for group in scene.groups:
        for box in group.boxes[(south <= group.boxes[:, 1]) & (group.boxes[:, 1] <= north)]:
            along = footprint_corners(box[None])[0, :, 0]
            corner = along.min(), box[2]
            axes.add_patch(Rectangle(corner, np.ptp(along), box[5], fill=False, color=group.colour))
            heights += [box[2], box[2] + box[5]]
    for edge in (south, north):
        above.axhline(edge, color=plots.INK, linestyle=(0, (6, 4)), linewidth=0.6)

    # As much height as fits at the scale of x, unless the strip has much less or more.
    width = np.ptp(above.get_xlim())
    shape = (SIDE_VIEW_HEIGHT - 0.8) / (axes.figure.bbox.width / axes.figure.dpi - plots.MARGINS[0])
    span = max(1.15 * np.ptp(heights), 1e-9)
    stretch = int(np.clip(width * shape / span, 1, _MOST_STRETCH))
    middle, half = (min(heights) + max(heights)) / 2, max(span, width * shape / stretch) / 2
    axes.set(xlim=above.get_xlim(), ylim=(middle - half, middle + half), aspect=stretch)
    stretched = f", with heights \N{MULTIPLICATION SIGN} {stretch}" if stretch > 1 else ""
    plots.style_axes(axes, "", "x", "z")
    title = f"Between the dashed lines, from the side{stretched}"
    axes.set_title(title, color=plots.FAINT, loc="left", fontsize=9)
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.locator_params(nbins=6)


def _strip(scene: Scene, limits: tuple[float, float]) -> tuple[float, float]:
    """The range of y that has the most boxes, or else the most of many classes."""
    width = (limits[1] - limits[0]) / _STRIPS
    if scene.groups:
        boxes = np.concatenate([group.boxes for group in scene.groups])
        y = np.sort(boxes[:, 1])
        chosen = y[(np.searchsorted(y, y + width, "right") - np.arange(len(y))).argmax()]
        inside = boxes[(chosen <= boxes[:, 1]) & (boxes[:, 1] <= chosen + width)]
        corners = footprint_corners(inside)[..., 1]
        return corners.min(), corners.max()
    labels = scene.labellings[0].labels if scene.labellings else np.zeros(len(scene.xyz), int)
    classes = np.arange(int(labels.max()) + 2)
    edges = np.linspace(*limits, _STRIPS + 1)
    counts = np.histogram2d(scene.xyz[:, 1], labels, (edges, classes))[0]
    best = np.sqrt(counts).sum(1).argmax()
    return edges[best], edges[best + 1]
