"""Tables of poses and of times: KITTI's, TUM's, and those with a heading."""

import csv
import io
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsparse.io import text
from mmsparse.io.fields import plain_name, unit
from mmsparse.io.limits import MAX_COORDINATE
from mmsparse.io.poses import Trajectory, pose_of, seconds_text, values_of
from mmsparse.io.table import Table
from mmsparse.io.text_tables import read_table

MAX_TABLE_BYTES = 256 << 20
_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_COLUMNS = {name: name for name in _POSE} | {f"t{axis}": axis for axis in "xyz"}
_COLUMNS |= dict.fromkeys(("file", "filename", "name", "cloud"), "file")
_COLUMNS |= dict.fromkeys(("stamp", "timestamp", "time_stamp", "time", "t"), "stamp")
_MATRIX_WIDTHS = (12, 16)
_BY_WIDTH = {1: ["stamp"], 8: ["stamp", *_POSE]}
_TIME_UNITS = {"s": 9, "ms": 6, "us": 3, "ns": 0}  # powers of ten, to nanoseconds
_TELLING_TRAVEL = 2.0
_FORMATS = (
    "a row holds KITTI's 12 numbers, a 4 x 4 matrix, TUM's stamp x y z qx qy qz qw, or a stamp; "
    "or a heading names those columns, and perhaps file"
)


class PoseTable(NamedTuple):
    """A column that the file lacks is None, and so is the pose of a row that has it empty."""

    path: Path
    files: list[str] | None
    stamps: list[int] | None
    poses: list[np.ndarray | None] | None
    of_matrices: bool = False


def read_pose_table(path: Path) -> PoseTable:
    table = read_table(path, _COLUMNS, limit=MAX_TABLE_BYTES)
    if not table.rows:
        raise ValueError(f"{path}: has no rows; {_FORMATS}")
    heading = text.trimmed(list(table.heading))
    width = len(heading) or len(text.trimmed(table.cells(table.rows[0])))
    names = [_COLUMNS.get(plain_name(name), "") for name in heading] or _BY_WIDTH.get(width, [])
    if width in _MATRIX_WIDTHS and not {"file", "stamp", "qw"} & set(names):
        return PoseTable(path, None, None, _matrices(table, width), of_matrices=True)
    known = list(filter(None, names))
    has_poses = set(_POSE) <= set(known)
    if len(set(known)) < len(known) or not (has_poses or ("stamp" in known and width <= 2)):
        found = f"the columns {', '.join(heading)[:200]}" if heading else f"{width} values a row"
        raise ValueError(f"{path}: has {found}, but {_FORMATS}")
    columns = dict(zip(names, table.columns(width), strict=True))
    units = dict(zip(names, map(unit, heading), strict=False))
    stamps = _stamps(table, columns["stamp"], units.get("stamp", "")) if "stamp" in names else None
    if stamps and "file" not in names:  # a recording's own clock may jump back
        stalls = [False, *(later <= earlier for earlier, later in pairwise(stamps))]
        _refuse(table, stalls, "its stamp is not after the one before, perhaps as digits were lost")
    elif stamps and len(set(stamps)) <= len(stamps) / 2:
        raise ValueError(f"{path}: most stamps repeat another, perhaps as digits were lost")
    poses = _poses(table, [columns[name] for name in _POSE]) if has_poses else None
    return PoseTable(path, columns.get("file"), stamps, poses)


def pose_table_text(
    files: Sequence[str], stamps: Sequence[int], poses: Sequence[np.ndarray | None]
) -> bytes:
    """A CSV file. Without any `poses`, it is a table of times. It may lack `stamps` instead."""
    writer = csv.writer(lines := io.StringIO(), lineterminator="\n")
    writer.writerow(["file", *(["stamp"] if stamps else ()), *(_POSE if poses else ())])
    for index, file in enumerate(files):
        stamp = [seconds_text(stamps[index])] if stamps else []
        pose = poses[index] if poses else None
        values = [""] * 7 if pose is None else [f"{value:.9f}" for value in values_of(pose)]
        name = file if file[0].isalnum() else f"./{file}"  # neither a formula nor a comment
        writer.writerow([name, *stamp, *(values if poses else ())])
    return text.encode(lines.getvalue())


def trajectory_of(table: PoseTable) -> Trajectory:
    """Of a table that has stamps and poses."""
    pairs = zip(table.stamps or (), table.poses or (), strict=True)
    known = {stamp: values_of(pose) for stamp, pose in pairs if pose is not None}
    if not known:
        raise ValueError(f"{table.path}: all its poses are empty")
    return Trajectory(list(known), list(known.values()))


def lidar_poses(table: PoseTable, folders: Sequence[Path] = ()) -> list[Any]:
    """KITTI's poses are its camera's, which show themselves by travelling along their z.

    Its `calib.txt` is looked for beside the table, and in `folders`.
    """
    poses: Any = table.poses
    if poses is None:
        raise ValueError(f"{table.path}: has times, but no poses")
    pairs = pairwise(poses) if table.of_matrices else ()
    travel = np.abs(sum((np.linalg.solve(*pair)[:3, 3] for pair in pairs), np.zeros(3)))
    if travel.argmax() != 2:
        return poses
    calibrations = [folder / "calib.txt" for folder in (table.path.parent, *folders)]
    for calibration in filter(Path.is_file, calibrations):
        for line in text.read_text(calibration).splitlines():
            key, *values = line.split() or [""]
            if key == "Tr:" and len(values) == 12 and all(map(text.is_numeric, values)):
                to_camera = np.r_[list(map(text.to_float, values)), 0, 0, 0, 1].reshape(4, 4)
                return [np.linalg.solve(to_camera, pose @ to_camera) for pose in poses]
    if travel[2] > _TELLING_TRAVEL:
        raise ValueError(
            f"{table.path}: these poses travel along their z, as a camera's do. Put KITTI's "
            "calib.txt beside them, or give the LiDAR's own in TUM's format"
        )
    return poses


def stamp_in(number: str, stated_unit: str = "") -> int:
    """Seconds, unless it is so large that only a finer unit makes a date of it."""
    value = Decimal(text.plain_digits(number))
    by_size = 9 - 3 * min(max(value.adjusted() - 8, 0) // 3, 3)
    return int(value.scaleb(_TIME_UNITS.get(stated_unit, by_size)).to_integral_value())


def _stamps(table: Table, cells: list[str], stated_unit: str) -> list[int]:
    _refuse(table, ~(np.abs(table.numbers([cells])[0]) < 4e18), "its stamp is missing or too large")
    stamps = [stamp_in(cell, stated_unit) for cell in cells]
    _refuse(table, [abs(stamp) >= 2**62 for stamp in stamps], "its stamp is too large")
    return stamps


def _poses(table: Table, columns: list[list[str]]) -> list[np.ndarray | None]:
    values = np.column_stack(table.numbers(columns))
    empty = np.isnan(values).all(1)
    _refuse(table, ~(empty | _in_bounds(values)), "a value is missing or too large")
    length = np.linalg.norm(values[:, 3:], axis=1)
    _refuse(table, np.abs(length - 1) > 0.01, "qx qy qz qw are not a rotation, whose length is 1")
    return [None if blank else pose_of(row) for blank, row in zip(empty, values, strict=True)]


def _matrices(table: Table, width: int) -> list[np.ndarray | None]:
    values = np.column_stack(table.parse(width))
    _refuse(table, ~_in_bounds(values), "a value is missing or too large")
    poses = np.tile(np.eye(4), (len(values), 1, 1))
    poses.reshape(-1, 16)[:, :width] = values
    turns = poses[:, :3, :3]
    skewed = np.abs(turns @ turns.transpose(0, 2, 1) - np.eye(3)).max((1, 2)) > 0.01
    wrong = skewed | (np.linalg.det(turns) < 0) | (poses[:, 3] != [0, 0, 0, 1]).any(1)
    _refuse(table, wrong, "not a rotation and a translation, written row by row")
    return list(poses)


def _in_bounds(values: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(values) <= MAX_COORDINATE).all(1))


def _refuse(table: Table, wrong: Sequence[bool] | np.ndarray, problem: str) -> None:
    if (rows := np.flatnonzero(wrong)).size:
        raise ValueError(f"{table.where(table.rows[rows[0]])}: {problem}")
