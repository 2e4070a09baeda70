"""The clouds that a command's arguments name."""

import os
from collections.abc import Sequence
from pathlib import Path

from mmsparse.datasets.folder.file_kinds import Kind, kind_of
from mmsparse.datasets.folder.layout import Frame, find_layout, natural_order, report_left_out
from mmsparse.io import is_recording, read_boxes
from mmsparse.io.box_exports import cloud_folder
from mmsparse.io.prediction_record import PREDICTIONS_RECORD


def find_clouds(paths: Sequence[Path], list_all: bool = False) -> dict[Path, Frame | None]:
    """The files and recordings, and the clouds in the folders, each once. Those have their labels.

    A folder without clouds gives its recordings. Other files are listed in a warning.
    """
    found: dict[str, tuple[Path, Frame | None]] = {}
    for path in (path.expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or folder")
        try:
            is_folder = path.is_dir() and not is_recording(path)
            inside = _clouds_in(path, list_all) if is_folder else {path: None}
        except FileNotFoundError:
            if not (inside := dict.fromkeys(_recordings_in(path))):
                raise
        found |= {os.path.abspath(cloud): (cloud, frame) for cloud, frame in inside.items()}
    return dict(found.values())


def _clouds_in(folder: Path, list_all: bool) -> dict[Path, Frame | None]:
    layout = find_layout(folder)
    clouds: dict[Path, Frame | None] = {}
    left_out = dict(layout.left_out)
    for frame in layout.frames:
        clouds[folder / frame.name] = frame
        for path in (*frame.boxes, *frame.point_labels):
            name = path.relative_to(layout.root)
            # A table of many numbers may be boxes, or a second cloud of this name.
            if (
                path in frame.boxes
                and not cloud_folder(path)
                and kind_of(layout.root, name) is Kind.EITHER
                and _no_boxes(path)
            ):
                clouds[folder / name] = None
                frame.boxes.remove(path)
            else:
                left_out[path] = "labels"
    left_out |= dict.fromkeys((*layout.class_lists, *layout.split_lists), "lists")
    report_left_out(layout.root, left_out, list_all)
    return clouds


def _recordings_in(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.glob("[!.]*"), key=lambda path: natural_order(path.name)):
        if is_recording(path):
            found.append(path)
        elif path.is_dir() and not (path.is_symlink() or (path / PREDICTIONS_RECORD).exists()):
            found += _recordings_in(path)
    return found


def _no_boxes(path: Path) -> bool:
    try:
        read_boxes(path)
    except ValueError:
        return True
    return False
