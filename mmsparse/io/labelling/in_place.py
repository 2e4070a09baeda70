"""labelCloud and SUSTechPOINTS, which edit a label file for each cloud where it lies."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.io.box_json import LABELCLOUD_CLASSES, labelcloud_settings, listed_classes
from mmsparse.io.boxes import Boxes, read_boxes
from mmsparse.io.labelling.folder import ToolFolder, centred, colour, xyz_table
from mmsparse.io.prelabels import mark_of_boxes, mark_of_bytes, record_mark, recorded_marks
from mmsparse.utils.files import atomic_write

_MOST_NUMBERED_ID = 2**31  # larger ones stand for ids that are text
_MOST_POINT_CLASSES = 128  # labelCloud's point labels are int8


def mark_of_file(path: Path) -> str:
    """That of a `.json` file of boxes, or of a file of point labels."""
    if path.suffix.lower() != ".json":
        return mark_of_bytes(path.read_bytes())
    found = read_boxes(path)
    return mark_of_boxes(found.boxes, found.names)


class _InPlace(ToolFolder):
    def _open(self) -> None:
        files = self._label_files("any")
        self._marks = {file.parent: recorded_marks(file.parent) for file in files}

    def has_own_labels(self, name: str) -> bool:
        counts = Path.exists if self._review_of(name) else self._is_own
        return any(map(counts, self._label_files(name)))

    def free_id(self) -> int:
        files = (
            self._label_files(name)[0] for name in self._old_clouds if self.has_own_labels(name)
        )
        ids = (read_boxes(file).ids for file in files if file.exists())
        numbered = (own[own < _MOST_NUMBERED_ID] for own in ids if own is not None)
        return 1 + max((int(own.max(initial=-1)) for own in numbered), default=-1)

    def _is_own(self, path: Path) -> bool:
        marks = self._marks[path.parent].get(path.name)
        return path.exists() and not (marks and mark_of_file(path) in marks)

    def _write(self, path: Path, data: bytes, mark: str) -> Path:
        if self._is_own(path):
            raise FileExistsError(f"{path} is there, and is no unedited pre-label: it is kept")
        path.parent.mkdir(parents=True, exist_ok=True)
        record_mark(path, mark)  # first, so that a kill leaves no pre-label unknown
        with atomic_write(path) as file:
            file.write(data)
        return path

    def _write_boxes(self, path: Path, document: Any, boxes: Boxes) -> Path:
        data = json.dumps(document, indent=1, allow_nan=False).encode()
        return self._write(path, data, mark_of_boxes(boxes.boxes, boxes.names))


class LabelCloudFolder(_InPlace):
    """`pointclouds/` and `labels/`, as labelCloud's default settings have them."""

    cloud_folder = "pointclouds"
    takes_point_labels = True

    def _open(self) -> None:
        super()._open()
        self.next_step = f"To label: cd {shlex.quote(str(self.folder))} && labelCloud"
        self._list = self.folder / "labels" / LABELCLOUD_CLASSES
        self._ids, self._format = list(range(len(self.classes))), "centroid_abs"
        self._spelt = {name: name for name in self.classes}  # as the list has them
        if self._list.exists():
            names = listed_classes(self._list)
            listed = {name.casefold(): id_ for id_, name in names.items()}
            if missing := [name for name in self.classes if name.casefold() not in listed]:
                raise FileExistsError(
                    f"{self._list} lacks the class {missing[0]}: add it, or choose another --out"
                )
            self._ids = [listed[name.casefold()] for name in self.classes]
            self._spelt = {n: names[id_] for n, id_ in zip(self.classes, self._ids, strict=True)}
            self._format = labelcloud_settings(self._list)[1]

    def _label_files(self, name: str) -> list[Path]:
        labels = self.folder / "labels"
        return [labels / f"{name}.json", labels / "segmentation" / f"{name}.bin"]

    def _label(self, cloud: Path, boxes: Boxes | None, labels: np.ndarray | None) -> Path | None:
        box_file, point_file = self._label_files(cloud.stem)
        written = None
        if labels is not None:
            if not all(0 <= id_ < _MOST_POINT_CLASSES for id_ in self._ids):
                raise ValueError(f"labelCloud takes {_MOST_POINT_CLASSES} classes of points")
            self._write_list("semantic_segmentation")
            data = np.array(self._ids, np.int8)[labels].tobytes()
            written = self._write(point_file, data, mark_of_bytes(data))
        if boxes is not None:
            self._write_list("object_detection")
            objects = [self._object(*box) for box in centred(boxes)]
            head = {"folder": self.cloud_folder, "filename": cloud.name}
            document = head | {"path": f"{self.cloud_folder}/{cloud.name}", "objects": objects}
            written = self._write_boxes(box_file, document, boxes)
        return written

    def _object(
        self, name: str, centre: list[float], size: list[float], yaw: float, track: int
    ) -> dict[str, Any]:
        if self._format not in ("centroid_abs", "centroid_rel"):
            raise FileExistsError(
                f"{self._list} has the format {self._format}, and boxes are written as "
                "centroid_abs or centroid_rel: choose another --out"
            )
        angle = math.degrees(yaw) % 360 if self._format == "centroid_abs" else yaw
        return {
            "name": self._spelt[name],
            "centroid": xyz_table(centre),
            "dimensions": dict(zip(("length", "width", "height"), size, strict=True)),
            "rotations": xyz_table([0, 0, angle]),
            **({"id": track} if track >= 0 else {}),  # which labelCloud drops when it saves
        }

    def _write_list(self, mode: str) -> None:
        if self.classes and not self._list.exists():
            classes = [{"name": n, "id": i, "color": colour(i)} for i, n in enumerate(self.classes)]
            document = {"classes": classes, "default": 0, "type": mode, "format": self._format}
            with atomic_write(self._list) as file:
                file.write(json.dumps(document, indent=1).encode())

    def _finish(self) -> None:
        self._list.parent.mkdir(exist_ok=True)
        self._write_list("object_detection")


class SustechFolder(_InPlace):
    """One scene of SUSTechPOINTS: `lidar/` and `label/`."""

    cloud_folder = "lidar"

    def _open(self) -> None:
        super()._open()
        self.next_step = f"To label: link {self.folder} into SUSTechPOINTS' data/"
        if self.classes:
            self.next_step += ", and add the lines of obj_types.js to its public/js/obj_cfg.js"
        self._sizes = {name: np.zeros(4) for name in self.classes}  # three sums and a count

    def _label_files(self, name: str) -> list[Path]:
        return [self.folder / "label" / f"{name}.json"]

    def _label(self, cloud: Path, boxes: Boxes | None, labels: np.ndarray | None) -> Path | None:
        if boxes is None:
            return None
        objects = []
        for name, centre, size, yaw, track in centred(boxes):
            self._sizes[name] += [*size, 1]
            parts = {"position": centre, "scale": size, "rotation": [0, 0, yaw]}
            psr = {key: xyz_table(values) for key, values in parts.items()}
            obj_id = str(track) if track >= 0 else ""
            objects.append({"psr": psr, "obj_type": name, "obj_id": obj_id})
        return self._write_boxes(self._label_files(cloud.stem)[0], objects, boxes)

    def _finish(self) -> None:
        (self.folder / "label").mkdir(exist_ok=True)  # the tool cannot save without it
        path = self.folder / "obj_types.js"
        if not self.classes or path.exists():
            return
        lines = ["// Entries for obj_type_map, in SUSTechPOINTS' public/js/obj_cfg.js\n"]
        for label, (name, (*sums, count)) in enumerate(self._sizes.items()):
            size = [float(f"{total / count:.3g}") if count else 1 for total in sums]
            entry = {"color": colour(label), "size": size}
            lines.append(f"{json.dumps(name)}: {json.dumps(entry)},\n")
        with atomic_write(path) as file:
            file.write("".join(lines).encode())
