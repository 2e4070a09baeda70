"""The matching of anchors with a batch of boxes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mmsparse.models.task_modules.anchors import YAWS, AnchorGrid
from mmsparse.registry import TASK_UTILS
from mmsparse.utils.checks import check_fraction


class Matches(NamedTuple):
    """What each of a sample's N anchors is to learn. Those in neither set are ignored.

    Attributes:
        positive: (B, N) bool, the anchors that match a box.
        negative: (B, N) bool, those that are background.
        box_index: (B, N) integers, each positive anchor's box, numbered across the batch.
    """

    positive: Tensor
    negative: Tensor
    box_index: Tensor


@TASK_UTILS.register_module()
class MaxIoUAssigner(nn.Module):
    """Matches by axis-aligned IoU from above, after snapping yaws to quarter turns.

    An anchor is positive from its upper threshold and negative below its lower one. Only a window
    of K x K cells around each box can reach that, so only that is computed. This is also the base
    of any `assigner` of an `AnchorHead`.

    Args:
        grid: The anchors with their thresholds. The head supplies it.
        own_class_only: Match an anchor only with boxes of its class. The head supplies it.
        claim_best: A box also claims its best anchors of each size, if they reach the lower
            threshold.
        claim_above: An IoU that takes the place of that threshold for claims, and must be passed.
    """

    ignores_spare_rows = True
    origin: Tensor
    step: Tensor
    last_cell: Tensor
    window: Tensor
    extents: Tensor
    areas: Tensor
    positive_iou: Tensor
    negative_iou: Tensor
    slots: Tensor
    slot_classes: Tensor

    def __init__(
        self,
        grid: AnchorGrid,
        own_class_only: bool,
        claim_best: bool = True,
        claim_above: float | None = None,
    ) -> None:
        super().__init__()
        self.claim_above = (
            None if claim_above is None else check_fraction("claim_above", claim_above)
        )
        self.map_shape, self.per_cell = grid.map_shape, grid.per_cell
        self.own_class_only, self.claim_best = own_class_only, claim_best
        cells = np.array(grid.map_shape[::-1])  # x, y
        extents = grid.shapes[:, 1:3].copy()  # along x and y
        extents[1::2] = grid.shapes[1::2, 2:0:-1]
        # An IoU of t needs an overlap of t times the longer of the two sides on each axis, which
        # bounds the distance between centres whatever the box's size.
        reach = extents.max(1) * np.maximum(1 - grid.negative_iou, (1 / grid.negative_iou - 1) / 2)
        radius = min(math.floor(reach.max() / grid.step.min() + 0.501), int(cells.max()))

        floats = {
            "origin": grid.origin[:, None],
            "step": grid.step[:, None],
            "last_cell": cells[:, None] - 1,
            "window": np.arange(-radius, radius + 1),
            "extents": extents.T[:, None],
            "areas": extents.prod(1),
            "positive_iou": grid.positive_iou,
            "negative_iou": grid.negative_iou,
        }
        for name, array in floats.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)
        self.register_buffer("slots", torch.arange(self.per_cell), persistent=False)
        self.register_buffer("slot_classes", self.slots // len(YAWS), persistent=False)

    def match(self, boxes: Tensor, labels: Tensor) -> Matches:
        """Returns the matches for `boxes` (B, G, 7) and `labels` (B, G), with -1 in spare rows."""
        batch, count = labels.shape
        height, width = self.map_shape
        centre, size = boxes[..., :2, None], boxes[..., 3:5]
        turned = (boxes[..., 6:] + math.pi / 4) % math.pi > math.pi / 2
        size = torch.where(turned, size.flip(2), size)[..., None, None]

        # Clamping repeats cells at the border, which the maximum below does not mind.
        cell = ((centre - self.origin) / self.step).round_().nan_to_num_().clamp_min_(0)
        cell = cell.minimum(self.last_cell) + self.window
        cell = cell.clamp_min_(0).minimum(self.last_cell)  # (B, G, 2, K)
        distance = torch.addcmul(self.origin - centre, cell, self.step).abs_()[..., None]
        # In this form, anchors that lie wholly inside a box tie exactly.
        overlap = ((size + self.extents) / 2 - distance).minimum(size.minimum(self.extents))
        along_x, along_y = overlap.clamp_min_(0).unbind(2)  # (B, G, K, A)
        common = along_y[:, :, :, None] * along_x[:, :, None]  # (B, G, K, K, A)
        iou = common / (size.prod(2, keepdim=True) + self.areas - common)
        labels = labels[..., None, None, None]
        iou *= labels == self.slot_classes if self.own_class_only else labels >= 0

        quality = iou
        if self.claim_best:
            by_size = iou.view(batch, count, -1, self.per_cell // len(YAWS), len(YAWS))
            best = (by_size == by_size.amax((2, 4), keepdim=True)).view_as(iou)
            near = iou >= self.negative_iou if self.claim_above is None else iou > self.claim_above
            quality = iou + (best & near)  # a claim beats any plain overlap

        # Non-negative floats sort as their bits do, so one integer maximum finds both an
        # anchor's best quality and the box that gives it, whatever the order of the writes.
        box = torch.arange(batch * count, device=boxes.device).view(batch, count, 1, 1, 1)
        key = box.add(quality.view(torch.int32).long(), alpha=1 << 32)
        column, row = cell.long().unbind(2)
        index = column[:, :, None].add(row[..., None], alpha=width)
        index = self.slots.add(index[..., None], alpha=self.per_cell)
        keys = key.new_zeros(batch, height * width * self.per_cell)
        keys.scatter_reduce_(1, index.view(batch, -1), key.view(batch, -1), "amax")

        halves = keys.view(torch.int32).view(batch, -1, self.per_cell, 2)  # the low one first
        box_index, quality = halves[..., 0], halves.view(torch.float32)[..., 1]
        positive = (quality >= self.positive_iou).view(batch, -1)
        negative = (quality < self.negative_iou).view(batch, -1)
        return Matches(positive, negative, box_index.view(batch, -1))
