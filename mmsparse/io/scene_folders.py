"""Pointcept's scenes: a folder with `coord.npy`, and a `.npy` file for each other field."""

import re
from pathlib import Path

from mmsparse.io.arrays import read_array, read_npy
from mmsparse.io.cloud import Columns
from mmsparse.io.fields import COLOURS, NORMAL

COORD = "coord.npy"
_MEMBER = re.compile(r"(color|normal|strength|segment\d*|instance\d*)\.npy")
_NAMES = {"color": COLOURS, "normal": NORMAL, "strength": ("intensity",)}


def is_scene(path: Path) -> bool:
    """Whether `path` stands for its folder."""
    return path.name == COORD


def is_member(path: Path) -> bool:
    """Whether `path` holds a field of a scene, if its folder is one."""
    return _MEMBER.fullmatch(path.name) is not None


def members(path: Path) -> list[Path]:
    """The other files that are read with the cloud `path`."""
    return sorted(filter(is_member, path.parent.iterdir())) if is_scene(path) else []


def as_one_file(path: Path) -> Path:
    """`room.npy` for `room/coord.npy`, as the folder has the name. Other paths stay as they are."""
    return path.parent.with_name(f"{path.parent.name}.npy") if _is_named_scene(path) else path


def _is_named_scene(path: Path) -> bool:
    return is_scene(path) and path.parent.name not in ("", "..")


def read(path: Path) -> Columns:
    columns = read_npy(path)
    count = len(columns["x"]) if "x" in columns else 0
    for member in members(path):
        array, names = read_array(member), _NAMES.get(member.stem, (member.stem,))
        table = array[:, None] if array.ndim == 1 else array
        if member.stem not in _NAMES and table.ndim == 2:
            table = table[:, :1]  # of a point's several labels, the first is the main one
        if table.shape != (count, len(names)) or array.dtype.kind not in "iuf":
            raise ValueError(
                f"{member}: must be ({count}, {len(names)}) numbers to go with {COORD}, not "
                f"{array.shape} {array.dtype}"
            )
        columns |= zip(names, table.T, strict=True)
    return columns
