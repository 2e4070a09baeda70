"""Ops on coordinates: int32 rows of a batch index and D axes, of any sign.

A `count`, where one is taken, is a (1,) int32 tensor that says how many leading rows are in use.
It stays on the device, so that these ops can be captured in a CUDA graph.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .ext_loader import ext

GATHER, MIRROR, SCATTER = range(3)  # Lookup in coords.h


class Rule(NamedTuple):
    """Offset `o` leads from site `x` to `x * stride + o`, or to `(x - o) / stride` if `divide`."""

    offsets: Tensor  # (K, D) int32
    stride: Sequence[int]
    divide: bool = False


class Ranking(NamedTuple):
    """The distinct sites that a rule reaches, numbered but not yet written out."""

    coords: Tensor
    rule: Rule
    words: Tensor

    @property
    def total(self) -> Tensor:
        """(1,) int32, on the device."""
        return self.words[-2:-1]

    def read(self) -> tuple[int, int]:
        """The total, and the last word of the index that was given, in one sync."""
        total, verdict = self.words[-2:].tolist()
        return total, verdict

    def sites(self, rows: int, first: Tensor | None = None) -> Tensor:
        """The first `rows` sites, (rows, 1 + D). Fills `first` with the row each came from."""
        out = self.coords.new_empty(rows, self.coords.shape[1])
        ext.write_sites(self.coords, *self.rule, self.words, out, first)
        return out


@functools.cache
def identity_rule(axes: int, device: torch.device) -> Rule:
    # Copied from the host, which waits, so that every stream may use it.
    return Rule(torch.zeros((1, axes), dtype=torch.int32, device="cpu").to(device), (1,) * axes)


def build_index(
    coords: Tensor,  # (N, 1 + D)
    bounds: Sequence[int] = (),  # the batch size and the grid's extents, if there are any
    count: Tensor | None = None,
) -> Tensor:
    """A hash index of `coords`. It ends with -1 unless a row repeats or is out of bounds."""
    entries = 1 << (3 * coords.shape[0]).bit_length()
    index = coords.new_empty(entries + 1, dtype=torch.int64)
    ext.build_index(coords.contiguous(), count, bounds, index)
    return index


def neighbor_table(
    queries: Tensor,  # (M, 1 + D)
    rule: Rule,
    sites: Tensor,  # (N, 1 + D)
    index: Tensor,  # build_index(sites)
    count: Tensor | None = None,  # of the queries
    mode: int = GATHER,
) -> Tensor:
    """(M, K) int32: the row of `sites` that each offset leads to from each query, or -1.

    MIRROR gives the same with half the work, where the queries are the sites and the offsets
    reversed are their own negatives. SCATTER gives the transposed table, (N, K).
    """
    table = queries.new_empty(
        (sites if mode == SCATTER else queries).shape[0], rule.offsets.shape[0]
    )
    ext.neighbor_table(queries.contiguous(), count, *rule, sites.contiguous(), index, mode, table)
    return table


def rank_sites(
    coords: Tensor,  # (N, 1 + D)
    rule: Rule,
    bounds: Sequence[int] = (),
    count: Tensor | None = None,
    fan_out: int | None = None,  # the most sites that one row can reach; K if not known
    index: Tensor | None = None,  # of `coords`
) -> Ranking:
    """Numbers, by first appearance, the sites within `bounds` that `rule` leads to. No sync."""
    coords, volume = coords.contiguous(), rule.offsets.shape[0]
    most = coords.shape[0] * (fan_out or volume)
    if bounds:
        most = min(most, math.prod(bounds))
    words = coords.new_empty((coords.shape[0] * volume + 31) // 32 * 2 + 2)
    ext.rank_sites(coords, count, *rule, bounds, most, index, words)
    return Ranking(coords, rule, words)


def unique_coords(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows of `coords` (N, 1 + D), in order of first appearance.

    Returns `unique` (M, 1 + D), and int64 `first` (M,) and `inverse` (N,) such that
    `unique == coords[first]` and `coords == unique[inverse]`.
    """
    if coords.dim() != 2 or coords.shape[1] < 2:
        raise ValueError(f"coords must have shape (N, 1 + D), got {tuple(coords.shape)}")
    rule = identity_rule(coords.shape[1] - 1, coords.device)
    ranking = rank_sites(coords, rule)
    first = coords.new_empty(int(ranking.total), dtype=torch.int64)
    unique = ranking.sites(len(first), first)
    return unique, first, neighbor_table(coords, rule, unique, build_index(unique))[:, 0].long()
