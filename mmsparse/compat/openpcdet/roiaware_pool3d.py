"""Stands in for `roiaware_pool3d_cuda`."""

from torch import Tensor

from ...ops.boxes import points_in_boxes_all, points_in_boxes_part
from ...ops.points.rois import fill_roi_pooling, fill_roi_pooling_gradient
from ..extensions import lacking
from .boxes import from_centres

__getattr__ = lacking("roiaware_pool3d_cuda")
_MEAN = 1


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(points_in_boxes_part(points, from_centres(boxes)))


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(points_in_boxes_all(points[None], from_centres(boxes, margin=0.01)[None])[0].T)


def forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    lists: Tensor,
    pooled: Tensor,
    mode: int,
) -> None:
    fill_roi_pooling(from_centres(rois), points, features, argmax, lists, pooled, mode == _MEAN)


def backward(lists: Tensor, argmax: Tensor, grad: Tensor, out: Tensor, mode: int) -> None:
    fill_roi_pooling_gradient(lists, argmax, grad, out, mode == _MEAN)
