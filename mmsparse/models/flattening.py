"""Sparse tensors seen from above, and still sparse: their columns, summed on a grid 1 high."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmsparse import ops
from mmsparse.sparse import CoordSet, KernelSpec, SparseTensor

_SAME_SITE = KernelSpec.make("regular", 3, 1)


def flat_sites(levels: Sequence[CoordSet]) -> CoordSet:
    """The columns that hold a site of any of `levels`, on the y and x of the first.

    Each level has half the resolution of the one before. Each keeps its map onto the result among
    its other maps, where a CUDA graph finds it.
    """
    specs = [_dropping(sites, 2**level) for level, sites in enumerate(levels)]
    if specs[0] not in levels[0].maps:
        first: Any = levels[0]
        coords = torch.cat([_dropped(sites, 2**level) for level, sites in enumerate(levels)])
        count = None if first.count is None else first.count.new_full((1,), coords.shape[0])
        grid = (1, *first.spatial_shape[1:])
        flat = CoordSet(coords, grid, first.batch_size, check=False, count=count).reach(_SAME_SITE)
        for sites, spec in zip(levels, specs, strict=True):
            sites.maps[spec] = sites.map_onto(flat, spec), flat
    return levels[0].kernel_map(specs[0])[1]


def flatten(levels: Sequence[SparseTensor]) -> SparseTensor:
    """The sum of the features of `levels`, which are equally wide, on their `flat_sites`."""
    flat = flat_sites([x.sites for x in levels])
    first, *others = (
        ops.sparse_sum_pool(x.features, x.sites.kernel_map(_dropping(x.sites, 2**level))[0])
        for level, x in enumerate(levels)
    )
    return SparseTensor(sum(others, first), flat)


def _dropping(sites: Any, factor: int) -> KernelSpec:
    """The kernel that leads from (z, y, x) to (0, factor * y, factor * x)."""
    height = sites.spatial_shape[0]
    return KernelSpec.make("transposed", 3, (height, 1, 1), (1, factor, factor), (height - 1, 0, 0))


def _dropped(sites: CoordSet, factor: int) -> Tensor:
    """Where that kernel leads. Spare rows land off the grid."""
    batch, z, plane = sites.coords.split([1, 1, 2], 1)
    coords = torch.cat([batch, torch.zeros_like(z), plane * factor], 1)
    return coords if sites.count is None else coords.where(sites.in_use()[:, None], -1)
