"""Transforms that make one survey look like another: other ground, density and scanner."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.pipeline import Transform
from mmsparse.registry import TRANSFORMS
from mmsparse.structures import Sample, take_points
from mmsparse.utils.checks import check_count, check_fraction, check_interval, check_sizes

WAVES = 4


@TRANSFORMS.register_module()
class RandomTilt(Transform):
    """Tilts what stands on the ground, as taking a slope away does to level roofs.

    It is for points whose z is their height above the ground. Walls stay upright.

    Args:
        slope: The steepest, as rise over run.
        above: Heights up to this stay. Higher ones never fall below it.
    """

    def __init__(self, slope: float = 0.3, above: float = 2.0) -> None:
        self.slope, self.above = check_sizes("slope and above", [slope, above], 2)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        points = sample["points"] = sample["points"].copy()
        angle, slope = rng.uniform(0, 2 * np.pi), rng.uniform(0, self.slope)
        rise = slope * (points[:, 0] * np.cos(angle) + points[:, 1] * np.sin(angle))
        room = (points[:, 2] - self.above).clip(0)
        points[:, 2] += rise.clip(-room * 0.8, room * 2)


@TRANSFORMS.register_module()
class RandomWaves(Transform):
    """Moves points up and down in smooth waves, as an estimate of rough ground errs.

    Args:
        height: The largest typical distance. Each sample draws its own, mostly a small one.
        lengths: Of the shortest and the longest wave.
    """

    def __init__(self, height: float = 0.15, lengths: Sequence[float] = (4.0, 40.0)) -> None:
        (self.height,) = check_sizes("height", [height], 1)
        self.lengths = check_interval("lengths", check_sizes("lengths", lengths, 2))

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        points = sample["points"] = sample["points"].copy()
        height = self.height * rng.random() ** 2 * np.sqrt(2 / WAVES)
        for length in np.exp(rng.uniform(*np.log(self.lengths), WAVES)):
            angle, phase = rng.uniform(0, 2 * np.pi, 2)
            along = points[:, 0] * np.cos(angle) + points[:, 1] * np.sin(angle)
            points[:, 2] += height * np.sin(2 * np.pi / length * along + phase)


@TRANSFORMS.register_module()
class RandomThin(Transform):
    """Keeps a random share of the points, as a sparser scan would have.

    Args:
        least: The smallest share. Each sample draws its own, and half keep over its square root.
    """

    def __init__(self, least: float = 0.2) -> None:
        self.least = check_fraction("least", least)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        count = len(sample["points"])
        kept = int(np.ceil(count * self.least ** rng.random()))
        take_points(sample, rng.permutation(count)[:kept])


@TRANSFORMS.register_module()
class BlurField(Transform):
    """Now and then mixes a field with noise, so that a model does not lean on it.

    Args:
        column: Of the points. The first field is 3. Its values lie from 0 to 1.
        probability: How often. The noise then has a random share, up to all.
    """

    def __init__(self, column: int = 3, probability: float = 0.5) -> None:
        self.column = check_count("column", column, 3)
        self.probability = check_fraction("probability", probability)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        points = sample["points"]
        if points.shape[1] <= self.column:
            raise ValueError(
                f"BlurField needs column {self.column}, but points have {points.shape[1]} values"
            )
        if rng.random() < self.probability:
            share = min(rng.uniform(0, 1.5), 1)
            noise = rng.normal(rng.uniform(0.2, 0.8), rng.uniform(0, 0.2), len(points)).clip(0, 1)
            sample["points"] = points.copy()
            sample["points"][:, self.column] += share * (noise - points[:, self.column])
