"""Scans that are bare float32 values: four a point as in KITTI, or five as in nuScenes."""

from pathlib import Path

import numpy as np

from mmsparse.io.cloud import Columns
from mmsparse.io.fields import AXES
from mmsparse.io.limits import check_claim, check_file
from mmsparse.io.scans import MAX_MAGNITUDE
from mmsparse.io.whole_numbers import is_whole

_SAMPLE = 4 * 3 * 5 * 7 * 50  # values; every width that is tried divides it


def read(path: Path) -> Columns:
    size = check_file(path)
    sample = np.fromfile(path, "<f4", _SAMPLE)
    width = 5 if path.name.lower().endswith(".pcd.bin") else _width(sample, size)
    layout = "float32 x, y, z, intensity" + ", ring" * (width == 5)
    if width not in (4, 5):
        raise ValueError(
            f"{path}: seems to have {width} values a point, and a .bin scan has 4 (KITTI) or 5 "
            "(nuScenes); save it as .npy"
        )
    if size == 0 or size % (4 * width):
        raise ValueError(
            f"{path}: truncated, or not a scan: {size:,} bytes are not one or more points of "
            f"{4 * width} bytes ({layout})"
        )
    check_claim(path, size // (4 * width), 4 * width)
    points = np.fromfile(path, "<f4").reshape(-1, width)
    xyz = points[:, :3]
    if np.abs(xyz[np.isfinite(xyz)]).max(initial=0) >= MAX_MAGNITUDE:
        raise ValueError(f"{path}: damaged, or not {layout}")
    return dict(zip((*AXES, "intensity", "ring"), points.T, strict=False))


def _width(sample: np.ndarray, size: int) -> int:
    """The file does not say. But columns differ, so the values' sizes repeat with the width."""
    if len(sample) < _SAMPLE // 10:
        rings = sample[4::5]
        return 5 if size % 16 and size % 20 == 0 and (is_whole(rings) & (rings >= 0)).all() else 4
    with np.errstate(invalid="ignore"):
        values = np.nan_to_num(sample[: len(sample) // 420 * 420], posinf=0, neginf=0)
    values = np.arcsinh(values.astype(np.float64))
    features = np.stack([values, np.abs(values)])
    explained = {
        width: features.reshape(2, -1, width).mean(1).var(1).sum() for width in (3, 4, 5, 6, 7)
    }
    explained[6] *= 0.95  # or it would win wherever three do
    best = max(explained, key=explained.__getitem__)
    return best if explained[best] > 1.5 * explained[4] + 0.03 * features.var(1).sum() else 4
