"""Knowing a model's labels again after a labelling tool has saved them in its own way.

A mark is a digest of one cloud's labels as they were predicted. It travels in a tag where the tool
keeps tags, and otherwise in a record beside the label files.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmsparse.io.text import composed
from mmsparse.utils.files import append_line

PRELABEL_TAG = "prelabel"
PRELABELS_RECORD = ".mmsparse-prelabels.json"
_DECIMALS = 2  # that CVAT keeps


def mark_of_boxes(boxes: np.ndarray, names: Sequence[str]) -> str:
    """The same for (G, 7) boxes in any order, and after a tool has rounded them."""
    values = np.array(boxes, np.float64).reshape(-1, 7)
    values[:, 2] += values[:, 5] / 2  # tools round the middle
    values[:, 6] = np.arctan2(np.sin(values[:, 6]), np.cos(values[:, 6]))
    steps = np.round(values * 10**_DECIMALS).astype(np.int64).tolist()
    plain = [composed(name.strip()).casefold() for name in names]
    return mark_of_bytes(json.dumps(sorted(zip(plain, steps, strict=True))).encode())


def mark_of_bytes(data: bytes) -> str:
    return "m" + hashlib.sha256(data).hexdigest()[:16]  # no tool takes it for a number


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
