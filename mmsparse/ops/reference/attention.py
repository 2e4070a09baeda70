"""Attention over pairs, and the stratified pair list, in plain torch. Indices must be in range."""

import math

import torch
from torch import Tensor


def _positions(table: Tensor, rel_idx: Tensor | None) -> Tensor:
    assert rel_idx is not None
    x, y, z = (table[..., axis].index_select(0, rel_idx[:, axis]) for axis in range(3))
    return x + y + z


def pair_dot(
    q: Tensor,
    k: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    rel_idx: Tensor | None = None,
    table_q: Tensor | None = None,
    table_k: Tensor | None = None,
    product: bool = True,
) -> Tensor:
    q = q.index_select(0, queries)
    terms = [] if table_q is None else [q * _positions(table_q, rel_idx)]
    if k is not None:
        k = k.index_select(0, keys)
        terms += [q * k] if product else []
        terms += [] if table_k is None else [k * _positions(table_k, rel_idx)]
    return torch.stack([term.sum(2) for term in terms]).sum(0)


def pair_sum(
    weights: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    num_queries: int,
    rel_idx: Tensor | None = None,
    table: Tensor | None = None,
) -> Tensor:
    values = v.index_select(0, keys)
    if table is not None:
        values = values + _positions(table, rel_idx)
    return v.new_zeros(num_queries, *v.shape[1:]).index_add(0, queries, weights[..., None] * values)


def pair_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    rel_idx: Tensor | None = None,
    table_q: Tensor | None = None,
    table_k: Tensor | None = None,
    table_v: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    q = q * (q.shape[2] ** -0.5 if scale is None else scale)
    scores = pair_dot(q, k, queries, keys, rel_idx, table_q, table_k)
    zeros, rows = q.new_zeros(q.shape[:2]), queries.long()[:, None].expand_as(scores)
    tops = zeros.scatter_reduce(0, rows, scores.detach(), "amax", include_self=False)
    weights = (scores - tops[queries]).exp()
    weights = weights / zeros.index_add(0, queries, weights).index_select(0, queries)
    return pair_sum(weights, v, queries, keys, len(q), rel_idx, table_v)


def stratified_pairs(
    xyz: Tensor,
    offset: Tensor,
    sampled: Tensor,
    window_size: float,
    quant_size: float,
    shifted: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and rel_idx. A query's own window comes first, then the sampled keys."""
    xyz, rows = xyz.double(), torch.arange(len(xyz), device=xyz.device)
    clouds = torch.searchsorted(offset.long(), rows, right=True)

    def together(side: float) -> Tensor:
        cells = torch.cat((clouds[:, None], (xyz / side + 0.5 * shifted).floor()), 1)
        return (cells[:, None] == cells).all(2)

    near = together(window_size)
    far = together(2 * window_size) & ~near & torch.isin(rows, sampled)
    queries, _, keys = torch.stack((near, far), 1).nonzero().unbind(1)
    apart = (xyz[queries] - xyz[keys]).round(decimals=5)
    # The 1e-11 keeps rounding from putting an offset that starts a bin into the one before.
    bins = ((apart + 2 * window_size - 1e-4 + 1e-11) / quant_size).floor()
    length = 2 * math.floor((2 * window_size + 1e-4) / quant_size)
    return queries.int(), keys.int(), bins.clamp(0, length - 1).int()
