"""Transforms of a whole scene: its points and boxes, and all that goes with them."""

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
from mmsparse.structures import (
    Sample,
    flip_sample,
    scale_sample,
    shift_sample,
    take_boxes,
    take_points,
    turn_sample,
)
from mmsparse.utils.checks import check_fraction, check_interval, check_point_range, check_spreads
from mmsparse.utils.columns import within_range


@TRANSFORMS.register_module()
class RandomFlip(Transform):
    """Mirrors the scene.

    Args:
        y: The probability of negating y, which swaps left and right.
        x: The probability of negating x.
    """

    def __init__(self, y: float = 0.5, x: float = 0.0) -> None:
        self.y, self.x = check_fraction("y", y), check_fraction("x", x)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        for axis, probability in ((1, self.y), (0, self.x)):
            if rng.random() < probability:
                flip_sample(sample, axis)


@TRANSFORMS.register_module()
class RandomRotate(Transform):
    """Rotates the scene about the z axis.

    Args:
        angle_range: The lowest and highest angle to draw, in radians.
    """

    def __init__(self, angle_range: Sequence[float] = (-np.pi / 4, np.pi / 4)) -> None:
        self.angle_range = check_interval("angle_range", angle_range)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        turn_sample(sample, rng.uniform(*self.angle_range))


@TRANSFORMS.register_module()
class RandomScale(Transform):
    """Scales the scene about the origin.

    Args:
        scale_range: The lowest and highest factor to draw.
    """

    def __init__(self, scale_range: Sequence[float] = (0.95, 1.05)) -> None:
        self.scale_range = check_interval("scale_range", scale_range)
        if self.scale_range[0] <= 0:
            raise ValueError(f"scale_range must be positive, not {scale_range!r}")

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        scale_sample(sample, rng.uniform(*self.scale_range))


@TRANSFORMS.register_module()
class RandomShift(Transform):
    """Shifts the scene.

    Args:
        translation_std: Metres in x, y and z, of a normal distribution.
    """

    def __init__(self, translation_std: Sequence[float] = (0.5, 0.5, 0.5)) -> None:
        self.translation_std = check_spreads("translation_std", translation_std)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        shift_sample(sample, rng.normal(0, self.translation_std))


@TRANSFORMS.register_module()
class FilterRange(Transform):
    """Drops the points outside `point_range`, and the boxes whose centre is outside it in x or y.

    Args:
        point_range: (x0, y0, z0, x1, y1, z1), which includes only its lower ends.
    """

    def __init__(self, point_range: Sequence[float]) -> None:
        self.point_range = check_point_range(point_range)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        take_points(sample, np.flatnonzero(within_range(sample["points"], self.point_range)))
        if "boxes" in sample:
            x0, y0, _, x1, y1, _ = self.point_range
            take_boxes(sample, np.flatnonzero(within_range(sample["boxes"], (x0, y0, x1, y1))))


@TRANSFORMS.register_module()
class ShufflePoints(Transform):
    """Puts the points in random order, so that a voxeliser's caps favour no part of the scan."""

    def __init__(self) -> None:
        """Takes no settings; without this, the error for one would not name it."""

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        take_points(sample, rng.permutation(len(sample["points"])))


@TRANSFORMS.register_module()
class RandomChoice(Transform):
    """Applies one of several transforms, each as likely as the others.

    Args:
        transforms: Transforms, or their configs.
    """

    def __init__(self, transforms: Pipeline) -> None:
        self.transforms = build_transforms(transforms)
        if not self.transforms:
            raise ValueError("RandomChoice needs at least one transform")

    def prepare(self, dataset: LidarDataset) -> None:
        """Lets each of its transforms prepare for `dataset`."""
        prepare_transforms(self.transforms, dataset)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> Sample:
        chosen = self.transforms[rng.integers(len(self.transforms))]
        return apply_transform(chosen, sample, rng, dataset)
