"""Ops on rotated boxes. None has a gradient.

A 2-D box is (x, y, w, h, angle), with `w` along (cos angle, sin angle). A 3-D box is
(x, y, z, dx, dy, dz, angle). A box with a side of 0 or less, or with a value that is not finite,
overlaps nothing and holds no point.
"""

from typing import Any

import torch
from torch import Tensor

from .ext_loader import ext
from .runtime.arguments import integers, reals
from .runtime.library import operator
from .runtime.tracing import unknown_size


def _overlaps(first: Tensor, second: Tensor, aligned: bool = False) -> Tensor:
    shape = first.shape[:1] if aligned else (first.shape[0], second.shape[0])
    return first.new_empty(shape, dtype=torch.promote_types(first.dtype, second.dtype))


@operator(lambda bboxes1, bboxes2, aligned, **_: _overlaps(bboxes1, bboxes2, aligned))
def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """Computes the overlaps of rotated 2-D boxes.

    A box with a side of 0 or less, or with a value that is not finite, overlaps nothing.

    Args:
        bboxes1: (N, 5) boxes as x, y, w, h, angle. x and y are the centre, the angle is in radians,
            and `w` lies along (cos angle, sin angle).
        bboxes2: (M, 5) boxes.
        mode: "iou" divides the shared area by the union, and "iof" by the first box's area.
        aligned: Whether to compare row with row only, which needs M to equal N.
        clockwise: False negates the angles. The name is mmcv's, whose y axis points down.

    Returns:
        (N, M) overlaps from 0 to 1, or (N,) if `aligned`.
    """
    if mode not in ("iou", "iof"):
        raise ValueError(f"mode must be 'iou' or 'iof', got {mode!r}")
    first = reals("bboxes1", bboxes1, ("N", 5))
    second = reals("bboxes2", bboxes2, (len(first) if aligned else "M", 5))
    out = _overlaps(first, second, aligned)
    ext.box_overlaps(first, second, mode == "iof", clockwise, out)
    return out.to(torch.promote_types(bboxes1.dtype, bboxes2.dtype))


@operator(lambda boxes_a, boxes_b: _overlaps(boxes_a, boxes_b))
def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Computes the intersection over union of the volumes of upright 3-D boxes.

    Args:
        boxes_a: (N, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Here z is the **centre**.
        boxes_b: (M, 7) boxes.

    Returns:
        (N, M) overlaps from 0 to 1.
    """
    first, second = reals("boxes_a", boxes_a, ("N", 7)), reals("boxes_b", boxes_b, ("M", 7))
    out = _overlaps(first, second)
    ext.box_overlaps(first, second, False, True, out)
    return out.to(torch.promote_types(boxes_a.dtype, boxes_b.dtype))


def footprints(boxes: Tensor) -> Tensor:
    """The (N, 5) 2-D boxes that (N, 7) 3-D ones cover, as float32 or float64."""
    boxes = reals("boxes", boxes, ("N", 7))
    return torch.cat([boxes[:, :2], boxes[:, 3:5], boxes[:, 6:]], 1)


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor, aligned: bool = False) -> Tensor:
    """Computes the area that the footprints of 3-D boxes share.

    Args:
        boxes_a: (N, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Heights play no part.
        boxes_b: (M, 7) boxes.
        aligned: Whether to compare row with row only, which needs M to equal N.

    Returns:
        (N, M) areas, or (N,) if `aligned`.
    """
    first = footprints(boxes_a)
    shares = box_iou_rotated(first, footprints(boxes_b), "iof", aligned)
    areas = (first[:, 2] * first[:, 3]).nan_to_num(0, 0, 0).clamp(min=0)
    shared = shares * (areas if aligned else areas[:, None])
    return shared.to(torch.promote_types(boxes_a.dtype, boxes_b.dtype))


def _kept_indices(boxes: Tensor, scores: Tensor, iou_threshold: float, clockwise: bool) -> Tensor:
    count = len(boxes)
    scores = reals("scores", scores, (count,)).view(1, count, 1)
    kept = boxes.new_empty((1, count + 1), dtype=torch.int64)
    ext.suppress_boxes(boxes[None], scores, None, iou_threshold, None, clockwise, None, kept)
    return kept[0, : int(kept[0, count])]


def _some_indices(boxes: Tensor, **_: Any) -> Tensor:
    return boxes.new_empty(unknown_size(boxes), dtype=torch.int64)


def _kept_shapes(dets: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    keep = _some_indices(dets)
    return dets.new_empty(keep.shape[0], 6), keep


@operator(_kept_shapes)
def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    """Suppresses rotated 2-D boxes that overlap a better one. This waits for the device once.

    Args:
        dets: (N, 5) boxes, as for `box_iou_rotated`.
        scores: (N,) scores. Boxes are visited from the highest down.
        iou_threshold: A box is dropped if its IoU with a kept one is above this.
        labels: Has no effect, as in mmcv. `batched_nms_rotated` heeds labels.
        clockwise: False negates the angles.

    Returns:
        The kept boxes with their scores as a last column (K, 6), and their int64 indices (K,), best
        first.
    """
    keep = _kept_indices(reals("dets", dets, ("N", 5)), scores, iou_threshold, clockwise)
    kept = dets.new_empty((len(keep), 6))  # filled in parts, as autocast would change a cat
    kept[:, :5], kept[:, 5] = dets.detach()[keep], scores.detach()[keep]
    return kept, keep


@operator(_some_indices)
def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Suppresses 3-D boxes whose footprint overlaps a better one's. This waits for the device once.

    Args:
        boxes: (N, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Heights play no part.
        scores: (N,) scores. Boxes are visited from the highest down.
        iou_threshold: A box is dropped if its footprint's IoU with a kept one is above this.

    Returns:
        (K,) int64 indices of the kept boxes, best first.
    """
    return _kept_indices(reals("boxes", boxes, ("N", 7)), scores, iou_threshold, True)


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Does `nms3d` as if every yaw were 0.

    Args:
        boxes: (N, 7) boxes as x, y, z, dx, dy, dz, yaw. Heights and yaws play no part.
        scores: (N,) scores. Boxes are visited from the highest down.
        iou_threshold: A box is dropped if its footprint's IoU with a kept one is above this.

    Returns:
        (K,) int64 indices of the kept boxes, best first.
    """
    unturned = torch.nn.functional.pad(reals("boxes", boxes, ("N", 7))[:, :6], (0, 1))
    return nms3d(unturned, scores, iou_threshold)


@operator(lambda scores, **_: scores.new_empty(scores.shape, dtype=torch.bool))
def batched_nms_rotated(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float | None = None,
    labels: Tensor | None = None,
) -> Tensor:
    """Suppresses overlapping boxes in each sample and class of a batch.

    It does not wait for the device, so a CUDA graph can capture it.

    Args:
        boxes: (B, M, 5) boxes as for `box_iou_rotated`, or (B, M, 7) as for `nms3d`.
        scores: (B, M) scores, or (B, M, K) to suppress each of K classes by itself.
        iou_threshold: A box is dropped if its IoU with a better, kept one is above this.
        score_threshold: Only scores above this take part. By default all do.
        labels: (B, M) integers. Boxes with different labels never suppress each other.

    Returns:
        A bool mask shaped like `scores`, true for what is kept.
    """
    boxes = reals("boxes", boxes, ("B", "M", 5), ("B", "M", 7))
    shape = boxes.shape[:2]
    scores = reals("scores", scores, (*shape,), (*shape, "K"))
    if labels is not None:
        labels = integers("labels", labels, (*shape,)).long()
    by_class = scores if scores.dim() == 3 else scores[..., None]
    keep = boxes.new_empty(by_class.shape, dtype=torch.uint8)
    ext.suppress_boxes(boxes, by_class, labels, iou_threshold, score_threshold, True, keep, None)
    return keep.view(torch.bool).view(scores.shape)


def _point_results(points: Tensor, boxes: Tensor, every_box: bool) -> Tensor:
    shape = (*points.shape[:2], boxes.shape[1]) if every_box else points.shape[:2]
    return points.new_empty(shape, dtype=torch.int32)


@operator(_point_results, name="points_in_boxes")
def _points_in_boxes(points: Tensor, boxes: Tensor, every_box: bool) -> Tensor:
    points = reals("points", points, ("B", "M", 3))
    boxes = reals("boxes", boxes, (len(points), "T", 7))
    out = _point_results(points, boxes, every_box)
    ext.points_in_boxes(points, boxes, out)
    return out


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """Finds the first box that holds each point.

    The bottom and top faces are inside a box, and its sides are not.

    Args:
        points: (B, M, 3) points.
        boxes: (B, T, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Here z is the **bottom**.

    Returns:
        (B, M) int32 indices of boxes, with -1 for a point in none.
    """
    return _points_in_boxes(points, boxes, every_box=False)


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """Finds every box that holds each point.

    The bottom and top faces are inside a box, and its sides are not.

    Args:
        points: (B, M, 3) points.
        boxes: (B, T, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Here z is the **bottom**.

    Returns:
        (B, M, T) int32 flags, 1 where a box holds a point.
    """
    return _points_in_boxes(points, boxes, every_box=True)


def points_in_boxes_cpu(points: Tensor, boxes: Tensor) -> Tensor:
    """mmcv's other name for `points_in_boxes_all`. Here it runs on any device.

    Args:
        points: (B, M, 3) points.
        boxes: (B, T, 7) boxes as x, y, z, dx, dy, dz, yaw in radians. Here z is the **bottom**.

    Returns:
        (B, M, T) int32 flags, 1 where a box holds a point.
    """
    return points_in_boxes_all(points, boxes)
