"""The segment and interpolation ops in plain torch."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def segment_reduce(features: Tensor, ids: Tensor, count: int, reduction: str) -> Tensor:
    rows = [features[:0]]
    for segment in range(count):
        own = features[ids == segment]
        if reduction == "max" and len(own):
            rows.append(own.gather(0, own.argmax(0, keepdim=True)))
        else:
            rows.append(own.sum(0, keepdim=True) / (max(len(own), 1) if reduction == "mean" else 1))
    return torch.cat(rows)


def select_rows(features: Tensor, rows: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(features, (0, 0, 0, 1))
    return padded[rows.long().clamp(-1, len(features))]


def segment_broadcast(rows: Tensor, ids: Tensor, features: Tensor, op: str) -> Tensor:
    spread = select_rows(rows, ids)
    if op == "concatenate":
        return torch.cat((features, spread), 1)
    return spread if op == "copy" else features + spread if op == "add" else features * spread


def instance_norm(
    features: Tensor, ids: Tensor, count: int, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    centred = features - select_rows(segment_reduce(features, ids, count, "mean"), ids)
    variance = select_rows(segment_reduce(centred**2, ids, count, "mean"), ids)
    grouped = (ids >= 0) & (ids < count)
    return (centred / (variance + eps).sqrt() * weight + bias) * grouped[:, None]


def corner_table(points: Tensor, coords: Tensor, step: Sequence[int]) -> tuple[Tensor, Tensor]:
    row_of = {tuple(site): row for row, site in enumerate(coords.tolist())}
    steps = points.new_tensor([1, *step])
    sides = points.new_tensor(list(itertools.product([0], *[(0, 1)] * len(step))))
    corners = ((points / steps).floor()[:, None] + sides) * steps
    rows = [row_of.get(tuple(site), -1) for site in corners.flatten(0, 1).long().tolist()]
    weights = (1 - (points[:, None] - corners).abs() / steps).prod(2)
    return coords.new_tensor(rows).view_as(weights), weights


def weighted_gather(features: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return (select_rows(features, rows) * weights[..., None]).sum(1)


def weighted_scatter(values: Tensor, rows: Tensor, weights: Tensor, num_rows: int) -> Tensor:
    shares = (values[:, None] * weights[..., None]).flatten(0, 1)
    return segment_reduce(shares, rows.flatten(), num_rows, "sum")


def union(coords: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    row_of: dict[tuple[int, ...], int] = {}
    rows = [[row_of.setdefault(tuple(s), len(row_of)) for s in part.tolist()] for part in coords]
    sites = coords[0].new_tensor(list(row_of)).view(-1, coords[0].shape[1])
    return sites, [sites.new_tensor(part, dtype=torch.int64) for part in rows]
