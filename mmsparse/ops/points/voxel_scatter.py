"""Reducing the points that share a coordinate, however many there are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ext_loader import ext
from ..runtime.arguments import integers, reals
from ..runtime.library import operator
from ..runtime.tracing import unknown_size
from .voxels import MAX_POINTS


class _Groups(NamedTuple):
    members: Tensor  # (N + 1,) int32: the points in sorted order, dropped ones first
    ranks: Tensor  # (N + 1,) int64: 1 + the group of each of `members`, or 0 if it is dropped
    starts: Tensor  # (V,) int32, into `members`
    counts: Tensor  # (V,) int32


def _group_rows(coors: Tensor) -> _Groups:
    """Groups equal rows in lexicographic order, leaving out those with a negative entry."""
    tops = coors.amax(0).tolist() if len(coors) else [0] * coors.shape[1]
    extents = [max(top, 0) + 1 for top in tops]
    volume = math.prod(extents)
    if volume < 2**63:
        keys = coors[:, 0].to(torch.int32 if volume < 2**31 else torch.int64)
        for column, extent in zip(coors.unbind(1)[1:], extents[1:], strict=True):
            keys = torch.add(column.to(keys.dtype), keys, alpha=extent)
    else:
        keys = coors.unique(dim=0, return_inverse=True)[1]
    # One dropped point is added, so that the first group is always the dropped one.
    keys = nn.functional.pad(keys.masked_fill(coors.amin(1) < 0, -1), (0, 1), value=-1)
    keys, members = keys.sort(stable=True)
    _, ranks, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    return _Groups(members.int(), ranks, counts[:-1].cumsum(0).int(), counts[1:].int())


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, values: Tensor, groups: _Groups, reduction: str) -> Tensor:
        members, ranks, starts, counts = groups
        out = values.new_empty((len(starts), values.shape[1]))
        tracks_max = reduction == "max" and ctx.needs_input_grad[0]
        argmax = torch.empty_like(out, dtype=torch.int64) if tracks_max else None
        ext.reduce_groups(values, members, starts, counts, None, reduction, out, argmax)
        ctx.reduction, ctx.shape = reduction, feats.shape
        ctx.save_for_backward(*([argmax] if tracks_max else [members, ranks, counts]))
        return out.to(feats.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.reduction == "max":
            (argmax,) = ctx.saved_tensors
            return grad.new_zeros(ctx.shape).scatter_(0, argmax, grad), None, None, None
        members, ranks, counts = ctx.saved_tensors
        if ctx.reduction == "mean":  # half precision cannot hold the count of a crowded voxel
            wide = torch.promote_types(grad.dtype, torch.float32)
            grad = (grad / counts[:, None].to(wide)).to(grad.dtype)
        rows = torch.empty_like(ranks).scatter_(0, members.long(), ranks)[:-1]
        return nn.functional.pad(grad, (0, 0, 1, 0)).index_select(0, rows), None, None, None


def _scattered_shapes(feats: Tensor, coors: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    rows = unknown_size(feats)
    return feats.new_empty(rows, feats.shape[1]), coors.new_empty(rows, coors.shape[1])


@operator(_scattered_shapes, ("feats",))
def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max"
) -> tuple[Tensor, Tensor]:
    """Merges the features of the points in each voxel, however many there are.

    Args:
        feats: (N, C) features of the points.
        coors: (N, 3) integer voxels of the points, or (N, 4) with the batch index first. A point
            with a negative coordinate is dropped.
        reduce_type: "max", "mean" or "sum". A maximum sends its gradient to the first point that
            attains it.

    Returns:
        The features (V, C) and the coordinates (V, 3) or (V, 4) of the V distinct voxels, in
        lexicographic order.
    """
    return _scattered(feats, coors, reduce_type)[:2]


def scatter_with_rows(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, ...]:
    """`dynamic_scatter`, then each point's voxel (N,) or -1, and the counts (V,), in int32."""
    features, distinct, groups = _scattered(feats, coors, reduce_type)
    rows = torch.empty_like(groups.ranks).scatter_(0, groups.members.long(), groups.ranks)
    return features, distinct, rows[:-1].int() - 1, groups.counts


def _scattered(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, Tensor, _Groups]:
    if reduce_type not in ("max", "mean", "sum"):
        raise ValueError(f"reduce_type must be 'max', 'mean' or 'sum', got {reduce_type!r}")
    values = reals("feats", feats, ("N", "C"))
    coors = integers("coors", coors, (len(values), 3), (len(values), 4))
    if coors.device != feats.device:
        raise ValueError(f"coors is on {coors.device}, but feats is on {feats.device}")
    if len(coors) > MAX_POINTS:
        raise ValueError(f"{len(coors)} points are more than the limit of {MAX_POINTS}")
    groups = _group_rows(coors)
    distinct = coors.index_select(0, groups.members.index_select(0, groups.starts))
    return _Scatter.apply(feats, values, groups, reduce_type), distinct, groups


class DynamicScatter(nn.Module):
    """`dynamic_scatter` as a module, with mmcv's arguments.

    Args:
        voxel_size: A voxel's sides along x, y and z. As in mmcv, it is only stored.
        point_cloud_range: The grid's corners, (x0, y0, z0, x1, y1, z1). It too is only stored.
        average_points: True takes the mean of a voxel's points, and False their maximum.
    """

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """Merges the points in each voxel.

        Args:
            points: (N, C) features of the points.
            coors: (N, 3) integer voxels of the points, or (N, 4) with the batch index first.

        Returns:
            The features (V, C) and the coordinates (V, 3) or (V, 4) of the V distinct voxels.
        """
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    def extra_repr(self) -> str:
        return f"average_points={self.average_points}"
