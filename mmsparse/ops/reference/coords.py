"""Twins of the coordinate ops. They compare every row with every other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..sparse.coords import Rule


def _reached(coords: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """(N, K, 1 + D) sites, and (N, K) for whether each exists."""
    offsets = torch.nn.functional.pad(rule.offsets.long(), (1, 0))
    stride = torch.tensor([1, *rule.stride], device=coords.device)
    moved = coords[:, None] - offsets if rule.divide else coords[:, None] * stride + offsets
    whole = (moved % stride == 0).all(2) | (not rule.divide)
    return moved // stride if rule.divide else moved, whole


def unique_coords(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = torch.arange(len(coords), device=coords.device)
    _, group = coords.unique(dim=0, return_inverse=True)
    earliest = rows.scatter_reduce(0, group, rows, "amin", include_self=False)[group]
    first, inverse = earliest.unique(return_inverse=True)
    return coords[first], first, inverse


def output_sites(coords: Tensor, rule: Rule, bounds: Sequence[int] = ()) -> Tensor:
    sites, exists = _reached(coords, rule)
    if bounds:
        exists &= ((sites >= 0) & (sites < sites.new_tensor(bounds))).all(2)
    return unique_coords(sites[exists].int())[0]


def sort_sites(coords: Tensor) -> Tensor:
    sites, repeats = coords.unique(dim=0, return_counts=True)
    return sites.repeat_interleave(repeats, 0)


def neighbor_table(queries: Tensor, rule: Rule, sites: Tensor) -> Tensor:
    wanted, exists = _reached(queries, rule)
    matches = (wanted[:, :, None] == sites).all(3) & exists[:, :, None]
    return ((matches * torch.arange(1, len(sites) + 1, device=sites.device)).sum(2) - 1).int()
