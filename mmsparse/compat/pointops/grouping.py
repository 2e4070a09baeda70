"""pointops' gathers on packed clouds. Indices are rows, and offsets are the clouds' end rows."""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention.vector import gather_rows, vector_aggregate, vector_subtract
from ...ops.runtime.arguments import floats
from ...ops.sparse.interpolate import weighted_gather
from .pointcept import group
from .search import furthestsampling, knnquery


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """(m, K, c): `input[idx]`."""
    return gather_rows(input, idx)


def grouping(*args: Any, **kwargs: Any) -> Tensor:
    """`grouping2`, or Pointcept's `grouping(idx, feat, xyz, ...)`, which has more arguments."""
    return (group if len(args) + len(kwargs) > 2 else grouping2)(*args, **kwargs)


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    """(n, K, c): `input1[:, None] - input2[idx]`."""
    return vector_subtract(input1, input2, idx)


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """(n, c): the sum over K of `(input[idx] + position) * weight`, tiled along the channels."""
    return vector_aggregate(input, position, weight, idx)


def queryandgroup(
    nsample: int,
    xyz: Tensor,  # (n, 3)
    new_xyz: Tensor | None,  # (m, 3); None means `xyz`
    feat: Tensor,  # (n, c)
    idx: Tensor | None,  # (m, nsample); None means the nearest
    offset: Tensor,
    new_offset: Tensor,
    use_xyz: bool = True,
    return_indx: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """(m, nsample, 3 + c): `xyz[idx] - new_xyz[:, None]`, then `feat[idx]`."""
    floats("feat", feat, (floats("xyz", xyz, ("n", 3)).shape[0], "c"))
    if idx is None:
        idx = knnquery(nsample, xyz, new_xyz, offset, new_offset)[0]
    if use_xyz:
        centres = xyz if new_xyz is None else floats("new_xyz", new_xyz, (len(idx), 3))
        # Joined per point, where it is cheap, and not per edge.
        centres = torch.nn.functional.pad(-centres, (0, feat.shape[1]))
        grouped = vector_subtract(centres, -torch.cat((xyz, feat), 1), idx)
    else:
        grouped = gather_rows(feat, idx)
    return (grouped, idx) if return_indx else grouped


def _inverse_weights(distances: Tensor) -> Tensor:
    weights = 1 / (distances + 1e-8)
    return weights / weights.sum(1, keepdim=True)


def interpolation(
    xyz: Tensor,  # (n, 3)
    new_xyz: Tensor,  # (m, 3)
    feat: Tensor,  # (n, c)
    offset: Tensor,
    new_offset: Tensor,
    k: int = 3,
) -> Tensor:
    """(m, c): the mean of the k nearest features, weighted by inverse distance."""
    idx, distances = knnquery(k, xyz, new_xyz, offset, new_offset)
    return weighted_gather(floats("feat", feat, (len(xyz), "c")), idx, _inverse_weights(distances))


interpolation2 = interpolation


def interpolation_v2(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """`interpolation` with distances `sqrt(d² + 1e-8)`, through which the points get gradients."""
    idx = knnquery(k, xyz, new_xyz, offset, new_offset)[0]
    distances = (vector_subtract(new_xyz, xyz, idx).square().sum(2) + 1e-8).sqrt()
    found = gather_rows(floats("feat", feat, (len(xyz), "c")), idx)
    return (found * _inverse_weights(distances)[..., None]).sum(1)


def Divide2Patch(
    nsample: int,
    xyz: Tensor,  # (n, 3)
    offset: Tensor,
    return_offset: bool = False,
    anchor_scale: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """(m, nsample): the rows nearest to a furthest point sample of one in `anchor_scale` points."""
    sizes = offset.diff(prepend=offset.new_zeros(1))
    new_offset = (sizes // (anchor_scale or nsample)).cumsum(0).int()
    anchors = xyz[furthestsampling(xyz, offset, new_offset).long()]
    patches = knnquery(nsample, xyz, anchors, offset, new_offset)[0]
    return (patches, new_offset) if return_offset else patches


# Code for pointops also calls `Name.apply`.


class FurthestSampling(torch.autograd.Function):
    apply = staticmethod(furthestsampling)


class KNNQuery(torch.autograd.Function):
    apply = staticmethod(knnquery)


class Grouping(torch.autograd.Function):
    apply = staticmethod(grouping)


class Subtraction(torch.autograd.Function):
    apply = staticmethod(subtraction)


class Aggregation(torch.autograd.Function):
    apply = staticmethod(aggregation)


class Interpolation(torch.autograd.Function):
    apply = staticmethod(interpolation)
