"""Ops on coordinates: int32 rows of a batch index and D axes, of any sign.

A `count`, where one is taken, is a (1,) int32 tensor that says how many leading rows are in use.
It stays on the device, so that these ops can be captured in a CUDA graph.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ext_loader import ext
from ..runtime.library import operator
from ..runtime.tracing import own, tracing, unknown_size

GATHER, MIRROR, SCATTER = range(3)  # Lookup in coords.h


class Rule(NamedTuple):
    """Offset `o` leads from site `x` to `x * stride + o`, or to `(x - o) / stride` if `divide`."""

    offsets: Tensor  # (K, D) int32
    stride: Sequence[int]
    divide: bool = False


class PlainRule(NamedTuple):
    """A `Rule` that a traced graph can hold: its offsets are K * D numbers."""

    offsets: tuple[int, ...]
    stride: Sequence[int]
    divide: bool = False


@functools.cache  # never emptied: a CUDA graph may hold the address
def _offsets_on(offsets: tuple[int, ...], axes: int, device: torch.device) -> Tensor:
    # Copied from the host, which waits, so that every stream may use it.
    return torch.tensor(offsets, dtype=torch.int32, device="cpu").view(-1, axes).to(device)


def rule_on(rule: PlainRule, device: torch.device) -> Rule:
    return Rule(_offsets_on(tuple(rule.offsets), len(rule.stride), device), *rule[1:])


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


def identity_rule(axes: int, device: torch.device) -> Any:
    rule = PlainRule((0,) * axes, (1,) * axes)
    return rule if tracing() else rule_on(rule, device)


@operator(lambda coords, **_: coords.new_empty(unknown_size(coords), dtype=torch.int64))
def build_index(coords: Tensor, bounds: Sequence[int] = (), count: Tensor | None = None) -> Tensor:
    """Builds the hash table in which ops such as `corner_table` look sites up.

    Args:
        coords: (N, 1 + D) int32 sites: the batch index, then the axes.
        bounds: The batch size and the grid's D extents. Empty for a grid without bounds.
        count: (1,) int32: how many leading rows are in use, if the rest are padding.

    Returns:
        The table, as a 1-D int64 tensor. Its last value is -1 unless a site repeats or is out of
        bounds.
    """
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
    if tracing() and not isinstance(rule.offsets, Tensor):
        return _table_op(queries, sites, index, *rule, mode)
    table = queries.new_empty(
        (sites if mode == SCATTER else queries).shape[0], rule.offsets.shape[0]
    )
    ext.neighbor_table(queries.contiguous(), count, *rule, sites.contiguous(), index, mode, table)
    return table


def _table_shape(
    queries: Tensor, sites: Tensor, offsets: list[int], stride: list[int], mode: int, **_: Any
) -> Tensor:
    rows = (sites if mode == SCATTER else queries).shape[0]
    return queries.new_empty(rows, len(offsets) // len(stride))


@operator(_table_shape, name="neighbor_table")
def _table_op(
    queries: Tensor,
    sites: Tensor,
    index: Tensor,
    offsets: Sequence[int],
    stride: Sequence[int],
    divide: bool,
    mode: int,
) -> Tensor:
    rule = rule_on(PlainRule(tuple(offsets), stride, divide), sites.device)
    return own(neighbor_table(queries, rule, sites, index, None, mode))


def rank_sites(
    coords: Tensor,  # (N, 1 + D)
    rule: Rule,
    bounds: Sequence[int] = (),
    count: Tensor | None = None,
    fan_out: int | None = None,  # the most sites that one row can reach; K if not known
    index: Tensor | None = None,  # of `coords`
    extents: Tensor | None = None,  # (B, D) int32: further bounds, for each sample
) -> Ranking:
    """Numbers, by first appearance, the sites within `bounds` that `rule` leads to. No sync."""
    coords, volume = coords.contiguous(), rule.offsets.shape[0]
    most = coords.shape[0] * (fan_out or volume)
    if bounds:
        most = min(most, math.prod(bounds))
    words = coords.new_empty((coords.shape[0] * volume + 31) // 32 * 2 + 2)
    ext.rank_sites(coords, count, *rule, bounds, most, index, words, extents)
    return Ranking(coords, rule, words)


def _some_sites(coords: Tensor, **_: Any) -> Tensor:
    return coords.new_empty(unknown_size(coords), coords.shape[1])


@operator(_some_sites)
def reach_sites(
    coords: Tensor,
    offsets: Sequence[int],
    stride: Sequence[int],
    divide: bool,
    bounds: Sequence[int],
    fan_out: int,
) -> Tensor:
    """`rank_sites` and the sites themselves, in the one step that a traced graph needs."""
    rule = rule_on(PlainRule(tuple(offsets), stride, divide), coords.device)
    ranking = rank_sites(coords, rule, bounds, None, fan_out)
    return ranking.sites(int(ranking.total))


@operator(lambda coords, **_: coords.new_empty(coords.shape))
def sort_sites(coords: Tensor, bounds: Sequence[int], count: Tensor | None = None) -> Tensor:
    """Sites within `bounds`, by sample and then along each axis. Spare rows stay last. No sync."""
    out = coords.new_empty(coords.shape)
    ext.sort_sites(coords.contiguous(), count, bounds, out)
    return out


def _unique_shapes(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    unique = _some_sites(coords)
    first, inverse = (x.new_empty(x.shape[0], dtype=torch.int64) for x in (unique, coords))
    return unique, first, inverse


@operator(_unique_shapes)
def unique_coords(coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds the distinct sites, in order of first appearance. This waits for the device once.

    Args:
        coords: (N, 1 + D) int32 sites: the batch index, then the axes.

    Returns:
        The sites `unique` (M, 1 + D), and the int64 rows `first` (M,) and `inverse` (N,), such that
        `unique == coords[first]` and `coords == unique[inverse]`.
    """
    if coords.dim() != 2 or coords.shape[1] < 2:
        raise ValueError(f"coords must have shape (N, 1 + D), got {tuple(coords.shape)}")
    rule = identity_rule(coords.shape[1] - 1, coords.device)
    ranking = rank_sites(coords, rule)
    first = coords.new_empty(int(ranking.total), dtype=torch.int64)
    unique = ranking.sites(len(first), first)
    return unique, first, neighbor_table(coords, rule, unique, build_index(unique))[:, 0].long()
