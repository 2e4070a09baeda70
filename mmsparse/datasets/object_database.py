"""Every labelled object of a dataset with its points, cut out once and cached."""

import hashlib
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsparse.datasets.base import LidarDataset
from mmsparse.utils.boxes import box_of_points
from mmsparse.utils.files import atomic_write, cache_dir, fingerprint
from mmsparse.utils.progress import track

FORMAT_VERSION = 1


class ObjectDatabase(NamedTuple):
    boxes: np.ndarray  # (N, 7)
    labels: np.ndarray  # (N,)
    offsets: np.ndarray  # (N + 1,) where each object's rows of `points` start
    points: np.ndarray  # (P, 4), where they stood in their scans

    def points_of(self, index: int) -> np.ndarray:
        return self.points[self.offsets[index] : self.offsets[index + 1]]


def load_object_database(dataset: LidarDataset) -> ObjectDatabase:
    """Reads the cached database, or builds it if that is absent, damaged or out of date."""
    name, files = dataset.source()
    # The state of the files is kept out of the name, so that a rebuild replaces the old file.
    digest = hashlib.sha256(repr((name, dataset.classes)).encode()).hexdigest()
    path, state = cache_dir() / f"objects-{digest[:16]}.npz", fingerprint(files)
    database = _read(path, state)
    if database is None:
        database = _build(dataset)
        try:
            with atomic_write(path) as file:
                np.savez(file, format_version=FORMAT_VERSION, state=state, **database._asdict())
        except OSError as error:
            warnings.warn(
                f"cannot cache the object database in {path.parent} ({error.strerror}), so every "
                "run will build it; set MMSPARSE_CACHE to another folder",
                stacklevel=2,
            )
    return database


def _read(path: Path, state: str) -> ObjectDatabase | None:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["format_version"] == FORMAT_VERSION and stored["state"] == state:
                return ObjectDatabase(*(stored[field] for field in ObjectDatabase._fields))
    except Exception:  # zipfile and numpy report damage in many ways, and the cure is the same
        pass
    return None


def _build(dataset: LidarDataset) -> ObjectDatabase:
    boxes, labels, sizes, points = [], [], [np.zeros(1, np.int64)], []
    for index in track(range(len(dataset)), "Building the object database"):
        frame = dataset.load(index)
        wanted = frame["labels"] >= 0
        boxes.append(frame["boxes"][wanted])
        labels.append(frame["labels"][wanted])
        owner = box_of_points(frame["points"], boxes[-1])
        rows = np.flatnonzero(owner >= 0)
        points.append(frame["points"][rows[np.argsort(owner[rows], kind="stable")]])
        sizes.append(np.bincount(owner[rows], minlength=len(boxes[-1])))
    offsets = np.concatenate(sizes).cumsum()
    return ObjectDatabase(
        np.concatenate(boxes), np.concatenate(labels), offsets, np.concatenate(points)
    )
