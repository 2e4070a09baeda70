"""What there is to draw, whether in a picture or in a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmsparse.io import Boxes, PointCloud
from mmsparse.utils.checks import check_point_range
from mmsparse.visualization.colours import class_colour
from mmsparse.visualization.labellings import Labelling, make_labellings, printable, spellings_of

DRAWN_BOX = "#ffffff"

ClassNames = Sequence[str] | Mapping[int, str]


class BoxGroup(NamedTuple):
    name: str
    colour: str
    boxes: np.ndarray  # (G, 7)
    scores: np.ndarray | None
    ids: np.ndarray | None
    velocities: np.ndarray | None


@dataclass(frozen=True)
class Scene:
    title: str
    total: int  # the cloud's points, of which these may be a sample
    xyz: np.ndarray  # (N, 3) float64, in random order
    fields: dict[str, np.ndarray]
    labellings: list[Labelling]
    groups: list[BoxGroup]
    point_range: tuple[float, ...] | None
    stamp: int | None = None  # nanoseconds
    index: int = 0  # among the frames of its folder or recording


def make_scene(
    cloud: PointCloud,
    box_sets: Sequence[Boxes],
    labels: Any,
    class_names: ClassNames | None,
    title: str,
    *,
    truth: Any,
    point_range: Sequence[float] | None,
    max_points: int,
) -> Scene:
    """`draw_cloud` describes the arguments."""
    # Not every n-th point: that would pick the same few beams of a spinning LiDAR.
    rows = np.random.default_rng(0).choice(len(cloud), min(len(cloud), max_points), replace=False)
    names = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names or ()))
    labellings = make_labellings(labels, truth, names, len(cloud))
    return Scene(
        printable(title),
        len(cloud),
        cloud.xyz[rows],
        {name: values[rows] for name, values in cloud.fields.items()},
        [one._replace(labels=one.labels[rows]) for one in labellings if len(rows)],
        _box_groups(box_sets, list(names.values())),
        None if point_range is None else check_point_range(point_range),
    )


def _box_groups(box_sets: Sequence[Boxes], class_names: Sequence[str]) -> list[BoxGroup]:
    """A group for each class. Beside detections, boxes without scores are one white group."""
    if not all(np.isfinite(boxes.boxes).all() for boxes in box_sets):
        raise ValueError("boxes must be finite")
    spellings = spellings_of(class_names, [name for boxes in box_sets for name in boxes.names])
    has_detections = any(boxes.scores is not None for boxes in box_sets)
    groups = []
    for boxes in filter(len, box_sets):
        if has_detections and boxes.scores is None:
            groups.append(BoxGroup("true box", DRAWN_BOX, boxes.boxes, None, None, None))
            continue
        kinds = np.array([name.casefold() for name in boxes.names])
        for kind, name in spellings.items():
            if len(own := boxes[kinds == kind]):
                scores = None if own.scores is None else np.nan_to_num(own.scores)
                colour = class_colour(name)
                groups.append(
                    BoxGroup(printable(name), colour, own.boxes, scores, own.ids, own.velocities)
                )
    return groups
