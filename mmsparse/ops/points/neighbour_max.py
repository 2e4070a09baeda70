"""Pooling over neighbours with a term for their positions, as in Voxel R-CNN."""

from typing import Any

import torch
from torch import Tensor

from ..ext_loader import ext
from ..runtime.arguments import floats, int32s, reals
from ..runtime.autograd import first_order
from ..runtime.library import operator
from ..runtime.precision import accumulator, as_type, in_one_type
from ..sparse.segment import Segments, segment_reduce


class _NeighbourMax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, rows: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        out = features.new_empty(len(rows), features.shape[1])
        winners = torch.empty_like(out, dtype=torch.int32) if any(ctx.needs_input_grad) else None
        ext.neighbour_max(features, rows, offsets, weight, bias, out, winners)
        ctx.save_for_backward(rows, offsets, out, winners)
        ctx.sources = len(features)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, offsets, out, winners = ctx.saved_tensors
        channels, slots = out.shape[1], winners.long()
        grad = grad.masked_fill(out <= 0, 0)
        # Each value goes to one cell of the features. Sorting by cell makes the sums repeatable.
        columns = torch.arange(channels, device=grad.device)
        cells = columns.add(rows.gather(1, slots), alpha=channels)
        segments = Segments(cells.view(-1), ctx.sources * channels)
        grad_features = segment_reduce(grad.reshape(-1, 1), segments).view(ctx.sources, channels)
        chosen = offsets.gather(1, slots[..., None].expand(-1, -1, 3))
        grad_weight = (chosen * grad[..., None]).sum(0)
        return grad_features, None, None, grad_weight, grad.sum(0, dtype=offsets.dtype)


@operator(
    lambda features, rows, **_: features.new_empty(rows.shape[0], features.shape[1]),
    ("features", "weight", "bias"),
)
def neighbour_max(
    features: Tensor, rows: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Pools each centre's neighbours, without ever holding their (M, K, C) features.

    The gradient goes to the first neighbour that attains a maximum.

    Args:
        features: (N, C) features among which the neighbours are.
        rows: (M, K) rows of `features`. One that is out of range, such as -1, stands for zeros.
        offsets: (M, K, 3), from each centre to its neighbours. They get no gradient.
        weight: (C, 3), a linear layer on the offsets.
        bias: (C,), that layer's bias.

    Returns:
        (M, C) features of the type of `features`: the maxima over K of
        `relu(features[rows] + offsets @ weight.T + bias)`.
    """
    (features,), dtype = in_one_type(floats("features", features, ("N", "C")))
    channels, wide = features.shape[1], accumulator(features.dtype)
    rows = int32s("rows", rows, ("M", "K"))
    offsets = as_type(reals("offsets", offsets, (*rows.shape, 3)), wide)
    weight = as_type(floats("weight", weight, (channels, 3)), wide).contiguous()
    bias = as_type(floats("bias", bias, (channels,)), wide).contiguous()
    return as_type(_NeighbourMax.apply(features, rows, offsets, weight, bias), dtype)
