"""Hungarian matching, which pairs a detector's queries with the true boxes."""

import torch
from torch import Tensor

from .ext_loader import ext
from .runtime.arguments import int32s, reals
from .runtime.library import operator


@operator(lambda costs, **_: costs.new_empty(costs.shape[:2], dtype=torch.int64))
def linear_assignment(costs: Tensor, counts: Tensor | None = None) -> Tensor:
    """Pairs rows with columns, each at most once, at the least total cost.

    Every row is paired, or every column if those are fewer. It does not wait for the device, so a
    CUDA graph can capture it.

    Args:
        costs: (B, N, M), a matrix for each sample. Pairs whose cost is NaN or infinite, of either
            sign, are made only where there is no other way.
        counts: (B,) integers. Only so many first columns of each sample take part. By default all.

    Returns:
        (B, N) int64, each row's column, or -1.
    """
    costs = reals("costs", costs, ("B", "N", "M"))
    if counts is not None:
        counts = int32s("counts", counts, (len(costs),))
    columns = costs.new_empty(costs.shape[:2], dtype=torch.int64)
    ext.linear_assignment(costs, counts, columns)
    return columns
