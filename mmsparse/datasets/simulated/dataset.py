"""Simulated scans, one at a time or as a dataset."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.pipeline import Pipeline, Seed
from mmsparse.datasets.simulated.raycast import beam_pitches, cast_rays
from mmsparse.datasets.simulated.street import GROUND, OBJECT_CLASSES, POINT_CLASSES, Street
from mmsparse.registry import DATASETS
from mmsparse.structures import Sample
from mmsparse.utils.boxes import rotate, wrap_angle
from mmsparse.utils.checks import check_count
from mmsparse.utils.classes import class_indices, relabelling

SENSOR_HEIGHT = 1.73
RANGE_NOISE = 0.015  # metres
LOST_RETURNS = 0.03
MIN_OBJECT_POINTS = 5
_REFLECTANCE = np.array([0.25, 0.3, 0.3, 0.25, 0.3, 0.4, 0.35, 0.3])  # by POINT_CLASSES


def simulate_scene(
    seed: Seed, beams: int = 64, azimuths: int = 2048, radius: float = 80.0, objects: int = 40
) -> dict[str, np.ndarray]:
    """Ray-casts one turn of a LiDAR in a random street. The defaults resemble a KITTI scan.

    Args:
        seed: The same seed gives the same scene.
        beams: Lasers, between 2 degrees up and 24.3 degrees down.
        azimuths: Shots of each laser in a turn.
        radius: Metres. All points and boxes lie within it, and the ground is near z = -1.73.
        objects: Road users to place. Those that find no room, or get under 5 points, have no box.

    Returns:
        `points` (P, 4) float32, `boxes` (G, 7) float32, `labels` (G,) and `point_labels` (P,).
        Labels index Car, Pedestrian, Cyclist, Ground, Building, Vegetation, Pole, Clutter.
    """
    check_settings(beams, azimuths, radius, objects)
    rng = np.random.default_rng(seed)
    street = Street(rng, radius, objects)
    street.solids.boxes[:, 2] -= SENSOR_HEIGHT
    returns = scan_street(street, rng, beams, azimuths, radius)
    heading = rng.normal(0, 0.15)  # of the street, as the sensor sees it
    points, boxes = returns.points(heading), street.boxes[returns.seen]
    boxes[:, 0], boxes[:, 1] = rotate(boxes[:, 0], boxes[:, 1], heading)
    boxes[:, 2], boxes[:, 6] = -SENSOR_HEIGHT, wrap_angle(boxes[:, 6] + heading)

    # Gentle hills: level ground would lie in a single layer of voxels, as no real road does.
    phase_x, phase_y = rng.uniform(0, 2 * np.pi, 2).tolist()
    for rows in (points, boxes):
        rows[:, 2] += 0.1 * (np.sin(rows[:, 0] / 9 + phase_x) + np.sin(rows[:, 1] / 6 + phase_y))
    return {
        "points": points,
        "boxes": boxes.astype(np.float32),
        "labels": street.labels[returns.seen].astype(np.int64),
        "point_labels": returns.labels,
    }


class Returns(NamedTuple):
    distance: np.ndarray  # (P,) along the ground
    azimuth: np.ndarray
    slope: np.ndarray
    reflectance: np.ndarray
    labels: np.ndarray
    seen: np.ndarray  # (G,) whether each of the street's objects has enough points for a box

    def points(self, heading: float) -> np.ndarray:
        """(P, 4) float32, with the street turned by `heading`."""
        angles = self.azimuth + heading
        xyz = (self.distance * part for part in (np.cos(angles), np.sin(angles), self.slope))
        return np.stack([*xyz, self.reflectance], 1, dtype=np.float32)


def scan_street(
    street: Street, rng: np.random.Generator, beams: int, azimuths: int, radius: float
) -> Returns:
    """From the origin, with the street's solids already lowered by SENSOR_HEIGHT."""
    pitches = beam_pitches(beams)
    angles = (np.arange(azimuths) + rng.random()) * (2 * np.pi / azimuths)
    distance, solid = cast_rays(street.solids, -SENSOR_HEIGHT, pitches, angles, rng)

    distance += RANGE_NOISE * rng.standard_normal(distance.shape)
    # Beam by beam, as in KITTI's files.
    beam, column = np.nonzero(((distance < radius) & (rng.random(solid.shape) > LOST_RETURNS)).T)
    distance, solid = distance[column, beam], solid[column, beam]
    labels = np.append(street.solid_labels, GROUND)[solid]
    shade = rng.uniform(-0.15, 0.15, len(street.solid_labels) + 1)
    reflectance = _REFLECTANCE[labels] + shade[solid] + rng.normal(0, 0.05, len(solid))

    owner = np.append(street.solid_objects, -1)[solid]
    seen = np.bincount(owner + 1, minlength=len(street.boxes) + 1)[1:] >= MIN_OBJECT_POINTS
    slope = np.tan(pitches)[beam]
    return Returns(distance, angles[column], slope, reflectance.clip(0, 1), labels, seen)


def check_settings(beams: int, azimuths: int, radius: float, objects: int) -> None:
    check_count("beams", beams, 2, 256)
    check_count("azimuths", azimuths, 8, 8192)
    check_count("objects", objects, 0, 200)
    if not isinstance(radius, int | float) or not 8 <= radius <= 200:
        raise ValueError(f"radius must be from 8 to 200 metres, not {radius!r}")


@DATASETS.register_module()
class SimulatedDataset(LidarDataset):
    """Scenes of `simulate_scene`, cast on demand. The defaults are small enough for a CPU.

    Args:
        split: Any name. Splits of different names share no scene.
        classes: Any of Car, Pedestrian and Cyclist; for segmentation also Ground, Building,
            Vegetation, Pole and Clutter. By default all of them.
        pipeline: Transforms, or their configs.
        length: The number of scenes.
        task: "detection" gives boxes, and "segmentation" gives point labels.
        beams, azimuths, radius, objects: As in `simulate_scene`.
    """

    def __init__(
        self,
        split: str,
        classes: Sequence[str] | None = None,
        pipeline: Pipeline = (),
        length: int = 256,
        task: str = "detection",
        beams: int = 32,
        azimuths: int = 512,
        radius: float = 20.0,
        objects: int = 12,
    ) -> None:
        if task not in ("detection", "segmentation"):
            raise ValueError(f"task must be 'detection' or 'segmentation', not {task!r}")
        known = OBJECT_CLASSES if task == "detection" else POINT_CLASSES
        ids = [f"{split}-{index:06}" for index in range(check_count("length", length, 1, 10**6))]
        super().__init__(ids, known if classes is None else classes, pipeline)
        class_indices(self.classes, known, f"simulated {task}")
        self.split, self.task = split, task
        self._settings = beams, azimuths, radius, objects
        check_settings(*self._settings)
        self._relabel = relabelling(known, self.classes)

    def load(self, index: int) -> Sample:
        """Returns scene `index`, as `LidarDataset.load`, with (P, 4) points."""
        index = range(len(self))[index]
        scene = simulate_scene((zlib.crc32(str(self.split).encode()), index), *self._settings)
        sample: Sample = {"id": self.ids[index], "points": scene["points"], "meta": {}}
        if self.task == "detection":
            sample["boxes"], sample["labels"] = scene["boxes"], self._relabel[scene["labels"]]
        else:
            sample["point_labels"] = self._relabel[scene["point_labels"]]
        return sample

    def source(self) -> tuple[str, list[Path]]:
        """Returns a text of the split and settings, and the simulator's source files."""
        code = sorted(Path(__file__).parent.glob("*.py"))  # the scenes change when it does
        return f"simulated {self.split} {len(self)} {self._settings}", code

    def identities(self) -> list[str]:
        """Returns each scene's name, with the simulator's settings."""
        settings = " ".join(f"{value:g}" for value in self._settings)
        return [f"simulated {scene} {settings}" for scene in self.ids]
