"""Turning points into voxels. Sizes and ranges are (x, y, z); coordinates come out as (z, y, x)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ext_loader import ext
from ..runtime.arguments import integers, reals, whole_number
from ..runtime.library import operator
from ..runtime.tracing import unknown_size
from .voxel_grid import voxel_grid

MAX_POINTS = 2**29 - 1
_MAX_PADDED_POINTS = 2**20


class Voxels(NamedTuple):
    """The result of `voxelize`: V voxels, by sample and then in the order of their first points.

    Attributes:
        features: (V, max_points, C) points of each voxel, padded with zeros, or their means (V, C).
        coords: (V, 4) int32: batch index, z, y, x.
        num_points: (V,) int32: how many points each voxel kept.
    """

    features: Tensor
    coords: Tensor
    num_points: Tensor


def _capped(name: str, value: int, least: int = 1) -> int:
    """No cloud has more than MAX_POINTS, so a larger cap means the same."""
    return min(whole_number(name, value, least), MAX_POINTS)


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
    points: Tensor,
    batch_index: Tensor | None,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    batch_size: int,
    reduce: str | None = None,
) -> Voxels:
    """Sorts the points of a batch of clouds into voxels.

    Points outside the grid, or whose position is not finite, are dropped. This waits for the device
    once, and has no gradient.

    Args:
        points: (N, C) points of all samples, starting with x, y, z.
        batch_index: (N,) integers that never fall: each point's sample. None puts all in sample 0.
        voxel_size: A voxel's sides along x, y and z.
        point_range: The grid's corners, (x0, y0, z0, x1, y1, z1).
        max_points: Each voxel keeps its first so many points.
        max_voxels: Each sample keeps its first so many voxels.
        batch_size: The number of samples.
        reduce: "mean" gives the mean of each voxel's points. None gives the points themselves.

    Returns:
        The `features` (V, max_points, C) or (V, C), `coords` (V, 4) and `num_points` (V,) of the V
        voxels that hold a point.
    """
    settings = voxel_size, point_range, max_points, max_voxels, batch_size, reduce
    return group_voxels(points, batch_index, *settings)[0]


def group_voxels(
    points: Tensor,
    batch_index: Tensor | None,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    batch_size: int,
    reduce: str | None,
    reserve: Callable[[Tensor], int] | None = None,
) -> tuple[Voxels, Tensor]:
    """`voxelize`, and the (1,) int32 number of voxels.

    With `reserve`, which makes a number of rows of that, it does not wait for the device. Spare
    rows then have zeros in `coords` and `num_points`.
    """
    if reduce not in (None, "mean"):
        raise ValueError(f"reduce must be None or 'mean', got {reduce!r}")
    grid, values = voxel_grid(voxel_size, point_range), reals("points", points, ("N", "C"))
    count, channels = values.shape
    if batch_index is not None:
        batch_index = integers("batch_index", batch_index, (count,))
    batch_size = _capped("batch_size", batch_size, least=0)
    max_points, max_voxels = _capped("max_points", max_points), _capped("max_voxels", max_voxels)
    if not reduce and max_points > _MAX_PADDED_POINTS:
        raise ValueError(f"voxels can be padded to a max_points of at most {_MAX_PADDED_POINTS}")

    room = min(count, batch_size * max_voxels)
    new = values.new_empty if reserve is None else values.new_zeros
    coords, counts = new((room, 4), dtype=torch.int32), new(room, dtype=torch.int32)
    starts, members, total = coords.new_empty(room + count + 1).split_with_sizes((room, count, 1))
    caps = batch_size, max_points, max_voxels
    ext.group_points(values, batch_index, *grid, *caps, coords, starts, counts, members, total)
    if reduce:  # queued ahead of the wait; padded voxels are too large to allocate on a guess
        features = values.new_empty((room, channels))
        ext.reduce_groups(values, members, starts, counts, total, reduce, features, None)
    rows = int(total) if reserve is None else min(reserve(total), room)
    if rows < 0:
        raise _batch_index_error(batch_index, batch_size)
    counts = counts[:rows]
    if reduce:
        features = features[:rows]
    else:
        features = values.new_empty((rows, max_points, channels))
        ext.reduce_groups(values, members, starts[:rows], counts, None, "pad", features, None)
    return Voxels(features.to(points.dtype), coords[:rows], counts), total


@operator(lambda points, **_: points.new_empty(points.shape[0], 3, dtype=torch.int32))
def voxel_cells(points: Tensor, voxel_size: Sequence[float], bounds: Sequence[float]) -> Tensor:
    points = reals("points", points, ("N", "C"))
    cells = points.new_empty((len(points), 3), dtype=torch.int32)
    ext.voxel_cells(points, *voxel_grid(voxel_size, bounds), cells)
    return cells


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Sorts the points of one cloud into voxels, with mmcv's arguments.

    Args:
        points: (N, C) points, starting with x, y, z.
        voxel_size: A voxel's sides along x, y and z.
        coors_range: The grid's corners, (x0, y0, z0, x1, y1, z1).
        max_points: Each voxel keeps its first so many points.
        max_voxels: The cloud keeps its first so many voxels.
        deterministic: Has no effect, since results always repeat.

    Returns:
        The voxels' points (V, max_points, C), padded with zeros, their int32 coordinates (V, 3) as
        z, y, x, and their counts of points (V,). If `max_points` or `max_voxels` is -1, only each
        point's voxel (N, 3), which is all -1 outside the grid.
    """
    if max_points == -1 or max_voxels == -1:
        return voxel_cells(points, voxel_size, coors_range)
    voxels = voxelize(points, None, voxel_size, coors_range, max_points, max_voxels, 1)
    return voxels.features, voxels.coords[:, 1:].contiguous(), voxels.num_points


class Voxelization(nn.Module):
    """`voxelization` as a module, with mmcv's arguments.

    Args:
        voxel_size: A voxel's sides along x, y and z.
        point_cloud_range: The grid's corners, (x0, y0, z0, x1, y1, z1).
        max_num_points: Each voxel keeps its first so many points.
        max_voxels: A cloud keeps its first so many voxels. A pair gives the numbers for training
            and for evaluation.
        deterministic: Has no effect, since results always repeat.

    Attributes:
        grid_size: (3,) cells along x, y and z.
    """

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
        extents = voxel_grid(voxel_size, point_cloud_range).extents
        self.grid_size = torch.tensor(extents)  # x, y, z
        self.pcd_shape = [1, extents[1], extents[0]]

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """Sorts the points of one cloud into voxels.

        Args:
            input: (N, C) points, starting with x, y, z.

        Returns:
            The voxels' points (V, max_num_points, C), coordinates (V, 3) as z, y, x, and counts
            (V,). If `max_num_points` or `max_voxels` is -1, only each point's voxel (N, 3).
        """
        caps = self.max_num_points, self.max_voxels[0 if self.training else 1]
        return voxelization(input, self.voxel_size, self.point_cloud_range, *caps)

    def extra_repr(self) -> str:
        names = "voxel_size", "point_cloud_range", "max_num_points", "max_voxels"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
