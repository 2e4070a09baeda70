"""The head of TransFusion-L: its outputs, targets, loss and decoding."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse.models.checks import MAX_COUNT, norm_arguments
from mmsparse.models.conv_stack import ConvStack
from mmsparse.models.dense_heads.branches import HEAT_BIAS, box_branches
from mmsparse.models.dense_heads.heat_map_head import HeatMapHead
from mmsparse.models.dense_heads.query_decoder import QueryDecoder, row_mlp
from mmsparse.models.losses.detection import BoxLoss, ScoreLoss
from mmsparse.models.parts import build_as
from mmsparse.models.task_modules.center_coding import CenterBoxCoder
from mmsparse.models.task_modules.peak_assigner import PeakAssigner
from mmsparse.models.task_modules.query_assigner import HungarianAssigner
from mmsparse.models.task_modules.suppression import Candidates, checked_scores
from mmsparse.registry import MODELS, TASK_UTILS
from mmsparse.utils.checks import check_count, check_fraction, check_numbers
from mmsparse.utils.classes import class_indices

MAX_QUERIES = 1024


class QueryOutputs(NamedTuple):
    """What a `TransFusionHead` predicts for B maps, with Q queries each.

    Attributes:
        heat: (B, H, W, classes), the logits of the heat maps.
        labels: (B, Q) int64, the heat map that each query comes from.
        places: (B, Q, 2), the x and y of the middle of its cell, in cells.
        peaks: (B, Q), the heat map's score there, or 0 if that is no peak.
        logits: (B, Q, classes), the query's own scores.
        values: (B, Q, values), its box as coded from its place, and any velocity.
    """

    heat: Tensor
    labels: Tensor
    places: Tensor
    peaks: Tensor
    logits: Tensor
    values: Tensor


class QueryTargets(NamedTuple):
    """What a batch is to learn. The axis of its G boxes comes first, where it can be padded.

    Attributes:
        heat_targets: (B, H, W, classes), as the head's `loss_heatmap` prepared them.
        heat_weights: The same.
        true_boxes: (G, B, 7), or (G, B, 9) with velocities.
        true_labels: (G, B) int64, with -1 in spare rows, which come last.
    """

    heat_targets: Tensor
    heat_weights: Tensor
    true_boxes: Tensor
    true_labels: Tensor


@MODELS.register_module()
class TransFusionHead(HeatMapHead):
    """Makes queries of a heat map's best peaks. Each attends to the whole map, and gives a box.

    Each true box teaches one query, so no NMS is needed.

    Args:
        in_channels, classes, point_range, map_shape: The detector supplies them.
        queries: How many there are for a sample, up to 1024. No more objects can be found.
        crowded: The classes whose objects may stand in neighbouring cells. Each of their cells
            can be a query. Other classes need a peak among 3 x 3 cells, off the map's border.
        channels, heads: Of the attention.
        mlp_channels: Of the hidden layer after it.
        branch_channels: Of the hidden layer of each branch.
        dropout: The share of the decoder's values that a training step drops.
        velocity: Also predict each box's velocity in x and y.
        loss_weights: Of the heat map, class, box and velocity losses.
        score_threshold, nms_iou: What is kept of the queries' boxes. NMS ignores classes.
        max_boxes: The most that are kept, by default all.
        norm_eps, norm_momentum: Of the batch norms.
        loss_heatmap: The config of a `ScoreLoss`, for the heat maps.
        loss_cls: Of a `ScoreLoss`, for the queries' scores.
        loss_bbox: Of a `BoxLoss`, for boxes and velocities.
        heat_assigner: Of a `PeakAssigner`.
        assigner: Of a `HungarianAssigner`.
        bbox_coder: Of a `CenterBoxCoder`.
    """

    ignores_spare_rows = True
    padding = MappingProxyType({"true_boxes": 0, "true_labels": -1})
    cell_places: Tensor
    crowded: Tensor
    value_weights: Tensor

    def __init__(
        self,
        in_channels: int,
        classes: Sequence[str],
        point_range: Sequence[float],
        map_shape: Sequence[int],
        queries: int = 200,
        crowded: Sequence[str] = (),
        channels: int = 128,
        heads: int = 8,
        mlp_channels: int = 256,
        branch_channels: int = 64,
        dropout: float = 0.1,
        velocity: bool = False,
        loss_weights: Sequence[float] = (1.0, 1.0, 0.25, 0.05),
        score_threshold: float = 0.1,
        nms_iou: float | None = None,
        max_boxes: int | None = None,
        norm_eps: float = 1e-5,
        norm_momentum: float = 0.1,
        loss_heatmap: Mapping[str, Any] = dict(type="GaussianFocalLoss"),
        loss_cls: Mapping[str, Any] = dict(type="FocalLoss"),
        loss_bbox: Mapping[str, Any] = dict(type="L1Loss"),
        heat_assigner: Mapping[str, Any] = dict(type="PeakAssigner"),
        assigner: Mapping[str, Any] = dict(type="HungarianAssigner"),
        bbox_coder: Mapping[str, Any] = dict(type="CenterBoxCoder"),
    ) -> None:
        height, width = map_shape
        queries = check_count("queries", queries, 2, MAX_QUERIES)
        self.queries = min(queries, height * width * len(classes))
        most = queries if max_boxes is None else max_boxes
        kept = queries, score_threshold, nms_iou, most
        super().__init__(classes, point_range, map_shape, velocity, *kept)
        check_count("mlp_channels", mlp_channels, 1, MAX_COUNT)
        check_count("branch_channels", branch_channels, 1, MAX_COUNT)
        if check_count("channels", channels, 1, MAX_COUNT) % check_count("heads", heads, 1):
            raise ValueError(f"channels must be a multiple of the {heads} heads, not {channels}")
        if not isinstance(crowded, list | tuple):
            raise ValueError(f"crowded must be a list of class names, not {crowded!r}")
        weights = check_numbers("loss_weights", loss_weights, 4)
        self.heat_weight, self.class_weight, of_box, of_velocity = weights

        self.loss_heatmap = build_as("loss_heatmap", loss_heatmap, ScoreLoss, classes=self.classes)
        self.loss_cls = build_as("loss_cls", loss_cls, ScoreLoss, classes=self.classes)
        self.loss_bbox = build_as("loss_bbox", loss_bbox, BoxLoss)
        self.heat_assigner = build_as("heat_assigner", heat_assigner, PeakAssigner, TASK_UTILS)
        self.assigner = build_as("assigner", assigner, HungarianAssigner, TASK_UTILS)
        self.bbox_coder = build_as("bbox_coder", bbox_coder, CenterBoxCoder, TASK_UTILS)

        rows_and_columns = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        is_crowded = np.isin(range(len(classes)), class_indices(crowded, classes, "crowded"))
        self._keep(
            cell_places=rows_and_columns.flip(1) + 0.5,
            crowded=torch.tensor(is_crowded),
            value_weights=torch.tensor([of_box] * 8 + [of_velocity] * 2 * velocity),
        )

        norm = norm_arguments(norm_eps, norm_momentum)
        self.shared_conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.heatmap: Any = nn.Sequential(
            ConvStack([nn.Conv2d(channels, channels, 3, padding=1, bias=False)], **norm),
            nn.Conv2d(channels, len(classes), 3, padding=1),
        )
        self.class_encoding = nn.Parameter(torch.empty(len(classes), channels))
        nn.init.normal_(self.class_encoding, std=(3 * len(classes)) ** -0.5)
        dropout = check_fraction("dropout", dropout)
        self.decoder = QueryDecoder(channels, heads, mlp_channels, dropout, norm)
        branches: dict[str, Any] = {
            name: row_mlp(channels, branch_channels, values, norm)
            for name, values in ({"score": len(classes)} | box_branches(velocity)).items()
        }
        self.branches = nn.ModuleDict(branches)
        convs: list[Any] = [self.shared_conv, self.heatmap[1]]
        for conv in convs:
            conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        for last in (convs[1], branches["score"][3]):
            nn.init.constant_(last.bias, HEAT_BIAS)

    @property
    def shields_from_spare_rows(self) -> list[str]:
        """All of its layers: they work on the map or the queries, whose sizes are fixed."""
        return [name for name, _ in self.named_modules()]

    def row_names(self) -> dict[str, list[str]]:
        """Returns a name for each row of each key of the state_dict that depends on the classes."""
        layers, kinds = ("heatmap.1", "branches.score.3"), ("weight", "bias")
        keys = ["class_encoding", *(f"{layer}.{kind}" for layer in layers for kind in kinds)]
        return {key: [f"{name.casefold()}/{key}" for name in self.classes] for key in keys}

    def forward(self, x: Tensor) -> QueryOutputs:
        """Returns the heat maps and the queries' predictions, from the map `x` (B, C, H, W)."""
        x = self.shared_conv(x)
        heat, cells = self.heatmap(x), x.permute(0, 2, 3, 1).flatten(1, 2)
        peaks, rows, labels = self._best_peaks(heat.detach())
        queries = cells.gather(1, rows[..., None].expand(-1, -1, cells.shape[2]))
        queries = queries + F.embedding(labels, self.class_encoding)
        places = self.cell_places[rows]
        queries = self.decoder(queries, places, cells, self.cell_places)
        numbers = torch.cat([branch(queries.flatten(0, 1)) for branch in self.branches.values()], 1)
        numbers = numbers.unflatten(0, labels.shape).to(places.dtype)
        logits, values = numbers[..., : self.num_classes], numbers[..., self.num_classes :]
        return QueryOutputs(heat.permute(0, 2, 3, 1), labels, places, peaks, logits, values)

    def _best_peaks(self, heat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, cells and labels (B, Q) of the best peaks of `heat` (B, classes, H, W)."""
        scores = heat.float().sigmoid()
        around = F.max_pool2d(F.pad(scores, (1, 1, 1, 1), value=2), 3, 1)  # 2 bars the border
        scores = scores * ((scores == around) | self.crowded[:, None, None])
        scores = scores.permute(0, 2, 3, 1).flatten(1)
        picks = scores.topk(self.queries, sorted=False).indices.sort().values
        return scores.gather(1, picks), picks // self.num_classes, picks % self.num_classes

    def targets(
        self, boxes: Tensor, labels: Tensor, velocities: Tensor | None = None
    ) -> QueryTargets:
        """The targets of a whole batch, without a sync. Boxes centred off the map have none.

        Args:
            boxes: (B, G, 7).
            labels: (B, G), with -1 in spare rows.
            velocities: (B, G, 2), with NaN where unknown.

        Returns:
            The heat maps, and the boxes that `loss` will match with queries.
        """
        position, used = self._on_map(boxes, labels)
        labels, shape = labels.where(used, -1), (*self.map_shape, self.num_classes)
        heat = self.heat_assigner.draw(position.long(), boxes[..., 3:5] / self.step, labels, shape)
        scores = self.loss_heatmap.prepare(heat, self.heat_weight / (heat == 1).sum().clamp_min(1))
        boxes = self._with_velocities(boxes, velocities)
        order = used.int().argsort(dim=1, descending=True, stable=True)
        boxes = boxes.take_along_dim(order[..., None], 1)
        return QueryTargets(scores[0], scores[1], boxes.transpose(0, 1), labels.gather(1, order).T)

    def loss(self, outputs: QueryOutputs, targets: QueryTargets) -> dict[str, Tensor]:
        """Returns the `heatmap`, `class`, `box` and any `velocity` terms.

        It matches the queries of `outputs` with the boxes of `targets`, on the device.
        """
        boxes, labels = targets.true_boxes.transpose(0, 1), targets.true_labels.T
        found, extent = self._boxes(outputs).detach(), self.step * self.cells
        rows = self.assigner.match(found, outputs.logits, boxes[..., :7], labels, extent)
        matched, rows = (rows >= 0)[..., None], rows.clamp_min(0)
        boxes, labels = boxes.take_along_dim(rows[..., None], 1), labels.gather(1, rows)
        share = matched.sum().clamp_min(1).to(boxes.dtype).reciprocal()

        hits = matched & (labels[..., None] == torch.arange(self.num_classes, device=rows.device))
        scores = self.loss_cls.prepare(hits.to(boxes.dtype), self.class_weight * share)
        offsets = (boxes[..., :2] - self.origin) / self.step - outputs.places
        values = torch.cat([self.bbox_coder.encode(boxes[..., :7], offsets), boxes[..., 7:]], 2)
        known = matched & values.isfinite()
        by_query = outputs.values, values.where(known, 0), known * self.value_weights * share
        errors = self.loss_bbox(*(part.flatten(0, 1) for part in by_query))
        heat = self.loss_heatmap(outputs.heat, targets.heat_targets, targets.heat_weights)
        terms = {"heatmap": heat.sum(), "class": self.loss_cls(outputs.logits, *scores).sum()}
        return terms | self._box_terms(errors)

    def _boxes(self, outputs: QueryOutputs) -> Tensor:
        places = outputs.places * self.step + self.origin
        return self.bbox_coder.decode(outputs.values[..., :8], places, self.step)

    def find_boxes(self, outputs: QueryOutputs, count: int) -> Candidates:
        """Returns the box of every query of `outputs` as one group, whatever the `count`.

        A box has its query's class, and that class's score times the heat map's.
        """
        logits = outputs.logits.gather(2, outputs.labels[..., None])
        scores = checked_scores(logits, outputs.values)[..., 0] * outputs.peaks
        boxes, velocities = self._boxes(outputs).float(), outputs.values[:, None, :, 8:].float()
        fields = boxes[:, None], scores[:, None].float(), outputs.labels[:, None]
        return Candidates(*fields, velocities if self.velocity else None)
