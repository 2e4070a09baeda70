"""CVAT's "Kitti Raw Format": an XML file of tracks, in which a box has its middle and `l` is up."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mmsparse.io.box_json import BoxRow, check_upright
from mmsparse.io.json_items import from_centre
from mmsparse.io.limits import MAX_EXPORT_BYTES, blaming, check_file
from mmsparse.io.points import read_points
from mmsparse.io.text import read_text
from mmsparse.utils.boxes import box_of_points

FILE_NAME, FRAME_LIST, CLOUDS = "tracklet_labels.xml", "frame_list.txt", "velodyne_points/data"
_ABSENT = ("2", "99", "TruncationStates.OUT_IMAGE")  # truncations that fill the gaps of a track
_PROBED_CLOUDS = 30
_OBLONG = 1.2  # the ratio of a box's sides from which a swap matters
_MAJORITY = 0.75


def read(path: Path) -> dict[str, list[BoxRow]]:
    """The boxes of each cloud, by its path under `CLOUDS`."""
    check_file(path, MAX_EXPORT_BYTES)
    with blaming(path, "a list of tracklets"):
        tracks = ElementTree.parse(path).findall("tracklets/item")
    names, frames = _frame_names(path.with_name(FRAME_LIST)), defaultdict(list)
    for number, track in enumerate(tracks, 1):
        where = f"{path}, tracklet {number}"
        first, *size = _numbers(where, track, "first_frame w h l")
        if min(size) <= 0:
            raise ValueError(f"{where}: h, w and l must be positive")
        for frame, pose in enumerate(track.findall("poses/item"), int(first)):
            if pose.findtext("truncation", "").strip() not in _ABSENT:
                *centre, yaw, roll, pitch = _numbers(where, pose, "tx ty tz rz rx ry")
                check_upright(where, roll, pitch)
                box = from_centre(centre, size, [yaw])
                row = BoxRow(where, track.findtext("objectType", ""), box, None, None, number)
                frames[f"{names.get(frame, f'{frame:010}')}.pcd"].append(row)
    if _h_is_along_x(path, frames):
        return {name: list(map(_swapped, rows)) for name, rows in frames.items()}
    return dict(frames)


def _numbers(where: str, element: ElementTree.Element, tags: str) -> list[float]:
    try:
        values = [float(element.findtext(tag, "")) for tag in tags.split()]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise ValueError(f"{where}: needs a number in each of {tags}")
    return values


def _frame_names(path: Path) -> dict[int, str]:
    lines = map(str.strip, read_text(path).splitlines()) if path.is_file() else ()
    pairs = [line.split(maxsplit=1) for line in lines if line and line[0] != "#"]
    if not all(len(pair) == 2 and pair[0].isdecimal() for pair in pairs):
        raise ValueError(f"{path}: each line must have a frame's number and its name")
    return {int(number): name for number, name in pairs}


def _swapped(row: BoxRow) -> BoxRow:
    x, y, z, length, width, *rest = row.box
    return row._replace(box=[x, y, z, width, length, *rest])


def _h_is_along_x(path: Path, frames: Mapping[str, list[BoxRow]]) -> bool:
    """Versions of CVAT's exporter differ in this and do not say so, so the points decide."""
    oblong = {
        cloud: kept
        for name, rows in frames.items()
        if (kept := [row for row in rows if max(row.box[3:5]) > _OBLONG * min(row.box[3:5])])
        and (cloud := path.parent / CLOUDS / name).is_file()
    }
    votes = []
    for cloud in list(oblong)[:: -(-len(oblong) // _PROBED_CLOUDS) or 1]:
        xyz = read_points(cloud).xyz
        votes += [_points_in(xyz, _swapped(row)) - _points_in(xyz, row) for row in oblong[cloud]]
    for_h, for_w = (np.count_nonzero(sign * np.array(votes) > 0) for sign in (1, -1))
    if votes and max(for_h, for_w) <= _MAJORITY * (for_h + for_w):
        raise ValueError(
            f"{path}: versions of CVAT differ in whether h or w is a box's length, and the points "
            'do not show which it is here; export the task as "Sly Point Cloud Format"'
        )
    return bool(for_h > for_w)


def _points_in(xyz: np.ndarray, row: BoxRow) -> int:
    """Those above the box's lowest fifth, where the ground would be."""
    *origin, length, width, height, yaw = row.box
    box = np.array([[0, 0, height / 5, length, width, height * 4 / 5, yaw]], np.float32)
    return int(np.count_nonzero(box_of_points((xyz - origin).astype(np.float32), box) == 0))
