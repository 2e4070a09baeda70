"""mmcv's sampling, neighbour search and grouping."""

import torch
from torch import Tensor

from ... import ops
from ..extensions import input_gradient


def furthest_point_sampling_forward(xyz: Tensor, temp: Tensor, out: Tensor, **_: int) -> None:
    out.copy_(ops.furthest_point_sample(xyz, out.shape[1]))


def furthest_point_sampling_with_dist_forward(
    distances: Tensor, nearest: Tensor, out: Tensor, **_: int
) -> None:
    """From (B, N, N) `distances`, so a plain loop is as quick as reading them."""
    clouds, last = torch.arange(len(out), device=out.device), out.new_zeros(len(out)).long()
    for step in range(out.shape[1]):
        out[:, step] = last
        last = nearest.clamp_(max=distances[clouds, last]).argmax(1)


def ball_query_forward(
    centres: Tensor, xyz: Tensor, out: Tensor, *, min_radius: float, max_radius: float, **_: int
) -> None:
    out.copy_(ops.ball_query(min_radius, max_radius, out.shape[2], xyz, centres))


def stack_ball_query_forward(
    centres: Tensor,
    centre_counts: Tensor,
    xyz: Tensor,
    counts: Tensor,
    out: Tensor,
    max_radius: float,
    nsample: int,
) -> None:
    out.copy_(ops.ball_query(0, max_radius, nsample, xyz, centres, counts, centre_counts))


def knn_forward(xyz: Tensor, centres: Tensor, out: Tensor, squares: Tensor, **_: int) -> None:
    out.copy_(ops.knn(out.shape[2], xyz, centres).transpose(1, 2))
    offsets = ops.grouping_operation(xyz.transpose(1, 2), out) - centres.transpose(1, 2)[..., None]
    squares.copy_(offsets.square().sum(1))


def three_nn_forward(
    target: Tensor, source: Tensor, squares: Tensor, out: Tensor, **_: int
) -> None:
    distances, indices = ops.three_nn(target, source)
    squares.copy_(distances.square())
    out.copy_(indices)


def three_interpolate_forward(
    features: Tensor, indices: Tensor, weight: Tensor, out: Tensor, **_: int
) -> None:
    out.copy_(ops.three_interpolate(features, indices, weight))


def three_interpolate_backward(
    grad: Tensor, indices: Tensor, weight: Tensor, out: Tensor, **_: int
) -> None:
    out.copy_(input_gradient(lambda x: ops.three_interpolate(x, indices, weight), out.shape, grad))


def gather_points_forward(features: Tensor, indices: Tensor, out: Tensor, **_: int) -> None:
    out.copy_(ops.gather_points(features, indices))


def gather_points_backward(grad: Tensor, indices: Tensor, out: Tensor, **_: int) -> None:
    out.copy_(input_gradient(lambda x: ops.gather_points(x, indices), out.shape, grad))


def group_points_forward(features: Tensor, indices: Tensor, out: Tensor, **_: int) -> None:
    out.copy_(ops.grouping_operation(features, indices))


def group_points_backward(grad: Tensor, indices: Tensor, out: Tensor, **_: int) -> None:
    out.copy_(input_gradient(lambda x: ops.grouping_operation(x, indices), out.shape, grad))


def stack_group_points_forward(
    features: Tensor, counts: Tensor, indices: Tensor, index_counts: Tensor, out: Tensor, **_: int
) -> None:
    out.copy_(ops.grouping_operation(features, indices, counts, index_counts))


def stack_group_points_backward(
    grad: Tensor, indices: Tensor, index_counts: Tensor, counts: Tensor, out: Tensor, **_: int
) -> None:
    tables = indices, counts, index_counts
    out.copy_(input_gradient(lambda x: ops.grouping_operation(x, *tables), out.shape, grad))


def assign_score_withk_forward(
    points: Tensor, centres: Tensor, scores: Tensor, indices: Tensor, out: Tensor, **_: int
) -> None:
    out.copy_(ops.assign_score_withk(scores, points, centres, indices))


def assign_score_withk_backward(
    grad: Tensor,
    points: Tensor,
    centres: Tensor,
    scores: Tensor,
    indices: Tensor,
    *outs: Tensor,
    **_: int,
) -> None:
    with torch.enable_grad():
        leaves = [one.detach().requires_grad_() for one in (points, centres, scores)]
        mixed = ops.assign_score_withk(leaves[2], leaves[0], leaves[1], indices)
    for out, found in zip(outs, torch.autograd.grad(mixed, leaves, grad), strict=True):
        out.copy_(found)
