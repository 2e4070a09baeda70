"""Transforms of single objects, for detection."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator

from mmsparse.datasets.base import LidarDataset
from mmsparse.datasets.object_database import load_object_database
from mmsparse.datasets.pipeline import EPOCHS_LEFT, Transform
from mmsparse.registry import TRANSFORMS
from mmsparse.structures import Sample, join_rows, move_objects, take_points
from mmsparse.utils.boxes import bev_iou, box_of_points, wrap_angle
from mmsparse.utils.checks import check_count, check_interval, check_spreads
from mmsparse.utils.classes import class_indices

FIRST_TRIES = 8  # nearly every object finds room in these, so the rest are seldom tested


def _check_counts(name: str, counts: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(counts, Mapping):
        raise ValueError(f"{name} must map class names to counts, not {counts!r}")
    return {key: check_count(f"{name}[{key!r}]", count) for key, count in counts.items()}


@TRANSFORMS.register_module()
class PasteObjects(Transform):
    """Pastes objects of the dataset's frames where they stood, in place of the points there.

    Objects that would overlap another from above are skipped. Put it first in a pipeline.

    Args:
        fill_to: For each class, the count to draw objects up to, such as `dict(Car=12)`.
        min_points: Objects with fewer points are never drawn. One number, or one for each class.
        skip_difficult: Never draw KITTI objects that are past its hardest level: at most 25 pixels
            high, of unknown occlusion, or more than half outside the image.
        skip_last_epochs: Nothing is pasted in so many of a run's last epochs, which then fit the
            model to real scenes.
    """

    def __init__(
        self,
        fill_to: Mapping[str, int],
        min_points: int | Mapping[str, int] = 5,
        skip_difficult: bool = False,
        skip_last_epochs: int = 0,
    ) -> None:
        self.skip_last_epochs = check_count("skip_last_epochs", skip_last_epochs)
        self.skip_difficult = skip_difficult
        self.fill_to = _check_counts("fill_to", fill_to)
        if not isinstance(min_points, Mapping):
            min_points = dict.fromkeys(fill_to, min_points)
        self.min_points = _check_counts("min_points", min_points)
        if set(self.min_points) != set(self.fill_to):
            raise ValueError(
                f"min_points names {sorted(self.min_points)}, but fill_to {sorted(self.fill_to)}"
            )

    def prepare(self, dataset: LidarDataset) -> None:
        """Cuts the objects out of `dataset`, or loads them from the cache."""
        self.require(dataset, "boxes")
        labels = class_indices(self.fill_to, dataset.classes, "PasteObjects")
        database = self._database = load_object_database(dataset)
        sizes = np.diff(database.offsets)
        if self.skip_difficult and len(sizes) and database.difficult.all():
            raise ValueError(
                "PasteObjects has nothing to paste, as the labels' 2D boxes, occlusion and "
                "truncation make every object difficult; set skip_difficult=False"
            )
        allowed = ~database.difficult if self.skip_difficult else True
        self._pools = [
            (
                label,
                count,
                np.flatnonzero(
                    allowed & (database.labels == label) & (sizes >= self.min_points[name])
                ),
            )
            for label, (name, count) in zip(labels, self.fill_to.items(), strict=True)
        ]

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        if EPOCHS_LEFT.get() <= self.skip_last_epochs:
            return
        database, present = self._database, len(sample["boxes"])
        draws = [np.zeros(0, np.int64)]
        for label, count, pool in self._pools:
            wanted = min(count - int((sample["labels"] == label).sum()), len(pool))
            if wanted > 0:
                draws.append(rng.choice(pool, wanted, replace=False))
        drawn = np.concatenate(draws)

        boxes = np.concatenate([sample["boxes"], database.boxes[drawn]])
        collides = bev_iou(boxes[present:], boxes) > 0
        kept = np.arange(len(boxes)) < present
        for index, row in enumerate(collides, present):
            kept[index] = not (row & kept).any()
        drawn = drawn[kept[present:]]

        pasted = database.objects(drawn)
        take_points(sample, box_of_points(sample["points"], pasted["boxes"]) < 0)
        join_rows(sample, "point", [pasted, sample])
        join_rows(sample, "box", [sample, pasted])


@TRANSFORMS.register_module()
class JitterObjects(Transform):
    """Moves and turns each box with its points. One that finds no free place stays.

    Args:
        translation_std: Metres in x, y and z, of a normal distribution.
        angle_range: Radians, about the box's own centre.
        tries: The most moves to try for each box.
    """

    def __init__(
        self,
        translation_std: Sequence[float] = (1.0, 1.0, 0.5),
        angle_range: Sequence[float] = (-np.pi / 4, np.pi / 4),
        tries: int = 100,
    ) -> None:
        self.translation_std = check_spreads("translation_std", translation_std)
        self.angle_range = check_interval("angle_range", angle_range)
        self.tries = check_count("tries", tries, 1, 10_000)

    def prepare(self, dataset: LidarDataset) -> None:
        """Checks that `dataset` has boxes."""
        self.require(dataset, "boxes")

    def __call__(self, sample: Sample, rng: Generator, dataset: LidarDataset) -> None:
        points, before = sample["points"], sample["boxes"]
        moves = np.repeat(before[:, None], self.tries, 1)  # (G, tries, 7)
        moves[..., :3] += rng.standard_normal((*moves.shape[:2], 3)) * self.translation_std
        moves[..., 6] = wrap_angle(moves[..., 6] + rng.uniform(*self.angle_range, moves.shape[:2]))

        after, moved = before.copy(), np.zeros(len(before) + 1, bool)  # the last is for no box
        for index in np.flatnonzero(sample["labels"] >= 0):
            for candidates in (moves[index, :FIRST_TRIES], moves[index, FIRST_TRIES:]):
                overlap = bev_iou(candidates, after)
                overlap[:, index] = 0
                free = np.flatnonzero(~overlap.any(1))
                if len(free):
                    after[index], moved[index] = candidates[free[0]], True
                    break

        owner = box_of_points(points, before)
        move_objects(sample, after, np.where(moved.take(owner), owner, -1))
