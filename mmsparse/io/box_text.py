"""Boxes as lines of text: seven numbers and a class, or KITTI's objects."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsparse.io import kitti, text
from mmsparse.io.box_headings import BOX, KNOWN, Layout, layout_of
from mmsparse.io.box_json import BoxRow, check_upright, labelcloud_settings, track_id
from mmsparse.io.camera import lidar_yaw
from mmsparse.io.table import Table
from mmsparse.io.text_tables import FRACTION, read_table

# KITTI's camera frame has x right, y down and z forward. This camera sits on the LiDAR.
NOMINAL_CAMERA = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
# Truncation, occlusion, alpha and the image box of a row in that frame.
_NO_IMAGE = [-1, -1, -10, -1, -1, -1, -1]
_LAYOUT = "x y z dx dy dz yaw and a class, which may come first, then perhaps a score"


def read(path: Path, box_z: str, yaw_unit: str | None) -> list[BoxRow]:
    table = read_table(path, KNOWN)
    if not table.rows:
        if table.titles and FRACTION.search(table.lines[table.titles[-1]][:300]):  # a cut box
            raise ValueError(f"{table.where(table.titles[-1])}: expected {_LAYOUT}")
        return []
    width = 0 if kitti.is_heading(table.heading) else len(table.heading)
    rows = [_join_words(table.cells(row), width) for row in table.rows]
    if width:
        layout = layout_of(table.where(table.heading_row), table.heading)
    elif table.heading or (width := len(rows[0])) in (kitti.LABEL_FIELDS, kitti.LABEL_FIELDS + 1):
        return _read_kitti(table, rows)
    else:
        layout = _plain_layout(table.where(table.rows[0]), rows)
    columns = table.columns(width, rows)
    cells = {role: columns[index] for role, index in layout.columns.items()}
    ids = cells.pop("id", [None] * len(rows))
    names, numbers = cells.pop("class"), np.transpose(table.numbers(list(cells.values())))
    layout = Layout(layout.columns, layout.box_z or box_z, layout.yaw_unit or yaw_unit)
    boxes = [
        _box(table.where(row), name, dict(zip(cells, values, strict=True)), layout)
        for row, name, values in zip(table.rows, names, numbers.tolist(), strict=True)
    ]
    boxes = [box._replace(id=track_id(cell)) for box, cell in zip(boxes, ids, strict=True)]
    return boxes if table.heading else list(map(_checked_by_position, boxes))


def _box(where: str, name: str, values: dict[str, float], layout: Layout) -> BoxRow:
    if layout.yaw_unit is None and abs(values["yaw"]) > 4 * math.pi:
        raise ValueError(
            f"{where}: a yaw of {values['yaw']:g} looks like degrees; name its column "
            "`yaw (deg)` in a first line, or state yaw_unit (init's --yaw-unit)"
        )
    to_radians = math.pi / 180 if layout.yaw_unit == "degrees" else 1
    check_upright(where, *(values.get(role, 0) * to_radians for role in ("roll", "pitch")))
    values["yaw"] *= to_radians
    if layout.box_z == "centre":
        values["z"] -= values["dz"] / 2
    velocity = (values["vx"], values["vy"]) if "vx" in values else None
    return BoxRow(where, name, [values[role] for role in BOX], values.get("score"), velocity)


def dependencies(path: Path) -> list[Path]:
    """The files that settle the frame of KITTI's objects."""
    files = (labelcloud_settings(path)[0], _calibration_of(path))
    return [file for file in files if file and file.is_file()]


def _calibration_of(path: Path) -> Path:
    return path.absolute().parent.parent / "calib" / f"{path.stem}.txt"


def dumps(rows: Sequence[BoxRow]) -> str:
    """KITTI's lines, for a camera that sits on the LiDAR and looks along its x."""
    lines = []
    for _, name, (x, y, z, length, width, height, yaw), score, *_ in rows:
        turn = (math.pi / 2 - yaw) % (2 * math.pi) - math.pi
        values = [height, width, length, -y, -z, x, turn] + ([] if score is None else [score])
        word = re.sub(r'[\s#/,;|"]', "_", name)
        lines.append(" ".join([word, *map(str, _NO_IMAGE), *(f"{v:.6f}" for v in values)]) + "\n")
    return "".join(lines)


def _join_words(cells: list[str], width: int) -> list[str]:
    """A class of several words, such as `traffic cone`, need not be quoted."""
    if len(text.trimmed(cells[:])) <= width:
        return cells
    joined = cells[:1]
    for cell in text.trimmed(cells[1:]):
        if cell and joined[-1] and not text.is_numeric(cell) and not text.is_numeric(joined[-1]):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def _plain_layout(where: str, rows: list[list[str]]) -> Layout:
    def holds_ids(column: int) -> bool:
        cells = [cells[column] for cells in rows if len(cells) > column]
        return all(not text.is_numeric(cell) or text.to_float(cell).is_integer() for cell in cells)

    if len(first := rows[0]) not in (8, 9):
        raise ValueError(f"{where}: {len(first)} values; expected {_LAYOUT}")
    if words := [index for index, cell in enumerate(first) if not text.is_numeric(cell)]:
        places = [words[-1] if words[-1] in (7, 8) else 0]
        if places == [8] and first[0].isdecimal() and holds_ids(0):
            places.append(0)  # perhaps an id, the box and its class
    else:
        # With `3 ... 0.0`, the class is the one that is written as an integer.
        places = [column for column in (0, 7) if holds_ids(column)] or [7]
        places = [column for column in places if first[column].isdecimal()] or places
    if len(places) > 1:
        raise ValueError(
            f"{where}: the first value may be x, or a class or id; name the columns in a first line"
        )
    others = (index for index in range(len(first)) if index != places[0])
    columns = dict(zip((*BOX, "score"), others, strict=False))
    return Layout(columns | {"class": places[0]})


def _checked_by_position(box: BoxRow) -> BoxRow:
    """Without a heading, only their values show that the class and the score were found."""
    if not 0 <= (box.score or 0) <= 1:
        raise ValueError(
            f"{box.where}: a score of {box.score:g}; quote a class that ends in a number, or "
            "name the columns in a first line"
        )
    if box.name.isdecimal() or not text.is_numeric(box.name):
        return box
    if not (number := text.to_float(box.name)).is_integer():
        raise ValueError(f"{box.where}: {box.name[:40]} is not a class; expected {_LAYOUT}")
    return box._replace(name=str(int(number)))  # np.savetxt writes class 1 as 1.000e+00


def _read_kitti(table: Table, rows: list[list[str]]) -> list[BoxRow]:
    objects = [
        (table.where(row), cells[0], kitti.object_values(table.where(row), cells))
        for row, cells in zip(table.rows, rows, strict=True)
        if kitti.kitti_spelling("".join(cells[:1])) != "DontCare"
    ]
    if not objects:
        return []
    stated = labelcloud_settings(table.path)[1]
    camera = _camera(table.path, stated, [values[:7] for _, _, values in objects])
    boxes: list[BoxRow] = []
    for where, name, values in objects:
        height, width, length, x, y, z, turn = values[7:14]
        if camera is None:
            z -= height / 2
        else:
            with np.errstate(all="ignore"):
                x, y, z, _ = np.linalg.inv(camera) @ [x, y, z, 1]
                # labelCloud leaves the calibration out of its angle, and adds half a circle.
                if stated == "kitti" and camera is not NOMINAL_CAMERA:
                    turn = math.pi / 2 - turn
                else:
                    turn = float(lidar_yaw(camera, np.array(turn)))
        score = values[14] if values[14:] else None
        boxes.append(BoxRow(where, name, [x, y, z, length, width, height, turn], score))
    return boxes


def _camera(path: Path, stated: object, image_parts: list[list[float]]) -> np.ndarray | None:
    """LiDAR to camera (4, 4), or None for labelCloud's rows of centres in the LiDAR frame."""
    if all(part == _NO_IMAGE for part in image_parts):
        return NOMINAL_CAMERA
    if stated == "kitti_untransformed":
        return None
    calibration = _calibration_of(path)
    if calibration.is_file():
        return kitti.read_calibration(calibration)[0]
    raise ValueError(
        f"{path}: KITTI's objects are in a camera's frame, and {calibration} is missing. If they "
        'are labelCloud\'s, put its _classes.json, with {"format": "kitti_untransformed"}, '
        "beside them"
    )
