"""Ways to colour points by class: by their labels, or by where those differ from the truth."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmsparse.io.whole_numbers import is_whole
from mmsparse.visualization.colours import class_colour

MAX_CLASSES = 4096
CLASS, ERRORS, PREDICTED, TRUE = "class", "errors", "predicted", "true"  # names of labellings
RIGHT, NOT_SCORED = "right", "not scored"
_NO_ERROR = {RIGHT: "#565f6b", NOT_SCORED: class_colour(NOT_SCORED)}
RARE_ERROR = "#ffffff"
# For the commonest kinds of error. All the others share the last.
_ERROR_COLOURS = (
    *("#ff453a", "#ffd60a", "#32d7ff", "#ff5cf0", "#5cf06a"),
    *("#ff9a2e", "#a583ff", "#3d7bff", "#12b5a0", RARE_ERROR),
)


class PointClass(NamedTuple):
    name: str
    colour: str
    points: int  # in the whole cloud


class Labelling(NamedTuple):
    name: str
    labels: np.ndarray  # (N,) indices into `classes`
    classes: list[PointClass]


def make_labellings(
    labels: Any, truth: Any, names: Mapping[int, str], count: int
) -> list[Labelling]:
    """For `count` points. Either may be None. The first is the one to show."""
    if labels is None and truth is not None:
        raise ValueError("there are no labels to compare with the truth")
    if labels is None:
        return []
    if truth is None:
        return [_by_class(CLASS, _checked(labels, count, "labels"), names)]
    truth = _checked(truth, count, "true labels")
    if truth.dtype.kind in "if":
        truth = np.maximum(truth, -1)
    predicted = _by_class(PREDICTED, _checked(labels, count, "labels"), names)
    true = _by_class(TRUE, truth, {**names, -1: NOT_SCORED})
    return [_by_error(predicted, true), predicted, true]


def share_wrong(errors: Labelling) -> str:
    """In words."""
    scored = sum(kind.points for kind in errors.classes if kind.name != NOT_SCORED)
    wrong = sum(kind.points for kind in errors.classes if is_error(kind))
    return f"{wrong:,} of {scored:,} scored points are wrong ({wrong / max(scored, 1):.1%})"


def is_error(kind: PointClass) -> bool:
    """For a class of the labelling `ERRORS`."""
    return kind.name not in _NO_ERROR


class Legends:
    """The classes of many frames, so that each has one colour in all."""

    def __init__(self) -> None:
        self._points: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, labellings: Iterable[Labelling]) -> None:
        for one in labellings:
            self._points[one.name].update({kind.name: kind.points for kind in one.classes})

    def classes(self) -> dict[str, list[PointClass]]:
        """By the name of their labelling."""
        return {
            name: _error_classes(points) if name == ERRORS else _classes(points)
            for name, points in self._points.items()
        }


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def spellings_of(stated: Iterable[str], found: Iterable[str]) -> dict[str, str]:
    """One spelling of each name, whatever its letter case. Those that were stated come first."""
    spellings: dict[str, str] = {}
    for name in (*map(str, stated), *sorted(set(found))):
        spellings.setdefault(name.casefold(), name)
    return spellings


def label_words(values: np.ndarray, names: Mapping[int, str]) -> list[str]:
    """What each of some distinct labels is called."""
    if len(values) > MAX_CLASSES:
        raise ValueError(f"{len(values):,} different labels; the limit is {MAX_CLASSES:,}")
    if values.dtype.kind in "US":
        return values.astype(str).tolist()
    if values.dtype.kind not in "biuf" or not is_whole(values).all():
        raise ValueError("labels must be whole numbers or names")
    ids = values.astype(np.int64).tolist()
    return [str(names.get(i, f"class {i}" if i >= 0 else "unlabelled")) for i in ids]


def _checked(labels: Any, count: int, what: str) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape != (count,):
        raise ValueError(f"{what} are {labels.shape} for {count:,} points")
    return labels


def _by_class(name: str, labels: np.ndarray, names: Mapping[int, str]) -> Labelling:
    """Ids of one name are one class."""
    values, counts = np.unique(labels, return_counts=True)
    words = label_words(values, names)
    spellings = spellings_of(names.values(), words)
    words = [printable(spellings[word.casefold()]) for word in words]
    classes = _classes(_totals(words, counts))
    return Labelling(name, _places(words, classes)[np.searchsorted(values, labels)], classes)


def _by_error(predicted: Labelling, true: Labelling) -> Labelling:
    columns = len(predicted.classes)
    pairs = true.labels.astype(np.int32) * columns + predicted.labels
    values, counts = np.unique(pairs, return_counts=True)
    words = [
        _verdict(true.classes[pair // columns].name, predicted.classes[pair % columns].name)
        for pair in values.tolist()
    ]
    classes = _error_classes(_totals(words, counts))
    return Labelling(ERRORS, _places(words, classes)[np.searchsorted(values, pairs)], classes)


def _verdict(true: str, predicted: str) -> str:
    if true == NOT_SCORED:
        return NOT_SCORED
    return RIGHT if true.casefold() == predicted.casefold() else f"{true} as {predicted}"


def _totals(words: Sequence[str], counts: np.ndarray) -> Counter[str]:
    totals: Counter[str] = Counter()
    for word, count in zip(words, counts.tolist(), strict=True):
        totals[word] += count
    return totals


def _places(words: Sequence[str], classes: Sequence[PointClass]) -> np.ndarray:
    places = {kind.name: place for place, kind in enumerate(classes)}
    return np.array([places[word] for word in words], np.min_scalar_type(len(classes)))


def _classes(points: Counter[str]) -> list[PointClass]:
    return [PointClass(name, class_colour(name), count) for name, count in points.items()]


def _error_classes(points: Counter[str]) -> list[PointClass]:
    """What is no error, and then the errors, from the commonest."""
    errors = [item for item in points.most_common() if item[0] not in _NO_ERROR]
    return [
        *(PointClass(name, _NO_ERROR[name], points[name]) for name in _NO_ERROR if name in points),
        *(
            PointClass(name, _ERROR_COLOURS[min(rank, len(_ERROR_COLOURS) - 1)], count)
            for rank, (name, count) in enumerate(errors)
        ),
    ]
