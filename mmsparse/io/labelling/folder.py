"""What the folders of all labelling tools have in common."""

import colorsys
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np

from mmsparse.io import pcd
from mmsparse.io.boxes import Boxes
from mmsparse.io.cloud import PointCloud
from mmsparse.io.fields import AXES, COLOURS
from mmsparse.io.points import POINT_SUFFIXES, read_points
from mmsparse.io.prelabels import REVIEWED, Reviews
from mmsparse.utils.files import StrPath

Folder = TypeVar("Folder", bound="ToolFolder")

_FAR = 1e5  # from here float32, in which the tools draw, is coarser than a centimetre
_SHIFT_STEP = 1000


class ToolFolder(ABC):
    """Takes one frame after another, and holds none in memory. Use it in a `with` block.

    It replaces no cloud, and no labels but unedited ones of a model.

    Args:
        folder: Where to write. It is made if need be.
        classes: The class names that the tool will offer.
        tracked: Whether the boxes will have ids.

    Attributes:
        next_step: For the user, how to open the folder in the tool.
        moved: Whether a cloud has been moved nearer the origin.
    """

    cloud_folder: ClassVar[str]
    takes_point_labels: ClassVar[bool] = False
    next_step: str
    moved = False

    def __init__(self, folder: StrPath, classes: Sequence[str] = (), tracked: bool = False) -> None:
        self.folder, self.classes, self.tracked = Path(folder), list(classes), tracked
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file; --out takes a folder")
        there = (self.folder / self.cloud_folder).glob("[!.]*")
        self._old_clouds = {p.stem: p for p in there if p.suffix.lower() in POINT_SUFFIXES}
        self._added: set[str] = set()
        above = Path(os.path.abspath(self.folder)).parents
        lists = (*self.folder.rglob(REVIEWED), *(folder / REVIEWED for folder in above))
        self._reviews = Reviews(filter(os.path.isfile, lists))
        self._open()

    def __enter__(self: Folder) -> Folder:
        return self

    def __exit__(self, *error: object) -> None:
        if self._added:  # also after an error, so that the frames so far can be opened
            self._finish()

    def add(
        self,
        name: str,
        cloud: PointCloud,
        boxes: Boxes | None = None,
        labels: np.ndarray | None = None,
    ) -> Path:
        """Writes a frame. With neither boxes nor labels, it counts as unlabelled.

        Args:
            name: The frame's name, with no suffix.
            cloud: Its N points. They are written as PCD, unless the folder has them already.
            boxes: A model's boxes.
            labels: (N,) a model's indices into `classes`, if the tool `takes_point_labels`.

        Returns:
            The file with the frame's labels, or else with its cloud.
        """
        if labels is not None and not self.takes_point_labels:
            raise ValueError("of the labelling tools, only labelCloud takes labels of points")
        if boxes is not None and (unknown := set(boxes.names) - set(self.classes)):
            raise ValueError(f"{name}: the class {min(unknown)} is not among the folder's classes")
        if name.casefold() in self._added or Path(name).name != name:
            raise ValueError(f"{name}: each frame needs a file name of its own")
        if (boxes is not None or labels is not None) and (review := self._review_of(name)):
            raise FileExistsError(
                f"{review} would accept the new pre-labels of {name} unseen: keep it to the clouds "
                "that you have checked, or choose an --out that it does not cover"
            )
        path = self._cloud(name)
        shift = _shift_of_copy(path, cloud) if name in self._old_clouds else _shift(cloud.xyz)
        if shift.any():
            self.moved = True
            moved = ", ".join(f"{a} by {-s:.0f}" for a, s in zip(AXES, shift, strict=True) if s)
            warnings.warn(f"the tool draws in float32, so clouds are moved: {moved}", stacklevel=1)
            if boxes is not None:
                boxes = replace(boxes, boxes=boxes.boxes - np.pad(shift, (0, 4)))
        if name not in self._old_clouds:
            pcd.write_cloud(path, _for_tools(cloud, shift), self._comments(boxes))
        self._added.add(name.casefold())
        return self._label(path, boxes, labels) or path

    def has_own_labels(self, name: str) -> bool:
        """Whether the frame `name` has labels here that someone made, corrected or reviewed."""
        return False

    def free_id(self) -> int:
        """A track id above all that are numbered in the frames that `has_own_labels`."""
        return 0

    def _comments(self, boxes: Boxes | None) -> list[str]:
        """For the header of a frame's cloud."""
        return []

    def _cloud(self, name: str) -> Path:
        return self._old_clouds.get(name) or self.folder / self.cloud_folder / f"{name}.pcd"

    def _review_of(self, name: str) -> Path | None:
        places = self._label_files(name) or [self._cloud(name)]
        cloud = Path(os.path.abspath(self._cloud(name)))
        return next(filter(None, (self._reviews.accepting(cloud, one) for one in places)), None)

    def _label_files(self, name: str) -> list[Path]:
        """Where a frame's boxes are, and then its point labels, if the tool edits them in place."""
        return []

    @abstractmethod
    def _open(self) -> None:
        """Raises if the folder cannot be added to."""

    @abstractmethod
    def _label(self, cloud: Path, boxes: Boxes | None, labels: np.ndarray | None) -> Path | None:
        """Writes the labels of a cloud, and gives their file."""

    @abstractmethod
    def _finish(self) -> None:
        """Writes the files that the frames share."""


def colour(label: int) -> str:
    """As #rrggbb. Hues a golden angle apart stay distinct for any number of classes."""
    parts = colorsys.hsv_to_rgb(label * 0.381966 % 1, 0.8, 0.95)
    return "#" + "".join(f"{round(255 * part):02x}" for part in parts)


def xyz_table(values: Sequence[float]) -> dict[str, float]:
    return dict(zip(AXES, values, strict=True))


def centred(boxes: Boxes) -> list[tuple[str, list[float], list[float], float, int]]:
    """The class, middle, size, yaw from -pi to pi, and id or -1, of each box."""
    ids = [-1] * len(boxes) if boxes.ids is None else boxes.ids.tolist()
    return [
        (name, [x, y, z + size[2] / 2], size, float(np.arctan2(np.sin(yaw), np.cos(yaw))), track)
        for name, (x, y, z, *size, yaw), track in zip(
            boxes.names, boxes.boxes.tolist(), ids, strict=True
        )
    ]


def _shift(xyz: np.ndarray) -> np.ndarray:
    """(3,) a round place near a cloud in projected coordinates, and else zeros."""
    if not len(xyz) or np.abs(xyz).max(1).min() <= _FAR:
        return np.zeros(3)
    return np.round(np.median(xyz, 0) / _SHIFT_STEP) * _SHIFT_STEP


def _shift_of_copy(path: Path, cloud: PointCloud) -> np.ndarray:
    there = read_points(path).xyz
    for shift in (np.zeros(3), _shift(cloud.xyz)):
        if len(there) == len(cloud) and np.allclose(there, cloud.xyz - shift, 1e-6, 1e-6):
            return shift
    raise FileExistsError(f"{path} is there, and has other points: choose another --out")


def _for_tools(cloud: PointCloud, shift: np.ndarray) -> PointCloud:
    """With float32 coordinates, and with colours packed into the one field that tools show."""
    fields = dict(cloud.fields)
    if all(name in fields and fields[name].dtype.kind in "iuf" for name in COLOURS):
        parts = np.nan_to_num([fields[name] for name in COLOURS]).astype(np.float64)
        top = next((top for top in (1, 255) if parts.max(initial=0) <= top), 65535)
        red, green, blue = np.round(parts.clip(0, top) * 255 / top).astype(np.uint32)
        fields["rgb"] = (red << 16 | green << 8 | blue).view(np.float32)
    xyz = (cloud.xyz - shift).astype(np.float32).astype(np.float64)
    return PointCloud(xyz, fields, np.ones(len(xyz), bool))
