"""A scene as a picture: from above, with a side view or with the labels that it compares."""

import warnings

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from mmsparse.utils.files import StrPath
from mmsparse.visualization import plots
from mmsparse.visualization.labellings import (
    ERRORS,
    RARE_ERROR,
    Labelling,
    PointClass,
    is_error,
    share_wrong,
)
from mmsparse.visualization.own_pictures import save_figure
from mmsparse.visualization.scene import Scene
from mmsparse.visualization.side_view import SIDE_VIEW_HEIGHT, draw_side_view

MAX_LEGEND_ROWS, MAX_SCORES = 32, 100  # of a kind; more would hide the picture
RANGE_COLOUR = "#8fb3d9"


def save_picture(path: StrPath, scene: Scene, side_view: bool = False) -> None:
    """Points by class where they have one, and otherwise by height."""
    boxes = np.concatenate([np.zeros((0, 7)), *(group.boxes for group in scene.groups)])
    low, high = plots.extent(scene.xyz, boxes)
    compares = len(scene.labellings) > 1
    figure = _comparison(scene, low, high) if compares else _one_view(scene, low, high, side_view)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # names in a script the font lacks
        save_figure(path, figure)


def _one_view(scene: Scene, low: np.ndarray, high: np.ndarray, side_view: bool) -> Figure:
    width, height = plots.plot_size(low, high)
    heights = [height, SIDE_VIEW_HEIGHT] if side_view and len(scene.xyz) else [height]
    figure = plots.new_figure(width, sum(heights))
    above, *beside = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    labelling = next(iter(scene.labellings), None)
    size = _dot_size(scene.xyz, low, high)
    _look_down(above, low, high, scene.title)
    _draw_points(above, scene, labelling, size)
    legend = _class_legend(labelling.classes if labelling else []) + _draw_boxes(above, scene)
    for axes in beside:
        draw_side_view(axes, above, scene, _colours(scene, labelling), size)
    figure.set_figheight(sum(heights) + plots.add_legend(figure, legend, int(width / 2)))
    return figure


def _comparison(scene: Scene, low: np.ndarray, high: np.ndarray) -> Figure:
    """The errors, and beside them the predicted and the true classes at half the size."""
    errors, predicted, true = scene.labellings
    width, height = plots.plot_size(low, high)
    widths = [max(width, 6), max(width / 2 + 0.3, 4.2)]
    figure = plots.new_figure(sum(widths), height)
    figure.suptitle(scene.title, x=0.01, ha="left", color=plots.INK, fontsize=12, parse_math=False)
    grid = figure.add_gridspec(1, 2, width_ratios=widths)
    left, right = (figure.add_subfigure(grid[i], facecolor=plots.BACKGROUND) for i in (0, 1))
    size = _dot_size(scene.xyz, low, high)
    axes = left.add_subplot()
    _look_down(axes, low, high, f"Errors: {share_wrong(errors)}")
    _draw_points(axes, scene, errors, size)
    kinds = _error_legend(errors.classes)
    below_errors = plots.add_legend(left, kinds + _draw_boxes(axes, scene), int(widths[0] / 2.8))
    for axes, labelling in zip(right.subplots(2), (predicted, true), strict=True):
        _look_down(axes, low, high, labelling.name.capitalize())
        axes.set(xticks=[], yticks=[], xlabel="", ylabel="")
        _draw_points(axes, scene, labelling, size / 3)
    classes = list({kind.name: kind for kind in (*predicted.classes, *true.classes)}.values())
    names = [_swatch(kind) for kind in _commonest(classes)]
    below_classes = plots.add_legend(right, names, int(widths[1] / 1.5))
    figure.set_figheight(height + 0.3 + max(below_errors, below_classes))
    return figure


def _look_down(axes: Axes, low: np.ndarray, high: np.ndarray, title: str) -> None:
    plots.look_down(axes, low, high, title)
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.locator_params(nbins=6)


def _colours(scene: Scene, labelling: Labelling | None) -> np.ndarray:
    if labelling is None:
        return plots.height_colours(scene.xyz[:, 2])
    return to_rgba_array([kind.colour for kind in labelling.classes])[labelling.labels]


def _draw_points(axes: Axes, scene: Scene, labelling: Labelling | None, size: float) -> None:
    """The highest are on top, and errors on top of all."""
    keys, colours = [scene.xyz[:, 2]], _colours(scene, labelling)
    if labelling and labelling.name == ERRORS:
        wrong = np.array(list(map(is_error, labelling.classes)))[labelling.labels]
        keys.append(wrong)
        # The rest is shaded by height, so that roofs and trees show where the errors lie.
        colours[~wrong, :3] *= 0.25 + plots.height_colours(scene.xyz[:, 2])[~wrong, 1:2]
    order = np.lexsort(keys)
    plots.draw_dots(axes, scene.xyz[order, :2], colours[order], size)


def _draw_boxes(axes: Axes, scene: Scene) -> list[Patch]:
    """With the model's range. Returns their entries in the legend."""
    legend = []
    for group in scene.groups:
        plots.draw_boxes(axes, group.boxes, "none", group.colour, 1.0)
        if group.scores is not None and len(group.scores) <= MAX_SCORES:
            plots.draw_scores(axes, group.boxes, group.scores, group.colour)
        label = f"{_short(group.name)} ({len(group.boxes):,})"
        legend.append(Patch(facecolor="none", edgecolor=group.colour, label=label))
    del legend[MAX_LEGEND_ROWS:]
    if scene.point_range:
        x0, y0, _, x1, y1, _ = scene.point_range
        outline = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, label="model's range")
        outline.set(edgecolor=RANGE_COLOUR, linestyle="--", linewidth=0.8, in_layout=False)
        legend.append(axes.add_patch(outline))
    return legend


def _class_legend(classes: list[PointClass]) -> list[Patch]:
    return [_swatch(kind, kind.points) for kind in _commonest(classes)]


def _error_legend(classes: list[PointClass]) -> list[Patch]:
    rare = [kind for kind in classes if kind.colour == RARE_ERROR]
    if rare[1:]:
        others = PointClass("other errors", RARE_ERROR, sum(kind.points for kind in rare))
        classes = [*classes[: -len(rare)], others]
    return _class_legend(classes)


def _commonest(classes: list[PointClass]) -> list[PointClass]:
    """In their own order."""
    kept = sorted(classes, key=lambda kind: -kind.points)[:MAX_LEGEND_ROWS]
    return [kind for kind in classes if kind in kept]


def _swatch(kind: PointClass, points: int | None = None) -> Patch:
    name = " as ".join(map(_short, kind.name.split(" as ", 1)))
    return Patch(color=kind.colour, label=name if points is None else f"{name} ({points:,})")


def _short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 24 else f"{name[:23]}\N{HORIZONTAL ELLIPSIS}"


def _dot_size(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    """The area, in square points, at which dots just cover the typical part of a cloud."""
    cells = (points[:, :2] - low) / (high - low).max() * 100
    counts = np.histogram2d(cells[:, 0], cells[:, 1], 100, [(0, 100), (0, 100)])[0]
    neighbours = max((counts**2).sum() / max(counts.sum(), 1), 1)  # in the cell of an average point
    return float(np.clip(3 * (72 * plots.SIDE / 100) ** 2 / neighbours, 0.6, 8))
