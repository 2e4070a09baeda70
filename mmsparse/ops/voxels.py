"""Turning points into voxels. Sizes and ranges are (x, y, z); coordinates come out as (z, y, x)."""

import functools
import math
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .arguments import integers, reals
from .ext_loader import ext
from .library import operator
from .tracing import unknown_size

_MAX_EXTENT = 2**24
_MAX_COUNT = 2**29 - 1
_MAX_PADDED_POINTS = 2**20


class Voxels(NamedTuple):
    """Voxels by sample, and within a sample in the order of their first points."""

    features: Tensor  # (V, max_points, C), padded with zeros, or their means (V, C)
    coords: Tensor  # (V, 4) int32: batch, z, y, x
    num_points: Tensor  # (V,) int32: how many points each voxel kept


class _Grid(NamedTuple):
    low: list[float]
    size: list[float]
    extents: list[int]


def _numbers(name: str, values: Sequence[float], length: int) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != length or isinstance(values, str):
        raise ValueError(f"{name} must be {length} numbers, got {values!r}")
    return numbers


@functools.lru_cache(64)
def _round_grid(voxel_size: tuple[float, ...], bounds: tuple[float, ...]) -> _Grid:
    with np.errstate(all="ignore"):
        low, high, size = np.array([bounds[:3], bounds[3:], voxel_size], dtype=np.float32)
        extents = np.rint((high - low) / size)
    for axis, step, cells in zip("xyz", size, extents, strict=True):
        if not (step > 0 and 1 <= cells <= _MAX_EXTENT):
            raise ValueError(
                f"voxel_size {voxel_size} over the range {bounds} gives {cells:g} cells along "
                f"{axis}; sizes must be positive, and each axis needs 1 to {_MAX_EXTENT} cells"
            )
    return _Grid(low.tolist(), size.tolist(), extents.astype(int).tolist())


def _grid(voxel_size: Sequence[float], bounds: Sequence[float]) -> _Grid:
    return _round_grid(_numbers("voxel_size", voxel_size, 3), _numbers("the range", bounds, 6))


def _count(name: str, value: int, least: int = 1) -> int:
    try:
        value = index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return min(value, _MAX_COUNT)  # no cloud has more points, so a larger cap means the same


def _batch_index_error(batch_index: Tensor | None, batch_size: int) -> ValueError:
    samples = [0] if batch_index is None else batch_index.tolist()
    for point, sample in enumerate(samples):
        if not 0 <= sample < batch_size:
            return ValueError(f"batch_index[{point}] is {sample}, but batch_size is {batch_size}")
        if point and sample < samples[point - 1]:
            break
    return ValueError(f"batch_index must not fall, but does at point {point}: sort by sample first")


def _voxel_shapes(points: Tensor, max_points: int, reduce: str | None, **_: Any) -> Any:
    rows, slots = unknown_size(points), () if reduce else (max_points,)
    coords = points.new_empty(rows, 4, dtype=torch.int32)
    return points.new_empty(rows, *slots, points.shape[1]), coords, coords.new_empty(rows)


@operator(_voxel_shapes)
def voxelize(
    points: Tensor,  # (N, C), starting with x, y, z
    batch_index: Tensor | None,  # (N,), never falling; None puts every point in sample 0
    voxel_size: Sequence[float],
    point_range: Sequence[float],  # x0, y0, z0, x1, y1, z1
    max_points: int,
    max_voxels: int,
    batch_size: int,
    reduce: str | None = None,
) -> Voxels:
    """Voxelises a batch of clouds at once, with one wait for the device and no gradient.

    Each sample keeps its first `max_voxels` voxels, and each voxel its first `max_points` points.
    `reduce='mean'` gives the mean of those points in place of the points themselves.
    """
    if reduce not in (None, "mean"):
        raise ValueError(f"reduce must be None or 'mean', got {reduce!r}")
    grid, values = _grid(voxel_size, point_range), reals("points", points, ("N", "C"))
    count, channels = values.shape
    if batch_index is not None:
        batch_index = integers("batch_index", batch_index, (count,))
    batch_size = _count("batch_size", batch_size, least=0)
    max_points, max_voxels = _count("max_points", max_points), _count("max_voxels", max_voxels)
    if not reduce and max_points > _MAX_PADDED_POINTS:
        raise ValueError(f"voxels can be padded to a max_points of at most {_MAX_PADDED_POINTS}")

    room = min(count, batch_size * max_voxels)
    coords = values.new_empty((room, 4), dtype=torch.int32)
    counts = coords.new_empty(room)
    starts, members, total = coords.new_empty(room + count + 1).split_with_sizes((room, count, 1))
    caps = batch_size, max_points, max_voxels
    ext.group_points(values, batch_index, *grid, *caps, coords, starts, counts, members, total)
    if reduce:  # queued ahead of the wait; padded voxels are too large to allocate on a guess
        features = values.new_empty((room, channels))
        ext.reduce_groups(values, members, starts, counts, total, reduce, features, None)
    rows = int(total)
    if rows < 0:
        raise _batch_index_error(batch_index, batch_size)
    counts = counts[:rows]
    if reduce:
        features = features[:rows]
    else:
        features = values.new_empty((rows, max_points, channels))
        ext.reduce_groups(values, members, starts[:rows], counts, None, "pad", features, None)
    return Voxels(features.to(points.dtype), coords[:rows], counts)


@operator(lambda points, **_: points.new_empty(points.shape[0], 3, dtype=torch.int32))
def voxel_cells(points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float]) -> Tensor:
    points = reals("points", points, ("N", "C"))
    cells = points.new_empty((len(points), 3), dtype=torch.int32)
    ext.voxel_cells(points, *_grid(voxel_size, bounds), cells)
    return cells


def voxelization(
    points: Tensor,  # (N, C), starting with x, y, z
    voxel_size: Sequence[float],
    coors_range: Sequence[float],  # x0, y0, z0, x1, y1, z1
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Voxelises one cloud: points (V, max_points, C), coordinates (V, 3) and counts (V,).

    If either cap is -1, it returns only each point's cell (N, 3), which is all -1 outside the grid.
    Results are deterministic whatever `deterministic` says.
    """
    if max_points == -1 or max_voxels == -1:
        return voxel_cells(points, voxel_size, coors_range)
    voxels = voxelize(points, None, voxel_size, coors_range, max_points, max_voxels, 1)
    return voxels.features, voxels.coords[:, 1:].contiguous(), voxels.num_points


class Voxelization(nn.Module):
    """`voxelization` as a module. `max_voxels` may be a (training, evaluation) pair."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.max_num_points, self.deterministic = max_num_points, deterministic
        self.max_voxels = (
            tuple(max_voxels) if isinstance(max_voxels, Sequence) else (max_voxels,) * 2
        )
        if len(self.max_voxels) != 2:
            raise ValueError(f"max_voxels must be an integer or a pair, got {max_voxels!r}")
        extents = _grid(voxel_size, point_cloud_range).extents
        self.grid_size = torch.tensor(extents)  # x, y, z
        self.pcd_shape = [1, extents[1], extents[0]]

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        caps = self.max_num_points, self.max_voxels[0 if self.training else 1]
        return voxelization(input, self.voxel_size, self.point_cloud_range, *caps)

    def extra_repr(self) -> str:
        names = "voxel_size", "point_cloud_range", "max_num_points", "max_voxels"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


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
    feats: Tensor,  # (N, C)
    coors: Tensor,  # (N, 3), or (N, 4) with the batch index first
    reduce_type: str = "max",
) -> tuple[Tensor, Tensor]:
    """The 'max', 'mean' or 'sum' (V, C) of the points at each distinct coordinate, and those.

    Rows come in lexicographic order, and points with a negative coordinate are dropped. A maximum
    sends its gradient to the first point that attains it.
    """
    if reduce_type not in ("max", "mean", "sum"):
        raise ValueError(f"reduce_type must be 'max', 'mean' or 'sum', got {reduce_type!r}")
    values = reals("feats", feats, ("N", "C"))
    coors = integers("coors", coors, (len(values), 3), (len(values), 4))
    if coors.device != feats.device:
        raise ValueError(f"coors is on {coors.device}, but feats is on {feats.device}")
    if len(coors) > _MAX_COUNT:
        raise ValueError(f"{len(coors)} points are more than the limit of {_MAX_COUNT}")
    groups = _group_rows(coors)
    distinct = coors.index_select(0, groups.members.index_select(0, groups.starts))
    return _Scatter.apply(feats, values, groups, reduce_type), distinct


class DynamicScatter(nn.Module):
    """`dynamic_scatter` by mean or max. As in mmcv, the size and the range are only stored."""

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    def extra_repr(self) -> str:
        return f"average_points={self.average_points}"
