"""A segmentor's voxels, from points with spare rows and without a sync."""

import math

import torch
from torch import Tensor

from mmsparse.ops.sparse.coords import identity_rule, neighbor_table, rank_sites
from mmsparse.sparse import CoordSet
from mmsparse.sparse.room import reserve_rows


def cloud_bounds(xyz: Tensor, sample: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """The lowest and highest of (P, 3) points in each sample, both (B, 3). Sample -1 is none."""
    own = sample == torch.arange(batch_size, dtype=sample.dtype, device=xyz.device)[:, None]
    both_ways = torch.cat([xyz.T, -xyz.T])
    least = both_ways.where(own[:, None], math.inf).amin(2)
    return least[:, :3], -least[:, 3:]


def distinct_sites(coords: Tensor, extents: Tensor) -> tuple[CoordSet, Tensor, Tensor]:
    """As `ops.unique_coords`, for (P, 4) `coords` within the samples' (B, 3) `extents`.

    Returns:
        The sites, each one's first row (V,), and each row's site (P,), or -1 outside the extents.
    """
    rule = identity_rule(3, coords.device)
    ranking = rank_sites(coords, rule, extents=extents)
    total = ranking.total
    first = coords.new_zeros(reserve_rows(total), dtype=torch.int64)
    sites = CoordSet(ranking.sites(len(first), first), None, len(extents), False, total)
    sites.extents = extents
    return sites, first, neighbor_table(coords, rule, sites.coords, sites.index())[:, 0]
