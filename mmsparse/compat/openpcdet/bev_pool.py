"""Stands in for BEVFusion's `bev_pool_ext`, which OpenPCDet has a copy of.

Its callers sort the rows, and pass the runs that share a cell. The cells alone say as much.
"""

from typing import Any

from torch import Tensor

from ...ops.sparse.segment import Segments, segment_broadcast, segment_reduce
from ..extensions import lacking

__getattr__ = lacking("bev_pool_ext")


def _segments(cells: Tensor, batch: int, depth: int, height: int, width: int) -> Segments:
    h, w, d, b = cells.long().unbind(1)
    return Segments(((b * depth + d) * height + h) * width + w, batch * depth * height * width)


def bev_pool_forward(
    x: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *sizes: Any
) -> Tensor:
    """(B, D, H, W, C): the sums of the rows of `x` (N, C), by their `cells` (h, w, d, b)."""
    shape = [int(size) for size in sizes]
    return segment_reduce(x, _segments(cells, *shape)).view(*shape, x.shape[1])


def bev_pool_backward(
    grad: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *sizes: Any
) -> Tensor:
    return segment_broadcast(grad.flatten(0, 3), _segments(cells, *grad.shape[:4]))
