"""A scan and its boxes seen from above."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.patches import Patch

from mmsparse.utils.checks import check_point_range
from mmsparse.utils.files import StrPath
from mmsparse.visualization.colours import class_colour
from mmsparse.visualization.own_pictures import save_figure
from mmsparse.visualization.plots import (
    FORMATS,
    MAX_DRAWN_POINTS,
    add_legend,
    draw_boxes,
    draw_dots,
    draw_scores,
    extent,
    height_colours,
    look_down,
    new_figure,
    plot_size,
)

TRUE_FILL, TRUE_EDGE = "#ffffff2e", "#ffffffb0"


def save_bev(
    path: StrPath,
    sample: Mapping[str, Any],
    prediction: Mapping[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    point_range: Sequence[float] | None = None,
    title: str | None = None,
) -> None:
    """Saves a bird's-eye view: points by height, true boxes in white, detections by class.

    Args:
        path: A .png, .jpg, .svg or .pdf file. Missing folders are made.
        sample: `points` (P, 3+) and, if there are any, the true `boxes` (G, 7).
        prediction: `boxes` (N, 7) and, optionally, `scores` (N,) and `labels` (N,). All are drawn.
        classes: The names of the labels, which also choose their colours.
        point_range: (x0, y0, z0, x1, y1, z1), whose x and y are shown. By default, every box and
            all but the farthest points.
        title: By default the sample's id.
    """
    kind = Path(path).suffix[1:].lower()
    if kind not in FORMATS:
        raise ValueError(f"{path}: the name must end in one of .{', .'.join(FORMATS)}")
    points = _rows(sample["points"], 3, "points")
    points = points[np.isfinite(points).all(1)][:: len(points) // MAX_DRAWN_POINTS + 1]
    truths = _rows(sample.get("boxes", ()), 7, "true boxes")
    boxes, labels, scores = _unpack(prediction, classes)
    if point_range is None:
        low, high = extent(points, np.concatenate([truths, boxes]))
    else:
        low, high = np.reshape(check_point_range(point_range), (2, 3))[:, :2]

    width, height = plot_size(low, high)
    figure = new_figure(width, height)
    axes = figure.add_subplot()
    look_down(axes, low, high, str(sample.get("id", "")) if title is None else title, ", m")
    points = points[points[:, 2].argsort()]
    size = np.clip(30_000 / max(len(points), 1), 0.35, 2)
    draw_dots(axes, points[:, :2], height_colours(points[:, 2]), size)

    legend = []
    if len(truths):
        draw_boxes(axes, truths, TRUE_FILL, TRUE_EDGE, 0.6)
        legend.append(Patch(facecolor=TRUE_FILL, edgecolor=TRUE_EDGE, label="true box"))
    for label in np.unique(labels):
        name = f"class {label}" if classes is None else classes[label]
        colour, rows = class_colour(name), np.flatnonzero(labels == label)
        draw_boxes(axes, boxes[rows], "none", colour, 1.2)
        legend.append(Patch(facecolor="none", edgecolor=colour, label=f"detected {name}"))
        if scores is not None:
            draw_scores(axes, boxes[rows], scores[rows], colour)
    figure.set_figheight(height + add_legend(figure, legend, int(width / 2)))
    save_figure(path, figure)


def _rows(values: Any, columns: int, name: str) -> np.ndarray:
    array = np.asarray(values, np.float64)
    if array.size == 0:
        return np.zeros((0, columns))
    if array.ndim != 2 or array.shape[1] < columns:
        raise ValueError(f"{name} must be (N, {columns}) or wider, not {array.shape}")
    return array[:, :columns]


def _unpack(
    prediction: Mapping[str, Any] | None, classes: Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    prediction = {"boxes": ()} if prediction is None else prediction
    boxes = _rows(prediction["boxes"], 7, "detected boxes")
    labels = np.asarray(prediction.get("labels", np.zeros(len(boxes))), np.int64)
    scores = np.asarray(prediction["scores"]) if "scores" in prediction else None
    for name, values in (("labels", labels), ("scores", scores)):
        if values is not None and values.shape != (len(boxes),):
            raise ValueError(f"{name} are {values.shape} for {len(boxes)} detected boxes")
    if classes is not None and (unknown := labels[(labels < 0) | (labels >= len(classes))]).size:
        raise ValueError(f"label {unknown[0]} is not one of the {len(classes)} classes")
    return boxes, labels, scores
