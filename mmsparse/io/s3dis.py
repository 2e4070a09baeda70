"""The rooms of S3DIS: a folder `Annotations`, with a text file for each object."""

import filecmp
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsparse.io import text
from mmsparse.io.cloud import PointCloud, make_cloud
from mmsparse.io.fields import AXES, COLOURS
from mmsparse.io.points import read_points
from mmsparse.io.table import Table

CLASSES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)
_LABELS = {name: label for label, name in enumerate(CLASSES)}
_LABELS["stairs"] = _LABELS["clutter"]  # as the benchmark counts them
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COPY = re.compile(r" \(\d+\)$")


class Room(NamedTuple):
    xyz: np.ndarray  # (P, 3) float32, from the room's lowest corner
    colours: np.ndarray  # (P, 3) uint8
    labels: np.ndarray  # (P,) uint8, into CLASSES


def object_files(room: Path) -> list[Path]:
    """The files of a room's objects, without the litter of file managers."""
    folders = [path for path in room.iterdir() if path.name.lower() == "annotations"]
    files = [path for folder in folders for path in sorted(folder.iterdir()) if _is_object(path)]
    if not files:
        raise ValueError(f"{room}: no Annotations/CLASS_N.txt files")
    return files


def _is_object(path: Path) -> bool:
    if path.suffix.lower() != ".txt" or path.name.startswith("."):
        return False
    original = path.with_stem(_COPY.sub("", path.stem))  # of a `wall_3 (1).txt`
    return original == path or not (original.exists() and filecmp.cmp(original, path, False))


def read_room(files: list[Path]) -> Room:
    labels = [_label(path) for path in files]
    clouds = [_read_object(path) for path in files]
    xyz = np.concatenate([cloud.xyz for cloud in clouds])
    if not len(xyz):
        raise ValueError(f"{files[0]}: holds no finite points, and nor does the rest of its room")
    return Room(
        (xyz - xyz.min(0)).astype(np.float32),
        np.concatenate([_colours(*pair) for pair in zip(clouds, files, strict=True)]),
        np.repeat(np.array(labels, np.uint8), [len(cloud.xyz) for cloud in clouds]),
    )


def _label(path: Path) -> int:
    name = path.stem.partition("_")[0].lower()
    if name not in _LABELS:
        raise ValueError(f"{path}: {name!r} is not an S3DIS class; there are {', '.join(_LABELS)}")
    return _LABELS[name]


def _read_object(path: Path) -> PointCloud:
    try:
        return read_points(path)
    except ValueError:
        # One line of the release has a control character where a space belongs.
        lines = text.read_lines(path)
        mended = [_CONTROL.sub(" ", line) for line in lines]
        if mended == lines:
            raise
    columns = Table(path, mended, text.filled_rows(mended)).parse(6)
    return make_cloud(path, dict(zip((*AXES, *COLOURS), columns, strict=True)))


def _colours(cloud: PointCloud, path: Path) -> np.ndarray:
    columns = [cloud.fields.get(name) for name in COLOURS]
    if all(column is not None and column.dtype.kind in "iuf" for column in columns):
        colours = np.stack([cloud.fields[name] for name in COLOURS], 1)
        if np.array_equal(colours, np.round(colours).clip(0, 255)):
            return colours.astype(np.uint8)
    raise ValueError(f"{path}: each line must be x, y, z and three whole colours from 0 to 255")
