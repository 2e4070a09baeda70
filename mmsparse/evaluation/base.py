"""What the metrics have in common: checking predictions, and reporting a table."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from mmsparse.structures.sample import name_of
from mmsparse.utils.classes import check_classes
from mmsparse.utils.tables import Table, format_table

Record = Mapping[str, Any]
Scores = dict[str, float]

MOST_LOGGED, LINE_WIDTH = 30, 140  # rows or columns of a detail, and characters


class Detail(NamedTuple):
    """A table that `test` shows below the scores. Its rows are named by their first cells."""

    heading: str
    table: Table


class Metric(BaseMetric):
    """The base of the metrics. A subclass defines `summarise`, `compute_scores` and `main_score`.

    Args:
        classes: The names of the labels.
        prefix: Put before each score's key, as `prefix/key`, to tell two metrics apart.

    Attributes:
        main_score: The key, without the prefix, of the score that chooses a run's best checkpoint.
            Higher is better. Empty if the metric has no such score.
        note: Words for the table's heading, such as that the frames were trained on.
    """

    default_prefix = ""
    main_score: str = ""
    note: str = ""

    def __init__(self, classes: Sequence[str], prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)
        self.classes = check_classes(classes)

    def process(self, samples: Sequence[Record], predictions: Sequence[Record]) -> None:
        """Keeps one result for each sample, which lets mmengine drop the repeats that pad ranks.

        Args:
            samples: As the dataset gives them.
            predictions: A dict of arrays for each sample.
        """
        if len(samples) != len(predictions):
            raise ValueError(f"{len(predictions)} predictions for {len(samples)} samples")
        self.results.extend(map(self.summarise, samples, predictions))

    def compute_metrics(self, results: list) -> Scores:
        """Scores the `results` that `process` kept, and logs a table.

        Returns:
            The scores by key, without the prefix.
        """
        if not results:
            raise ValueError(f"{type(self).__name__} was given no samples")
        scores = self.compute_scores(results)
        heading = f"Scores of {self.describe(results)}"
        if isinstance(scores, tuple):
            scores, table = scores
            heading += ", in %"
        else:
            table = [["", "score"]]
            table.extend([key, float(value)] for key, value in scores.items())
        if scores:
            if self.main_score and self.main_score not in scores:
                raise ValueError(
                    f"main_score of {type(self).__name__} is {self.main_score!r}, but its scores "
                    f"are {', '.join(scores)}"
                )
            if self.prefix:
                heading = f"{self.prefix}: {heading}"
            if self.note:
                heading += f" ({self.note})"
            print_log(f"{heading}\n{format_table(table)}", "current")
        return scores

    def report_details(self, results: list) -> dict[str, dict[str, dict[str, Any]]]:
        """Logs the start of each table that `compute_details` gives for `results`.

        Returns:
            The whole tables: each cell by its table's key, its row and its column.
        """
        details = {}
        for key, (heading, table) in self.compute_details(results).items():
            (_, *columns), *rows = table
            shown = [row[: MOST_LOGGED + 1] for row in table[: MOST_LOGGED + 1]]
            cut = "\nThere is more: give --work-dir, and see metrics.json" * (shown != table)
            prefix = f"{self.prefix}: " if self.prefix else ""
            print_log(f"{prefix}{heading}\n{format_table(shown, LINE_WIDTH)}{cut}", "current")
            details[key] = {
                str(name): dict(zip(map(str, columns), cells, strict=True)) for name, *cells in rows
            }
        return details

    def describe(self, results: list) -> str:
        """Returns what `results` are of, for the table's heading, such as "12 frames"."""
        return f"{len(results):,} frame{'s' * (len(results) != 1)}"

    def compute_details(self, results: list) -> dict[str, Detail]:
        """Returns tables of `results` by key, for `test` but not validation. By default none."""
        return {}

    @abstractmethod
    def summarise(self, sample: Record, prediction: Record) -> Any:
        """Reduces one sample and its prediction to what `compute_scores` needs.

        Args:
            sample: As the dataset gives it.
            prediction: `boxes` (N, 7), `scores` (N,) and `labels` (N,), or `labels` (P,).

        Returns:
            Anything that can be pickled.
        """

    @abstractmethod
    def compute_scores(self, results: list) -> Scores | tuple[Scores, Table]:
        """Scores a whole dataset.

        Args:
            results: What `summarise` gave for each sample, in the dataset's order.

        Returns:
            The scores by key. For a table of another form than one row a score, return a pair:
            the scores, in percent, and the table's rows, with the headings first.
        """

    def read_field(self, record: Record, key: str, owner: str) -> np.ndarray:
        """Returns a copy of the array `key` of `record`, which errors call `owner`."""
        if key not in record:
            raise ValueError(f"{type(self).__name__} needs {key!r}, and {owner} has none")
        return np.array(record[key])  # a copy: the caller may reuse its buffers

    def read_labels(self, record: Record, key: str, owner: str, lowest: int = 0) -> np.ndarray:
        """Returns the (N,) int64 labels `key` of `record`, which errors call `owner`.

        They must run from `lowest` to the last class.
        """
        labels = self.read_field(record, key, owner)
        if labels.ndim != 1 or (labels.size and labels.dtype.kind not in "iu"):
            raise ValueError(f"{key} of {owner} are {labels.dtype} {labels.shape}, not integers")
        if labels.size and not lowest <= labels.min() <= labels.max() < len(self.classes):
            raise ValueError(
                f"{key} of {owner} run from {labels.min()} to {labels.max()}, but "
                f"{type(self).__name__} has {len(self.classes)} classes"
            )
        return labels.astype(np.int64)

    def read_boxes(self, record: Record, owner: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the checked (N, 7) boxes and (N,) labels of `record`, `owner` in errors."""
        boxes, labels = (
            self.read_field(record, "boxes", owner),
            self.read_labels(record, "labels", owner),
        )
        if boxes.shape != (len(labels), 7) and (boxes.size or labels.size):
            raise ValueError(f"boxes of {owner} are {boxes.shape}, not ({len(labels)}, 7)")
        if not np.isfinite(boxes).all():
            raise ValueError(f"boxes of {owner} are not finite")
        return boxes.reshape(-1, 7).astype(np.float64), labels

    def read_detections(
        self, sample: Record, prediction: Record
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the checked boxes (N, 7), labels and scores (N,) of `sample`'s `prediction`."""
        owner = f"the prediction for {name_of(sample)}"
        boxes, labels = self.read_boxes(prediction, owner)
        scores = self.read_field(prediction, "scores", owner).astype(np.float64)
        if scores.shape != labels.shape or not np.isfinite(scores).all():
            raise ValueError(f"scores of {owner} must be {len(labels)} finite numbers")
        return boxes, labels, scores
