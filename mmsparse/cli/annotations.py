"""The boxes and point labels that `show` draws with one cloud: those named, or those near it."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from mmsparse import io
from mmsparse.cli.errors import describe
from mmsparse.datasets.folder.layout import (
    CLASS_LISTS,
    PREDICTIONS_RECORD,
    holds_boxes,
    is_label_folder,
    plain_stem,
    untagged,
)
from mmsparse.datasets.semantickitti import RAW_IDS
from mmsparse.io.class_lists import ASPRS, read_class_list
from mmsparse.io.fields import plain_name
from mmsparse.io.whole_numbers import is_whole

_Found = TypeVar("_Found")
_Labels = tuple[np.ndarray, Path, str | None]  # with their file, and their field if it is a cloud


class Annotations:
    def __init__(self, path: Path, cloud: io.PointCloud, search: bool) -> None:
        self._path, self._cloud, self._search = path, cloud, search
        self.sources: list[str] = []  # what was used, in words

    def boxes(self, given: Path | None, min_score: float) -> list[io.Boxes]:
        """Detections that are given are drawn over the true boxes, if those are found."""
        files = {}
        if given is not None:
            given = self._file(given, io.BOX_SUFFIXES)
            files[given] = io.read_boxes(given)
        if all(boxes.scores is not None or not len(boxes) for boxes in files.values()):
            near = (path for path in self._near(io.BOX_SUFFIXES) if holds_boxes(path))
            path = next((path for path in near if not (given and path.samefile(given))), None)
            if path and (boxes := _if_readable(io.read_boxes, path)) is not None:
                files = {path: boxes, **files}
        kept = {path: _confident(boxes, min_score) for path, boxes in files.items()}
        self.sources += [f"{len(b):,} box{'es' * (len(b) != 1)} of {p}" for p, b in kept.items()]
        return list(kept.values())

    def labels(
        self, given: Path | None, field: str | None, classes: Sequence[str] | None
    ) -> tuple[np.ndarray | None, dict[int, str]]:
        """A label for each point, or None, and the names of the labels."""
        names = _stated_names(classes) if classes else {}
        if given is not None:
            found = self._read(self._file(given, (*io.POINT_LABEL_SUFFIXES, self._path.suffix)))
        elif field is not None:
            found = _of_field(self._path, self._cloud, plain_name(field))
        elif near := self._find_labels():
            found = near
        else:
            return None, names
        labels, path, field = found
        self.sources.append(
            f"labels of {'its field ' + str(field) if path == self._path else path}"
        )
        return labels, names or _usual_names(path, field)

    def _find_labels(self) -> _Labels | None:
        if not self._search:
            return None
        is_prediction = self._path.with_name(PREDICTIONS_RECORD).exists()
        files = [] if is_prediction else self._near(io.POINT_LABEL_SUFFIXES)
        if path := next((path for path in files if not holds_boxes(path)), None):
            return _if_readable(self._read, path)
        field = _label_field(self._path, self._cloud)
        found = field and _if_readable(lambda p: _of_field(p, self._cloud, field), self._path)
        # A tile that nobody classified has one label throughout.
        return found if found and (is_prediction or (found[0] != found[0][:1]).any()) else None

    def _read(self, path: Path) -> _Labels:
        """From a file of labels, or from a copy of the cloud that holds them."""
        failure = None
        if path.suffix.lower() in io.POINT_LABEL_SUFFIXES:
            try:
                return io.read_point_labels(path, self._cloud), path, None
            except ValueError as error:
                if path.suffix != self._path.suffix or path.suffix.lower() == ".bin":
                    raise
                failure = error
        try:
            copy = io.read_points(path)
        except ValueError as error:
            raise (failure or error) from None
        if len(copy) != len(self._cloud):
            raise ValueError(
                f"{path}: has {len(copy):,} points, and the cloud {len(self._cloud):,}"
            )
        added = [name for name in copy.fields if name not in self._cloud.fields]
        field = _label_field(path, copy) or (added[-1] if added else io.LABEL_FIELDS[0])
        return _of_field(path, copy, field)

    def _file(self, given: Path, suffixes: Sequence[str]) -> Path:
        given = given.expanduser()
        if not given.is_dir():
            return given
        if not (files := self._in([given], suffixes)):
            names = f"{plain_stem(self._path)} with any of {' '.join(dict.fromkeys(suffixes))}"
            raise FileNotFoundError(f"{given}: has no file named {names}")
        return files[0]

    def _near(self, suffixes: Sequence[str]) -> list[Path]:
        if not self._search:
            return []
        here = self._path.parent
        # Not `..` where there is a choice, so that a linked folder keeps its place.
        above = here.parent if here.name not in ("", "..") else here / ".."
        top = above.parent if above.name not in ("", "..") else above / ".."
        folders = [*_label_folders(here), *_label_folders(above)]
        folders += [
            folder / here.absolute().name for folder in _label_folders(top)
        ]  # labels/train/
        return self._in([*folders, here], suffixes)

    def _in(self, folders: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
        stems = plain_stem(self._path), self._path.stem, self._path.name
        kinds = [suffix.lower() for suffix in suffixes]
        found: list[Path] = []
        for folder in folders:
            paths = (folder / name for name in _names_in(folder) if name.startswith(stems[0]))
            own = [
                path
                for path in paths
                if path.suffix.lower() in kinds and {path.stem, untagged(path.stem)} & set(stems)
            ]
            found += sorted(
                own, key=lambda path: (len(path.stem), kinds.index(path.suffix.lower()))
            )
        return [path for path in found if os.path.isfile(path) and not path.samefile(self._path)]


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:  # absent, a file, or not ours to read
        return []


def _label_folders(parent: Path) -> list[Path]:
    """With those inside them, such as labels/segmentation. Any named `label...` come first."""
    names = sorted(filter(is_label_folder, _names_in(parent)), key=lambda name: name[0] not in "lL")
    outer = [parent / name for name in names]
    return outer + [one / name for one in outer for name in filter(is_label_folder, _names_in(one))]


def _if_readable(read: Callable[[Path], _Found], path: Path) -> _Found | None:
    """A file that nobody asked for must not keep the cloud from being seen."""
    try:
        return read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"left out of the picture: {describe(error)}", stacklevel=2)
        return None


def _confident(boxes: io.Boxes, min_score: float) -> io.Boxes:
    if boxes.scores is None or not min_score:
        return boxes
    rows = np.flatnonzero(boxes.scores >= min_score).tolist()
    return io.Boxes(boxes.boxes[rows], [boxes.names[row] for row in rows], boxes.scores[rows])


def _label_field(path: Path, cloud: io.PointCloud) -> str | None:
    field = next((name for name in io.LABEL_FIELDS if name in cloud.fields), None)
    if field is None and path.with_name(PREDICTIONS_RECORD).exists():
        return next(reversed(cloud.fields), None)  # labels are added last
    return field


def _of_field(path: Path, cloud: io.PointCloud, field: str) -> _Labels:
    if field not in cloud.fields:
        fields = ", ".join(cloud.fields) or "none"
        raise ValueError(f"{path}: has no field {field}; besides x, y and z it has {fields}")
    labels = cloud.fields[field]
    if labels.dtype.kind == "f":
        labels = np.where(np.isfinite(labels), labels, -1)
        if not is_whole(labels).all():
            raise ValueError(f"{path}: its field {field} holds fractions, not labels")
    return labels, path, field


def _stated_names(classes: Sequence[str]) -> dict[int, str]:
    path = Path(classes[0]).expanduser()
    is_file = len(classes) == 1 and path.suffix.lower() in (".json", ".txt", ".csv")
    return read_class_list(path) if is_file else dict(enumerate(classes))


def _usual_names(path: Path, field: str | None) -> dict[int, str]:
    """From a list near the labels, or else by the standard of their format."""
    folders = path.absolute().parents
    lists = (folder / name for folder in folders[:2] for name in CLASS_LISTS)
    if listed := next(filter(Path.is_file, lists), None):
        return _if_readable(read_class_list, listed) or {}
    if field == "classification" and path.suffix.lower() in (".las", ".laz"):
        return {0: "never classified", **ASPRS}
    if path.suffix == ".label" and "sequences" in (folder.name for folder in folders[:3]):
        return {0: "unlabelled"} | {i: name for name, ids in RAW_IDS.items() for i in ids}
    return {}
