"""Whether a folder's boxes lie on their objects."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsparse.datasets.folder.layout import Frame
from mmsparse.datasets.folder.reading import owners
from mmsparse.io import Boxes
from mmsparse.io.box_exports import cloud_folder


class Objects(NamedTuple):
    boxes: np.ndarray  # (G, 7) float64
    names: np.ndarray  # (G,)
    inside: np.ndarray  # (G,) points
    sunken: np.ndarray  # (G,) 1 with more points under the box than in its top, -1 with fewer
    moving: np.ndarray  # (G,) whether it has a velocity


def inspect_boxes(xyz: np.ndarray, found: Boxes) -> Objects:
    boxes = found.boxes

    def points_between(low: float, high: float) -> np.ndarray:  # shares of each box's height
        slabs = boxes.copy()
        slabs[:, 2] += low * boxes[:, 5]
        slabs[:, 5] *= high - low
        return np.bincount(owners(xyz, slabs) + 1, minlength=len(boxes) + 1)[1:]

    inside = points_between(0, 1)
    for row in np.flatnonzero(inside == 0)[:100]:  # an earlier box may have taken its points
        inside[row] = np.count_nonzero(owners(xyz, boxes[row : row + 1]) == 0)
    # The ground is just below a box that stands on it, so that layer is left out.
    sunken = np.sign(points_between(-0.45, -0.15) - points_between(0.55, 1))
    moving = np.full(len(boxes), found.velocities is not None)
    return Objects(boxes, np.array(found.names, str), inside, sunken, moving)


def file_to_check(frame: Frame) -> Path:
    """Its file of boxes, or the cloud where that file labels others too."""
    return frame.cloud if cloud_folder(frame.boxes[0]) else frame.boxes[0]


def check_fit(objects: Mapping[Path, Objects], how_to_state_z: str | None) -> None:
    """Raises where most boxes miss their objects.

    Args:
        objects: Those of each label file.
        how_to_state_z: The way out if z looks like the boxes' middle. None takes z as it is.
    """
    inside = np.concatenate([[], *(own.inside for own in objects.values())])
    if (count := np.count_nonzero(inside == 0)) > len(inside) / 2:
        hollow = next(path for path, own in objects.items() if not own.inside.all())
        raise ValueError(
            f"{count} of {len(inside)} boxes have no points in them, as in {hollow}: they need "
            "their clouds' frame and units"
        )
    votes = np.concatenate([[], *(own.sunken[own.sunken != 0] for own in objects.values())])
    if len(votes) and votes.mean() > 0.3 and how_to_state_z:
        raise ValueError(
            f"z looks like the middle of the boxes instead of the bottom: {(votes > 0).sum()} of "
            f"{len(inside)} have more points below them than in their top half. {how_to_state_z}"
        )
