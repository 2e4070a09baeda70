"""The grouping ops in plain torch. Except where the op defines it, indices must be in range."""

import torch
from torch import Tensor


def assign_score_withk(
    scores: Tensor, point_features: Tensor, center_features: Tensor, knn_idx: Tensor
) -> Tensor:
    present = (knn_idx >= 0) & (knn_idx < point_features.shape[1])
    idx = knn_idx.long() * present
    cloud = torch.arange(len(idx), device=idx.device)[:, None]
    scores = scores * present[..., None]
    own = torch.einsum("bpkm,bpkmo->bopk", scores, point_features[cloud[..., None], idx])
    return own - torch.einsum("bpkm,bpmo->bopk", scores, center_features[cloud, idx[..., 0]])


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    return features.gather(2, indices.long()[:, None].expand(-1, features.shape[1], -1))


def grouping_operation(features: Tensor, indices: Tensor) -> Tensor:
    return gather_points(features, indices.flatten(1)).unflatten(2, indices.shape[1:])


def stacked_grouping_operation(
    features: Tensor, indices: Tensor, features_batch_cnt: Tensor, indices_batch_cnt: Tensor
) -> Tensor:
    sizes = features_batch_cnt.repeat_interleave(indices_batch_cnt)[:, None]
    ends = features_batch_cnt.cumsum(0).repeat_interleave(indices_batch_cnt)[:, None]
    rows = torch.where((indices >= 0) & (indices < sizes), indices + ends - sizes, len(features))
    return torch.nn.functional.pad(features, (0, 0, 0, 1))[rows].transpose(1, 2).contiguous()


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    return (grouping_operation(features, indices) * weight[:, None]).sum(3)


def gather_rows(input: Tensor, idx: Tensor) -> Tensor:
    return input[idx.long()]


def vector_subtract(a: Tensor, b: Tensor, idx: Tensor) -> Tensor:
    return a[:, None] - b[idx.long()]


def vector_aggregate(
    value: Tensor, position: Tensor, weight: Tensor, idx: Tensor, softmax: bool = False
) -> Tensor:
    channels, groups = value.shape[1], weight.shape[2]
    messages = value[idx.long()] + position
    if channels % groups:
        messages = torch.nn.functional.pad(messages, (0, -channels % groups))
    weight = weight.softmax(1) if softmax else weight
    return (
        (messages.unflatten(2, (-1, groups)) * weight[:, :, None]).sum(1).flatten(1)[:, :channels]
    )


def group_around(
    xyz: Tensor, centres: Tensor, features: Tensor, idx: Tensor, unit: float = 1
) -> Tensor:
    """QueryAndGroup, after its search."""
    offsets = grouping_operation(xyz.transpose(1, 2), idx) - centres.transpose(1, 2)[..., None]
    return torch.cat((offsets / unit, grouping_operation(features, idx)), 1)


def neighbour_max(
    features: Tensor, rows: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    rows = rows.long().where((rows >= 0) & (rows < len(features)), -1)
    grouped = torch.nn.functional.pad(features, (0, 0, 0, 1))[rows]
    return (grouped + offsets @ weight.T + bias).relu().max(1).values
