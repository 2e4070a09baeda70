"""Pointcept's pointops, on packed clouds. A slot with no neighbour holds the row -1."""

from itertools import pairwise

import torch
from torch import Tensor

from ... import ops
from .search import furthestsampling

_SPARE_DISTANCE = 1e5
_MOST_IN_A_BALL = 2048  # Pointcept's kernel has room for no more
_QUERIES_AT_ONCE = 4096

farthest_point_sampling = furthestsampling


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Int32 rows and distances (m, nsample), closest first."""
    queries = () if new_xyz is None or new_offset is None else (new_xyz, new_offset)
    rows, distances = ops.packed_knn(nsample, xyz, offset, *queries)
    spare = distances.isinf()
    return rows.masked_fill(spare, -1), distances.masked_fill(spare, _SPARE_DISTANCE)


def _in_balls(
    most: int, radii: tuple[float, float], xyz: Tensor, queries: Tensor
) -> tuple[Tensor, Tensor]:
    """The first `most` rows of one cloud around each query, and their distances."""
    rows = ops.ball_query(*radii, most, xyz[None], queries[None])[0]
    distances = (ops.gather_rows(xyz, rows) - queries[:, None]).norm(dim=2)
    spare = rows == rows[:, :1]
    first = distances[:, 0]
    spare[:, 0] = (first >= radii[1]) | ((first < radii[0]) & (first > 0)) | (len(xyz) == 0)
    return rows.masked_fill(spare, -1), distances.masked_fill(spare, _SPARE_DISTANCE)


def _spans(offset: Tensor) -> list[tuple[int, int]]:
    return list(pairwise([0, *offset.tolist()]))


@torch.no_grad()
def _ball_query(
    shuffled: bool,
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if new_xyz is None or new_offset is None:
        new_xyz, new_offset = xyz, offset
    found = [(xyz.new_empty(0, nsample, dtype=torch.int32), xyz.new_empty(0, nsample))]
    slots = torch.arange(nsample, device=xyz.device)
    for (start, end), span in zip(_spans(offset), _spans(new_offset), strict=True):
        order = (torch.randperm if shuffled else torch.arange)(
            end - start, device=xyz.device
        ) + start
        most = nsample if shuffled else max(nsample, min(end - start, _MOST_IN_A_BALL))
        for queries in new_xyz[slice(*span)].split(_QUERIES_AT_ONCE):
            rows, distances = _in_balls(most, (min_radius, max_radius), xyz[order], queries)
            if not shuffled:
                count = (rows >= 0).sum(1, keepdim=True).clamp_min(nsample)
                picks = distances.argsort(dim=1, stable=True).gather(1, slots * count // nsample)
                rows, distances = rows.gather(1, picks), distances.gather(1, picks)
            found.append((torch.cat([order, order.new_tensor([-1])])[rows].int(), distances))
    all_rows, all_distances = map(torch.cat, zip(*found, strict=True))
    return all_rows, all_distances


def ball_query(
    nsample: int, max_radius: float, min_radius: float, *clouds: Tensor
) -> tuple[Tensor, Tensor]:
    """As `knn_query`, but evenly through all the neighbours between the radii, by distance."""
    return _ball_query(False, nsample, max_radius, min_radius, *clouds)


def random_ball_query(
    nsample: int, max_radius: float, min_radius: float, *clouds: Tensor
) -> tuple[Tensor, Tensor]:
    """As `knn_query`, but a random choice of the neighbours between the radii."""
    return _ball_query(True, nsample, max_radius, min_radius, *clouds)


def group(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """(m, K, c), after the neighbours' three offsets if `with_xyz`. Zeros where `idx` is -1."""
    grouped = ops.gather_rows(feat, idx)
    if not with_xyz:
        return grouped
    offsets = ops.gather_rows(xyz, idx) - (xyz if new_xyz is None else new_xyz)[:, None]
    return torch.cat([offsets.where(idx[..., None] >= 0, 0), grouped], 2)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """The groups, and their rows."""
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("without idx, give nsample and offset")
        idx = knn_query(nsample, xyz, offset, new_xyz, new_offset)[0]
    return group(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """The groups, and their rows."""
    if idx is None:
        if nsample is None or offset is None or max_radio is None:
            raise ValueError("without idx, give nsample, offset and max_radio")
        idx = _ball_query(False, nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)[0]
    return group(idx, feat, xyz, new_xyz, with_xyz), idx


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Groups of the nearest neighbours, skipping `dilation` between two, or fewer if need be."""
    if idx is None:
        reach = (nsample - 1) * (dilation + 1)
        near = knn_query(reach + 1, xyz, offset, new_xyz, new_offset)[0]
        last = (near[:, 1:] >= 0).sum(1, keepdim=True)
        idx = near.gather(1, torch.arange(nsample, device=xyz.device) * last // max(nsample - 1, 1))
    return (group(idx, feat, xyz, new_xyz, with_xyz), idx) if with_feat else idx


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """(m, g): for each pair, the product of its (g, c) query and key, under (c,) `weight`."""
    return (query[index_target] * key[index_refer] * weight.detach()).sum(2)


def attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """(n, g, c): each target's sum of its pairs' values, under their (m, g) `weight`."""
    terms = (value[index_refer] * weight[..., None]).flatten(1)
    return ops.segment_reduce(terms, ops.Segments(index_target, len(value))).view_as(value)


def offset2batch(offset: Tensor) -> Tensor:
    """(n,) int64: each row's cloud."""
    return torch.repeat_interleave(offset.diff(prepend=offset.new_zeros(1)).long())


def batch2offset(batch: Tensor) -> Tensor:
    """(B,) int32: each cloud's end row."""
    return batch.bincount().cumsum(0).int()
