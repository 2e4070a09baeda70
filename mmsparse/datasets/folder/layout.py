"""Finding the clouds in a folder and the labels of each. Every other file gets a reason."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from mmsparse.datasets.folder.file_kinds import (
    CLASS_LISTS,
    CLOUD_SUFFIXES,
    SUFFIXES,
    Kind,
    holds_boxes,
    is_note,
    is_timeline,
    is_tool_setting,
    kind_of,
    place_of,
    plain_stem,
    split_listed_by,
    untagged,
)
from mmsparse.datasets.folder.tool_labels import set_aside_unchecked, share_labels
from mmsparse.io import POINT_SUFFIXES, is_recording, scene_folders
from mmsparse.io.box_exports import cloud_folder
from mmsparse.io.class_lists import read_class_list
from mmsparse.io.prediction_record import PREDICTIONS_RECORD, PredictionRecord
from mmsparse.io.prelabels import PRELABELS_RECORD, REVIEWED
from mmsparse.utils.files import StrPath

MAX_FILES = 2_000_000
NO_CLOUD = "labels without a cloud"
_NAMED = 3  # files for each reason, in a summary
_OTHER_FOLDERS = {
    "calib": "calibrations",
    "ego_pose": "poses",
    "earlier_sweeps": "clouds that serve only as sweeps",
    "related_images": "pictures",
    "work_dirs": "training runs",
    "__macosx": "hidden",
    "__pycache__": "hidden",
}

LeftOut = dict[Path, str]  # files and whole folders, each with the reason


@dataclass
class Frame:
    name: str  # the cloud's path under the root
    cloud: Path
    boxes: list[Path] = field(default_factory=list)  # more than one is ambiguous
    point_labels: list[Path] = field(default_factory=list)
    why_unlabelled: str = "no label file (an empty one means no objects)"

    def files_like(self, label: Path) -> list[Path]:
        return self.boxes if holds_boxes(label) else self.point_labels


@dataclass
class Layout:
    root: Path
    frames: list[Frame] = field(default_factory=list)  # by name, with numbers by value
    class_lists: list[Path] = field(default_factory=list)
    split_lists: dict[Path, str] = field(default_factory=dict)  # each with its split
    left_out: LeftOut = field(default_factory=dict)

    def check_one_cloud_a_name(self) -> None:
        """Labels would fit either of two, and copies of one cloud could fall into two splits."""
        seen: dict[object, Frame] = {}
        for frame in self.frames:
            key = place_of(Path(frame.name)), plain_stem(frame.cloud)
            if (first := seen.setdefault(key, frame)) is not frame:
                raise ValueError(
                    f"{first.cloud} and {frame.name} are two clouds of one name: move or rename "
                    "one. If one holds boxes, each of its lines needs a class too"
                )

    def class_names(self) -> dict[int, str]:
        """The name of each label value, by all the class lists, which must agree."""
        named: dict[int, tuple[str, Path]] = {}
        for path in self.class_lists:
            for value, name in read_class_list(path).items():
                first, source = named.setdefault(value, (name, path))
                if first.casefold() != name.casefold():
                    raise ValueError(
                        f"{source} calls label {value} {first!r}, and {path} calls it {name!r}: "
                        "give every class one number in all the label files"
                    )
        return {value: name for value, (name, _) in named.items()}


def find_layout(data_root: StrPath) -> Layout:
    """Sorts every file under `data_root`. Raises FileNotFoundError if none is a cloud."""
    root = Path(data_root).expanduser().absolute()
    if not root.is_dir():
        raise FileNotFoundError(f"{root}: no such folder")
    layout = Layout(root)
    kinds: dict[Path, Kind] = {}
    names = _files(root, layout.left_out)
    cloud_stems = {name.stem for name in names if name.suffix.lower() in CLOUD_SUFFIXES}
    scenes = {name.parent for name in names if scene_folders.is_scene(name)}
    shared, reviewed = [], []
    for name in names:
        if name.parent in scenes and scene_folders.is_member(name):
            continue  # read with its cloud
        if cloud_folder(root / name):
            shared.append(root / name)
        elif name.name.lower() == REVIEWED:
            reviewed.append(root / name)
        elif is_tool_setting(root / name):
            layout.left_out[root / name] = "settings of a labelling tool"
        elif name.name.lower() in CLASS_LISTS:
            layout.class_lists.append(root / name)
        elif name.stem not in cloud_stems and (split := split_listed_by(root / name)):
            layout.split_lists[root / name] = split
        elif is_timeline(name):
            continue  # read with its clouds, for tracks and sweeps
        elif is_note(name):
            layout.left_out[root / name] = "notes"
        else:
            kinds[name] = kind_of(root, name)
    _adopt(layout, _pair(layout, kinds))
    share_labels(layout, shared)
    set_aside_unchecked(layout, reviewed)
    if not layout.frames:
        others = f"\n{summary(root, layout.left_out)}" if layout.left_out else ""
        raise FileNotFoundError(
            f"{root} holds no point cloud ({', '.join(POINT_SUFFIXES)}){others}"
        )
    layout.frames.sort(key=lambda frame: natural_order(frame.name))
    return layout


def natural_order(name: str) -> list[str | Decimal]:
    """A sorting key that puts 9 before 10, and the time stamp 1700000000.25 before 1700000000.5."""
    parts = re.split(r"(1\d{9}\.\d+|\d+)", name)
    return [Decimal(part) if i % 2 else part for i, part in enumerate(parts)]


def summary(root: Path, left_out: Mapping[Path, str], most: int = _NAMED) -> str:
    """A line for each reason, with at most so many names."""
    by_reason = defaultdict(list)
    for path, reason in left_out.items():
        by_reason[reason].append(path.relative_to(root).as_posix())
    lines = []
    for reason, names in by_reason.items():
        more = f" and {len(names) - most:,} more" if len(names) > most else ""
        lines.append(f"  {reason}: {', '.join(sorted(names, key=natural_order)[:most])}{more}")
    return "\n".join(lines)


def report_left_out(root: Path, left_out: Mapping[Path, str], list_all: bool = False) -> None:
    if left_out:
        hint = "" if list_all else " (--list, of init or predict, names every file)"
        lines = summary(root, left_out, len(left_out) if list_all else _NAMED)
        warnings.warn(f"not used in {root}{hint}:\n{lines}", stacklevel=1)


def _files(root: Path, left_out: LeftOut) -> list[Path]:
    """Paths under `root` of whatever may be a cloud or a label."""
    seen: dict[str, Path] = {}
    recorded = [folder for folder in root.parents if os.path.exists(folder / PREDICTIONS_RECORD)]
    paths, count = [], 0
    for top, folders, names in os.walk(root, followlinks=True, onerror=_raise):
        here = Path(top)
        folders.sort()
        if here != root and here.name[0] == ".":
            left_out[here] = "hidden"
        elif here != root and here.name.lower() in _OTHER_FOLDERS:
            left_out[here] = _OTHER_FOLDERS[here.name.lower()]
        elif (first := seen.setdefault(os.path.realpath(top), here)) != here:
            left_out[here] = f"the same folder as {first}"
        if here in left_out:
            folders.clear()
            continue
        if (count := count + len(names)) > MAX_FILES:
            raise ValueError(f"{root} holds more than the limit of {MAX_FILES:,} files")
        if PREDICTIONS_RECORD in names:
            names.remove(PREDICTIONS_RECORD)
            recorded.append(here)
        for path in (here / name for name in sorted(names)):
            if path.name == PRELABELS_RECORD:
                continue
            if path.name[0] == ".":
                left_out[path] = "hidden"
            elif path.suffix.lower() not in SUFFIXES and is_recording(path):
                left_out[path] = "recordings (give them by name to extract or predict)"
            elif path.suffix.lower() not in SUFFIXES and not cloud_folder(path):
                left_out[path] = f"{path.suffix.lower() or 'no suffix'} is no format that is read"
            else:
                paths.append(path)
    for folder in recorded:
        record = PredictionRecord(folder)
        where = os.path.relpath(folder / PREDICTIONS_RECORD, root)
        for path in filter(Path.is_file, paths):
            # A copy of a list of classes is as good as the user's own.
            copied = path.name.lower() not in CLASS_LISTS and record.knows_contents(path)
            if (copied or record.cloud_of(path)) and not is_note(path):
                left_out[path] = f"unedited predictions (deleting {where} accepts them)"
    return [path.relative_to(root) for path in paths if path not in left_out]


def _raise(error: OSError) -> None:
    raise error


def _pair(layout: Layout, kinds: Mapping[Path, Kind]) -> list[Path]:
    """Makes the frames, with the labels of their place and name. Gives the labels left over."""
    frames: dict[object, list[Frame]] = defaultdict(list)
    strays = []

    def likeliest_cloud_first(name: Path) -> tuple[Kind, int, str]:
        return kinds[name], len(plain_stem(name)), name.suffix.lower()

    for name in sorted(kinds, key=likeliest_cloud_first):
        path, place, stem = layout.root / name, place_of(name), plain_stem(name)
        owners = frames[place, stem] or frames[place, untagged(stem)]
        if kinds[name] is Kind.CLOUD or (kinds[name] is Kind.EITHER and not owners):
            layout.frames.append(Frame(name.as_posix(), path))
            frames[place, stem].append(layout.frames[-1])
        elif owners:
            owners[0].files_like(path).append(path)
        else:
            strays.append(name)
    return strays


def _adopt(layout: Layout, strays: list[Path]) -> None:
    """Pairs labels in a folder of any other name with the one unlabelled cloud of their stem.

    Labels among other clouds stay without one: theirs is missing, and a namesake is not it.
    """
    by_stem = defaultdict(list)
    for frame in layout.frames:
        by_stem[plain_stem(frame.cloud).casefold()].append(frame)
    places = {place_of(Path(frame.name)) for frame in layout.frames}
    adopted = []
    for name in strays:
        path, place = layout.root / name, place_of(name)
        owners = by_stem[plain_stem(name).casefold()]
        if len(owners) != 1 or (place in places and place != place_of(Path(owners[0].name))):
            layout.left_out[path] = NO_CLOUD
        elif files := owners[0].files_like(path):
            layout.left_out[path] = "labels for a cloud that has others"
        else:
            adopted.append((files, path))
    for files, path in adopted:
        files.append(path)
