"""What there is to draw, whether in a picture or in a page."""

import colorsys
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmsparse.io import Boxes, PointCloud
from mmsparse.io.whole_numbers import is_whole

MAX_CLASSES = 4096
UNLABELLED, DRAWN_BOX = "#5b6470", "#ffffff"
PALETTE = (
    *("#ffb000", "#ff5c8a", "#4ade80", "#c084fc", "#38bdf8", "#f4f48a", "#e5484d", "#6f7bf7"),
    *("#fb7a3c", "#a3c92a", "#f9b4e0", "#b08968", "#2dd4bf", "#2f9e6e", "#bae6fd", "#d946ef"),
)
_NO_CLASS = ("unlabelled", "unlabeled", "unassigned", "never classified")

ClassNames = Sequence[str] | Mapping[int, str]


class PointClass(NamedTuple):
    name: str
    colour: str
    points: int  # in the whole cloud


class BoxGroup(NamedTuple):
    name: str
    colour: str
    boxes: np.ndarray  # (G, 7)
    scores: np.ndarray | None


@dataclass(frozen=True)
class Scene:
    title: str
    total: int  # the cloud's points, of which these may be a sample
    xyz: np.ndarray  # (N, 3) float64, in random order
    fields: dict[str, np.ndarray]
    labels: np.ndarray | None  # (N,) indices into `classes`
    classes: list[PointClass]
    groups: list[BoxGroup]


def make_scene(
    cloud: PointCloud,
    box_sets: Sequence[Boxes],
    labels: Any,
    class_names: ClassNames | None,
    title: str,
    max_points: int,
) -> Scene:
    # Not every n-th point: that would pick the same few beams of a spinning LiDAR.
    rows = np.random.default_rng(0).choice(len(cloud), min(len(cloud), max_points), replace=False)
    names = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names or ()))
    indices = None
    classes: list[PointClass] = []
    if labels is not None:
        labels = np.asarray(labels)
        if labels.shape != (len(cloud),):
            raise ValueError(f"labels are {labels.shape} for {len(cloud):,} points")
        if len(rows):
            indices, classes = _point_classes(labels, names, rows)
    fields = {name: values[rows] for name, values in cloud.fields.items()}
    groups = _box_groups(box_sets, list(names.values()))
    return Scene(_printable(title), len(cloud), cloud.xyz[rows], fields, indices, classes, groups)


def class_colour(index: int) -> str:
    if index < len(PALETTE):
        return UNLABELLED if index < 0 else PALETTE[index]
    parts = colorsys.hsv_to_rgb(index * 0.618034 % 1, (0.45, 0.8)[index % 2], 1 - index % 3 / 7)
    return "#" + "".join(f"{round(255 * part):02x}" for part in parts)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _point_classes(
    labels: np.ndarray, names: Mapping[int, str], rows: np.ndarray
) -> tuple[np.ndarray, list[PointClass]]:
    """The class of each of `rows`, and the classes. Ids of one name are one class."""
    values, counts = np.unique(labels, return_counts=True)
    if len(values) > MAX_CLASSES:
        raise ValueError(f"{len(values):,} different labels; the limit is {MAX_CLASSES:,}")
    if values.dtype.kind in "US":
        words = values.astype(str).tolist()
        order = _order(list(names.values()), words)
        slots = {word: order[word.casefold()] for word in words}
    elif values.dtype.kind in "biuf" and is_whole(values).all():
        ids = values.astype(np.int64).tolist()
        words = [str(names.get(i, f"class {i}" if i >= 0 else "unlabelled")) for i in ids]
        slots = _colour_slots({**names, **dict(zip(ids, words, strict=True))})
    else:
        raise ValueError("labels must be whole numbers or names")
    places = {word: place for place, word in enumerate(dict.fromkeys(words))}
    merged = np.array([places[word] for word in words], np.int64)
    totals = np.bincount(merged, counts, len(places)).astype(np.int64).tolist()
    classes = [
        PointClass(_printable(word), class_colour(-1 if word in _NO_CLASS else slots[word]), total)
        for word, total in zip(places, totals, strict=True)
    ]
    return merged[np.searchsorted(values, labels[rows])], classes


def _colour_slots(names: Mapping[int, str]) -> dict[str, int]:
    """A small id has the same colour in every picture. Large ones take the colours left over."""
    slots = {str(name): i for i, name in sorted(names.items(), reverse=True) if i < len(PALETTE)}
    free = (slot for slot in itertools.count() if slot not in names or slot >= len(PALETTE))
    for name in map(str, names.values()):
        if name not in slots:
            slots[name] = next(free)
    return slots


def _order(first: Sequence[str], others: Sequence[str]) -> dict[str, int]:
    names = dict.fromkeys(
        [*(str(name).casefold() for name in first), *sorted(map(str.casefold, others))]
    )
    return {name: index for index, name in enumerate(names)}


def _box_groups(box_sets: Sequence[Boxes], class_names: Sequence[str]) -> list[BoxGroup]:
    """A group for each class. Beside detections, boxes without scores are one white group."""
    if not all(np.isfinite(boxes.boxes).all() for boxes in box_sets):
        raise ValueError("boxes must be finite")
    order = _order(class_names, [name for boxes in box_sets for name in boxes.names])
    has_detections = any(boxes.scores is not None for boxes in box_sets)
    groups = []
    for boxes in filter(len, box_sets):
        if has_detections and boxes.scores is None:
            groups.append(BoxGroup("true box", DRAWN_BOX, boxes.boxes, None))
            continue
        kinds = np.array([order[name.casefold()] for name in boxes.names])
        for kind in np.unique(kinds).tolist():
            rows = np.flatnonzero(kinds == kind)
            scores = None if boxes.scores is None else np.nan_to_num(boxes.scores[rows])
            name = _printable(boxes.names[rows[0]])
            groups.append(BoxGroup(name, class_colour(kind), boxes.boxes[rows], scores))
    return groups
