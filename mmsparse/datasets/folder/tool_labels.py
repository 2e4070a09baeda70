"""The label files of labelling tools: which clouds they are for, and whether they count."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mmsparse.io import box_exports, tracklets
from mmsparse.io.box_json import load_json
from mmsparse.io.labelling.in_place import mark_of_file
from mmsparse.io.prelabels import REVIEWED, Reviews, mark_of_boxes, marks_in_cloud, recorded_marks

if TYPE_CHECKING:
    from mmsparse.datasets.folder.layout import Layout

UNEDITED = f"unedited pre-labels (name the cloud in {REVIEWED} to accept them, or * for all)"
UNTOUCHED = "no boxes, which the tool also exports for a cloud that nobody has opened"


def share_labels(layout: "Layout", files: Sequence[Path]) -> None:
    """Gives each of `files`, which label many clouds, to the frames in its folder of clouds."""
    for path in files:
        folder = box_exports.cloud_folder(path)
        frames = [frame for frame in layout.frames if folder in frame.cloud.parents]
        for frame in frames:
            frame.boxes.append(path)
        try:
            labelled = {cloud for cloud, one in box_exports.read_shared(path).items() if one.rows}
        except (OSError, ValueError):  # named when the boxes are read
            continue
        if lost := labelled - {Path(os.path.abspath(frame.cloud)) for frame in frames}:
            layout.left_out[path] = f"the boxes of {len(lost):,} clouds that are not there"


def set_aside_unchecked(layout: "Layout", lists: Sequence[Path]) -> None:
    """Takes from the frames the labels that nobody has made or checked. `lists` are `REVIEWED`."""
    marks_in, reviews = functools.cache(recorded_marks), Reviews(lists)
    for frame in layout.frames:
        for files in (frame.boxes, frame.point_labels):
            for path in list(files):
                try:
                    reason = _doubt(path, frame.cloud, marks_in(path.parent).get(path.name))
                except (OSError, ValueError):  # named when the labels are read
                    continue
                if reason and not reviews.accepting(frame.cloud, path):
                    files.remove(path)
                    frame.why_unlabelled = reason


def unmarked_exports(layout: "Layout") -> set[Path]:
    """The label files that have lost any marks, and whose clouds have none to go by."""
    return {
        path
        for frame in layout.frames
        for path in frame.boxes
        if path.name == tracklets.FILE_NAME and not marks_in_cloud(frame.cloud)
    }


def _doubt(path: Path, cloud: Path, recorded: set[str] | None) -> str | None:
    if recorded:
        return UNEDITED if mark_of_file(path) in recorded else None
    if box_exports.cloud_folder(path):
        found = box_exports.read_for(path, cloud)
    elif path.name.endswith(".pcd.json") and box_exports.is_annotation(document := load_json(path)):
        found = box_exports.read_annotation(path, document)
    else:
        return None
    if not found.rows:
        return UNTOUCHED
    mark = mark_of_boxes([row.box for row in found.rows], [row.name for row in found.rows])
    marks = marks_in_cloud(cloud) if path.name == tracklets.FILE_NAME else found.marks
    return UNEDITED if mark in marks else None
