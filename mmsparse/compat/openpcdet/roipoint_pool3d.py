"""Stands in for `roipoint_pool3d_cuda`."""

from torch import Tensor

from ...ops.points.rois import roipoint_pool3d
from ..extensions import lacking
from .boxes import from_centres

__getattr__ = lacking("roipoint_pool3d_cuda")


def forward(points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor) -> None:
    pooled, flags = roipoint_pool3d(points, features, from_centres(boxes), out.shape[2])
    out.copy_(pooled)
    empty.copy_(flags)
