"""The files that `predict` writes for each cloud."""

import json
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.inference.outputs import Outputs
from mmsparse.inference.passes import device_of
from mmsparse.inference.pipeline import predict_files
from mmsparse.inference.predictor import Prediction, Predictor
from mmsparse.io import Boxes, PointCloud, labelled_suffix, write_boxes, write_point_labels
from mmsparse.io.box_json import LABELCLOUD_CLASSES
from mmsparse.io.class_lists import read_class_list
from mmsparse.io.fields import COLOURS
from mmsparse.io.scans import width_of
from mmsparse.utils.checks import check_count, check_fraction
from mmsparse.utils.files import atomic_write
from mmsparse.utils.progress import track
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
        bin_width: int | None,
    ) -> None:
        self._model, self._outputs = model, Outputs(folder, clouds)
        self._bin_width = bin_width
        self._one_thread = threading.Lock()  # for matplotlib, and the files that clouds share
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
        self._legends = set()  # the lists of class names that are still to be written
        if not (self._detects or self._named):
            lists = {path.with_name(LABELCLOUD_CLASSES) for path in self._files.values()}
            self._legends = set(filter(self._needs_legend, lists))

    def _needs_legend(self, legend: Path) -> bool:
        """Raises if it names the labels of other files, and otherwise than this model does."""
        if not legend.exists():
            return True
        names = read_class_list(legend)
        ours = zip(self._values, self._model.classes, strict=True)
        if all(names.get(int(value), "").casefold() == name.casefold() for value, name in ours):
            return False
        rewritten = {legend, *self._files.values()}
        others = (path for path in self._outputs.record.files() if path not in rewritten)
        earlier = (p for p in others if p.parent == legend.parent and p.suffix != ".png")
        if any(map(Path.exists, earlier)) or not self._outputs.is_free(legend, legend):
            raise FileExistsError(
                f"{legend} names other classes than this model's, for other files in its folder: "
                "choose another --out"
            )
        return True

    def _suffix(self, cloud: Path) -> str:
        if self._detects:
            return self._box_suffix
        return ".labels" if self._named else labelled_suffix(cloud)

    def predict_all(self, divide: Mapping[str, float], check: bool) -> Iterator[str | Exception]:
        """For each cloud a line, or its error: the others go on, and the end then raises."""
        model, failed = self._model, 0
        divide = model.divisors(divide)
        outcomes = predict_files(
            list(self._files),
            partial(model.read, bin_width=self._bin_width),
            partial(model.predict, divide=divide, check=check),
            self._write,
            in_groups=device_of(model.module).type == "cuda",
        )
        with closing(outcomes):
            for _, outcome in zip(track(self._files, "Predicting"), outcomes, strict=True):
                if isinstance(outcome, Exception):
                    if len(self._files) == 1:
                        raise outcome
                    failed += 1
                yield outcome
        if failed:
            raise ValueError(f"{failed} of {len(self._files)} clouds failed")

    def _write(self, source: Path, cloud: PointCloud, found: Prediction) -> str:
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
        line = f"{path}: {summary or 'nothing found'}"
        if found.outside:
            line += f"; {max(found.outside, 0.001):.1%} of the points are outside the model's range"
        if source not in self._pictures or not len(cloud):
            return line
        with self._one_thread, self._outputs.writing(source, self._pictures[source]) as picture:
            draw_cloud(picture, cloud, **drawn)
        return f"{line}; drawn in {picture}"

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
        field = _field_to_write(self._model.encoding.label_field)
        width = width_of(source, self._bin_width, self._model.encoding.bin_width)
        write_point_labels(source, path, values, field, width=width)
        with self._one_thread:
            self._write_legend(path.with_name(LABELCLOUD_CLASSES))  # where `show` looks

    def _write_legend(self, legend: Path) -> None:
        if legend in self._legends:
            pairs = zip(self._model.classes, self._values, strict=True)
            classes = [{"name": name, "id": value} for name, value in pairs]
            with self._outputs.writing(legend, legend), atomic_write(legend) as file:
                file.write(json.dumps({"classes": classes}, indent=1).encode())
            self._legends.remove(legend)


def _field_to_write(trained_on: str | None) -> str | None:
    """A column without a heading is named by its place. In another file that name is real data."""
    by_place = re.fullmatch(rf"intensity|ring|column_\d+|{'|'.join(COLOURS)}", trained_on or "")
    return None if by_place else trained_on
