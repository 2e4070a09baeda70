"""Knowing a model's labels again after a labelling tool has saved them in its own way.

A mark is a digest of one cloud's labels as they were predicted. It travels in a tag where the tool
keeps tags, and otherwise in a record beside the label files or in a comment of the cloud.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mmsparse.io.pcd import read_comments
from mmsparse.io.text import bare, composed, read_text
from mmsparse.utils.files import append_line

PRELABEL_TAG = "prelabel"
PRELABELS_RECORD = ".mmsparse-prelabels.json"
REVIEWED = "reviewed.txt"
_DECIMALS = 2  # that CVAT keeps


class Reviews:
    """The user's lists of clouds whose pre-labels are right. A line is a name, path or pattern."""

    def __init__(self, lists: Iterable[Path]) -> None:
        self._lines = {
            path.absolute(): {
                bare(line).replace("\\", "/").removeprefix("./")
                for line in read_text(path).splitlines()
            }
            for path in lists
        }
        self._patterns = {path: [x for x in own if "*" in x] for path, own in self._lines.items()}

    def accepting(self, cloud: Path, labels: Path) -> Path | None:
        """A list that names `cloud`, and lies in a folder above it or above its `labels`."""
        cloud, labels = cloud.absolute(), labels.absolute()
        for path, lines in self._lines.items():
            names = {cloud.stem, cloud.name}
            if path.parent in cloud.parents:
                names.add(cloud.relative_to(path.parent).as_posix())
            elif path.parent not in labels.parents:
                continue
            patterns = self._patterns[path]
            if names & lines or any(fnmatchcase(name, one) for one in patterns for name in names):
                return path
        return None


def mark_of_boxes(boxes: ArrayLike, names: Sequence[str]) -> str:
    """The same for (G, 7) boxes in any order, and after a tool has rounded them."""
    values = np.array(boxes, np.float64).reshape(-1, 7)
    values[:, 2] += values[:, 5] / 2  # tools round the middle
    values[:, 6] = np.arctan2(np.sin(values[:, 6]), np.cos(values[:, 6]))
    steps = np.round(values * 10**_DECIMALS).astype(np.int64).tolist()
    plain = [composed(name.strip()).casefold() for name in names]
    return mark_of_bytes(json.dumps(sorted(zip(plain, steps, strict=True))).encode())


def mark_of_bytes(data: bytes) -> str:
    return "m" + hashlib.sha256(data).hexdigest()[:16]  # no tool takes it for a number


def marks_in_cloud(path: Path) -> set[str]:
    """Those that a PCD file has as comments, each after `PRELABEL_TAG` and a space."""
    pairs = (comment.partition(" ") for comment in read_comments(path))
    return {mark for tag, _, mark in pairs if tag == PRELABEL_TAG}


def record_mark(label_file: Path, mark: str) -> None:
    entry = {"file": label_file.name, "mark": mark}
    append_line(label_file.with_name(PRELABELS_RECORD), json.dumps(entry))


def recorded_marks(folder: Path) -> dict[str, set[str]]:
    """By the name of a label file in `folder`, the marks of all that was predicted for it."""
    marks: dict[str, set[str]] = {}
    record = folder / PRELABELS_RECORD
    for line in record.read_bytes().splitlines() if record.is_file() else ():
        try:
            entry = json.loads(line)
            marks.setdefault(entry["file"], set()).add(entry["mark"])
        except (KeyError, TypeError, ValueError):  # cut short by a kill
            continue
    return marks
