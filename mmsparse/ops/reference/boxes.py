"""The box ops in float64. Overlaps come from the corners of the shared polygon."""

import torch
from torch import Tensor

_FOOTPRINT = [0, 1, 3, 4, 6]


def _corners(boxes: Tensor) -> Tensor:
    """(..., 4, 2), anticlockwise."""
    x, y, w, h, angle = boxes[..., None].unbind(-2)
    u, v = w * boxes.new_tensor([1, -1, -1, 1]) / 2, h * boxes.new_tensor([1, 1, -1, -1]) / 2
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([x + u * cos - v * sin, y + u * sin + v * cos], -1)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _holds(boxes: Tensor, points: Tensor, margin: Tensor | float = 0) -> Tensor:
    x, y, w, h, angle = boxes.unbind(-1)
    dx, dy, cos, sin = points[..., 0] - x, points[..., 1] - y, angle.cos(), angle.sin()
    along, across = dx * cos + dy * sin, dy * cos - dx * sin
    return (along.abs() < w / 2 + margin) & (across.abs() < h / 2 + margin)


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    origin = a * a.new_tensor([1, 1, 0, 0, 0])
    a, b = torch.broadcast_tensors(a - origin, b - origin)
    p, q = _corners(a)[..., :, None, :], _corners(b)[..., None, :, :]
    p_edge, q_edge = p.roll(-1, -3) - p, q.roll(-1, -2) - q
    crossings = p + p_edge * (_cross(q - p, q_edge) / _cross(p_edge, q_edge))[..., None]
    points = torch.cat([part.flatten(-3, -2) for part in (p, q, crossings)], -2)
    margin = 1e-13 * (a[..., 2:4] + b[..., 2:4]).sum(-1, keepdim=True)
    valid = _holds(a[..., None, :], points, margin) & _holds(b[..., None, :], points, margin)
    valid = valid[..., None]
    middle = points.where(valid, 0).sum(-2, keepdim=True) / valid.sum(-2, keepdim=True)
    points = (points - middle).where(valid, torch.nan)
    ring = points.take_along_dim(points[..., 1:].atan2(points[..., :1]).argsort(-2), -2)
    ring = ring.where(~ring.isnan(), ring[..., :1, :]).nan_to_num(0)  # spares repeat the first
    area = _cross(ring, ring.roll(-1, -2)).sum(-1) / 2
    return area.where((a[..., 2:4] > 0).all(-1) & (b[..., 2:4] > 0).all(-1), 0)


def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    signs = bboxes1.new_tensor([1, 1, 1, 1, 1 if clockwise else -1]).double()
    a, b = (bboxes1 if aligned else bboxes1[:, None]) * signs, bboxes2 * signs
    shared, area_a, area_b = _shared_area(a, b), a[..., 2] * a[..., 3], b[..., 2] * b[..., 3]
    ratio = shared / (area_a if mode == "iof" else area_a + area_b - shared)
    return ratio.where(area_a.minimum(area_b) >= 1e-14, 0).to(bboxes1.dtype)


def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    a, b = boxes_a.double()[:, None], boxes_b.double()
    top = (a[..., 2] + a[..., 5] / 2).minimum(b[..., 2] + b[..., 5] / 2)
    bottom = (a[..., 2] - a[..., 5] / 2).maximum(b[..., 2] - b[..., 5] / 2)
    shared = _shared_area(a[..., _FOOTPRINT], b[..., _FOOTPRINT]) * (top - bottom).clamp(min=0)
    union = a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - shared
    return (shared / union.clamp(min=1e-6)).to(boxes_a.dtype)


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor, aligned: bool = False) -> Tensor:
    a, b = boxes_a.double()[:, _FOOTPRINT], boxes_b.double()[:, _FOOTPRINT]
    return _shared_area(a if aligned else a[:, None], b).to(boxes_a.dtype)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    boxes, waiting, kept = dets.double(), (-scores).argsort(stable=True), []
    while len(waiting):
        best, waiting = waiting[:1], waiting[1:]
        kept.append(int(best))
        overlaps = box_iou_rotated(boxes[best], boxes[waiting], clockwise=clockwise)[0]
        waiting = waiting[overlaps <= iou_threshold]
    keep = waiting.new_tensor(kept)
    return torch.cat([dets, scores[:, None]], 1)[keep], keep


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return nms_rotated(boxes[:, _FOOTPRINT], scores, iou_threshold)[1]


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return nms3d(boxes * boxes.new_tensor([1, 1, 1, 1, 1, 1, 0]), scores, iou_threshold)


def batched_nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float | None = None,
    labels: Tensor | None = None,
) -> Tensor:
    if scores.dim() == 3:
        rest = iou_threshold, score_threshold, labels
        return torch.stack([batched_nms_rotated(boxes, s, *rest) for s in scores.unbind(2)], 2)
    boxes = boxes[..., _FOOTPRINT] if boxes.shape[2] == 7 else boxes
    labels = torch.zeros_like(scores) if labels is None else labels
    keep = torch.zeros_like(scores, dtype=torch.bool)
    live = ~keep if score_threshold is None else scores > score_threshold
    for b in range(len(boxes)):
        for label in labels[b].unique():
            rows = (live[b] & (labels[b] == label)).nonzero()[:, 0]
            keep[b, rows[nms_rotated(boxes[b, rows], scores[b, rows], iou_threshold)[1]]] = True
    return keep


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    points, boxes = points.double()[:, :, None], boxes.double()[:, None]
    z, bottom, top = points[..., 2], boxes[..., 2], boxes[..., 2] + boxes[..., 5]
    return (_holds(boxes[..., _FOOTPRINT], points) & (bottom <= z) & (z <= top)).int()


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    misses = (points_in_boxes_all(points, boxes).cumsum(2) == 0).sum(2)
    return misses.where(misses < boxes.shape[1], -1).int()
