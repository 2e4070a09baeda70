"""The second stage of Voxel R-CNN and PV-RCNN: a grid of points in each proposal is pooled."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmsparse import ops
from mmsparse.models.checks import check_stages
from mmsparse.models.dense_heads.base import BoxHead
from mmsparse.models.losses.detection import BoxLoss
from mmsparse.models.parts import FeatureLayout, build_as
from mmsparse.models.roi_heads.base import FirstStage, RawPoints, RoIHead, TrueBoxes, best_proposals
from mmsparse.models.roi_heads.layers import DenseStack
from mmsparse.models.roi_heads.pooling import RoIPooling
from mmsparse.models.task_modules import roi_coding
from mmsparse.models.task_modules.samplers import ProposalSampler
from mmsparse.models.task_modules.suppression import (
    Candidates,
    Detections,
    Suppression,
    checked_scores,
    suppress,
)
from mmsparse.registry import MODELS, TASK_UTILS
from mmsparse.sparse import CoordSet
from mmsparse.utils.checks import check_count, check_fraction, check_interval, check_numbers

MAX_GRID_SIZE = 16


@MODELS.register_module()
class GridRoIHead(RoIHead):
    """Scores and refines each proposal, from features at a grid of points inside it.

    A box keeps its proposal's class, and its score estimates how well it overlaps an object.

    Args:
        layout, point_channels, classes, point_range, voxel_size: The detector supplies them.
        pooling: The config of a `RoIPooling`.
        grid_size: The grid's points along each side of a proposal.
        channels: Of the layers on a proposal's whole grid.
        branch_channels: Of the hidden layers of the score's branch, and of the box's.
        dropout: Between the layers of each of those three.
        candidates, proposal_iou, proposals: As for `RoIHead`, in prediction.
        train_candidates, train_proposal_iou, train_proposals: The same, in training.
        sampler: The config of a `ProposalSampler`.
        score_iou: The target of the score rises from 0 to 1 between these two overlaps.
        loss_bbox: The config of a `BoxLoss`.
        loss_weights: Of the score, box and corner losses.
        score_threshold, nms_iou, max_boxes: What is kept of the boxes. NMS ignores their classes.
    """

    ignores_spare_rows = True
    prepares_without_sync = True
    unit_grid: Tensor
    unit_corners: Tensor

    def __init__(
        self,
        layout: FeatureLayout,
        point_channels: int,
        classes: Sequence[str],
        point_range: Sequence[float],
        voxel_size: Sequence[float],
        pooling: Mapping[str, Any] = dict(type="VoxelPooling"),
        grid_size: int = 6,
        channels: Sequence[int] = (256, 256),
        branch_channels: Sequence[int] = (256, 256),
        dropout: float = 0.3,
        candidates: int = 1024,
        proposal_iou: float = 0.7,
        proposals: int = 100,
        train_candidates: int = 9000,
        train_proposal_iou: float = 0.8,
        train_proposals: int = 512,
        sampler: Mapping[str, Any] = dict(type="ProposalSampler"),
        score_iou: Sequence[float] = (0.25, 0.75),
        loss_bbox: Mapping[str, Any] = dict(type="SmoothL1Loss"),
        loss_weights: Sequence[float] = (1.0, 1.0, 1.0),
        score_threshold: float = 0.1,
        nms_iou: float | None = 0.1,
        max_boxes: int = 100,
    ) -> None:
        super().__init__(candidates, proposal_iou, proposals)
        self.in_training = (
            check_count("train_candidates", train_candidates, 1),
            check_fraction("train_proposal_iou", train_proposal_iou),
            check_count("train_proposals", train_proposals, 1),
        )
        self.score_iou = check_interval("score_iou", score_iou)
        if not 0 <= self.score_iou[0] < self.score_iou[1] <= 1:
            raise ValueError(f"score_iou must be two rising overlaps, not {score_iou!r}")
        self.loss_weights = check_numbers("loss_weights", loss_weights, 3)
        self.num_classes = len(classes)
        self.score_threshold = check_fraction("score_threshold", score_threshold)
        self.nms_iou = None if nms_iou is None else check_fraction("nms_iou", nms_iou)
        self.max_boxes = check_count("max_boxes", max_boxes, 1)
        self.sampler = build_as("sampler", sampler, ProposalSampler, TASK_UTILS)
        self.loss_bbox = build_as("loss_bbox", loss_bbox, BoxLoss)

        space: dict[str, Any] = {"point_range": point_range, "voxel_size": voxel_size}
        self.pooling = build_as(
            "pooling", pooling, RoIPooling, layout=layout, point_channels=point_channels, **space
        )
        self.padding = {**self.padding, **self.pooling.padding}
        steps = torch.arange(check_count("grid_size", grid_size, 1, MAX_GRID_SIZE))
        for name, side in (
            ("unit_grid", (steps + 0.5) / grid_size - 0.5),
            ("unit_corners", torch.tensor([-0.5, 0.5])),
        ):
            self.register_buffer(name, torch.cartesian_prod(side, side, side), persistent=False)

        shared = [grid_size**3 * self.pooling.out_channels, *check_stages("channels", channels)]
        branch = [shared[-1], *check_stages("branch_channels", branch_channels)]
        self.shared = DenseStack(shared, check_fraction("dropout", dropout))
        self.score = DenseStack(branch, dropout, outputs=1)
        self.box = DenseStack(branch, dropout, outputs=7, std=0.001)

    def row_names(self) -> dict[str, list[str]]:
        """Returns no names: no row goes by class, so the weights suit any classes."""
        return {}

    def prepare(self, points: RawPoints, sites: Sequence[CoordSet]) -> Any:
        """Returns what the pooling makes of `points` and `sites`, without a sync."""
        return self.pooling.prepare(points, sites)

    def propose(self, head: BoxHead, outputs: Any) -> Detections:
        """Returns the proposals among the `outputs` of `head`: more of them in training."""
        if self.training:
            return best_proposals(head, outputs, *self.in_training)
        return super().propose(head, outputs)

    def forward(
        self, stage: FirstStage, rois: Tensor, targets: TrueBoxes | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Looks at boxes again.

        Args:
            stage: What the first stage has computed.
            rois: (B, R, 7) boxes.
            targets: The annotations, in training.

        Returns:
            (B, R, 8), each box's logit and deltas, and with `targets` the pooling's loss terms.
        """
        grid = roi_coding.points_of(rois, self.unit_grid).flatten(1, 2)
        pooled, terms = self.pooling(stage, grid, targets)
        shared = self.shared(pooled.reshape(rois.shape[0] * rois.shape[1], -1))
        outputs = torch.cat([self.score(shared), self.box(shared)], 1)
        return outputs.to(rois.dtype).unflatten(0, rois.shape[:2]), terms

    def loss(self, stage: FirstStage, targets: TrueBoxes) -> dict[str, Tensor]:
        """Returns the `score`, `box`, `corner` and pooling's terms of `stage` against `targets`."""
        overlaps, nearest = _best_overlaps(stage.proposals, targets)
        rows = self.sampler.sample(overlaps, stage.proposals.labels >= 0)
        rois, overlaps = _rows_of(stage.proposals.boxes, rows), overlaps.gather(1, rows)
        outputs, terms = self(stage, rois, targets)

        low, high = self.score_iou
        quality = ((overlaps - low) / (high - low)).clamp(0, 1)
        score = F.binary_cross_entropy_with_logits(outputs[..., 0], quality)

        # Proposals that match nothing may have no size, so a plain box stands in for both sides.
        positive = (overlaps >= self.sampler.positive_iou).view(-1, 1)
        matched = _rows_of(targets.boxes, nearest.gather(1, rows))
        rois, matched = (one.flatten(0, 1).where(positive, 1) for one in (rois, matched))
        deltas, weights = outputs.flatten(0, 1)[:, 1:], positive / positive.sum().clamp_min(1)
        box = self.loss_bbox(deltas, roi_coding.encode(matched, rois), weights).sum()
        errors = self._corner_errors(roi_coding.decode(deltas, rois), matched)
        corner = (errors.mean(1, keepdim=True) * weights).sum()

        own = zip(("score", "box", "corner"), (score, box, corner), self.loss_weights, strict=True)
        return {name: term * weight for name, term, weight in own} | terms

    def _corner_errors(self, boxes: Tensor, matched: Tensor) -> Tensor:
        """(N, 8). The first stage settles the direction, so a half turn is no error."""
        corners, true = (roi_coding.points_of(one, self.unit_corners) for one in (boxes, matched))
        turned = true.unflatten(1, (4, 2)).flip(1).flatten(1, 2)
        distances = (corners - true).norm(dim=2).minimum((corners - turned).norm(dim=2))
        return F.smooth_l1_loss(distances, torch.zeros_like(distances), reduction="none")

    def find_boxes(self, stage: FirstStage) -> Candidates:
        """Returns the refined proposals of `stage` as one group, before any suppression."""
        proposals = stage.proposals
        outputs, _ = self(stage, proposals.boxes)
        boxes = roi_coding.decode(outputs[..., 1:], proposals.boxes)
        scores = checked_scores(outputs[..., :1], outputs)[..., 0] * (proposals.labels >= 0)
        scores = scores.where(proposals.finite[:, None], torch.nan)
        velocities = None if proposals.velocities is None else proposals.velocities[:, None]
        return Candidates(boxes[:, None], scores[:, None], proposals.labels[:, None], velocities)

    def suppression(self) -> Suppression:
        """Returns the rule for what is kept of the candidates."""
        groups = [0] * self.num_classes
        return Suppression(groups, self.nms_iou, None, self.max_boxes, self.max_boxes)

    def detect(self, stage: FirstStage) -> Detections:
        """Returns the final boxes for the first `stage`, in fixed shapes and without a sync."""
        return suppress(self.find_boxes(stage), self.suppression(), self.score_threshold)


def _best_overlaps(proposals: Detections, targets: TrueBoxes) -> tuple[Tensor, Tensor]:
    """(B, M) twice: each proposal's best 3-D IoU with a true box of its class, and that box."""
    pairs = zip(*map(roi_coding.centred, (proposals.boxes, targets.boxes)), strict=True)
    overlaps = torch.stack([ops.boxes_iou3d(*pair) for pair in pairs])
    return overlaps.where(proposals.labels[..., None] == targets.labels[:, None], 0).max(2)


def _rows_of(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.gather(1, rows[..., None].expand(-1, -1, 7))
