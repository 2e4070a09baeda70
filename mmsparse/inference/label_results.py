"""The labelled copies that `predict` writes, and the list of their classes."""

import json
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsparse.inference.outputs import Outputs
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.predictor import Predictor
from mmsparse.inference.results import Results, count_labels
from mmsparse.inference.sources import Source
from mmsparse.inference.tiles import TilePrediction
from mmsparse.io import labelled_suffix, write_point_labels
from mmsparse.io.box_json import LABELCLOUD_CLASSES
from mmsparse.io.class_lists import read_class_list
from mmsparse.io.copy_plan import CopyPlan
from mmsparse.io.fields import COLOURS
from mmsparse.io.labelled_copy import check_plan, write_las_copy
from mmsparse.io.pcd import write_cloud
from mmsparse.io.scans import width_of
from mmsparse.utils.files import atomic_write


class LabelOptions(NamedTuple):
    """The command's options of these names."""

    field: str | None = None
    keep: tuple[int, ...] = ()
    confidence: bool = False
    height_above_ground: bool = False


# For each option that adds a field of its name: that of a `Prediction`, and what a model needs.
_EXTRA = {
    "confidence": ("confidence", "a point_branch"),
    "height_above_ground": ("heights", "terrain=True"),
}


class LabelResults(Results):
    """A labelled copy of each cloud."""

    def __init__(
        self,
        model: Predictor,
        outputs: Outputs,
        bin_width: int | None,
        frames: Collection[Path],
        options: LabelOptions,
    ) -> None:
        self._frames = frames  # of recordings, which have no file to copy
        self._model, self._outputs, self._bin_width = model, outputs, bin_width
        self._values = model.encoding.values or range(len(model.classes))
        self._named = any(isinstance(value, str) for value in self._values)
        self._legends: set[Path] = set()  # the lists of class names that are still to be written
        self._one_thread = threading.Lock()
        own = _field_to_write(model.encoding.label_field)
        extra = tuple(name for name in _EXTRA if getattr(options, name))
        field = own if options.field is None else options.field
        self._plan = CopyPlan(field, options.keep, own, extra=extra)
        self._needs_fields = options != LabelOptions()

    def suffix(self, cloud: Path) -> str:
        if self._named:
            return ".labels"
        return ".pcd" if cloud in self._frames else labelled_suffix(cloud)

    def check(self, files: Mapping[Path, Path]) -> None:
        if self._needs_fields:
            self._check_fields(files)
        if not self._named:
            lists = {path.with_name(LABELCLOUD_CLASSES) for path in files.values()}
            self._legends = {one for one in lists if self._needs_legend(one, files.values())}

    def keep(self, paths: Collection[Path]) -> None:
        for path in paths:
            self._write_legend(path)

    def write(
        self, source: Source, path: Path, found: Prediction
    ) -> tuple[Counter[str], dict[str, Any]]:
        if self._named:  # a cloud's fields hold numbers
            with atomic_write(path) as file:
                for part in _parts(found):
                    file.write("".join(f"{name}\n" for name in self._columns(part)[0]).encode())
        else:
            self._write_copy(source, path, found)
            self._write_legend(path)
        counts = sum(map(count_labels, _parts(found)), Counter[str]())
        return counts, {"labels": found.labels, "class_names": list(found.classes)}

    def _write_copy(self, source: Source, path: Path, found: Prediction) -> None:
        plan = self._plan
        if isinstance(found, TilePrediction):
            write_las_copy(source.path, path, plan, lambda rows: self._columns(found.part(rows)))
            return
        values, extra = self._columns(found)
        if source.frame:
            cloud = source.read()
            plan = plan.settled(source.path, cloud.fields, "label")
            fields = dict(zip(plan.extra, extra, strict=True))
            fields[str(plan.field)] = plan.with_kept(values, cloud.fields).astype(np.int32)
            write_cloud(path, replace(cloud, fields=cloud.fields | fields))
            return
        write_point_labels(
            source.path,
            path,
            values,
            plan.field,
            keep=plan.keep,
            keep_from=plan.keep_from,
            extra=dict(zip(plan.extra, extra, strict=True)),
            width=width_of(source.path, self._bin_width, self._model.encoding.bin_width),
        )

    def _columns(self, found: Prediction) -> tuple[np.ndarray, list[np.ndarray]]:
        """The labels as files have them, and the values of each extra field."""
        extra = [getattr(found, _EXTRA[name][0]) for name in self._plan.extra]
        return np.asarray(found.values), extra

    def _check_fields(self, clouds: Collection[Path]) -> None:
        if self._named:
            raise ValueError(
                "this model's labels are names, which go in a .labels file that has no fields: "
                "leave out --field, --keep, --confidence and --height-above-ground"
            )
        model = self._model
        for name in self._plan.extra:
            if not (model.gives_confidence if name == "confidence" else model.encoding.terrain):
                raise ValueError(
                    f"this model gives no {name.replace('_', ' ')}: train one whose config has "
                    f"{_EXTRA[name][1]}, as `mmsparse init` writes for airborne tiles"
                )
        for cloud in clouds:
            if cloud not in self._frames:
                check_plan(cloud, self._plan)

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
                names, merged = self._model.classes, self._model.encoding.merged
                pairs = list(zip(names, self._values, strict=True))
                pairs += [(names[at], value) for value, at in merged if isinstance(value, int)]
                classes = [{"name": name, "id": value} for name, value in pairs]
                with self._outputs.writing(legend, legend), atomic_write(legend) as file:
                    file.write(json.dumps({"classes": classes}, indent=1).encode())
                self._legends.remove(legend)


def _parts(found: Prediction) -> Iterable[Prediction]:
    return found.parts() if isinstance(found, TilePrediction) else [found]


def _field_to_write(trained_on: str | None) -> str | None:
    """A column without a heading is named by its place. In another file that name is real data."""
    by_place = re.fullmatch(rf"intensity|ring|column_\d+|{'|'.join(COLOURS)}", trained_on or "")
    return None if by_place else trained_on
