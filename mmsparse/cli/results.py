"""The files that `predict` writes for each cloud."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.cli.outputs import Outputs
from mmsparse.engine.inference import Prediction, Predictor
from mmsparse.io import Boxes, PointCloud, labelled_suffix, write_boxes, write_point_labels
from mmsparse.io.box_json import LABELCLOUD_CLASSES
from mmsparse.utils.checks import check_count, check_fraction
from mmsparse.utils.files import atomic_write
from mmsparse.visualization import draw_cloud

MIN_SCORE = 0.3


class ResultWriter:
    """Making one checks that no file would be lost, before any work is done."""

    def __init__(
        self,
        model: Predictor,
        clouds: Sequence[Path],
        folder: Path,
        box_format: str | None,
        min_score: float | None,
        pictures: int,
    ) -> None:
        self._model, self._outputs = model, Outputs(folder, clouds)
        self._detects = model.task == "detection"
        if not self._detects and (box_format or min_score is not None):
            raise ValueError("--format and --min-score are for boxes, and this model labels points")
        self._box_suffix = ".txt" if box_format == "kitti" else ".json"
        self._min_score = check_fraction(
            "--min-score", MIN_SCORE if min_score is None else min_score
        )
        self._values = model.encoding.values or range(len(model.classes))
        self._named = any(isinstance(value, str) for value in self._values)
        drawn = clouds[: check_count("--pictures", pictures)]
        self._pictures = {cloud: self._outputs.path_of(cloud, ".png") for cloud in drawn}
        self._files = {cloud: self._outputs.path_of(cloud, self._suffix(cloud)) for cloud in clouds}
        for cloud, path in (*self._files.items(), *self._pictures.items()):
            self._outputs.claim(cloud, path)

    def _suffix(self, cloud: Path) -> str:
        if self._detects:
            return self._box_suffix
        return ".labels" if self._named else labelled_suffix(cloud)

    def write(self, source: Path, cloud: PointCloud, found: Prediction) -> str:
        """Returns a line for the user."""
        drawn: dict[str, Any]
        with self._outputs.writing(source, self._files[source]) as path:
            if self._detects:
                boxes = self._confident(found)
                write_boxes(path, boxes)
                drawn, counts = {"boxes": boxes}, Counter(boxes.names)
            else:
                self._write_labels(source, path, np.asarray(found.values))
                drawn = {"labels": found.labels, "class_names": list(found.classes)}
                counts = +Counter(dict(zip(found.classes, np.bincount(found.labels), strict=False)))
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        if source not in self._pictures or not len(cloud):
            return f"{path}: {summary or 'nothing found'}"
        with self._outputs.writing(source, self._pictures[source]) as picture:
            draw_cloud(picture, cloud, **drawn)
        return f"{path}: {summary or 'nothing found'}; drawn in {picture}"

    def _confident(self, found: Prediction) -> Boxes:
        assert found.boxes is not None and found.scores is not None
        kept = found.scores >= self._min_score
        names = [found.classes[label] for label in found.labels[kept]]
        velocities = None if found.velocities is None else found.velocities[kept]
        return Boxes(found.boxes[kept], names, found.scores[kept], velocities)

    def _write_labels(self, source: Path, path: Path, values: np.ndarray) -> None:
        if self._named:  # a cloud's fields hold numbers
            with atomic_write(path) as file:
                file.write("".join(f"{name}\n" for name in values.tolist()).encode())
            return
        write_point_labels(source, path, values, self._model.encoding.label_field)
        # The names of the values, where `show` looks for them.
        legend, pairs = (
            path.with_name(LABELCLOUD_CLASSES),
            zip(self._model.classes, self._values, strict=True),
        )
        if self._outputs.is_free(legend, legend):
            with self._outputs.writing(legend, legend), atomic_write(legend) as file:
                classes = [{"name": name, "id": value} for name, value in pairs]
                file.write(json.dumps({"classes": classes}, indent=1).encode())
