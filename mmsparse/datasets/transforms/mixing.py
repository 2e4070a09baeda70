"""Transforms that mix a scan with another, for segmentation."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.pipeline import (
    Pipeline,
    Transform,
    apply_transform,
    build_transforms,
    prepare_transforms,
)
from mmsparse.registry import TRANSFORMS
from mmsparse.structures import Sample, join_rows, take_boxes, take_points, turn_sample
from mmsparse.utils.boxes import box_of_points
from mmsparse.utils.checks import check_count, check_fraction, check_interval
from mmsparse.utils.classes import class_indices


def _part(scan: Sample, mask: np.ndarray) -> Sample:
    """The points of `scan` at `mask`, and the boxes that hold any of them."""
    part = dict(scan)
    take_points(part, mask)
    if len(part.get("boxes", ())):
        owners = box_of_points(part["points"], part["boxes"])
        take_boxes(part, np.unique(owners[owners >= 0]))
    return part


def _join(sample: Sample, parts: Sequence[Sample]) -> None:
    join_rows(sample, "point", parts)
    join_rows(sample, "box", parts)


@TRANSFORMS.register_module()
class LaserMix(Transform):
    """Takes every second band of pitch, from the second highest on, from another scan.

    Args:
        bands: The numbers of bands to choose from.
        pitch_range: Degrees, cut into equal bands. Points beyond it join the outermost ones.
    """

    def __init__(
        self, bands: Sequence[int] = (3, 4, 5, 6), pitch_range: Sequence[float] = (-25, 3)
    ) -> None:
        if not isinstance(bands, list | tuple) or not bands:
            raise ValueError(f"bands must be a list of band counts, not {bands!r}")
        self.bands = [check_count("each of bands", count, 2) for count in bands]
        self.pitch_range = check_interval("pitch_range", pitch_range)
        if not -90 < self.pitch_range[0] < self.pitch_range[1] < 90:
            raise ValueError(f"pitch_range must span part of -90 to 90 degrees: {pitch_range!r}")

    def prepare(self, dataset: LidarDataset) -> None:
        """Checks that `dataset` has point labels."""
        self.require(dataset, "point_labels")

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        other = dataset.load(int(rng.integers(len(dataset))))
        borders = np.linspace(*self.pitch_range, rng.choice(self.bands) + 1)[1:-1]
        slopes = np.tan(np.radians(borders)).tolist()

        def in_odd_band(points: np.ndarray) -> np.ndarray:
            x, y, z = points[:, 0], points[:, 1], np.ascontiguousarray(points[:, 2])
            distance, odd = np.sqrt(x * x + y * y), np.zeros(len(points), bool)
            for slope in slopes:
                odd ^= z <= slope * distance
            return odd

        kept = _part(sample, ~in_odd_band(sample["points"]))
        _join(sample, [kept, _part(other, in_odd_band(other["points"]))])


@TRANSFORMS.register_module()
class PolarMix(Transform):
    """Swaps half the turn for that of another scan, and pastes that scan's objects three times.

    Args:
        paste_classes: Their points are pasted as they are, turned by up to a third of a circle,
            and turned by one to two thirds.
        swap_probability: How often the half turn is swapped.
    """

    def __init__(self, paste_classes: Sequence[str], swap_probability: float = 0.5) -> None:
        if not isinstance(paste_classes, list | tuple):
            raise ValueError(f"paste_classes must be a list of names, not {paste_classes!r}")
        self.paste_classes = tuple(paste_classes)
        self.swap_probability = check_fraction("swap_probability", swap_probability)

    def prepare(self, dataset: LidarDataset) -> None:
        """Checks that `dataset` has point labels, and the classes to paste."""
        self.require(dataset, "point_labels")
        self._pasted = np.zeros(len(dataset.classes) + 1, bool)  # the last is for label -1
        self._pasted[class_indices(self.paste_classes, dataset.classes, "PolarMix")] = True

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        other = dataset.load(int(rng.integers(len(dataset))))
        parts = [dict(sample)]
        if rng.random() < self.swap_probability:
            start = rng.uniform(-np.pi, 0)
            cos, sin = float(np.cos(start)), float(np.sin(start))

            def in_sector(points: np.ndarray) -> np.ndarray:
                return points[:, 1] * cos > points[:, 0] * sin

            parts = [
                _part(sample, ~in_sector(sample["points"])),
                _part(other, in_sector(other["points"])),
            ]
        objects = _part(other, self._pasted.take(other["point_labels"]))
        if "boxes" in objects:
            take_boxes(objects, self._pasted.take(objects["labels"]))
        parts.append(objects)
        for third in (0, 1):
            parts.append(dict(objects))
            turn_sample(parts[-1], (third + rng.random()) * 2 * np.pi / 3)
        _join(sample, parts)


@TRANSFORMS.register_module()
class Mix3D(Transform):
    """Lays another whole scan over the sample, which about doubles its points.

    Args:
        probability: How often.
        transforms: What the other scan goes through first: transforms, or their configs.
    """

    def __init__(self, probability: float = 0.8, transforms: Pipeline = ()) -> None:
        self.probability = check_fraction("probability", probability)
        self.transforms = build_transforms(transforms)

    def prepare(self, dataset: LidarDataset) -> None:
        """Checks that `dataset` has point labels, and lets its own transforms prepare."""
        self.require(dataset, "point_labels")
        prepare_transforms(self.transforms, dataset)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        if rng.random() < self.probability:
            other = dataset.load(int(rng.integers(len(dataset))))
            for transform in self.transforms:
                other = apply_transform(transform, other, rng, dataset)
            _join(sample, [dict(sample), other])
