"""Test-time voting over scaled, turned and mirrored copies of a cloud."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmsparse.models.box_voting import Found, fuse_groups, group_boxes
from mmsparse.structures import Field, Sample, declare, flip_sample, scale_sample, turn_sample
from mmsparse.utils.checks import check_numbers, check_sizes

_FLIPPED_AXES = {"neither": (), "x": (0,), "y": (1,), "xy": (0, 1)}


class TestAugmentation:
    """A config's `test_augmentation`. There is a copy for each scale, angle and flip together.

    Args:
        scales: Factors, about the origin.
        angles: Radians, about the z axis.
        flips: The axes to negate: "neither", "x", "y" or "xy".
    """

    def __init__(
        self,
        scales: Sequence[float] = (1.0,),
        angles: Sequence[float] = (0.0,),
        flips: Sequence[str] = ("neither",),
    ) -> None:
        for name, values in {"scales": scales, "angles": angles, "flips": flips}.items():
            if not isinstance(values, list | tuple) or not values:
                raise ValueError(f"{name} must list at least one value, not {values!r}")
        if any(flip not in _FLIPPED_AXES for flip in flips):
            raise ValueError(f"flips must list some of {', '.join(_FLIPPED_AXES)}, not {flips!r}")
        scales = check_sizes("scales", scales, len(scales))
        self.moves = list(product(scales, check_numbers("angles", angles, len(angles)), flips))

    def copies(self, points: np.ndarray, field: Field) -> Iterator[np.ndarray]:
        """Yields `points` (P, C) after each move, which the vectors that `field` names follow."""
        for scale, angle, flip in self.moves:
            sample: Sample = {"points": points}
            declare(sample, points=field)
            scale_sample(sample, scale)
            turn_sample(sample, angle)
            for axis in _FLIPPED_AXES[flip]:
                flip_sample(sample, axis)
            yield sample["points"]

    def class_shares(
        self,
        clouds: Sequence[np.ndarray],
        field: Field,
        logits_of: Callable[[Sequence[np.ndarray]], Tensor],
    ) -> Tensor:
        """Returns (P, classes): the probabilities of all points of `clouds`, summed over copies.

        Args:
            clouds: Each (P_i, C).
            field: As in `copies`.
            logits_of: From such clouds to the logits (P, classes) of their points.
        """
        moved = zip(*(self.copies(cloud, field) for cloud in clouds), strict=True)
        return functools.reduce(torch.add, (logits_of(one).float().softmax(1) for one in moved))

    def fused_boxes(
        self,
        points: np.ndarray,
        field: Field,
        detect: Callable[[np.ndarray], Found],
        point_range: Sequence[float],
    ) -> Found:
        """Returns the boxes that the copies of `points` agree on, best first.

        A score is the mean over the copies that have the box in their range, with 0 for a miss.

        Args:
            points, field: As in `copies`.
            detect: From such points to their `boxes`, `scores`, `labels` and any `velocities`.
            point_range: What `detect` sees.
        """
        copies = []
        for moved, (scale, angle, flip) in zip(self.copies(points, field), self.moves, strict=True):
            found = detect(moved)
            sample: Sample = {"points": points[:0], **found}
            declare(sample, scores=Field("box"))
            for axis in _FLIPPED_AXES[flip]:
                flip_sample(sample, axis)
            turn_sample(sample, -angle)
            scale_sample(sample, 1 / scale)
            copies.append({key: sample[key] for key in found})
        found, groups = group_boxes(copies)
        fused = fuse_groups(found, groups)
        centres = np.stack(list(self.copies(fused["boxes"][:, :3], Field("point"))), 1)[..., :2]
        in_range = ((centres >= point_range[:2]) & (centres < point_range[3:5])).all(2)
        fused["scores"] /= (in_range | (groups >= 0)).sum(1)
        order = np.argsort(-fused["scores"], kind="stable")
        return {key: fused[key][order] for key in found}


def build_test_augmentation(config: Mapping[str, Any] | None) -> TestAugmentation | None:
    """The `TestAugmentation` with the arguments of `config`, if there is one."""
    try:
        return None if config is None else TestAugmentation(**config)
    except (TypeError, ValueError) as error:
        raise ValueError(f"test_augmentation: {error}") from error
