"""KITTI's tracking labels: one file for a sequence, with a frame and an id before each object."""

from pathlib import Path

import numpy as np

from mmsparse.io import kitti
from mmsparse.io.boxes import Boxes
from mmsparse.io.camera import Camera
from mmsparse.io.kitti_rows import parse_numbers
from mmsparse.io.text import trimmed
from mmsparse.io.text_tables import read_table
from mmsparse.utils.files import StrPath

MAX_FRAMES = 1_000_000


def read_kitti_tracks(path: StrPath, calibration: StrPath) -> list[Boxes]:
    """Reads a sequence of KITTI's tracking labels or results, without its DontCare regions.

    Args:
        path: The file, such as `label_02/0001.txt`.
        calibration: That of the sequence, such as `calib/0001.txt`.

    Returns:
        The boxes of each frame from 0 to the last that the file names, in the LiDAR's frame, with
        their ids. A line without a score has the score 1.

    Raises:
        ValueError: A file is damaged. The message names it.
    """
    camera = Camera(*kitti.read_calibration(calibration), image_size=(0, 0))
    frames = []
    for objects, ids in read_tracked_objects(path):
        solid = objects.types != "DontCare"
        objects = objects[solid]
        names = objects.types.tolist()
        frames.append(Boxes(camera.to_boxes(objects), names, objects.scores, ids=ids[solid]))
    return frames


def read_tracked_objects(path: StrPath) -> list[tuple[kitti.KittiObjects, np.ndarray]]:
    """The objects of each frame from 0 on, and their (N,) ids."""
    table = read_table(Path(path), {"frame", "type"})
    if table.titles and not table.rows and not table.heading:
        raise ValueError(f"{table.where(table.titles[-1])}: not a KITTI tracking label")
    if len(table.heading) > kitti.LABEL_FIELDS and not kitti.is_heading(table.heading[2:]):
        raise ValueError(f"{table.where(table.heading_row)}: not KITTI's columns, in their order")
    keys, types, values = [], [], []
    for row in table.rows:
        where, cells = table.where(row), trimmed(table.cells(row))
        if len(cells) - 2 not in (kitti.LABEL_FIELDS, kitti.LABEL_FIELDS + 1):
            raise ValueError(
                f"{where}: {len(cells)} fields, expected a frame, an id, KITTI's "
                f"{kitti.LABEL_FIELDS} and perhaps a score"
            )
        frame, track = parse_numbers(where, cells[:2])
        if frame % 1 or track % 1 or not 0 <= frame < MAX_FRAMES or not -1 <= track < 1e15:
            raise ValueError(f"{where}: must start with a frame below {MAX_FRAMES}, and an id")
        keys.append((frame, track))
        types.append(kitti.kitti_spelling(cells[2]))
        values.append([*parse_numbers(where, cells[3:]), 1.0][: kitti.LABEL_FIELDS])
        if types[-1] != "DontCare" and min(values[-1][7:10]) <= 0:
            raise ValueError(f"{where}: height, width and length must be positive")
    if not keys:
        return []
    objects = kitti.KittiObjects(np.array(types), np.array(values))
    frames, ids = np.array(keys, np.int64).T
    groups = np.split(frames.argsort(kind="stable"), np.bincount(frames).cumsum()[:-1])
    return [(objects[rows], ids[rows]) for rows in groups]
