"""The labelled copies that `predict` writes, and the list of their classes."""

import contextlib
import json
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.inference.outputs import Outputs
from mmsparse.inference.predictor import Prediction, Predictor
from mmsparse.inference.sources import Source
from mmsparse.io import labelled_suffix, write_point_labels
from mmsparse.io.box_json import LABELCLOUD_CLASSES
from mmsparse.io.class_lists import read_class_list
from mmsparse.io.fields import COLOURS
from mmsparse.io.pcd import write_cloud
from mmsparse.io.scans import width_of
from mmsparse.utils.files import atomic_write


class LabelResults:
    """A labelled copy of each cloud. `results.Results` describes the methods."""

    in_order = False

    def __init__(
        self, model: Predictor, outputs: Outputs, bin_width: int | None, frames: Collection[Path]
    ) -> None:
        self._frames = frames  # of recordings, which have no file to copy
        self._model, self._outputs, self._bin_width = model, outputs, bin_width
        self._values = model.encoding.values or range(len(model.classes))
        self._named = any(isinstance(value, str) for value in self._values)
        self._legends: set[Path] = set()  # the lists of class names that are still to be written
        self._one_thread = threading.Lock()

    def suffix(self, cloud: Path) -> str:
        if self._named:
            return ".labels"
        return ".pcd" if cloud in self._frames else labelled_suffix(cloud)

    def check(self, files: Mapping[Path, Path]) -> None:
        if not self._named:
            lists = {path.with_name(LABELCLOUD_CLASSES) for path in files.values()}
            self._legends = {one for one in lists if self._needs_legend(one, files.values())}

    def keep(self, paths: Collection[Path]) -> None:
        for path in paths:
            self._write_legend(path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[list[str]]:
        yield []

    def write(
        self, source: Source, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        values = np.asarray(found.values)
        if self._named:  # a cloud's fields hold numbers
            with atomic_write(path) as file:
                file.write("".join(f"{name}\n" for name in values.tolist()).encode())
        else:
            field = _field_to_write(self._model.encoding.label_field)
            if source.frame:
                cloud, labels = source.read(), {field or "label": values.astype(np.int32)}
                write_cloud(path, replace(cloud, fields=cloud.fields | labels))
            else:
                width = width_of(source.path, self._bin_width, self._model.encoding.bin_width)
                write_point_labels(source.path, path, values, field, width=width)
            self._write_legend(path)
        counts = +Counter(dict(zip(found.classes, np.bincount(found.labels), strict=False)))
        return counts, {"labels": found.labels, "class_names": list(found.classes)}

    def _needs_legend(self, legend: Path, ours: Collection[Path]) -> bool:
        """Raises if it names the labels of other files, and otherwise than this model does."""
        if not legend.exists():
            return True
        names = read_class_list(legend)
        pairs = zip(self._values, self._model.classes, strict=True)
        if all(names.get(int(value), "").casefold() == name.casefold() for value, name in pairs):
            return False
        rewritten = {legend, *ours}
        others = (path for path in self._outputs.record.files() if path not in rewritten)
        earlier = (p for p in others if p.parent == legend.parent and p.suffix != ".png")
        if any(map(Path.exists, earlier)) or not self._outputs.is_free(legend, legend):
            raise FileExistsError(
                f"{legend} names other classes than this model's, for other files in its folder: "
                "choose another --out"
            )
        return True

    def _write_legend(self, beside: Path) -> None:
        legend = beside.with_name(LABELCLOUD_CLASSES)  # where `show` looks
        with self._one_thread:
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
