"""Reading a frame's files into pieces: the whole cloud, or its blocks."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsparse.datasets.block_grid import BlockGrid
from mmsparse.datasets.encoding import Encoding, field_of, localise
from mmsparse.datasets.folder.layout import Frame
from mmsparse.datasets.folder.timeline import Timeline
from mmsparse.datasets.sweeps import join_sweeps
from mmsparse.io import Boxes, PointCloud, read_boxes, read_point_labels, read_points
from mmsparse.io.boxes import box_dependencies
from mmsparse.io.poses import STILL, no_pose
from mmsparse.io.scene_folders import members
from mmsparse.utils.boxes import box_of_points

DETECTION, SEGMENTATION = "detection", "segmentation"
_CHOICES: dict[str, tuple] = {
    "task": (DETECTION, SEGMENTATION),
    "box_z": ("bottom", "centre"),
    "yaw_unit": ("radians", "degrees", None),
}


class Piece(NamedTuple):
    origin: np.ndarray  # (3,) float64, in the file's coordinates
    points: np.ndarray  # (P, C) float32, from the origin
    boxes: np.ndarray  # (G, 7) float32, likewise; none in segmentation
    values: np.ndarray  # as the files have them: (G,) names, or (P,) numbers or names
    velocities: np.ndarray  # (G, 2) float32, with NaN unknown


@dataclass(frozen=True)
class Reader:
    """`FolderDataset` describes the settings."""

    task: str
    encoding: Encoding
    box_z: str = "bottom"
    yaw_unit: str | None = None
    bin_width: int | None = None
    poses: str | None = None
    _timelines: dict[object, Timeline] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be {' or '.join(choices[:2])}, not {value!r}")

    def label_files(self, frame: Frame) -> list[Path]:
        if self.task == DETECTION:
            return frame.boxes
        return [] if self.encoding.label_field else frame.point_labels

    def is_labelled(self, frame: Frame) -> bool:
        in_cloud = self.task == SEGMENTATION and self.encoding.label_field
        return bool(in_cloud or self.label_files(frame))

    def files(self, frame: Frame) -> list[Path]:
        """All that shape the frame's pieces."""
        labels = self.label_files(frame)
        settings = box_dependencies(labels[0]) if labels and self.task == DETECTION else []
        if self.encoding.sweeps:
            timeline = self._timeline(frame.cloud)
            earlier = timeline.earlier(frame.cloud, self.encoding.sweeps)
            settings = [*settings, *timeline.tables, *(file for file, *_ in earlier)]
        return [frame.cloud, *members(frame.cloud), *labels, *settings]

    def cloud(self, frame: Frame) -> PointCloud:
        """In the model's unit."""
        return self.encoding.in_unit(read_points(frame.cloud, self.bin_width))

    def boxes(self, frame: Frame) -> Boxes:
        """In our convention."""
        path = self._label_file(frame)
        return read_boxes(path, box_z=self.box_z, yaw_unit=self.yaw_unit, cloud=frame.cloud)

    def has_scores(self, frame: Frame) -> bool:
        """Whether some of its boxes come from a model, as a drawn box is certain."""
        scores = self.boxes(frame).scores if self.task == DETECTION else None
        return scores is not None and bool((scores < 1).any())

    def point_values(self, frame: Frame, cloud: PointCloud) -> np.ndarray:
        """(N,) int64, or names. NaN becomes -1."""
        if not len(cloud.xyz):
            return np.zeros(0, np.int64)
        if self.encoding.label_field:
            values = field_of(cloud.fields, self.encoding.label_field, str(frame.cloud))
        else:
            values = read_point_labels(self._label_file(frame), cloud)
        if values.dtype.kind in "USO":
            return values.astype(str)
        values = np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1)
        if values.dtype.kind == "f" and (broken := values[values % 1 != 0]).size:
            raise ValueError(f"{frame.cloud}: the label {broken[0]:g} is not a whole number")
        return values.astype(np.int64)

    def pieces(self, frame: Frame) -> tuple[list[Piece], str]:
        """The pieces, and a digest of the points' places, which knows the cloud by any name."""
        cloud, name = read_points(frame.cloud, self.bin_width), str(frame.cloud)
        known_by = _moments(cloud.xyz) if len(cloud) else frame.name.encode()
        digest = hashlib.sha256(known_by).hexdigest()[:16]
        cloud = self._with_sweeps(frame.cloud, cloud) if self.encoding.sweeps else cloud
        xyz, features = self.encoding.above_terrain(
            self.encoding.in_unit(cloud).xyz,
            self.encoding.features(cloud.fields, len(cloud), name),
            noise=self.encoding.withheld(cloud),  # not the class of noise, which is a label
        )
        detection = self.task == DETECTION
        found = self.boxes(frame) if detection else Boxes(np.zeros((0, 7)), [])
        values = np.array(found.names, str) if detection else self.point_values(frame, cloud)
        boxes, velocities = found.boxes, np.full((len(found), 2), np.nan, np.float32)
        if found.velocities is not None:
            velocities[:] = found.velocities

        def piece(origin: np.ndarray, rows: np.ndarray | slice, own: np.ndarray | slice) -> Piece:
            points = localise(xyz[rows], features[rows], origin)
            kept = values[own if detection else rows]
            return Piece(origin, points, moved(boxes[own], origin), kept, velocities[own])

        if self.encoding.block_size is None:
            self.encoding.check_frame(xyz, name)
            return [piece(self.encoding.origin(xyz), slice(None), slice(None))], digest
        grid = BlockGrid(xyz, self.encoding.block_size, name)
        cells, box_cells = grid.cell_of(xyz), grid.cell_of(boxes)
        if len(boxes):  # an object stays whole, in the block of its centre
            owner = owners(xyz, boxes)
            cells = np.where(owner >= 0, box_cells[owner], cells)
        blocks = grid.blocks(cells)
        origins = grid.origins(blocks, self.encoding.floor, wide=not detection).items()
        return [piece(origin, blocks[n].rows, box_cells == n) for n, origin in origins], digest

    def _with_sweeps(self, path: Path, cloud: PointCloud) -> PointCloud:
        timeline = self._timeline(path)
        _, time, pose = timeline.moment(path)
        if pose is None and timeline.poses:
            raise no_pose(path, timeline.tables[0])
        sweeps = [(path, time, pose), *timeline.earlier(path, self.encoding.sweeps)]
        files, times, poses = zip(*sweeps, strict=True)
        clouds = [cloud, *(read_points(file, self.bin_width) for file in files[1:])]
        return join_sweeps(clouds, times, poses)

    def _timeline(self, cloud: Path) -> Timeline:
        if (key := (cloud.parent, cloud.suffix.lower())) not in self._timelines:
            timeline = Timeline(cloud, self.poses)
            if not timeline.poses and self.poses != STILL:
                raise ValueError(
                    f"{cloud.parent} has no poses.csv or poses.txt to join sweeps by. For a sensor "
                    f'that stands still, set poses="{STILL}" (--poses {STILL} of init). To use '
                    "each cloud alone, set sweeps=0 (--sweeps 0)"
                )
            if not timeline.stamps:
                raise ValueError(
                    f"{cloud.parent} has no time stamps to tell the sweeps' ages by: add a "
                    "times.txt, with the seconds of each cloud on a line"
                )
            self._timelines[key] = timeline
        return self._timelines[key]

    def _label_file(self, frame: Frame) -> Path:
        first, *others = self.label_files(frame)
        if others:
            raise ValueError(f"{frame.cloud} has two label files, {first} and {others[0]}")
        return first


def _moments(xyz: np.ndarray) -> bytes:
    """The points' number, mean and spread, which outlast a new order and an export as text."""
    moments = [len(xyz)]
    for column in xyz.T:
        local = column - (low := column.min())  # sums of projected coordinates lose digits
        moments += [low + local.mean(), local.std()]
    return (np.round(np.array(moments) * 2**16) + 0.0).tobytes()  # adding 0 turns -0 into 0


def moved(boxes: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """(G, 7) float32 boxes, measured from `origin`."""
    return np.concatenate([boxes[:, :3] - origin, boxes[:, 3:]], 1).astype(np.float32)


def owners(xyz: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """`box_of_points` for float64 coordinates of any size."""
    if not len(xyz) or not len(boxes):
        return np.full(len(xyz), -1)
    origin = boxes[0, :3]
    return box_of_points((xyz - origin).astype(np.float32), moved(boxes, origin))
