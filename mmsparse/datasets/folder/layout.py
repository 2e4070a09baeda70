"""Finding the clouds in a folder, the labels of each, and the split that the folder states."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mmsparse.io import POINT_SUFFIXES
from mmsparse.io.box_json import LABELCLOUD_CLASSES
from mmsparse.io.kitti import read_split
from mmsparse.io.limits import check_file
from mmsparse.utils.files import StrPath

PREDICTIONS_RECORD = ".mmsparse-predictions.json"  # marks a folder that `predict` wrote to
CLASS_LISTS = (LABELCLOUD_CLASSES, "classes.txt")
MAX_FILES = 2_000_000

_CLOUD_FOLDER = re.compile(r"(point[_ -]?)?clouds?|points?|lidar|velodyne|scans?|pcds?|tiles")
_LABEL_FOLDER = re.compile(r"labels?(_\d)?|annotations?|annos?|b?boxes|segmentation|gt")
_OTHER_FOLDER = re.compile(r"calib\w*|cameras?|image\w*|radar|aux_lidar|ego_pose|work_dirs|__\w+")
_LABEL_STEM = re.compile(r"(.+)[._-](labels?|boxes)", re.IGNORECASE)
_NOTE_STEM = re.compile(r"_?classes|readme|licen[cs]e|poses|times|calib")
_LIST_NAME = re.compile(r"(train|val|trainval|test)\.txt")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")

_LABEL_SUFFIXES = (".json", ".label", ".labels", ".seg")
_EITHER_SUFFIXES = (".bin", ".npy", ".csv", ".tsv", ".txt")  # the likeliest cloud first
_TEXT_SUFFIXES = _EITHER_SUFFIXES[2:]

_Key = tuple[str, ...]  # a file's place, without the folders that only say what kind it is


@dataclass
class Frame:
    name: str  # the cloud's path under the root
    cloud: Path
    split: str | None = None  # as the folder states it
    boxes: list[Path] = field(default_factory=list)  # more than one is ambiguous
    point_labels: list[Path] = field(default_factory=list)


@dataclass
class Layout:
    root: Path
    frames: list[Frame]  # in the order of their names, with numbers by value
    stray_labels: list[Path]  # those of no cloud
    class_lists: list[Path]


def find_layout(data_root: StrPath) -> Layout:
    root = Path(data_root).expanduser().absolute()
    if not root.is_dir():
        raise FileNotFoundError(f"{root}: no such folder")
    groups: dict[_Key, list[Path]] = defaultdict(list)
    class_lists = []
    for path in _files(root):
        if path.name.lower() in CLASS_LISTS:
            class_lists.append(root / path)
        elif not _is_note(root / path):
            groups[_key(path)].append(path)

    frames, strays = [], []
    for paths in groups.values():
        clouds = sorted((path for path in paths if _may_be_cloud(root, path)), key=_rank)
        if len(clouds) > 1 and _rank(clouds[1]) == _rank(clouds[0]):
            raise ValueError(
                f"{root / clouds[0]} and {clouds[1]} are two clouds of one name; move one away"
            )
        labels = [root / path for path in paths if path not in clouds[:1] and _may_be_label(path)]
        if not clouds:
            strays += labels
            continue
        frames.append(Frame(clouds[0].as_posix(), root / clouds[0], _split_of(clouds[0])))
        for path in labels:
            (frames[-1].boxes if holds_boxes(path) else frames[-1].point_labels).append(path)
    if not frames:
        raise FileNotFoundError(f"{root} holds no point cloud ({', '.join(POINT_SUFFIXES)})")
    frames.sort(key=lambda frame: natural_order(frame.name))
    return Layout(root, frames, sorted(_adopt(frames, strays)), class_lists)


def natural_order(name: str) -> list[str | int]:
    """A sorting key that puts 9 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def holds_boxes(label: Path) -> bool:
    """Tells a file of boxes from one of point labels."""
    if _suffix(label) not in _TEXT_SUFFIXES:
        return _suffix(label) == ".json"
    rows = [row for row in _first_rows(label) if any(row)]
    if len(rows) < 2 and not any(numbers for numbers, _ in rows):
        return True  # nothing, or only a title
    numbers, words = rows[-1] if len(rows) < 20 else rows[-2]  # the last may have been cut
    return 2 < numbers <= 40 or (not numbers and words >= 7)  # a box, or the heading of none


def stated_splits(layout: Layout) -> dict[str, list[Frame]]:
    """The frames of train/, val/ and test/ folders, or of lists such as ImageSets/train.txt."""
    splits: dict[str, list[Frame]] = defaultdict(list)
    named = defaultdict(list)
    for frame in layout.frames:
        for name in {plain_stem(frame.cloud), frame.cloud.name, frame.name}:
            named[name].append(frame)
    for split in ("train", "val", "test"):
        lists = [layout.root / folder / f"{split}.txt" for folder in ("ImageSets", "")]
        if path := next((path for path in lists if path.is_file() and _is_note(path)), None):
            for name in read_split(path):
                if len(named[name]) != 1:
                    raise ValueError(f"{path} lists {name}, the name of {len(named[name])} clouds")
                splits[split] += named[name]
    listed = {frame.name for frames in splits.values() for frame in frames}
    complete = "train" in splits
    for frame in layout.frames:
        if frame.name not in listed and not complete:
            splits[frame.split or "train"].append(frame)
    return dict(splits)


def _files(root: Path) -> Iterator[Path]:
    """Paths under `root` of whatever may be a cloud or a label."""
    seen, count, suffixes = set(), 0, {*POINT_SUFFIXES, *_LABEL_SUFFIXES, *_EITHER_SUFFIXES}
    for folder, folders, names in os.walk(root, followlinks=True, onerror=_raise):
        here, real = Path(folder).relative_to(root), os.path.realpath(folder)
        predicted = PREDICTIONS_RECORD in names and here.parts and not _in_label_folder(here / "x")
        if real in seen or predicted:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not _OTHER_FOLDER.fullmatch(name.lower())
        )
        if (count := count + len(names)) > MAX_FILES:
            raise ValueError(f"{root} holds more than the limit of {MAX_FILES:,} files")
        paths = (here / name for name in sorted(names) if name[0] != ".")
        yield from (path for path in paths if _suffix(path) in suffixes)


def _raise(error: OSError) -> None:
    raise error


def _suffix(path: Path) -> str:
    return path.suffix.lower()


def plain_stem(path: Path) -> str:
    """Without a second suffix too, as in x.pcd.bin, x.copc.laz and x.pcd.json."""
    inner = Path(path.stem)
    return inner.stem if _suffix(inner) in (*POINT_SUFFIXES, ".copc") else path.stem


def untagged(stem: str) -> str:
    """The name of the cloud that a stem such as x_labels or x-boxes belongs to."""
    tagged = _LABEL_STEM.fullmatch(stem)
    return tagged[1] if tagged else stem


def is_label_folder(name: str) -> bool:
    return _LABEL_FOLDER.fullmatch(name.lower()) is not None


def _key(path: Path) -> _Key:
    folders = [name.lower() for name in path.parts[:-1]]
    kinds = _CLOUD_FOLDER, _LABEL_FOLDER
    stem = untagged(plain_stem(path)) if _may_be_label(path) else plain_stem(path)
    return *(name for name in folders if not any(k.fullmatch(name) for k in kinds)), stem


def _is_note(path: Path) -> bool:
    """Whether a text is neither cloud nor labels."""
    if _LIST_NAME.fullmatch(path.name):
        return all(numbers < 3 for numbers, _ in _first_rows(path))
    return _suffix(path) in _TEXT_SUFFIXES and bool(_NOTE_STEM.fullmatch(path.stem.lower()))


def _split_of(path: Path) -> str | None:
    names = *path.parts[:-1], plain_stem(path)
    return next(filter(None, (_SPLITS.get(name.lower()) for name in names)), None)


def _in_label_folder(path: Path) -> bool:
    return any(map(is_label_folder, path.parts[:-1]))


def _rank(path: Path) -> int:
    return _EITHER_SUFFIXES.index(_suffix(path)) if _suffix(path) in _EITHER_SUFFIXES else -1


def _may_be_label(path: Path) -> bool:
    return _suffix(path) in (*_LABEL_SUFFIXES, *_EITHER_SUFFIXES)


def _may_be_cloud(root: Path, path: Path) -> bool:
    if not _may_be_label(path):
        return True
    if _suffix(path) in _LABEL_SUFFIXES or _in_label_folder(path):
        return False
    if _LABEL_STEM.fullmatch(plain_stem(path)):
        return False
    if _suffix(path) not in _TEXT_SUFFIXES or _CLOUD_FOLDER.fullmatch(path.parent.name.lower()):
        return True
    # Points may have a column of words too, but seven numbers and a word are a box.
    rows = [row for row in _first_rows(root / path) if any(row)]
    worded = sum(3 <= numbers < 7 for numbers, _ in rows)
    return worded > len(rows) / 2 or any(numbers >= 3 and not words for numbers, words in rows)


def _first_rows(path: Path) -> list[tuple[int, int]]:
    """How many numbers and how many words each of a text's first rows has."""
    check_file(path)  # opening a pipe would wait for ever
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(4096).splitlines()
    rows = [re.findall(r"[^\s,;|\"']+", line.partition("#")[0]) for line in lines]
    counts = [sum(bool(re.fullmatch(r"[-+]?\.?\d[\d.eE+-]*", f)) for f in row) for row in rows]
    return [(count, len(row) - count) for count, row in zip(counts, rows, strict=True)]


def _adopt(frames: list[Frame], strays: list[Path]) -> list[Path]:
    """Pairs labels in folders of any other name with the one unlabelled cloud of their stem."""
    by_stem = defaultdict(list)
    for frame in frames:
        by_stem[plain_stem(frame.cloud).casefold()].append(frame)
    left, adopted = [], []
    for path in strays:
        owners = by_stem[plain_stem(path).casefold()]
        if len(owners) == 1:
            files = owners[0].boxes if holds_boxes(path) else owners[0].point_labels
            if not files:
                adopted.append((files, path))
                continue
        left.append(path)
    for files, path in adopted:
        files.append(path)
    return left
