"""What one file of a data folder is, by its name and its first bytes."""

import re
from enum import IntEnum
from pathlib import Path

import numpy as np

from mmsparse.io import POINT_SUFFIXES
from mmsparse.io.box_exports import CVAT_LABELS, FRAME_MAP, KEY_IDS, META
from mmsparse.io.box_json import LABELCLOUD_CLASSES
from mmsparse.io.limits import check_file
from mmsparse.io.scene_folders import as_one_file
from mmsparse.io.text import first_lines
from mmsparse.io.tracklets import FRAME_LIST

POSES, TIMES = "poses", "times"  # the stems of a folder's tables
CLASS_LISTS = (LABELCLOUD_CLASSES, "classes.txt")
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation", "eval", "evaluation"), "val")
_SPLIT_TAG = re.compile(r"[ ._-]?(set|data|dataset|split|list|files|ids)$")

_CLOUD_FOLDER = re.compile(r"(point[_ -]?)?clouds?|points?|lidar|velodyne|scans?|pcds?|tiles")
_LABEL_FOLDER = re.compile(r"labels?(_\d)?|annotations?|ann|annos?|b?boxes|segmentation|gt")
_LABEL_STEM = re.compile(r"(.+)[._-](labels?|boxes)", re.IGNORECASE)
_NOTE_STEM = re.compile(r"_?classes|readme|licen[cs]e|poses|times|calib|ranking|train[_-]?val")

_LABEL_SUFFIXES = (".json", ".label", ".labels", ".seg")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
SUFFIXES = frozenset((*POINT_SUFFIXES, *_LABEL_SUFFIXES))
CLOUD_SUFFIXES = frozenset(POINT_SUFFIXES).difference(_TEXT_SUFFIXES)  # which no list has


class Kind(IntEnum):
    CLOUD = 0
    EITHER = 1  # labels if a cloud has its name, and else a cloud
    LABELS = 2


def kind_of(root: Path, name: Path) -> Kind:
    """`name` is a path under `root`, with one of `SUFFIXES`."""
    path, suffix = root / name, name.suffix.lower()
    if suffix in _LABEL_SUFFIXES:
        return Kind.LABELS
    if suffix not in (".bin", ".npy", *_TEXT_SUFFIXES):
        return Kind.CLOUD
    if any(map(is_label_folder, name.parts[:-1])):
        return Kind.LABELS
    if not path.exists():  # a broken link, which is named when it is read
        return Kind.CLOUD
    if suffix == ".bin":
        return Kind.CLOUD if _holds_coordinates(path) else Kind.EITHER
    if suffix == ".npy":
        return _kind_of_array(path)
    return Kind.CLOUD if _CLOUD_FOLDER.fullmatch(name.parent.name.lower()) else _kind_of_text(path)


def _holds_coordinates(path: Path) -> bool:
    """Small labels of a byte each, read as float32, are all next to zero."""
    if check_file(path) % 4:
        return False
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.fromfile(path, "<f4", 1024))
    return bool(((sizes > 1e-2) & (sizes < 1e7)).sum() > len(sizes) / 4)


def _kind_of_array(path: Path) -> Kind:
    check_file(path)
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception:  # damage shows as many types, and is named when the file is read
        return Kind.EITHER
    return Kind.CLOUD if array.dtype.names or array.shape[1:] not in ((), (1,)) else Kind.LABELS


def _kind_of_text(path: Path) -> Kind:
    rows = _first_rows(path)
    # Points may have a column of words too, but seven numbers and a word are a box.
    narrow = sum(numbers >= 3 and (numbers < 7 or numbers + words == 7) for numbers, words in rows)
    if narrow > len(rows) / 2:
        return Kind.CLOUD
    bare = any(numbers >= 3 and not words for numbers, words in rows)
    return Kind.EITHER if bare else Kind.LABELS


def holds_boxes(label: Path) -> bool:
    """Tells a file of boxes from one of point labels."""
    if label.suffix.lower() not in _TEXT_SUFFIXES:
        return label.suffix.lower() == ".json"
    rows = _first_rows(label)
    if len(rows) < 2 and not any(numbers for numbers, _ in rows):
        return True  # nothing, or only a title
    numbers, words = rows[-1] if len(rows) < 20 else rows[-2]  # the last may have been cut
    return 2 < numbers <= 40 or (not numbers and words >= 7)  # a box, or the heading of none


def split_named(name: str) -> str | None:
    """The split that a folder or a list states by a name such as val, val_set or TestList."""
    return SPLIT_NAMES.get(_SPLIT_TAG.sub("", name.lower()))


def splits_mentioned(name: str) -> set[str]:
    """Those that are a word of a name, such as site_val, test2 or "train station"."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return {split for word in words if (split := split_named(word))}


def split_listed_by(path: Path) -> str | None:
    """The split that a file such as val.txt lists. A cloud may have that name too."""
    split = split_named(path.stem) if path.suffix.lower() in _TEXT_SUFFIXES else None
    rows = _first_rows(path) if split else []
    return split if rows and all(numbers < 3 for numbers, _ in rows) else None


def is_note(path: Path) -> bool:
    return path.suffix.lower() in _TEXT_SUFFIXES and bool(_NOTE_STEM.fullmatch(path.stem.lower()))


def is_timeline(path: Path) -> bool:
    """Whether it is a table of the clouds' poses or times."""
    return is_note(path) and path.stem.lower() in (POSES, TIMES)


def is_tool_setting(path: Path) -> bool:
    """Whether it is one of the files that Supervisely and CVAT keep beside their labels."""
    if path.name == META:
        return '"classes"' in "".join(first_lines(path)) or path.with_name(KEY_IDS).exists()
    return path.name in (KEY_IDS, FRAME_MAP, FRAME_LIST, CVAT_LABELS)


def plain_stem(path: Path) -> str:
    """x for x.pcd, and also for x.pcd.bin, x.copc.laz, x.pcd.json and x/coord.npy."""
    path = as_one_file(path)
    inner = Path(path.stem)
    return inner.stem if inner.suffix.lower() in (*POINT_SUFFIXES, ".copc") else path.stem


def untagged(stem: str) -> str:
    """The name of the cloud that a stem such as x_labels or x-boxes belongs to."""
    tagged = _LABEL_STEM.fullmatch(stem)
    return tagged[1] if tagged else stem


def is_label_folder(name: str) -> bool:
    return _LABEL_FOLDER.fullmatch(name.lower()) is not None


def place_of(name: Path) -> tuple[str, ...]:
    """A file's folders, without those that only say what kind of file it is."""
    folders = (folder.lower() for folder in as_one_file(name).parts[:-1])
    return tuple(f for f in folders if not (_CLOUD_FOLDER.fullmatch(f) or is_label_folder(f)))


def _first_rows(path: Path) -> list[tuple[int, int]]:
    """How many numbers and how many words each of a text's first filled rows has."""
    rows = [re.findall(r"[^\s,;|\"']+", line.partition("#")[0]) for line in first_lines(path)]
    counts = [sum(bool(re.fullmatch(r"[-+]?\.?\d[\d.eE+-]*", f)) for f in row) for row in rows]
    return [(count, len(row) - count) for count, row in zip(counts, rows, strict=True) if row]
