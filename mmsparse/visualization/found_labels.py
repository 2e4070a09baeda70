"""The point labels that `show` draws with a cloud, and the true ones that it compares them with."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsparse import io
from mmsparse.io.class_lists import check_listed, without_numbers
from mmsparse.io.scene_folders import is_scene
from mmsparse.visualization.label_fields import (
    added_field,
    changed_field,
    label_field,
    labels_in,
    varies,
)
from mmsparse.visualization.label_names import NO_CLASS, listed_names, standard_names, stated_names
from mmsparse.visualization.labellings import label_words
from mmsparse.visualization.nearby import agreed, readable
from mmsparse.visualization.predictions import is_prediction
from mmsparse.visualization.sources import Source

_SAME_PLACE = 0.011  # files often keep centimetres


class PointLabels(NamedTuple):
    """As `draw_cloud` takes them, and in words where they came from."""

    labels: np.ndarray
    names: dict[int, str]
    truth: np.ndarray | None
    origin: str


class _Labels(NamedTuple):
    values: np.ndarray
    path: Path
    field: str | None = None  # if the file is a cloud
    copy: io.PointCloud | None = None  # if that is another file than the one on show


class LabelFinder:
    """For the `cloud` read from `source`. Without `search`, it uses only what is named.

    Where several files or fields could be meant and they disagree, it raises a ValueError.
    """

    def __init__(
        self,
        source: Source,
        cloud: io.PointCloud,
        field: str | None,
        classes: Sequence[str] | None,
        search: bool,
    ) -> None:
        self._source, self._path, self._cloud = source, source.path, cloud
        self._field, self._classes, self._search = field, classes, search

    def find(self, predicted_file: Path | None, named: Sequence[Path]) -> PointLabels | None:
        """The labels of the `named` files are the truth for a prediction, or else are drawn."""
        is_predicted = bool(predicted_file) or (self._search and is_prediction(self._path))
        given = _one_file({path: self._read(path, is_predicted) for path in named})
        own: _Labels | None
        if predicted_file:
            own = _Labels(io.read_point_labels(predicted_file, self._cloud), predicted_file)
        elif given:
            own = self._predicted(given) if is_predicted else self._rival(given)
        elif self._field:
            own = self._own(self._field)
        else:
            own = self._look_around() if self._search else None
        if own and given:
            return self._compared(own, given)
        if (found := own or given) is None:
            return None
        names = self._listed(found) or _standard(found)
        return PointLabels(found.values, names, None, f"labels of {self._origin(found)}")

    def _own(self, field: str) -> _Labels:
        return _Labels(labels_in(self._path, self._cloud, field), self._path, field)

    def _origin(self, labels: _Labels) -> str:
        return f"its field {labels.field}" if labels.path == self._path else str(labels.path)

    def _look_around(self) -> _Labels | None:
        predicted = is_prediction(self._path)
        if not predicted and (files := self._source.labels_near()):
            return _one_file(readable(self._read, files))
        field = added_field(self._path, self._cloud) or label_field(self._path, self._cloud)
        # A tile that nobody classified has one label throughout.
        if field is None or not (predicted or varies(self._cloud.fields[field])):
            return None
        return _one_file(readable(lambda _: self._own(field), [self._path]))

    def _read(self, path: Path, is_truth: bool = False) -> _Labels:
        """From a file of labels, or from a copy of the cloud that holds them."""
        field, suffix = self._field, path.suffix.lower()
        # Beside a prediction, the field may be the prediction's alone.
        is_optional = is_truth and field in self._cloud.fields
        is_label_file = (field is None or is_optional) and suffix in io.POINT_LABEL_SUFFIXES
        is_label_file &= not is_scene(path)
        may_be_copy = path.suffix == self._path.suffix and suffix != ".bin"
        try:
            copy = io.read_points(path) if may_be_copy or not is_label_file else None
        except ValueError:
            if not is_label_file:
                raise
            copy = None
        if copy is None:
            return _Labels(io.read_point_labels(path, self._cloud), path)
        if len(copy) != len(self._cloud):
            count = len(self._cloud)
            raise ValueError(f"{path}: has {len(copy):,} points, and the cloud {count:,}")
        if field is None or (is_optional and field not in copy.fields):
            usual = label_field(path, copy) if is_truth else None
            field = usual or changed_field(path, copy, self._cloud) or label_field(path, copy)
        field = field or io.LABEL_FIELDS[0]
        return _Labels(labels_in(path, copy, field), path, field, copy)

    def _predicted(self, truth: _Labels) -> _Labels | None:
        """The labels that `predict` gave the cloud on show."""
        field = self._field if self._field in self._cloud.fields else None
        field = field or added_field(self._path, self._cloud)
        if field is None and truth.copy is not None:
            field = changed_field(self._path, self._cloud, truth.copy)
        field = field or label_field(self._path, self._cloud)
        return self._own(field) if field else None

    def _rival(self, given: _Labels) -> _Labels | None:
        """Labels that other software may have predicted: the cloud's, in the copy's own field."""
        fields = [name for name in io.LABEL_FIELDS if name in self._cloud.fields]
        varied = [name for name in fields if varies(self._cloud.fields[name])]
        is_rival = self._search and varied == [given.field] and not is_prediction(given.path)
        return self._own(varied[0]) if is_rival else None

    def _listed(self, labels: _Labels) -> dict[int, str]:
        names, lists = stated_names(self._classes) if self._classes else listed_names(labels.path)
        check_listed(np.unique(labels.values), names, without_numbers(lists))
        return names

    def _compared(self, predicted: _Labels, true: _Labels) -> PointLabels:
        if true.copy is not None and not np.allclose(
            true.copy.xyz, self._cloud.xyz, rtol=0, atol=_SAME_PLACE
        ):
            raise ValueError(
                f"{true.path}: its points are not those of {self._path} in the same order, so "
                "their labels cannot be compared"
            )
        names, true_names = self._listed(predicted), self._listed(true) or _standard(true)
        is_closed = bool(names) and is_prediction(predicted.path)
        if not is_closed:
            names = _standard(predicted) | true_names | names
        labels, truth, words = _in_common_ids(
            predicted.values, names, true.values, true_names, is_closed
        )
        origin = f"errors of {self._origin(predicted)} against {true.path}"
        return PointLabels(labels, dict(enumerate(words)), truth, origin)


def _in_common_ids(
    predicted: np.ndarray,
    names: Mapping[int, str],
    true: np.ndarray,
    true_names: Mapping[int, str],
    is_closed: bool,
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Both as indices into one list of names. A true label that is not scored becomes -1.

    If `is_closed`, `names` are all the model's classes, and others are not scored, as in `test`.
    """
    classes = {name.casefold() for name in names.values()}

    def scored_as(value: int | str, word: str) -> str | None:
        # Its name comes first, as the truth may number the same classes otherwise.
        is_named = isinstance(value, str) or value in true_names
        if not (is_named and word.casefold() in classes) and value in names:
            word = names[int(value)]
        if is_closed:
            return word if word.casefold() in classes else None
        return None if word in NO_CLASS else word

    values, true_values = np.unique(predicted), np.unique(true)
    words = label_words(values, names)
    true_words = list(map(scored_as, true_values.tolist(), label_words(true_values, true_names)))
    ids = {word: i for i, word in enumerate(dict.fromkeys([*words, *filter(None, true_words)]))}
    labels = np.array([ids[word] for word in words], np.int16)
    truth = np.array([ids[word] if word else -1 for word in true_words], np.int16)
    return (
        labels[np.searchsorted(values, predicted)],
        truth[np.searchsorted(true_values, true)],
        list(ids),
    )


def _standard(labels: _Labels) -> dict[int, str]:
    return standard_names(labels.path, labels.field, labels.values)


def _one_file(found: Mapping[Path, _Labels]) -> _Labels | None:
    first = agreed(found, lambda a, b: np.array_equal(a.values, b.values), "--labels FILE")
    return next(iter(first.values()), None)
