"""One-to-one matching of queries with boxes, on the device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mmsparse import ops
from mmsparse.models.losses.weights import check_weight
from mmsparse.registry import TASK_UTILS
from mmsparse.utils.checks import check_fraction


@TASK_UTILS.register_module()
class HungarianAssigner:
    """Finds the pairs of least total cost. It is the base of any `assigner` of a `TransFusionHead`.

    Args:
        class_cost: The weight of a query's focal loss as an object of the box's class, less its
            loss as background.
        distance_cost: Of the distance between the centres along x plus that along y, each as a
            share of the range.
        iou_cost: Of the 3-D IoU, negated.
        alpha, gamma: Of that focal loss.
    """

    def __init__(
        self,
        class_cost: float = 0.15,
        distance_cost: float = 0.25,
        iou_cost: float = 0.25,
        alpha: float = 0.25,
        gamma: float = 2.0,
    ) -> None:
        self.class_cost = check_weight("class_cost", class_cost)
        self.distance_cost = check_weight("distance_cost", distance_cost)
        self.iou_cost = check_weight("iou_cost", iou_cost)
        self.alpha, self.gamma = check_fraction("alpha", alpha), check_weight("gamma", gamma)

    @torch.no_grad()
    def match(
        self, found: Tensor, logits: Tensor, boxes: Tensor, labels: Tensor, extent: Tensor
    ) -> Tensor:
        """Matches a whole batch, without a sync.

        Args:
            found: (B, Q, 7), the queries' boxes.
            logits: (B, Q, classes), their scores.
            boxes: (B, G, 7), the true boxes.
            labels: (B, G), with -1 in spare rows, which come last.
            extent: (2,), the size of the range in x and y.

        Returns:
            (B, Q) int64: each query's box, or -1.
        """
        logits = logits.gather(2, labels.clamp_min(0)[:, None].expand(-1, logits.shape[1], -1))
        as_object = self.alpha * (-logits).sigmoid().pow(self.gamma) * F.softplus(-logits)
        as_background = (1 - self.alpha) * logits.sigmoid().pow(self.gamma) * F.softplus(logits)
        distance = ((found[:, :, None, :2] - boxes[:, None, :, :2]).abs() / extent).sum(3)
        pairs = zip(_centred(found), _centred(boxes), strict=True)
        iou = torch.stack([ops.boxes_iou3d(*pair) for pair in pairs])
        costs = self.class_cost * (as_object - as_background)
        costs += self.distance_cost * distance - self.iou_cost * iou
        return ops.linear_assignment(costs, (labels >= 0).sum(1))


def _centred(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., 2:3] + boxes[..., 5:6] / 2, boxes[..., 3:]], -1)
