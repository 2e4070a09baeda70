"""Files of 3D boxes. A box is (x, y, z bottom, dx, dy, dz, yaw), in the frame of its cloud."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.io import box_exports, box_json, box_text
from mmsparse.io.box_json import BoxRow
from mmsparse.io.limits import MAX_COORDINATE
from mmsparse.io.text import composed
from mmsparse.utils.files import StrPath, atomic_write

BOX_SUFFIXES = (".json", ".txt", ".csv", ".tsv")
"""The suffixes that `read_boxes` reads."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """The G boxes of one cloud, in its frame and units. Numbers are kept as float64 arrays.

    Attributes:
        boxes: (G, 7) rows of x, y, z, dx, dy, dz, yaw. x and y are the centre and z is the bottom.
            Yaw is in radians, counter-clockwise from x.
        names: The class of each box. It is kept as a list.
        scores: (G,) confidences, or None.
        velocities: (G, 2) speeds along x and y, with NaN for unknown, or None.
        ids: (G,) int64 track ids, with -1 for a box that has none, or None. An object keeps its id
            from one cloud to the next.
    """

    boxes: np.ndarray
    names: Sequence[str]
    scores: np.ndarray | None = None
    velocities: np.ndarray | None = None
    ids: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", [str(name) for name in self.names])
        count = len(self.names)
        shapes = {
            "boxes": (count, 7),
            "scores": (count,),
            "velocities": (count, 2),
            "ids": (count,),
        }
        for key, shape in shapes.items():
            if key == "boxes" or getattr(self, key) is not None:
                values = np.asarray(getattr(self, key), np.int64 if key == "ids" else np.float64)
                if values.shape != shape and (count or values.size):
                    raise ValueError(f"{key} must be {shape} for {count} names, not {values.shape}")
                object.__setattr__(self, key, values.reshape(shape))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: np.ndarray) -> "Boxes":
        """The boxes at (K,) indices, or where a (G,) mask is true."""
        rows = np.arange(len(self))[rows]
        optional = (self.scores, self.velocities, self.ids)
        return Boxes(
            self.boxes[rows],
            [self.names[row] for row in rows],
            *(None if values is None else values[rows] for values in optional),
        )


def read_boxes(
    path: StrPath,
    wrap: bool = True,
    box_z: str = "bottom",
    yaw_unit: str | None = None,
    cloud: StrPath | None = None,
) -> Boxes:
    """Reads text lines, KITTI's objects, our JSON, or the files of a labelling tool.

    Args:
        path: The file, with one of `BOX_SUFFIXES`.
        wrap: Whether to bring each yaw between -pi and pi.
        box_z: What z is in the file, "bottom" or "centre".
        yaw_unit: "radians", "degrees", or None for not stated. Like `box_z`, it counts only where
            neither the format nor a heading settles the matter.
        cloud: The path of the cloud whose boxes to read, where the file labels many: Supervisely's
            `annotation.json`, and CVAT's `tracklet_labels.xml` and Datumaro files.

    Returns:
        The boxes in their cloud's frame, with z at the bottom and yaw in radians.

    Raises:
        ValueError: The file is damaged or ambiguous. The message names it.
    """
    if box_z not in ("bottom", "centre"):
        raise ValueError(f"box_z must be bottom or centre, not {box_z!r}")
    if yaw_unit not in ("radians", "degrees", None):
        raise ValueError(f"yaw_unit must be radians or degrees, not {yaw_unit!r}")
    path = Path(path)
    rows = _read_rows(path, box_z, yaw_unit, cloud)
    for row in rows:
        _check(row)
    boxes = np.array([row.box for row in rows], np.float64).reshape(-1, 7)
    outside = wrap & (np.abs(boxes[:, 6]) > np.pi)
    boxes[outside, 6] = (boxes[outside, 6] + np.pi) % (2 * np.pi) - np.pi
    scores = _filled([row.score for row in rows], 1.0)  # a box that someone drew is certain
    velocities = _filled([row.velocity for row in rows], (np.nan, np.nan))
    ids = _filled([row.id for row in rows], -1)
    return Boxes(boxes, [composed(row.name.strip()) for row in rows], scores, velocities, ids)


def _read_rows(path: Path, box_z: str, yaw_unit: str | None, cloud: StrPath | None) -> list[BoxRow]:
    if box_exports.cloud_folder(path):
        if cloud is None:
            raise ValueError(f"{path}: labels many clouds; say whose boxes to read, with `cloud`")
        return box_exports.read_for(path, Path(cloud)).rows
    if path.suffix.lower() not in BOX_SUFFIXES:
        raise ValueError(f"{path}: boxes are read from {' '.join(BOX_SUFFIXES)}")
    if path.suffix.lower() != ".json":
        return box_text.read(path, box_z, yaw_unit)
    if box_exports.is_annotation(document := box_json.load_json(path)):
        return box_exports.read_annotation(path, document).rows
    return box_json.read(path, document, yaw_unit)


def box_dependencies(path: StrPath) -> list[Path]:
    """Lists the other files that can shape how a box file is read, such as its calibration.

    Args:
        path: The box file.

    Returns:
        The absolute paths of those that exist.
    """
    path = Path(path)
    if box_exports.cloud_folder(path):
        return box_exports.dependencies(path)
    return (box_json if path.suffix.lower() == ".json" else box_text).dependencies(path)


def write_boxes(
    path: StrPath,
    boxes: Boxes,
    stamp: int | None = None,
    point_range: Sequence[float] | None = None,
) -> None:
    """Writes boxes to a file, whole or not at all.

    Args:
        path: A `.json` file for our JSON, or a `.txt` file for KITTI's lines, which have no
            place for velocities, ids, `stamp` and `point_range`.
        boxes: The boxes, in their cloud's frame.
        stamp: The time of the cloud, in nanoseconds.
        point_range: (x0, y0, z0, x1, y1, z1), where a detector looked for them. `show` draws it.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".txt"):
        raise ValueError(f"{path}: boxes are written to .json or .txt")
    columns = (
        [None] * len(boxes) if values is None else values.tolist()
        for values in (boxes.boxes, boxes.scores, boxes.velocities, boxes.ids)
    )
    places = (f"{path}, box {index + 1}" for index in range(len(boxes)))
    rows = list(map(BoxRow._make, zip(places, boxes.names, *columns, strict=True)))
    for row in rows:
        _check(row)
    text = box_json.dumps(rows, stamp, point_range) if suffix == ".json" else box_text.dumps(rows)
    with atomic_write(path) as file:
        file.write(text.encode())


def _filled(values: list[Any], default: Any) -> np.ndarray | None:
    if all(value is None for value in values):
        return None
    return np.array([default if value is None else value for value in values])


def _check(row: BoxRow) -> None:
    numbers = (*row.box, row.score or 0, *(v for v in row.velocity or () if not np.isnan(v)))
    if not all(abs(value) <= MAX_COORDINATE for value in numbers):  # false for NaN
        raise ValueError(f"{row.where}: a number is not finite, or beyond {MAX_COORDINATE:g}")
    if min(row.box[3:6]) <= 0:
        raise ValueError(f"{row.where}: length, width and height must be positive")
    if not row.name.strip():
        raise ValueError(f"{row.where}: has no class")
    if any("\ud800" <= character <= "\udfff" or character == "\0" for character in row.name):
        raise ValueError(f"{row.where}: its class is not UTF-8 text")
