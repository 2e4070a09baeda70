"""Every labelled object of a dataset with its points, cut out once and cached."""

from typing import NamedTuple

import numpy as np

from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.cache import cached_arrays
from mmsparse.utils.boxes import box_of_points
from mmsparse.utils.progress import track

FORMAT_VERSION = 2


class ObjectDatabase(NamedTuple):
    boxes: np.ndarray  # (N, 7)
    labels: np.ndarray  # (N,)
    offsets: np.ndarray  # (N + 1,) where each object's rows of `points` start
    points: np.ndarray  # (P, C), where they stood in their scans
    velocities: np.ndarray  # (N, 2), with NaN unknown

    def points_of(self, index: int) -> np.ndarray:
        return self.points[self.offsets[index] : self.offsets[index + 1]]


def load_object_database(dataset: LidarDataset) -> ObjectDatabase:
    name, files = dataset.source()
    identity = name, dataset.classes
    return cached_arrays(
        ObjectDatabase, "objects", FORMAT_VERSION, identity, files, lambda: _build(dataset)
    )


def _build(dataset: LidarDataset) -> ObjectDatabase:
    boxes, labels, sizes, points, velocities = [], [], [np.zeros(1, np.int64)], [], []
    for index in track(range(len(dataset.ids)), "Building the object database"):
        frame = dataset.load(index)
        wanted = frame["labels"] >= 0
        boxes.append(frame["boxes"][wanted])
        labels.append(frame["labels"][wanted])
        unknown = np.full((len(wanted), 2), np.nan, np.float32)
        velocities.append(frame.get("velocities", unknown)[wanted])
        owner = box_of_points(frame["points"], boxes[-1])
        rows = np.flatnonzero(owner >= 0)
        points.append(frame["points"][rows[np.argsort(owner[rows], kind="stable")]])
        sizes.append(np.bincount(owner[rows], minlength=len(boxes[-1])))
    offsets = [np.concatenate(sizes).cumsum()]
    return ObjectDatabase(*map(np.concatenate, (boxes, labels, offsets, points, velocities)))
