"""What the heading of a box file says: where each value stands, and its convention."""

import re
from typing import NamedTuple

from mmsparse.io.fields import AXES, one_unit, plain_name, unit

BOX = ("x", "y", "z", "dx", "dy", "dz", "yaw")
_CENTRES = {axis: (f"c{axis}", f"center_{axis}", f"centre_{axis}") for axis in AXES}
_CLASS = ("class", "name", "label", "type", "category", "class_name", "category_name", "class_id")
_ID = ("track_id", "obj_id", "object_id", "instance_id", "id")
_NAMES = {
    "x": ("x", *_CENTRES["x"]),
    "y": ("y", *_CENTRES["y"]),
    "z": ("z", "z_bottom", "bottom_z", *_CENTRES["z"]),
    "dx": ("dx", "length", "l", "size_x"),
    "dy": ("dy", "width", "w", "size_y"),
    "dz": ("dz", "height", "h", "size_z"),
    "yaw": ("yaw", "heading", "heading_angle", "rotation", "angle", "rz", "yaw_deg", "yaw_rad"),
    "roll": ("roll", "rx"),
    "pitch": ("pitch", "ry"),
    "score": ("score", "confidence"),
    "vx": ("vx", "velocity_x", "vel_x", "v_x"),
    "vy": ("vy", "velocity_y", "vel_y", "v_y"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
KNOWN = {*_ROLES, *_CLASS}
_ANGLE_UNITS = dict.fromkeys(("deg", "degree", "degrees", "°"), "degrees")
_ANGLE_UNITS |= dict.fromkeys(("rad", "radian", "radians"), "radians")
_PLACE = re.compile(r"[, ]*(bottom|center|centre)[, ]*")  # as in `z (centre, m)`


class Layout(NamedTuple):
    columns: dict[str, int]  # of "class", "id", BOX, and any other keys of _NAMES
    box_z: str | None = None
    yaw_unit: str | None = None


def layout_of(where: str, cells: list[str]) -> Layout:
    names = list(map(plain_name, cells))
    in_camera_frame = {"alpha", "truncated", "truncation"} & set(names)
    if in_camera_frame or set(BOX) - set(map(_ROLES.get, names)) or not set(_CLASS) & set(names):
        raise ValueError(
            f"{where}: this heading is not understood; name the columns class, {', '.join(BOX)}, "
            "or remove the line if it is a title. (KITTI's ry is in a camera's frame, so it is "
            "read only with all of KITTI's 15 columns, in their order.)"
        )
    columns = {"class": next(names.index(name) for name in _CLASS if name in names)}
    if ids := [names.index(name) for name in _ID if name in names]:
        columns["id"] = ids[0]
    for index, name in enumerate(names):
        if (role := _ROLES.get(name)) and columns.setdefault(role, index) != index:
            raise ValueError(f"{where}: both {names[columns[role]]} and {name} give {role}")
    if ("vx" in columns) != ("vy" in columns):
        raise ValueError(f"{where}: a velocity needs both vx and vy")

    units = {role: unit(cells[index]) for role, index in columns.items()}
    length = one_unit(where, (_PLACE.sub("", units[role]) for role in BOX[:6]))
    yaw = units["yaw"] or names[columns["yaw"]].partition("yaw_")[2]
    angles = [name for name, kind in _ANGLE_UNITS.items() if kind == _ANGLE_UNITS.get(yaw)]
    allowed = dict.fromkeys(("yaw", "roll", "pitch"), angles)
    allowed |= {"vx": [f"{length}/s"], "vy": [f"{length}/s"]}
    for role, own in (units | {"yaw": yaw}).items():
        if own and role in allowed and own not in allowed[role]:
            raise ValueError(
                f"{where}: cannot use {own!r} for {role}; angles are all in deg or all in rad, "
                f"and speeds in {length}/s"
            )
    z = f"{names[columns['z']]} {units['z']}"
    box_z = "bottom" if "bottom" in z else "centre" if re.search("center|centre|cz", z) else None
    return Layout(columns, box_z, _ANGLE_UNITS.get(yaw))
