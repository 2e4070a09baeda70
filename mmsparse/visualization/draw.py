"""A cloud with its boxes or labels, as a picture or as a page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmsparse.io import Boxes, PointCloud
from mmsparse.utils.files import StrPath
from mmsparse.visualization import page, plots
from mmsparse.visualization.picture import save_picture
from mmsparse.visualization.scene import ClassNames, make_scene

SUFFIXES = (".html", *(f".{kind}" for kind in plots.FORMATS))


def draw_cloud(
    path: StrPath,
    cloud: PointCloud,
    boxes: Boxes | Sequence[Boxes] | None = None,
    labels: Any = None,
    class_names: ClassNames | None = None,
    title: str = "",
    *,
    truth: Any = None,
    point_range: Sequence[float] | None = None,
    side_view: bool = False,
) -> None:
    """Saves a bird's-eye view, or an interactive 3-D view in one file that works offline.

    Args:
        path: A .png, .jpg, .svg or .pdf picture, or a .html page. Missing folders are made.
        cloud: N points, as `io.read_points` gives them. A large cloud is sampled.
        boxes: One set or several. Beside a set with scores, one without is drawn in white.
        labels: (N,) class ids or names. Negative ids stand for no label.
        class_names: The names of the ids, as a list or a dict. A name decides its colour.
        title: Such as the name of the cloud's file.
        truth: (N,) true labels, to colour the errors of `labels`. Negative ids are not scored.
        point_range: (x0, y0, z0, x1, y1, z1), drawn as the model's range.
        side_view: Add a strip seen from the side to a picture that has no `truth`.
    """
    box_sets = [boxes] if isinstance(boxes, Boxes) else list(boxes or ())
    scene = make_scene(
        cloud,
        box_sets,
        labels,
        class_names,
        title,
        truth=truth,
        point_range=point_range,
        max_points=most_points(path),
    )
    if is_page(path):
        page.save_frames(path, [scene], 1, scene.title)
    else:
        save_picture(path, scene, side_view)


def is_page(path: StrPath) -> bool:
    """False for a picture, and a ValueError for a name that is neither."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    return suffix == ".html"


def most_points(path: StrPath) -> int:
    """Of one cloud, in the picture or page `path`."""
    return page.MAX_DRAWN_POINTS if is_page(path) else plots.MAX_DRAWN_POINTS
