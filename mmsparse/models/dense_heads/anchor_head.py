"""The anchor head of SECOND: its outputs, targets, loss and decoding."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse.models.dense_heads.base import BoxHead
from mmsparse.models.losses.detection import BoxLoss, DirectionLoss, ScoreLoss
from mmsparse.models.parts import build_as
from mmsparse.models.task_modules.anchor_assigner import MaxIoUAssigner
from mmsparse.models.task_modules.anchors import YAWS, AnchorGrid
from mmsparse.models.task_modules.box_coding import DeltaBoxCoder
from mmsparse.models.task_modules.samplers import TakeAllSampler
from mmsparse.models.task_modules.suppression import Candidates, Suppression, checked_scores
from mmsparse.registry import MODELS, TASK_UTILS
from mmsparse.utils.checks import check_numbers


class AnchorTargets(NamedTuple):
    """What a batch's B * N anchors are to learn. M of them are positive.

    Attributes:
        score_targets: (B * N, classes), as the head's `loss_cls` prepared them.
        score_weights: The same.
        positives: (M,), the rows of the positive anchors.
        deltas: (M, 7), their coded boxes.
        delta_weights: (M, 1), their weights, with 0 in spare rows.
        directions: (M,), with -1 in spare rows.
        scales: (3,), the loss weights over the number of positives, or of samples.
    """

    score_targets: Tensor
    score_weights: Tensor
    positives: Tensor
    deltas: Tensor
    delta_weights: Tensor
    directions: Tensor
    scales: Tensor


@MODELS.register_module()
class AnchorHead(BoxHead):
    """Predicts class scores, a box and a direction for two anchors of each class in each cell.

    Args:
        in_channels, classes, point_range, map_shape: The detector supplies them.
        anchors: For each class name, its `size` (dx, dy, dz), the `z` of its bottom and its
            matching thresholds `iou` (negative below, positive from).
        centred: Put anchors at cell centres, not evenly from one end of the range to the other.
        own_class_only: Match an anchor only with boxes of its own class.
        loss_weights: Of the class, box and direction losses.
        candidates: How many of a sample's best anchors are decoded.
        score_threshold, nms_iou, max_boxes: What is kept of them. NMS is within a class.
        loss_cls: The config of a `ScoreLoss`.
        loss_bbox: Of a `BoxLoss`. It gets the errors, with the yaw's sine, against zeros.
        loss_dir: Of a `DirectionLoss`.
        assigner: Of a `MaxIoUAssigner`.
        sampler: Of a `TakeAllSampler` or a `RandomSampler`.
        bbox_coder: Of a `DeltaBoxCoder`.
        per_sample_loss: Divide each sample's loss by its own positives and average those, as
            OpenPCDet does. Otherwise the batch's loss is divided by all of its positives.
        nms_across_classes: An anchor stands for its best class alone, and NMS ignores classes.
    """

    ignores_spare_rows = True
    padding = MappingProxyType({"positives": 0, "deltas": 0, "delta_weights": 0, "directions": -1})
    loss_weights: Tensor

    def __init__(
        self,
        in_channels: int,
        classes: Sequence[str],
        point_range: Sequence[float],
        map_shape: Sequence[int],
        anchors: Mapping[str, Mapping[str, Any]],
        centred: bool = False,
        own_class_only: bool = False,
        loss_weights: Sequence[float] = (1.0, 2.0, 0.2),
        candidates: int = 100,
        score_threshold: float = 0.1,
        nms_iou: float | None = 0.01,
        max_boxes: int = 50,
        loss_cls: Mapping[str, Any] = dict(type="FocalLoss"),
        loss_bbox: Mapping[str, Any] = dict(type="SmoothL1Loss"),
        loss_dir: Mapping[str, Any] = dict(type="DirectionLoss"),
        assigner: Mapping[str, Any] = dict(type="MaxIoUAssigner"),
        sampler: Mapping[str, Any] = dict(type="TakeAllSampler"),
        bbox_coder: Mapping[str, Any] = dict(type="DeltaBoxCoder"),
        per_sample_loss: bool = False,
        nms_across_classes: bool = False,
    ) -> None:
        super().__init__(classes, candidates, score_threshold, nms_iou, max_boxes)
        self.per_sample_loss, self.nms_across_classes = per_sample_loss, nms_across_classes
        self.grid = AnchorGrid(classes, anchors, point_range, map_shape, centred)
        matching: dict[str, Any] = {"grid": self.grid, "own_class_only": own_class_only}
        self.assigner = build_as("assigner", assigner, MaxIoUAssigner, TASK_UTILS, **matching)
        self.sampler = build_as("sampler", sampler, TakeAllSampler, TASK_UTILS)
        self.bbox_coder = build_as("bbox_coder", bbox_coder, DeltaBoxCoder, TASK_UTILS)
        self.loss_cls = build_as("loss_cls", loss_cls, ScoreLoss, classes=self.classes)
        self.loss_bbox = build_as("loss_bbox", loss_bbox, BoxLoss)
        self.loss_dir = build_as("loss_dir", loss_dir, DirectionLoss)
        weights = torch.tensor(check_numbers("loss_weights", loss_weights, 3))
        self.register_buffer("loss_weights", weights, persistent=False)

        def conv(values: int, bias: float) -> nn.Conv2d:
            layer: Any = nn.Conv2d(in_channels, self.grid.per_cell * values, 1)
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)
            return layer

        self.conv_cls = conv(self.num_classes, -math.log(99))
        self.conv_reg = conv(7, 0)
        self.conv_dir_cls = conv(2, 0)

    def row_names(self) -> dict[str, list[str]]:
        """Returns a name for each row of each key of the state_dict, by class."""
        classes = [name.casefold() for name in self.classes]
        anchors = [f"{name}/anchor {turn}" for name in classes for turn in range(len(YAWS))]
        values = {
            "conv_cls": [f"score of {name}" for name in classes],
            "conv_reg": ["x", "y", "z", "dx", "dy", "dz", "yaw"],
            "conv_dir_cls": ["forward", "backward"],
        }
        return {
            f"{layer}.{kind}": [f"{anchor}/{name}/{kind}" for anchor in anchors for name in names]
            for layer, names in values.items()
            for kind in ("weight", "bias")
        }

    def forward(self, x: Tensor) -> Tensor:
        """Returns scores, a box and a direction (B, N, classes + 7 + 2) from `x` (B, C, H, W)."""
        # One product reads the large input once and gives the layout that the rest wants.
        convs: tuple[Any, ...] = (self.conv_cls, self.conv_reg, self.conv_dir_cls)
        per_cell, channels = self.grid.per_cell, x.shape[1]
        weight = torch.cat([conv.weight.view(per_cell, -1, channels) for conv in convs], 1)
        bias = torch.cat([conv.bias.view(per_cell, -1) for conv in convs], 1)
        outputs = F.linear(x.permute(0, 2, 3, 1), weight.view(-1, channels), bias.view(-1))
        return outputs.reshape(len(x), -1, self.num_classes + 9)

    def targets(self, boxes: Tensor, labels: Tensor) -> AnchorTargets:
        """Returns the targets for `boxes` (B, G, 7) and `labels` (B, G). It syncs once."""
        matches = self.assigner.match(boxes, labels)
        positive, negative = self.sampler.sample(matches.positive, matches.negative)
        rows = positive.view(-1).nonzero().squeeze(1)
        matched = matches.box_index.take(rows).long()

        hits = boxes.new_zeros(positive.numel(), self.num_classes)
        hits.view(-1).index_fill_(0, labels.take(matched).add_(rows, alpha=self.num_classes), 1)
        counts, weights = positive.sum(1, keepdim=True).clamp_min_(1), positive | negative
        if self.per_sample_loss:
            weights = weights / counts
        scales = self.loss_weights / (len(counts) if self.per_sample_loss else counts.sum())
        scores = self.loss_cls.prepare(hits, weights.view(-1, 1))

        boxes = boxes.view(-1, 7).index_select(0, matched)
        anchors = self.grid.boxes.index_select(0, rows % positive.shape[1])
        deltas = self.bbox_coder.encode(boxes, anchors)
        directions = self.bbox_coder.direction_bin(boxes[:, 6])
        weights = weights.take(rows)[:, None].to(deltas.dtype)
        return AnchorTargets(scores[0], scores[1], rows, deltas, weights, directions, scales)

    def loss(self, outputs: Tensor, targets: AnchorTargets) -> dict[str, Tensor]:
        """Returns the `class`, `box` and `direction` terms of `outputs` against `targets`."""
        outputs = outputs.flatten(0, 1)
        positives = outputs.index_select(0, targets.positives).to(targets.deltas.dtype)
        _, deltas, directions = positives.split([self.num_classes, 7, 2], 1)
        error, yaw_error = (deltas - targets.deltas).split([6, 1], 1)
        error = torch.cat([error, yaw_error.sin()], 1)
        logits = outputs[:, : self.num_classes]
        terms = [
            self.loss_cls(logits, targets.score_targets, targets.score_weights).sum(),
            self.loss_bbox(error, torch.zeros_like(error), targets.delta_weights).sum(),
            (self.loss_dir(directions, targets.directions) * targets.delta_weights[:, 0]).sum(),
        ]
        scaled = (torch.stack(terms) * targets.scales).unbind()
        return dict(zip(("class", "box", "direction"), scaled, strict=True))

    def find_boxes(self, outputs: Tensor, count: int) -> Candidates:
        """Returns the `count` best anchors of `outputs`, in a group for each class or in one."""
        if self.nms_across_classes:
            return self.propose(outputs, count)
        boxes, scores = self._best_anchors(outputs, count)
        scores = scores.transpose(1, 2).contiguous()
        labels = torch.arange(self.num_classes, device=scores.device)[:, None].expand_as(scores)
        return Candidates(boxes[:, None].expand(-1, self.num_classes, -1, -1), scores, labels)

    def propose(self, outputs: Tensor, count: int) -> Candidates:
        """Returns the `count` best anchors of `outputs`, each under its best class alone."""
        boxes, scores = self._best_anchors(outputs, count)
        return Candidates(boxes[:, None], *scores[:, None].max(3))

    def suppression(self) -> Suppression:
        """Returns the rule: NMS within each class or across them, and `max_boxes` of all."""
        rule, by_class = super().suppression(), list(range(self.num_classes))
        return rule if self.nms_across_classes else rule._replace(groups=by_class)

    def _best_anchors(self, outputs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Boxes (B, K, 7) and scores (B, K, classes)."""
        best = outputs[..., : self.num_classes].amax(2)
        rows = best.topk(min(count, best.shape[1]), sorted=False).indices
        rows = rows.sort().values  # equal scores go to the lower anchor, on any device
        picked = outputs.gather(1, rows[..., None].expand(-1, -1, outputs.shape[2])).float()
        logits, deltas, bins = picked.split([self.num_classes, 7, 2], 2)
        boxes = self.bbox_coder.decode(deltas, bins.argmax(2), self.grid.boxes[rows])
        return boxes.float(), checked_scores(logits, picked)
