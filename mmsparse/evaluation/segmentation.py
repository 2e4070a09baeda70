"""Scores for point labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsparse.evaluation.base import Detail, Metric, Record, Scores
from mmsparse.evaluation.semantickitti import write_submission
from mmsparse.registry import METRICS
from mmsparse.structures.sample import name_of
from mmsparse.utils.files import StrPath
from mmsparse.utils.tables import Table

_BLOCK = re.compile(r" block \d+$")  # ends the id of a sample that is a part of a file
_OF_A_CLASS = ("IoU", "precision", "recall")


@dataclass(frozen=True)
class _Counts:
    """The cells of a sample's confusion matrix that are not 0."""

    file: str
    is_block: bool
    cells: np.ndarray
    points: np.ndarray


@METRICS.register_module()
class SegmentationMetric(Metric):
    """IoU, precision and recall of each class, over all points not labelled -1.

    Keys are `mIoU`, `accuracy`, `car/IoU`, `car/precision` and `car/recall`. A score that would be
    0 / 0 is left out, as all are for a class that is neither true nor predicted. A predicted -1
    counts as wrong. The table also has the mIoU of always guessing the commonest class.

    Args:
        classes: The names of the labels.
        prefix: Put before each key, as `prefix/key`.
        result_dir: If given, the labels of a `SemanticKittiDataset` are written there as its
            benchmark takes them. The test split gives these files and no scores.
    """

    main_score = "mIoU"

    def __init__(
        self, classes: Sequence[str], prefix: str | None = None, result_dir: StrPath | None = None
    ) -> None:
        super().__init__(classes, prefix)
        self.result_dir = None if result_dir is None else Path(result_dir).expanduser()

    def summarise(self, sample: Record, prediction: Record) -> _Counts | None:
        """Returns how many points of `sample` have each pair of a true and a `prediction` class.

        That is None for a sample without labels whose prediction goes to `result_dir`.
        """
        name, labelled = name_of(sample), "point_labels" in sample
        predicted = self.read_labels(prediction, "labels", f"the prediction for {name}", lowest=-1)
        if self.result_dir is not None:
            write_submission(self.result_dir, sample, predicted, self.classes)
            if not labelled:
                return None
        if not labelled and "semantickitti_scan" in sample.get("meta", {}):
            raise ValueError(f"{name} has no labels; set metric.result_dir to save the predictions")
        truth = self.read_labels(sample, "point_labels", name, lowest=-1)
        if len(predicted) != len(truth):
            raise ValueError(f"{len(predicted)} labels for the {len(truth)} points of {name}")
        columns = len(self.classes) + 1
        points = np.bincount((truth * columns + predicted % columns)[truth >= 0])
        cells = np.flatnonzero(points)
        file, is_block = _BLOCK.subn("", str(sample.get("id", "")))
        return _Counts(file, bool(is_block), cells, points[cells])

    def describe(self, results: list) -> str:
        """Returns what `results` are of: frames, or blocks of some files."""
        if not all(counts and counts.is_block for counts in results):
            return super().describe(results)
        blocks, files = len(results), len({counts.file for counts in results})
        return f"{blocks:,} block{'s' * (blocks != 1)} of {files:,} file{'s' * (files != 1)}"

    def compute_scores(self, results: list) -> tuple[Scores, Table]:
        """Returns the scores of `results`, in percent, and their table. Without labels, none."""
        if None in results:
            return {}, []
        matrix = self._confusion(results)
        true = matrix.sum(1)
        if not true.any():
            raise ValueError(f"IoU is undefined: none of the {len(results)} frames has a label")
        scores = self._scores(matrix)
        table: Table = [["", "points", *_OF_A_CLASS]]
        for name, points in zip(self.classes, true.tolist(), strict=True):
            table.append([name, points, *(scores.get(f"{name}/{key}") for key in _OF_A_CLASS)])
        table.extend([name, "", scores[name], "", ""] for name in ("mIoU", "accuracy"))
        # What always guessing the commonest class scores. Its IoU is its share, and the rest is 0.
        guessed = float(100 * true.max() / true.sum() / np.count_nonzero(true))
        table.append([f"mIoU of always {self.classes[true.argmax()]}", "", guessed, "", ""])
        return scores, table

    def compute_details(self, results: list) -> dict[str, Detail]:
        """Returns the `confusion` matrix of `results`, and the scores of their `files`."""
        if None in results:
            return {}
        heading = "Points of each true class (rows), by predicted class (columns)"
        return {
            "confusion": Detail(heading, self._confusion_table(results)),
            "files": Detail("mIoU, accuracy and IoUs by file, worst first", self._files(results)),
        }

    def _confusion(self, results: Iterable[_Counts]) -> np.ndarray:
        """(C, C + 1) points by true and by predicted class. The last column is a predicted -1."""
        matrix = np.zeros((len(self.classes), len(self.classes) + 1), np.int64)
        for counts in results:
            matrix.ravel()[counts.cells] += counts.points
        return matrix

    def _scores(self, matrix: np.ndarray) -> Scores:
        """Of a confusion matrix that holds at least one point."""
        true, predicted, both = matrix.sum(1), matrix.sum(0)[:-1], matrix.diagonal()
        scores: Scores = {}
        for key, wholes in zip(
            _OF_A_CLASS, (true + predicted - both, predicted, true), strict=True
        ):
            for index in np.flatnonzero(wholes):
                scores[f"{self.classes[index]}/{key}"] = float(100 * both[index] / wholes[index])
        mean = float(np.mean([value for key, value in scores.items() if key.endswith("/IoU")]))
        return {"mIoU": mean, "accuracy": float(100 * both.sum() / true.sum())} | scores

    def _confusion_table(self, results: list[_Counts]) -> Table:
        matrix, columns = self._confusion(results), [*self.classes, "(no class)"]
        if not matrix[:, -1].any():
            matrix, columns = matrix[:, :-1], columns[:-1]
        rows = zip(self.classes, matrix.tolist(), strict=True)
        return [["", *columns], *([name, *row] for name, row in rows)]

    def _files(self, results: list[_Counts]) -> Table:
        by_file = defaultdict(list)
        for counts in results:
            by_file[counts.file].append(counts)
        keys = ["mIoU", "accuracy", *(f"{name}/IoU" for name in self.classes)]
        rows: list[list] = []
        for file, parts in by_file.items():
            matrix = self._confusion(parts)
            scores = self._scores(matrix) if matrix.any() else {}
            rows.append([file, int(matrix.sum()), *map(scores.get, keys)])
        rows.sort(key=lambda row: np.inf if row[2] is None else row[2])
        return [["", "points", *keys], *rows]
