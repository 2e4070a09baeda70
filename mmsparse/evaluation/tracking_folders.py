"""Pairs a folder of labels that have ids with a folder of tracks."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mmsparse.datasets.folder.file_kinds import (
    CLASS_LISTS,
    CLOUD_SUFFIXES,
    is_note,
    place_of,
    plain_stem,
    untagged,
)
from mmsparse.datasets.folder.layout import Layout, find_layout, natural_order, report_left_out
from mmsparse.evaluation.tracking import checked_ids
from mmsparse.io import BOX_SUFFIXES, Boxes, read_boxes


class _Label(NamedTuple):
    place: tuple[str, ...]  # its folders, which tell recordings apart
    stem: str
    path: Path
    cloud: Path | None = None


def read_recordings(
    labels: Path, tracks: Path, box_z: str | None = None, yaw_unit: str | None = None
) -> list[tuple[list[Boxes], list[Boxes]]]:
    """The true and the tracked boxes of the labelled frames, for each folder, in name order."""
    files, class_names = _find_labels(labels)
    predictions = defaultdict(list)
    for path in _files_in(tracks):
        if path.suffix.lower() == ".json":
            predictions[plain_stem(path)].append(path)
    spellings: dict[str, str] = {}

    def checked(boxes: Boxes, path: Path) -> Boxes:
        names = [class_names.get(name, name) for name in boxes.names]
        boxes = replace(boxes, names=[spellings.setdefault(n.casefold(), n) for n in names])
        checked_ids(boxes, str(path))
        return boxes

    recordings: dict[object, tuple[list[Boxes], list[Boxes]]] = defaultdict(lambda: ([], []))
    label_of: dict[Path, _Label] = {}
    for label in files:
        path = tracks / _prediction_for(label, predictions, tracks)
        if (first := label_of.setdefault(path, label)) is not label:
            raise ValueError(f"{first.path} and {label.path} are both labels for {path}")
        true, found = recordings[label.place]
        true.append(checked(_read_label(label, box_z, yaw_unit), label.path))
        found.append(checked(read_boxes(path), path))
    return list(recordings.values())


def _read_label(label: _Label, box_z: str | None, yaw_unit: str | None) -> Boxes:
    read = partial(read_boxes, label.path, yaw_unit=yaw_unit, cloud=label.cloud)
    boxes = read(box_z=box_z or "bottom")
    if not box_z and (boxes.boxes != read(box_z="centre").boxes).any():
        raise ValueError(f"{label.path}: its z may be the bottom or the centre; state --box-z")
    return boxes


def _prediction_for(label: _Label, predictions: dict[str, list[Path]], folder: Path) -> Path:
    paths = predictions[label.stem] or predictions[untagged(label.stem)]
    if len(paths) > 1:
        paths = [path for path in paths if place_of(path) == label.place] or paths
    if not paths:
        raise FileNotFoundError(f"{folder} has no {label.stem}.json for {label.path}")
    if len(paths) > 1:
        raise ValueError(
            f"{label.path} may be for {folder / paths[0]} or {folder / paths[1]}; name the folder "
            "of its own recording"
        )
    return paths[0]


def _find_labels(folder: Path) -> tuple[list[_Label], dict[str, str]]:
    """With clouds, they are what training would use. Also gives the names of numbered classes."""
    names = _files_in(folder)
    if any(name.suffix.lower() in CLOUD_SUFFIXES for name in names):
        layout = find_layout(folder)
        layout.left_out |= {f.cloud: f.why_unlabelled for f in layout.frames if not f.boxes}
        report_left_out(layout.root, layout.left_out)
        labels = [
            _Label(place_of(Path(frame.name)), plain_stem(frame.cloud), path, frame.cloud)
            for frame in layout.frames
            for path in frame.boxes
        ]
    else:
        lists = [name for name in names if name.name.lower() in CLASS_LISTS]
        layout = Layout(folder, class_lists=[folder / name for name in lists])
        labels = [
            _Label(place_of(name), plain_stem(name), folder / name)
            for name in names
            if name.suffix.lower() in BOX_SUFFIXES
            and not (name in lists or is_note(name) or "calib" in name.parts)
        ]
    if not labels:
        raise FileNotFoundError(f"{folder} holds no labels of boxes")
    return labels, {str(value): name for value, name in layout.class_names().items()}


def _files_in(folder: Path) -> list[Path]:
    """Paths under `folder`, in name order, without hidden ones."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such folder")
    names = [
        Path(top, name).relative_to(folder)
        for top, _, files in os.walk(folder, followlinks=True)
        for name in files
    ]
    shown = [name for name in names if not any(part[0] == "." for part in name.parts)]
    return sorted(shown, key=lambda name: natural_order(name.as_posix()))
