"""The order of each level's sites along space-filling curves, found without a sync."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmsparse import ops
from mmsparse.sparse import CoordSet

CURVE_DEPTH = 16
_CODE_BITS = 3 * CURVE_DEPTH


class CurveOrders(NamedTuple):
    """One level's rows along some curves."""

    rows: Tensor  # (curves, N) int32: cloud after cloud, and then the spare rows
    starts: Tensor  # (B + 1,) int32: where each cloud starts, and where the last one ends


def curve_orders(
    levels: Sequence[CoordSet],
    curves: Sequence[Sequence[str]],
    drawn_from: Sequence[str] = (),
    fit_clouds: bool = False,
) -> list[CurveOrders]:
    """Sorts all levels along all their curves in one sort.

    Args:
        levels: Sets whose rows are sorted by sample. Each halves the grid of the one before.
        curves: For each level, names as in `ops.serialize`.
        drawn_from: If given, each level takes as many of these instead, in a random order. They are
            drawn on the device, so each replay of a CUDA graph has its own.
        fit_clouds: Whether a curve fills the smallest cube that holds its cloud, and not one of
            2^16 cells a side. That turns a Hilbert curve, and leaves a Z curve as it is.
    """
    device, batch_size = levels[0].coords.device, levels[0].batch_size
    # Spare rows count as one more cloud.
    clouds = [_cloud_of_rows(sites) for sites in levels]
    bounds = torch.arange(batch_size + 1, dtype=torch.int32, device=device)
    if drawn_from:
        draws = torch.rand(len(levels), len(drawn_from), device=device).argsort(1)
    if fit_clouds:
        unused_bits = _unused_bits(levels[0], clouds[0])

    codes, groups, runs = [], [], 0
    for level, (sites, cloud, names) in enumerate(zip(levels, clouds, curves, strict=True)):
        cells = sites.coords[:, 1:].contiguous()
        if fit_clouds:  # the leading bits of a code are those of a smaller cube's curve
            cells = cells << (unused_bits + level).index_select(0, cloud)[:, None]
        own = torch.stack([ops.serialize(cells, name, CURVE_DEPTH) for name in drawn_from or names])
        if drawn_from:
            own = own.index_select(0, draws[level, : len(names)])
        run = torch.arange(runs, runs := runs + len(names), device=device)
        codes.append(own.flatten())
        groups.append(torch.add(cloud, run[:, None], alpha=batch_size + 1).flatten())
    order = _sort(torch.cat(groups), torch.cat(codes), runs * (batch_size + 1)).int()

    found, done, lengths = [], 0, [own.shape[0] for own in codes]
    for cloud, names, own in zip(clouds, curves, order.split(lengths), strict=True):
        rows = (own - done) % torch.sym_max(cloud.shape[0], 1)
        starts = torch.searchsorted(cloud, bounds, out_int32=True)
        found.append(CurveOrders(rows.view(len(names), cloud.shape[0]), starts))
        done += own.shape[0]
    return found


def _cloud_of_rows(sites: CoordSet) -> Tensor:
    """(N,) int32: each row's sample, or the batch size for a spare row."""
    sample = sites.coords[:, 0]
    if sites.count is None:
        return sample.contiguous()
    return sample.where(sites.in_use(), sites.batch_size)


def _unused_bits(sites: CoordSet, cloud: Tensor) -> Tensor:
    """(B + 1,) int32: how many of the 16 bits the size of each cloud's grid does not need."""
    clouds = ops.Segments(cloud, sites.batch_size + 1)
    highest = ops.segment_reduce(sites.coords[:, 1:].float(), clouds, "max").amax(1, keepdim=True)
    powers = 2 ** torch.arange(CURVE_DEPTH, device=cloud.device)
    return (highest + 1 < powers).sum(1, dtype=torch.int32)


def _sort(groups: Tensor, codes: Tensor, group_count: int) -> Tensor:
    """The places of the pairs, in order of group and then of code."""
    if group_count << _CODE_BITS <= 2**63:
        return codes.add(groups, alpha=1 << _CODE_BITS).argsort()
    by_code = codes.argsort()
    return by_code[groups[by_code].argsort(stable=True)]
