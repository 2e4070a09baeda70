"""A batch norm over all pairs of a centre and a neighbour, whose features are never all held.

Its statistics come from sums, and it acts as a scale and a shift on the layer beside it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from mmsparse import ops
from mmsparse.models.roi_heads.neighbours import Neighbours


class Sums(NamedTuple):
    """Of so many `rows`, the sums (C,) of the `values` and of their `squares`."""

    rows: int
    values: Tensor
    squares: Tensor


def pair_sums(neighbours: Neighbours, weight: Tensor, features: Tensor | None = None) -> Sums:
    """The sums of `offsets @ weight.T + features[rows]`, from the moments of the offsets."""
    offsets, weight = neighbours.offsets.flatten(0, 1), weight.double()
    products = (offsets[:, :, None] * offsets[:, None, :]).sum(0).double()
    values = weight @ offsets.sum(0).double()
    squares = (weight @ products * weight).sum(1)
    if features is not None:
        sources = ops.Segments(neighbours.rows.flatten(), len(features))
        by_source = ops.segment_reduce(F.pad(offsets, (0, 1), value=1), sources).double()
        uses, features = by_source[:, 3], features.double()
        values = values + uses @ features
        mixed = (features.T @ by_source[:, :3] * weight).sum(1)
        squares = squares + uses @ features.square() + 2 * mixed
    return Sums(len(offsets), values, squares)


def scale_and_shift(norm: nn.BatchNorm1d, sums: Sums | None) -> tuple[Tensor, Tensor]:
    """What `norm` does to rows with these `sums`, which update it. None takes its running ones."""
    state: Any = ops.Norm.of(norm)
    mean, variance = state.running_mean, state.running_var
    if sums is not None:
        totals = torch.stack([torch.full_like(sums.values, sums.rows), sums.values, sums.squares])
        if state.group is not None:
            totals = _SumOverProcesses.apply(totals, state.group)
        mean, mean_square = totals[1:] / totals[0]
        variance = (mean_square - mean.square()).clamp_min(0)
        mean, variance = mean.to(state.weight.dtype), variance.to(state.weight.dtype)
        with torch.no_grad():
            unbiased = variance * totals[0] / (totals[0] - 1).clamp_min(1)
            state.running_mean.lerp_(mean, state.momentum)
            state.running_var.lerp_(unbiased.to(variance.dtype), state.momentum)
            state.num_batches_tracked.add_(1)
    scale = state.weight * (variance + state.eps).rsqrt()
    return scale, state.bias - mean * scale


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(grad, ctx.group), None
