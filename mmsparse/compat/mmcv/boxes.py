"""mmcv's overlaps, NMS and points in boxes. Where a box has a z, that is its bottom."""

import torch
from torch import Tensor

from ... import ops
from ...ops.points.rois import fill_roi_pooling, fill_roi_pooling_gradient

_MOST_CORNERS = 8  # of the overlap of two rectangles


def box_iou_rotated(
    first: Tensor, second: Tensor, out: Tensor, mode_flag: int, aligned: bool
) -> None:
    found = ops.box_iou_rotated(first, second, ("iou", "iof")[mode_flag], aligned)
    out.copy_(found.view(out.shape))


def iou3d_boxes_overlap_bev_forward(first: Tensor, second: Tensor, out: Tensor) -> None:
    out.copy_(ops.boxes_overlap_bev(first, second))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    # In float64, since `batched_nms` moves each class's boxes far from the origin.
    low, high = boxes.double().split(2, 1)
    upright = torch.cat([(low + high) / 2, high - low + offset, torch.zeros_like(low[:, :1])], 1)
    return ops.nms_rotated(upright, scores, iou_threshold)[1]


def nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    order: Tensor,
    ordered: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    """mmcv's kernels take labels, and do not heed them."""
    return ops.nms_rotated(boxes[:, :5], scores, iou_threshold)[1]


def iou3d_nms3d_forward(
    ordered: Tensor, keep: Tensor, count: Tensor, nms_overlap_thresh: float
) -> None:
    falling = -torch.arange(len(ordered), dtype=torch.float32, device=ordered.device)
    kept = ops.nms3d(ordered, falling, nms_overlap_thresh)
    keep[: len(kept)] = kept
    count.fill_(len(kept))


def iou3d_nms3d_normal_forward(
    ordered: Tensor, keep: Tensor, count: Tensor, nms_overlap_thresh: float
) -> None:
    unturned = torch.nn.functional.pad(ordered[:, :6], (0, 1))
    iou3d_nms3d_forward(unturned, keep, count, nms_overlap_thresh)


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(ops.points_in_boxes_part(points, boxes))


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(ops.points_in_boxes_all(points, boxes))


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(ops.points_in_boxes_all(points[None], boxes[None])[0].T)


def roiaware_pool3d_forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    lists: Tensor,
    out: Tensor,
    pool_method: int,
) -> None:
    fill_roi_pooling(rois, points, features, argmax, lists, out, pool_method == 1)


def roiaware_pool3d_backward(
    lists: Tensor, argmax: Tensor, grad: Tensor, out: Tensor, pool_method: int
) -> None:
    fill_roi_pooling_gradient(lists, argmax, grad, out, pool_method == 1)


def roipoint_pool3d_forward(
    points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor
) -> None:
    pooled, flags = ops.roipoint_pool3d(points, features, boxes, out.shape[2])
    out.copy_(pooled)
    empty.copy_(flags)


def diff_iou_rotated_sort_vertices_forward(
    vertices: Tensor, valid: Tensor, count: Tensor
) -> Tensor:
    """(B, N, 9): the valid ones of (B, N, 24, 2) centred `vertices` in a ring, then padding.

    The caller sums the cross products along it. Its padding is an absent crossing, which is zeros.
    """
    x, y = vertices.unbind(3)
    order = torch.atan2(y, x).masked_fill(~valid, torch.inf).argsort(dim=2, stable=True)
    ring = vertices.gather(2, order[..., None].expand_as(vertices))
    # Coincident corners add no area, and must not crowd the others out.
    size = vertices.abs().amax(3).where(valid, 0).amax(2, keepdim=True)
    fresh = ring.diff(dim=2, prepend=torch.full_like(ring[:, :, :1], torch.inf)).abs().amax(3)
    fresh = valid.gather(2, order) & (fresh > 1e-6 * size)
    slots = torch.arange(_MOST_CORNERS + 1, device=vertices.device)
    order = order.gather(2, (~fresh).byte().argsort(dim=2, stable=True))[..., : len(slots)]
    corners = fresh.sum(2, keepdim=True).clamp_max(_MOST_CORNERS)
    padding = _MOST_CORNERS + valid[..., _MOST_CORNERS:].byte().argmin(2, keepdim=True)
    closed = order.where(slots < corners, order[..., :1])
    return closed.where((slots <= corners) & (corners >= 3), padding).int()
