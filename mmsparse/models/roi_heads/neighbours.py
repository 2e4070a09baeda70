"""The points and voxels near given places, found in fixed shapes and without a sync."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse import ops
from mmsparse.models.parts import Scale
from mmsparse.sparse import CoordSet


class Neighbours(NamedTuple):
    """K slots for each of M centres. Spare slots repeat the first.

    Attributes:
        rows: (M, K) int32 rows of the features, or -1 throughout for a centre with no neighbour.
        offsets: (M, K, 3), from the centre to each neighbour, or zeros likewise.
    """

    rows: Tensor
    offsets: Tensor


class Places(NamedTuple):
    """Where the rows of some features lie, sample by sample and in the order of a search.

    Rows that take no part come last. `of` adds one, so that an empty sample has a row to point to.

    Attributes:
        place_xyz: (N, 3), infinite in those rows.
        place_rows: (N,) int32, each place's row of the features, or -1.
        sizes: (B,) int64, the places of each sample.
    """

    place_xyz: Tensor
    place_rows: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, xyz: Tensor, samples: Tensor, keys: Tensor, batch_size: int) -> "Places":
        """Sorts `xyz` (N, 3) by `keys` (N,), which must rise with `samples` (N,), -1 if spare."""
        used = samples >= 0
        rows = keys.where(used, torch.iinfo(keys.dtype).max).sort(stable=True).indices
        used = used.index_select(0, rows)
        xyz = xyz.index_select(0, rows).where(used[:, None], math.inf)
        sizes = (samples == torch.arange(batch_size, device=xyz.device)[:, None]).sum(1)
        rows = F.pad(rows.int().where(used, -1), (0, 1), value=-1)
        return cls(F.pad(xyz, (0, 0, 0, 1), value=math.inf), rows, sizes)

    def stacked_sizes(self) -> Tensor:
        """(B,): `sizes`, with the spare rows counted to the last sample, as the ops want them."""
        spare = self.place_xyz.shape[0] - self.sizes.sum(0, keepdim=True)
        return torch.cat([self.sizes[:-1], self.sizes[-1:] + spare])

    def near(self, centres: Tensor, radius: float, slots: int) -> Neighbours:
        """The first `slots` places within `radius` of `centres` (B, Q, 3), as B * Q rows."""
        flat, queries = centres.flatten(0, 1), torch.full_like(self.sizes, centres.shape[1])
        local = ops.ball_query(
            0.0, radius, slots, self.place_xyz, flat, self.stacked_sizes(), queries
        ).unflatten(0, centres.shape[:2])
        starts = self.sizes.cumsum(0) - self.sizes
        places = (local + starts[:, None, None]).flatten(0, 1)
        found = local.flatten(0, 1)[:, :1] >= 0
        offsets = (self.place_xyz[places] - flat[:, None]).where(found[..., None], 0)
        return Neighbours(self.place_rows[places].where(found, -1), offsets)


PLACES_PADDING = MappingProxyType({"place_xyz": math.inf, "place_rows": -1})


class VoxelPlaces(nn.Module):
    """Finds the `Places` of one of an encoder's scales: its voxels' centres.

    A search takes the first voxels that it meets, so weights fit one order. This is spconv's: by
    z, y and x, except at full resolution, where voxels keep the order of their first points.
    """

    ignores_spare_rows = True
    low: Tensor
    step: Tensor

    def __init__(
        self, scale: Scale, point_range: Sequence[float], voxel_size: Sequence[float]
    ) -> None:
        super().__init__()
        strides = torch.tensor([scale.stride, scale.stride, scale.z_stride])
        self.sorts = scale.stride * scale.z_stride > 1
        self.register_buffer("low", torch.tensor(point_range[:3]).float(), persistent=False)
        self.register_buffer("step", torch.tensor(voxel_size) * strides, persistent=False)

    def forward(self, sites: CoordSet) -> Places:
        if sites.coords.shape[1] != 4 or sites.spatial_shape is None:
            raise ValueError(f"a second stage pools from scales with z, y and x, not from {sites}")
        samples, *axes = sites.coords.unbind(1)
        keys = samples.long() if self.sorts else samples
        if self.sorts:
            for index, extent in zip(axes, sites.spatial_shape, strict=True):
                keys = keys * extent + index
        xyz = (torch.stack(axes[::-1], 1) + 0.5) * self.step + self.low
        return Places.of(xyz, samples.where(sites.in_use(), -1), keys, sites.batch_size)
