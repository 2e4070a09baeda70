"""Stands in for `iou3d_nms_cuda`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...ops.boxes import box_iou_rotated, boxes_overlap_bev, footprints, nms3d, nms3d_normal
from ..extensions import lacking

__getattr__ = lacking("iou3d_nms_cuda")


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    out.copy_(boxes_overlap_bev(boxes_a, boxes_b))


def boxes_aligned_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    out.copy_(boxes_overlap_bev(boxes_a, boxes_b, aligned=True).view_as(out))


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    out.copy_(box_iou_rotated(footprints(boxes_a), footprints(boxes_b)))


def boxes_aligned_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    out.copy_(box_iou_rotated(footprints(boxes_a), footprints(boxes_b), aligned=True).view_as(out))


paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu
boxes_iou_bev_cpu = boxes_iou_bev_gpu


def _suppress(nms: Callable[..., Tensor], boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The boxes come best first, and equal scores keep that order."""
    kept = nms(boxes, torch.zeros(len(boxes), device=boxes.device), threshold)
    keep[: len(kept)] = kept
    return len(kept)


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    return _suppress(nms3d, boxes, keep, threshold)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    return _suppress(nms3d_normal, boxes, keep, threshold)
