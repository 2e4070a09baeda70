"""From a head's candidate boxes to its detections, on tensors of fixed shape and without a sync."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsparse import ops
from mmsparse.models.checks import NOT_FINITE
from mmsparse.ops.runtime.tracing import tracing


class Candidates(NamedTuple):
    """For each of B samples, G groups of K boxes. Only boxes of one group suppress each other.

    Of equal scores the earlier one wins. A score of 0 marks a spare row, and NaN an overflow.

    Attributes:
        boxes: (B, G, K, 7) float32: x, y, z of the bottom, dx, dy, dz, yaw.
        scores: (B, G, K) float32, from 0 to 1.
        labels: (B, G, K) int64.
        velocities: (B, G, K, 2), or None.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    velocities: Tensor | None = None

    def joined(self) -> "Candidates":
        """Returns the same boxes as one group of G * K."""
        boxes, scores, labels, velocities = (
            None if field is None else field.flatten(1, 2)[:, None] for field in self
        )
        return Candidates(boxes, scores, labels, velocities)  # type: ignore[arg-type]


class Detections(NamedTuple):
    """For each of B samples, M boxes, best first. Spare rows follow, with zeros and the label -1.

    Attributes:
        boxes: (B, M, 7).
        scores: (B, M).
        labels: (B, M) int64.
        finite: (B,) bool, false where the model's outputs overflowed and the boxes mean nothing.
        velocities: (B, M, 2), or None.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    finite: Tensor
    velocities: Tensor | None = None

    def trimmed(self) -> list[dict[str, np.ndarray]]:
        """Waits for the device, and drops the spare rows.

        Returns:
            For each sample, its `boxes` (K, 7), `scores`, `labels` and any `velocities`.

        Raises:
            FloatingPointError: If the model's outputs were not finite.
        """
        return trim({name: field.cpu().numpy() for name, field in self.named().items()})

    def named(self) -> dict[str, Tensor]:
        """Returns the fields that are not None, by name."""
        return {name: field for name, field in self._asdict().items() if field is not None}


def trim(arrays: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """`Detections.trimmed`, of its named fields on the host."""
    if not arrays["finite"].all():
        raise FloatingPointError(NOT_FINITE)
    return [
        {name: array[sample][used] for name, array in arrays.items() if name != "finite"}
        for sample, used in enumerate(arrays["labels"] >= 0)
    ]


class Suppression(NamedTuple):
    """How candidates above the score threshold become detections.

    Attributes:
        groups: For each label, the group of candidates that has it.
        iou: A box drops those that overlap it by more than this, seen from above.
        radii: In place of `iou`, for each label the distance within which a box drops other
            centres. With neither, no box drops another.
        max_in_group: The most boxes that are kept of a group.
        max_boxes: The most that are kept of a sample.
    """

    groups: list[int]
    iou: float | None
    radii: list[float] | None
    max_in_group: int
    max_boxes: int


def checked_scores(logits: Tensor, outputs: Tensor) -> Tensor:
    """Scores that show an overflow, which a sigmoid alone would hide.

    Args:
        logits: (..., C).
        outputs: (..., V), all that the head predicts for the same candidates.

    Returns:
        The sigmoid of `logits`, with NaN where any of a candidate's outputs is not finite.
    """
    return logits.sigmoid() + (outputs - outputs).sum(-1, keepdim=True)


def suppress(found: Candidates, rule: Suppression, score_threshold: Tensor | float) -> Detections:
    """Greedy non-maximum suppression, which a CUDA graph can capture and an export can trace.

    Args:
        found: The candidates.
        rule: What is kept of them.
        score_threshold: Only scores above it take part.

    Returns:
        Detections with at most `rule.max_boxes` rows a sample.
    """
    _, groups, size = found.scores.shape
    most = min(rule.max_in_group, size)
    scores = found.scores.where(found.scores > score_threshold, 0)
    if rule.radii is not None:
        radii = torch.stack([scores.new_full((), radius) for radius in rule.radii])
        scores = _apart(found.boxes[..., :2], radii[found.labels], scores, most)
    elif rule.iou is not None:
        boxes = found.boxes.flatten(0, 1)
        kept = ops.batched_nms_rotated(boxes, scores.flatten(0, 1), rule.iou, 0.0)
        scores = scores * kept.view_as(scores)
    scores, rows = _best(scores, most)
    rows = rows + size * torch.arange(groups, device=rows.device)[:, None]
    scores, order = _best(scores.flatten(1), rule.max_boxes)
    rows, used = rows.flatten(1).gather(1, order), scores > 0

    def taken(field: Tensor) -> Tensor:
        index = rows[..., None].expand(-1, -1, field.shape[3])
        return field.flatten(1, 2).gather(1, index).where(used[..., None], 0)

    labels = found.labels.flatten(1).gather(1, rows).where(used, -1)
    finite = (found.boxes.sum((1, 2, 3)) + found.scores.sum((1, 2))).isfinite()
    velocities = None if found.velocities is None else taken(found.velocities)
    return Detections(taken(found.boxes), scores, labels, finite, velocities)


def _best(scores: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """As `topk`, but equal scores keep their order on any device."""
    scores, rows = scores.sort(dim=-1, descending=True, stable=True)
    return scores[..., :most], rows[..., :most]


def _apart(centres: Tensor, radii: Tensor, scores: Tensor, most: int) -> Tensor:
    """Circle NMS: the `scores` of the best `most` boxes of each group that stay, and else 0."""
    table = torch.stack([centres[..., 0], centres[..., 1], radii])

    def take_best(left: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        score, row = left.max(-1, keepdim=True)
        x, y, radius = table.gather(-1, row.expand(3, -1, -1, -1)).unbind()
        outside = torch.hypot(table[0] - x, table[1] - y) > radius
        return left * outside, kept.scatter_add(-1, row, score)

    def unfinished(left: Tensor, kept: Tensor) -> Tensor:
        return (left > 0).any() & ((kept > 0).sum(-1) < most).all()

    left, kept = scores, torch.zeros_like(scores)
    if tracing():  # unrolled, the rounds would take long to trace and to load
        return torch.while_loop(unfinished, take_best, (left, kept))[1]
    for _ in range(most):
        if left.is_cpu and not left.any():  # on a GPU, looking would be a sync
            break
        left, kept = take_best(left, kept)
    return kept
