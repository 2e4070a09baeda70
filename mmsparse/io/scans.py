"""The binary scans and point labels of KITTI and SemanticKITTI."""

import os

import numpy as np

from mmsparse.utils.files import StrPath

MAX_POINTS = 50_000_000
MAX_MAGNITUDE = 1e7  # beyond it float32 cannot tell metres apart: the bytes are something else
POINT_BYTES = 16
LABEL_BYTES = 4


def count_points(path: StrPath) -> int:
    """The number of points in a scan, from its size alone."""
    size = os.path.getsize(path)
    if size == 0 or size % POINT_BYTES:
        raise ValueError(
            f"{path}: truncated, or not a scan: it has {size} bytes, and a scan is one or more "
            f"points of {POINT_BYTES} bytes (float32 x, y, z, reflectance)"
        )
    if size // POINT_BYTES > MAX_POINTS:
        raise ValueError(f"{path}: {size // POINT_BYTES:,} points; the limit is {MAX_POINTS:,}")
    return size // POINT_BYTES


def read_scan(path: StrPath) -> np.ndarray:
    """Reads a KITTI `.bin` scan: (P, 4) float32 x, y, z, reflectance, without non-finite points."""
    return read_labelled_scan(path, None)[0]


def check_point_labels(path: StrPath, points: int) -> None:
    size = os.path.getsize(path)
    if size != points * LABEL_BYTES:
        raise ValueError(
            f"{path}: {size} bytes, but the {points} points of its scan need "
            f"{points * LABEL_BYTES}; one of the two files is truncated"
        )


def read_labelled_scan(
    path: StrPath, label_path: StrPath | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """A scan as `read_scan` gives it, and the raw class id of each of its points: (P,) uint16."""
    count = count_points(path)
    points = np.fromfile(path, "<f4").reshape(count, 4)
    ids = None
    if label_path is not None:
        check_point_labels(label_path, count)
        ids = np.fromfile(label_path, "<u4").astype(np.uint16)  # the high half is the instance
    if not (points.min() > -MAX_MAGNITUDE and points.max() < MAX_MAGNITUDE):  # also for NaN
        finite = np.isfinite(points).all(1)
        points, ids = points[finite], None if ids is None else ids[finite]
        if not len(points) or np.abs(points).max() >= MAX_MAGNITUDE:
            raise ValueError(f"{path}: damaged, or not float32 x, y, z, reflectance")
    return points, ids
