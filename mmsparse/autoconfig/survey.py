"""One pass over a folder, which keeps what a config is worked out from."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mmsparse.datasets.base import check_files
from mmsparse.datasets.encoding import NORMALS, PER_CLOUD, Encoding, typical_top
from mmsparse.datasets.folder.layout import NO_CLOUD, Frame, Layout
from mmsparse.datasets.folder.reading import DETECTION, SEGMENTATION, Reader
from mmsparse.datasets.folder.selection import Selection
from mmsparse.datasets.semantickitti import are_raw_ids
from mmsparse.io import LABEL_FIELDS, PointCloud, read_points
from mmsparse.io.box_json import LABELCLOUD_CLASSES, labelcloud_mode
from mmsparse.io.las import is_las
from mmsparse.io.points import TEXT_SUFFIXES
from mmsparse.io.whole_numbers import is_whole

INPUT_FIELDS = ("intensity", "red", "green", "blue", "return_number", "number_of_returns")
FEW_CLOUDS = 20  # with fewer, whole ones cannot be spared for validation
PROBED_CLOUDS = 50  # looked at for a field of labels
_UNNAMED = (".npy", *TEXT_SUFFIXES)  # columns may have no names
_LABEL_FIELD = re.compile("|".join([*LABEL_FIELDS, r"segment\d+"]))  # as ScanNet's segment20
_UNCLASSIFIED = 1  # in LAS, where 0 is "never classified"
RETURN_FIELDS = ("return_number", "number_of_returns")  # which mean the same in every file


@dataclass
class Seen:
    frame: Frame
    size: int
    bounds: np.ndarray  # (2, 3) of all but the outermost points; zeros if there are none
    tops: dict[str, float]  # the typical top of each input field
    varied: set[str]  # those that have more than one value
    found: Any  # what the task's own inspection gave


@dataclass
class Survey:
    layout: Layout
    reader: Reader
    clouds: list[Seen] = field(default_factory=list)  # the labelled ones
    excluded: list[str] = field(default_factory=list)

    def filled(self) -> list[Seen]:
        return [cloud for cloud in self.clouds if cloud.size]

    def extents(self) -> np.ndarray:
        """(clouds, 3)"""
        return np.array([cloud.bounds[1] - cloud.bounds[0] for cloud in self.filled()])

    def share_a_frame(self) -> bool:
        """Whether the clouds all lie around the origin, as a sensor's own do."""
        centres = np.array([cloud.bounds.mean(0) for cloud in self.filled()])
        return bool(
            np.percentile(np.abs(centres).max(1), 90) <= 2 * np.median(self.extents().max(1))
        )

    def states_validation(self) -> bool:
        return Selection(self.layout, self.reader, self.excluded).states_validation()

    def too_few_to_split(self) -> bool:
        return len(self.clouds) < FEW_CLOUDS and not self.states_validation()

    def fields(self) -> dict[str, float | str]:
        """The fields that every cloud has, with scales that bring them near 1."""
        scales: dict[str, float | str] = {}
        for name in INPUT_FIELDS:
            tops = [cloud.tops.get(name) for cloud in self.filled()]
            live = [top for top in tops if top]
            if None in tops or not live or name == self.reader.encoding.label_field:
                continue
            if any(name in cloud.varied for cloud in self.clouds):
                alike = max(live) <= 4 * min(live) or name in RETURN_FIELDS
                scales[name] = _full_scale(max(live)) if alike else PER_CLOUD
        return scales | self._normals()

    def _normals(self) -> dict[str, float]:
        """Their parts share one divisor, so that they can turn with their points."""
        for names in NORMALS:
            tops = [[cloud.tops.get(name, np.nan) for name in names] for cloud in self.filled()]
            lengths = np.linalg.norm(tops, axis=1)  # from 1 to the root of 3, for unit normals
            if (lengths > 0).all():
                return dict.fromkeys(
                    names, 1 if lengths.max() < 2 else float(f"{np.max(tops):.3g}")
                )
        return {}


def _full_scale(top: float) -> float:
    usual = (full for full in (1, 255, 65535) if full / 3 <= top <= full)
    return next(usual, float(f"{top:.2g}"))


def choose_reader(
    layout: Layout, task: str | None, label_field: str | None, bin_width: int | None
) -> Reader:
    """Boxes if the folder has any, else files of point labels, else a field of the clouds."""
    root, frames = layout.root, layout.frames
    boxed, labelled = any(f.boxes for f in frames), any(f.point_labels for f in frames)
    if label_field and task == DETECTION:
        raise ValueError("--label-field is for segmentation")
    if labelled and not task and _is_labelclouds_segmentation(layout):
        task = SEGMENTATION
    if task == DETECTION and not boxed:
        raise ValueError(f"no cloud in {root} has a file of boxes{_hint(layout)}")
    if boxed and not label_field and task != SEGMENTATION:
        return Reader(DETECTION, Encoding(), bin_width=bin_width)
    if not label_field and not labelled:
        label_field = _find_label_field(layout, bin_width)
    encoding = Encoding(label_field=label_field and label_field.lower())
    reader = Reader(SEGMENTATION, encoding, bin_width=bin_width)
    if _is_semantickitti(layout, reader):
        raise ValueError(
            f"{root} has SemanticKITTI's layout and labels, which SemanticKittiDataset reads as "
            "they are: train minkunet34_semantickitti with --data-root. If the labels mean "
            "something else, name them in a classes.txt"
        )
    return reader


def _is_labelclouds_segmentation(layout: Layout) -> bool:
    """In that mode it also saves the boxes with which the points were picked."""
    lists = (path for path in layout.class_lists if path.name == LABELCLOUD_CLASSES)
    return any(labelcloud_mode(path) == "semantic_segmentation" for path in lists)


def _is_semantickitti(layout: Layout, reader: Reader) -> bool:
    frame = next(filter(reader.label_files, layout.frames), None)
    if not frame or layout.class_lists or not frame.cloud.match("sequences/*/velodyne/*.bin"):
        return False
    return are_raw_ids(reader.point_values(frame, reader.cloud(frame)))


def _hint(layout: Layout) -> str:
    if doubts := {frame.why_unlabelled for frame in layout.frames} - {Frame.why_unlabelled}:
        return f" (those that it has do not count: {'; or '.join(sorted(doubts))})"
    strays = [path for path, reason in layout.left_out.items() if reason == NO_CLOUD]
    stray = f"; {strays[0]} matches none" if strays else ""
    return f" (labels need the name of their cloud{stray})"


def _find_label_field(layout: Layout, bin_width: int | None) -> str:
    if any(frame.why_unlabelled != Frame.why_unlabelled for frame in layout.frames):
        raise ValueError(f"{layout.root} has no labels{_hint(layout)}")
    seen: set[str] = set()
    values_of: dict[str, set[Any]] = defaultdict(set)
    for frame in spread(layout.frames, PROBED_CLOUDS):
        fields = read_points(frame.cloud, bin_width).fields
        seen |= fields.keys()
        for name in filter(_LABEL_FIELD.fullmatch, fields):
            values_of[name].update(np.unique(fields[name])[:2].tolist())
    varied = [name for name, values in values_of.items() if len(values) > 1]
    if len(varied) > 1:
        raise ValueError(
            f"the fields {' and '.join(varied)} both hold labels: choose one with --label-field"
        )
    if varied:
        return varied[0]
    last = next(reversed(fields), "blue")
    if frame.cloud.suffix.lower() in _UNNAMED and re.fullmatch(r"intensity|column_\d+", last):
        values = np.unique(fields[last])
        if 1 < len(values) <= 64 and (values.dtype.kind in "US" or is_whole(values).all()):
            warnings.warn(
                f"taking the last column for labels, as --label-field {last}", stacklevel=1
            )
            return last
    raise ValueError(
        f"found no labels for the {len(layout.frames)} clouds in {layout.root}{_hint(layout)}. If "
        f"a field has them, give --label-field; the clouds have "
        + ", ".join(["x, y, z", *sorted(seen)])
    )


def spread(items: Sequence[Any], most: int) -> Sequence[Any]:
    """At most so many, from all parts of `items`."""
    return items[:: -(-len(items) // most) or 1]


def survey(layout: Layout, reader: Reader, inspect: Callable[[Frame, PointCloud], Any]) -> Survey:
    """Reads every labelled cloud, and names all the unreadable files in one error."""
    result, label_field = Survey(layout, reader), reader.encoding.label_field
    fields_seen: set[str] = set()
    top_classes: dict[str, int] = {}  # of the tiles whose labels are the LAS standard's

    def look(frame: Frame) -> None:
        cloud = reader.cloud(frame)
        fields_seen.update(cloud.fields)
        if label_field and label_field not in cloud.fields and len(cloud.xyz):
            result.excluded.append(frame.name)
            return
        size = len(cloud.xyz)
        if size and label_field == "classification" and is_las(frame.cloud):
            top_classes[frame.name] = int(cloud.fields[label_field].max())
        bounds = np.percentile(cloud.xyz, [1, 99], axis=0) if size else np.zeros((2, 3))
        inputs = {
            k: np.nan_to_num(v, posinf=0, neginf=0)
            for k, v in cloud.fields.items()
            if (k in INPUT_FIELDS or any(k in names for names in NORMALS)) and v.dtype.kind in "iuf"
        }
        tops = {name: typical_top(values) for name, values in inputs.items()}
        varied = {name for name, values in inputs.items() if (values != values[:1]).any()}
        result.clouds.append(Seen(frame, size, bounds, tops, varied, inspect(frame, cloud)))

    selection = Selection(layout, reader)
    frames = [frame for split in ("train", "val") for frame in selection.frames(split)]
    check_files(frames or selection.frames("all"), lambda frame: [partial(look, frame)])
    if result.excluded and not result.clouds:
        raise ValueError(
            f"no cloud has the field {label_field}, only {', '.join(sorted(fields_seen))}"
        )
    if not result.filled():
        raise ValueError(f"every labelled cloud in {layout.root} is empty")

    warn_of(result.excluded, f"no field {label_field}, so left out")
    if not layout.class_lists:
        _leave_out_raw_tiles(result, top_classes)
    warn_of([cloud.frame.name for cloud in result.clouds if not cloud.size], "no points")
    scored = [cloud.frame.name for cloud in result.clouds if reader.has_scores(cloud.frame)]
    warn_of(scored, "labels that carry scores, so a model predicted them")
    for cloud, (*sides, height) in zip(result.filled(), result.extents(), strict=True):
        if height > 100 * max(sides) > 0 and np.abs(cloud.bounds[:, :2]).max() <= 360:
            raise ValueError(
                f"{cloud.frame.cloud}: x and y look like longitude and latitude; project the "
                "clouds, so that x, y and z are lengths in one unit"
            )
    return result


def _leave_out_raw_tiles(found: Survey, top_classes: dict[str, int]) -> None:
    """Beside classified tiles, a raw one would teach that ground and roofs are "unclassified"."""
    raw = [name for name, top in top_classes.items() if top <= _UNCLASSIFIED]
    if len(raw) < len(top_classes):
        found.clouds = [cloud for cloud in found.clouds if cloud.frame.name not in raw]
        found.excluded += raw
        warn_of(raw, "not classified (every point has class 0 or 1), so left out")


def warn_of(names: Sequence[str], problem: str) -> None:
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warnings.warn(f"{problem}: {', '.join(names[:3])}{more}", stacklevel=1)
