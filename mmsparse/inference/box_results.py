"""The files of boxes that `predict` writes."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mmsparse.inference.predictor import Prediction
from mmsparse.io import Boxes, write_boxes
from mmsparse.utils.checks import check_fraction

MIN_SCORE = 0.3


class BoxResults:
    """A file of boxes for each cloud. `results.Results` describes the methods."""

    def __init__(self, box_format: str | None, min_score: float | None) -> None:
        self._suffix = ".txt" if box_format == "kitti" else ".json"
        self._min_score = check_fraction(
            "--min-score", MIN_SCORE if min_score is None else min_score
        )

    def suffix(self, cloud: Path) -> str:
        return self._suffix

    def check(self, files: Mapping[Path, Path]) -> None:
        pass

    def keep(self, paths: Collection[Path]) -> None:
        pass

    def write(
        self, source: Path, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        boxes = self._confident(found)
        write_boxes(path, boxes)
        return Counter(boxes.names), {"boxes": boxes}

    def _confident(self, found: Prediction) -> Boxes:
        assert found.boxes is not None and found.scores is not None
        kept = found.scores >= self._min_score
        names = [found.classes[label] for label in found.labels[kept]]
        velocities = None if found.velocities is None else found.velocities[kept]
        return Boxes(found.boxes[kept], names, found.scores[kept], velocities)
