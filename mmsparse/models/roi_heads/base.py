"""What a detector asks of its `roi_head`, and what it gives to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

from mmsparse.models.dense_heads.base import BoxHead
from mmsparse.models.parts import Features
from mmsparse.models.task_modules.suppression import Detections, Suppression, suppress
from mmsparse.sparse import CoordSet
from mmsparse.utils.checks import check_count, check_fraction


class RawPoints(NamedTuple):
    """The clouds of a batch, one after another, with their points outside the range too.

    Attributes:
        raw_points: (P, C).
        batch_index: (P,) int32, each point's sample, or -1 in spare rows.
        batch_size: The number of samples, empty ones included.
    """

    raw_points: Tensor
    batch_index: Tensor
    batch_size: int = 1


class TrueBoxes(NamedTuple):
    """The annotations of a batch. The axis that varies is stored first, where it can be padded.

    Attributes:
        box_rows: (G, B, 7).
        label_rows: (G, B) int64, with -1 in spare rows.
        boxes, labels: The same as a batch has them, (B, G, 7) and (B, G).
    """

    box_rows: Tensor
    label_rows: Tensor

    @property
    def boxes(self) -> Tensor:
        """(B, G, 7)."""
        return self.box_rows.transpose(0, 1)

    @property
    def labels(self) -> Tensor:
        """(B, G)."""
        return self.label_rows.T


class FirstStage(NamedTuple):
    """What a second stage works from.

    Attributes:
        proposals: The first stage's boxes, without a gradient.
        features: The encoder's and the maps' features, with their gradients.
        points: The result of `RoIHead.prepare`, by default `RawPoints`.
    """

    proposals: Detections
    features: Features
    points: Any


class RoIHead(nn.Module, ABC):
    """The base of a `roi_head`. A subclass writes `loss` and `detect`.

    The detector builds it with `layout` (a `FeatureLayout`), `point_channels`, `classes`,
    `point_range` and `voxel_size`.

    Args:
        candidates: How many of the first stage's best boxes are decoded.
        proposal_iou: The threshold of their suppression, which ignores their classes.
        proposals: The most that are kept.

    Attributes:
        target_fields: The fields of the batch that `targets` takes, in order.
        padding: For each field that `prepare` and `targets` give whose length varies, the value
            of a spare row.
        prepares_without_sync: Set where `prepare` never syncs, and passes over spare sites and
            points that are not finite. `predict` can then be one CUDA graph.
    """

    prepares_without_sync = False
    target_fields: Sequence[str] = ("boxes", "labels")
    padding: Mapping[str, float] = MappingProxyType(
        {"raw_points": 0, "batch_index": -1, "box_rows": 0, "label_rows": -1}
    )

    def __init__(
        self, candidates: int = 1024, proposal_iou: float = 0.7, proposals: int = 100
    ) -> None:
        super().__init__()
        self.candidates = check_count("candidates", candidates, 1)
        self.proposal_iou = check_fraction("proposal_iou", proposal_iou)
        self.proposals = check_count("proposals", proposals, 1)

    def prepare(self, points: RawPoints, sites: Sequence[CoordSet]) -> Any:
        """Does what needs neither weights nor proposals, such as choosing keypoints. It may sync.

        Args:
            points: The batch's points.
            sites: Of each of the encoder's scales.

        Returns:
            A named tuple of tensors, which becomes `FirstStage.points`.
        """
        return points

    def targets(self, boxes: Tensor, labels: Tensor) -> Any:
        """Returns what `loss` needs of `boxes` (B, G, 7) and `labels` (B, G): here `TrueBoxes`."""
        return TrueBoxes(boxes.transpose(0, 1), labels.T)

    def propose(self, head: BoxHead, outputs: Any) -> Detections:
        """Returns the proposals among the `outputs` of the first stage's `head`, of any score."""
        return best_proposals(head, outputs, self.candidates, self.proposal_iou, self.proposals)

    @abstractmethod
    def loss(self, stage: FirstStage, targets: Any) -> dict[str, Tensor]:
        """Returns the scalar loss terms for the first `stage` and `targets`. It must not sync."""

    @abstractmethod
    def detect(self, stage: FirstStage) -> Detections:
        """Returns the final boxes for the first `stage`, in fixed shapes and without a sync."""


def best_proposals(
    head: BoxHead, outputs: Any, candidates: int, iou: float, most: int
) -> Detections:
    """The `most` best of so many `candidates` of `head` that survive NMS at `iou`."""
    rule = Suppression([0] * head.num_classes, iou, None, most, most)
    return suppress(head.propose(outputs, candidates), rule, 0.0)
