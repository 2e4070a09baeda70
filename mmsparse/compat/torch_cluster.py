"""What Pointcept asks of torch_cluster."""

import torch
from torch import Tensor

from .. import ops
from .extensions import lacking

__version__ = "1.6.3"
__getattr__ = lacking("torch_cluster")


def knn(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """(2, pairs): rows of `y` (M, 3), and of their nearest in `x` (N, 3) within a sorted batch."""
    batch_x = x.new_zeros(len(x), dtype=torch.int64) if batch_x is None else batch_x
    batch_y = y.new_zeros(len(y), dtype=torch.int64) if batch_y is None else batch_y
    clouds = len(torch.cat([batch_x, batch_y]).bincount())
    ends_x, ends_y = (one.bincount(minlength=clouds).cumsum(0) for one in (batch_x, batch_y))
    rows, distances = ops.packed_knn(k, x, ends_x, y, ends_y)
    found = distances.isfinite()
    return torch.stack([found.nonzero()[:, 0], rows[found].long()])


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """(N,) int64: the number of each point's cell, with the first axis fastest."""
    pos = pos.reshape(len(pos), -1)
    start = pos.amin(0) if start is None else start
    end = pos.amax(0) if end is None else end
    extents = ((end - start) / size).long() + 1
    return (((pos - start) / size).long() * (extents.cumprod(0) // extents)).sum(1)
