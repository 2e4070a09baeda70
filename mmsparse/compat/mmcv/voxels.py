"""mmcv's voxelisation. Sizes and ranges come as CPU tensors."""

import torch
from torch import Tensor

from ... import ops
from ...ops.points.voxel_scatter import scatter_with_rows


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    point_range: Tensor,
    voxels: Tensor,
    coords: Tensor,
    counts: Tensor,
    total: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    grid = voxel_size.tolist(), point_range.tolist()
    found = ops.voxelization(points, *grid, max_points, max_voxels)
    for out, values in zip((voxels, coords, counts), found, strict=True):
        out[: len(values)] = values
    total.fill_(len(found[0]))


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, point_range: Tensor, coords: Tensor, NDim: int = 3
) -> None:
    coords.copy_(ops.voxelization(points, voxel_size.tolist(), point_range.tolist(), -1, -1))  # type: ignore[arg-type]


def dynamic_point_to_voxel_forward(
    features: Tensor, coords: Tensor, reduction: str
) -> list[Tensor]:
    """The voxels' features and coordinates, each point's voxel or -1, and the voxels' counts."""
    return list(scatter_with_rows(features, coords, reduction))


def dynamic_point_to_voxel_backward(
    out: Tensor,
    grad: Tensor,
    features: Tensor,
    reduced: Tensor,
    voxel_of_point: Tensor,
    counts: Tensor,
    reduction: str,
) -> None:
    with torch.enable_grad():
        leaf = features.detach().requires_grad_()
        again = ops.segment_reduce(leaf, ops.Segments(voxel_of_point, len(counts)), reduction)
    out.copy_(torch.autograd.grad(again, leaf, grad.to(again.dtype))[0])
