"""Transforms that make one survey look like another: other ground, density and scanner."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.pipeline import Transform
from mmsparse.registry import TRANSFORMS
from mmsparse.structures import Sample, take_points
from mmsparse.utils.checks import check_count, check_fraction, check_interval, check_sizes

WAVES, HOUSES = 4, 8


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
        _lift(sample, rng.uniform(0, self.slope) * _along(sample["points"], rng), self.above)


@TRANSFORMS.register_module()
class RandomGables(Transform):
    """Folds what stands on the ground into ridges and steps, so that flat roofs teach other kinds.

    It is for points whose z is their height above the ground. Trees stay much as they were.

    Args:
        slope: The steepest, as rise over run.
        widths: Of the narrowest and the widest gable.
        above: As in `RandomTilt`.
        probability: How often.
    """

    def __init__(
        self,
        slope: float = 1.5,
        widths: Sequence[float] = (4.0, 14.0),
        above: float = 2.0,
        probability: float = 0.6,
    ) -> None:
        self.slope, self.above = check_sizes("slope and above", [slope, above], 2)
        self.widths = check_interval("widths", check_sizes("widths", widths, 2))
        self.probability = check_fraction("probability", probability)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        if rng.random() >= self.probability:
            return
        points, (width, length) = sample["points"], rng.uniform(*self.widths, 2)
        house = (_along(points, rng) / length + rng.random()).astype(int) % HOUSES
        slopes, shifts, lifts = rng.random((3, HOUSES))[:, house]
        across = np.where(rng.random(HOUSES)[house] < 0.7, _along(points, rng), _along(points, rng))
        gable = np.abs((across / width + shifts) % 1 - 0.5) - 0.25
        _lift(sample, width * (self.slope * slopes * gable + (lifts - 0.5) / 2), self.above)


@TRANSFORMS.register_module()
class RandomStretch(Transform):
    """Makes what stands on the ground wider or narrower, and taller or lower.

    It is for points whose z is their height above the ground. Low vegetation is classed by that
    height, so it keeps it.

    Args:
        across: The lowest and highest factor for x and y.
        upwards: Those for what lies higher than `above`.
        above: Heights up to this stay.
    """

    def __init__(
        self,
        across: Sequence[float] = (0.8, 1.25),
        upwards: Sequence[float] = (0.4, 1.4),
        above: float = 2.0,
    ) -> None:
        self.across = check_interval("across", check_sizes("across", across, 2))
        self.upwards = check_interval("upwards", check_sizes("upwards", upwards, 2))
        (self.above,) = check_sizes("above", [above], 1)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        points = _to_bend(sample)
        points[:, :2] *= rng.uniform(*self.across)
        points[:, 2] += (points[:, 2] - self.above).clip(0) * (rng.uniform(*self.upwards) - 1)


@TRANSFORMS.register_module()
class RandomWaves(Transform):
    """Moves points up and down in smooth waves, as an estimate of rough ground errs.

    Args:
        height: The largest typical distance. Each sample draws its own, mostly a small one.
        lengths: Of the shortest and the longest wave.
        banks: The highest step in the ground that the estimate has rounded off. A third of the
            samples get a few.
    """

    def __init__(
        self, height: float = 0.15, lengths: Sequence[float] = (4.0, 40.0), banks: float = 2.0
    ) -> None:
        self.height, self.banks = check_sizes("height and banks", [height, banks], 2)
        self.lengths = check_interval("lengths", check_sizes("lengths", lengths, 2))

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        points = _to_bend(sample)
        height = self.height * rng.random() ** 2 * np.sqrt(2 / WAVES)
        for length in np.exp(rng.uniform(np.log(self.lengths[0]), np.log(self.lengths[1]), WAVES)):
            points[:, 2] += height * np.sin(
                2 * np.pi * (_along(points, rng) / length + rng.random())
            )
        if rng.random() < 1 / 3:
            shortest = self.lengths[0]
            apart, width = shortest * rng.uniform(1, 4), shortest * rng.uniform(0.2, 0.6)
            past = (_along(points, rng) + apart * rng.random()) % apart - apart / 2
            face, rounded = width * rng.uniform(0.05, 0.6), (past / width).clip(-1, 1)
            error = (past / face).clip(-1, 1) - rounded
            points[:, 2] += self.banks * rng.random() / 2 * error


@TRANSFORMS.register_module()
class RandomThin(Transform):
    """Keeps a random share of the points, as a sparser scan would have.

    Args:
        least: The smallest share. Each sample draws its own, mostly a large one.
    """

    def __init__(self, least: float = 0.1) -> None:
        self.least = check_fraction("least", least)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        count = len(sample["points"])
        kept = int(np.ceil(count * self.least ** (rng.random() ** 2)))
        take_points(sample, rng.permutation(count)[:kept])


@TRANSFORMS.register_module()
class BlurFields(Transform):
    """Now and then mixes fields with noise, so that a model does not lean on them.

    Args:
        columns: Of the points. The first field is 3. Their values lie from 0 to 1.
        probability: How often. The noise then has a random share, up to all.
    """

    def __init__(self, columns: Sequence[int] = (3,), probability: float = 0.5) -> None:
        self.columns = [check_count("columns", column, 3) for column in columns]
        self.probability = check_fraction("probability", probability)

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        points = sample["points"]
        if points.shape[1] <= (last := max(self.columns, default=0)):
            raise ValueError(
                f"BlurFields needs column {last}, but points have {points.shape[1]} values"
            )
        if rng.random() < self.probability:
            share = min(rng.uniform(0, 1.5), 1)
            values = points[:, self.columns]
            noise = rng.normal(rng.uniform(0.2, 0.8), rng.uniform(0, 0.2), values.shape).clip(0, 1)
            sample["points"] = points.copy()
            sample["points"][:, self.columns] = values + share * (noise - values)


def _to_bend(sample: Sample) -> np.ndarray:
    """The sample's points, as a new array."""
    if "boxes" in sample:
        raise ValueError("boxes cannot follow points that are tilted, stretched or folded")
    sample["points"] = sample["points"].copy()  # another field may be a view of it
    return sample["points"]


def _lift(sample: Sample, rise: np.ndarray, above: float) -> None:
    points = _to_bend(sample)
    room = (points[:, 2] - above).clip(0)
    points[:, 2] += rise.clip(-room * 0.8, room * 2)


def _along(points: np.ndarray, rng: Generator) -> np.ndarray:
    """(P,) how far each point lies in a random direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return points[:, 0] * np.cos(angle) + points[:, 1] * np.sin(angle)
