"""The binary scans and point labels of KITTI, SemanticKITTI and nuScenes."""

import os
from collections.abc import Sequence

import numpy as np

from mmsparse.io.limits import MAX_POINTS
from mmsparse.utils.files import StrPath

MAX_MAGNITUDE = 1e7  # beyond it float32 cannot tell metres apart: the bytes are something else
KITTI_COLUMNS = ("x", "y", "z", "reflectance")
NUSCENES_COLUMNS = ("x", "y", "z", "intensity", "ring")
LABEL_BYTES = 4


def count_points(path: StrPath, columns: Sequence[str] = KITTI_COLUMNS) -> int:
    """The number of points in a scan, from its size alone."""
    size, point_bytes = os.path.getsize(path), 4 * len(columns)
    if size == 0 or size % point_bytes:
        raise ValueError(
            f"{path}: truncated, or not a scan: it has {size} bytes, and a scan is one or more "
            f"points of {point_bytes} bytes (float32 {', '.join(columns)})"
        )
    if size // point_bytes > MAX_POINTS:
        raise ValueError(f"{path}: {size // point_bytes:,} points; the limit is {MAX_POINTS:,}")
    return size // point_bytes


def read_scan(path: StrPath) -> np.ndarray:
    """Reads a KITTI `.bin` scan: (P, 4) float32 x, y, z, reflectance, without non-finite points."""
    return read_labelled_scan(path, None)[0]


def read_sweep(path: StrPath) -> np.ndarray:
    """The same for a nuScenes scan, (P, 5)."""
    return read_labelled_scan(path, None, NUSCENES_COLUMNS)[0]


def check_point_labels(path: StrPath, points: int) -> None:
    size = os.path.getsize(path)
    if size != points * LABEL_BYTES:
        raise ValueError(
            f"{path}: {size} bytes, but the {points} points of its scan need "
            f"{points * LABEL_BYTES}; one of the two files is truncated"
        )


def read_labelled_scan(
    path: StrPath, label_path: StrPath | None, columns: Sequence[str] = KITTI_COLUMNS
) -> tuple[np.ndarray, np.ndarray | None]:
    """A scan as `read_scan` gives it, and the raw class id of each of its points: (P,) uint16."""
    count = count_points(path, columns)
    points = np.fromfile(path, "<f4").reshape(count, len(columns))
    ids = None
    if label_path is not None:
        check_point_labels(label_path, count)
        ids = np.fromfile(label_path, "<u4").astype(np.uint16)  # the high half is the instance
    if not (points.min() > -MAX_MAGNITUDE and points.max() < MAX_MAGNITUDE):  # also for NaN
        finite = np.isfinite(points).all(1)
        points, ids = points[finite], None if ids is None else ids[finite]
        if not len(points) or np.abs(points).max() >= MAX_MAGNITUDE:
            raise ValueError(f"{path}: damaged, or not float32 {', '.join(columns)}")
    return points, ids
