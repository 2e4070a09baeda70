"""Supervisely and CVAT, whose servers take a project in Supervisely's layout."""

import math
import uuid
from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.io.box_exports import CUBOID, CVAT_LABELS, EPISODE, FRAME_MAP, KEY_IDS, META
from mmsparse.io.boxes import Boxes
from mmsparse.io.labelling.folder import ToolFolder, centred, colour, xyz_table
from mmsparse.io.labelling.spool import Spool, write_json
from mmsparse.io.prelabels import PRELABEL_TAG, mark_of_boxes

Item = dict[str, Any]

_DATASET = "ds0"  # the only one that CVAT reads
_NO_BOXES = Boxes(np.zeros((0, 7)), [])


class _Project(ToolFolder):
    cloud_folder = f"{_DATASET}/pointcloud"
    _project_type = "point_clouds"

    def _open(self) -> None:
        for name in (META, KEY_IDS, _DATASET):
            if (self.folder / name).exists():
                raise FileExistsError(
                    f"{self.folder / name} is there, and a project is written whole: move it away, "
                    "or choose another --out"
                )
        self._ids = {kind: Spool("{}") for kind in ("tags", "objects", "figures", "videos")}
        self._tracks: dict[int, Item] = {}

    @abstractmethod
    def _new_key(self) -> str: ...

    @abstractmethod
    def _shape(self, size: list[float], yaw: float) -> tuple[list[float], float]:
        """A box's dimensions and its turn about z, as the tool has them."""

    def _figures(self, boxes: Boxes) -> tuple[list[Item], list[Item], list[Item]]:
        """A frame's figures, the object of each, and those of the objects that are new."""
        figures, objects, new = [], [], []
        for name, centre, size, yaw, track in centred(boxes):
            owner = self._tracks.get(track)
            if owner and owner["classTitle"] != name:  # an object has one class
                owner, track = None, -1
            if owner is None:
                new.append(owner := {"key": self._new_key(), "classTitle": name, "tags": []})
                self._note_object(owner, track)
            dimensions, turn = self._shape(size, yaw)
            parts = {"position": centre, "rotation": [0, 0, turn], "dimensions": dimensions}
            figure = {"key": self._new_key(), "objectKey": owner["key"], "geometryType": CUBOID}
            figures.append(figure | {"geometry": {k: xyz_table(v) for k, v in parts.items()}})
            objects.append(owner)
        return figures, objects, new

    def _note_object(self, owner: Item, track: int) -> None:
        if track >= 0:
            self._tracks[track] = owner
            self._ids["objects"].append(track, owner["key"])

    def _tag(self, name: str, value: str) -> Item:
        return {"key": self._new_key(), "name": name, "value": value}

    def _annotate(
        self, cloud: Path, objects: list[Item], figures: list[Item], tags: list[Item]
    ) -> Path:
        key, path = self._new_key(), self.folder / _DATASET / "ann" / f"{cloud.name}.json"
        self._ids["videos"].append(self._ids["videos"].count, key)
        distinct = list({item["key"]: item for item in objects}.values())
        head = {"description": "", "key": key, "tags": tags}
        write_json(path, head | {"objects": distinct, "figures": figures})
        return path

    def _finish(self) -> None:
        classes = [
            {"title": name, "shape": CUBOID, "color": colour(label), "geometry_config": {}}
            for label, name in enumerate(self.classes)
        ]
        tags = [{"name": PRELABEL_TAG, "value_type": "any_string", "color": "#808080"}]
        meta = {"classes": classes, "tags": tags, "projectType": self._project_type}
        write_json(self.folder / META, meta)
        write_json(self.folder / KEY_IDS, self._ids)


class SuperviselyFolder(_Project):
    """A project of point clouds or, for tracked boxes, of one episode."""

    def _open(self) -> None:
        super()._open()
        kind = "Point Cloud Episodes" if self.tracked else "Point Clouds"
        self.next_step = f"To label: import {self.folder} into Supervisely, as {kind}"
        if self.tracked:
            self._project_type = "point_cloud_episodes"
        self._episode = {part: Spool("[]") for part in ("tags", "objects", "frames")}
        self._clouds = Spool("{}")

    def _new_key(self) -> str:
        return uuid.uuid4().hex

    def _shape(self, size: list[float], yaw: float) -> tuple[list[float], float]:
        """Its boxes face along y."""
        return [size[1], size[0], size[2]], math.remainder(yaw - math.pi / 2, 2 * math.pi)

    def _label(self, cloud: Path, boxes: Boxes | None, labels: np.ndarray | None) -> Path | None:
        boxes = boxes or _NO_BOXES
        figures, objects, new = self._figures(boxes)
        tags = [self._tag(PRELABEL_TAG, mark_of_boxes(boxes.boxes, boxes.names))] if figures else []
        if not self.tracked:
            return self._annotate(cloud, objects, figures, tags)
        index = self._clouds.count
        self._clouds.append(cloud.name, str(index))
        for owner in new:
            self._episode["objects"].append(owner)
        for tag in tags:
            self._episode["tags"].append(tag | {"frameRange": [index, index]})
        if figures:
            self._episode["frames"].append({"index": index, "figures": figures})
        return None

    def _finish(self) -> None:
        super()._finish()
        if self.tracked:
            head = {"description": "", "key": self._new_key(), "framesCount": self._clouds.count}
            write_json(self.folder / _DATASET / EPISODE, head | self._episode)
            write_json(self.folder / _DATASET / FRAME_MAP, self._clouds)


class CvatFolder(_Project):
    """CVAT's "Sly Point Cloud Format", whose reader needs a number for every key."""

    def _open(self) -> None:
        super()._open()
        self.next_step = (
            f'To label: zip what is in {self.folder}, and import it into a CVAT project as "Sly '
            'Point Cloud Format"'
        )

    def _new_key(self) -> str:
        return str(uuid.uuid4())

    def _shape(self, size: list[float], yaw: float) -> tuple[list[float], float]:
        return size, yaw

    def _comments(self, boxes: Boxes | None) -> list[str]:
        """Its "Kitti Raw Format" drops all tags, but gives the clouds back as they were."""
        return [f"{PRELABEL_TAG} {mark_of_boxes(boxes.boxes, boxes.names)}"] if boxes else []

    def _note_object(self, owner: Item, track: int) -> None:
        super()._note_object(owner, track)
        if track >= 0:  # without this, CVAT makes a shape of each box and no track
            owner["tags"] = [self._tag("keyframe", "true")]
        else:
            self._ids["objects"].append(-1 - self._ids["objects"].count, owner["key"])

    def _label(self, cloud: Path, boxes: Boxes | None, labels: np.ndarray | None) -> Path | None:
        boxes = boxes or _NO_BOXES
        figures, objects, _ = self._figures(boxes)
        for figure in figures:
            self._ids["figures"].append(self._ids["figures"].count, figure["key"])
        # CVAT keeps the tags of objects, and drops those of clouds.
        mark = mark_of_boxes(boxes.boxes, boxes.names)
        tagged = [o | {"tags": [*o["tags"], self._tag(PRELABEL_TAG, mark)]} for o in objects]
        return self._annotate(cloud, tagged, figures, [])

    def _finish(self) -> None:
        super()._finish()
        tag = {"name": PRELABEL_TAG, "mutable": True, "input_type": "text", "values": [""]}
        labels = [
            {"name": name, "color": colour(label), "type": "cuboid", "attributes": [tag]}
            for label, name in enumerate(self.classes)
        ]
        if labels:
            write_json(self.folder / CVAT_LABELS, labels)
