"""Stands in for `pointnet2_stack_cuda`, whose clouds lie one after another, with a count for each.

It lacks the vector pooling of PV-RCNN++.
"""

from typing import Any

from torch import Tensor

from ...ops.ext_loader import ext
from ...ops.points import search
from ...ops.points.rois import voxel_query
from ...ops.sparse.interpolate import weighted_gather, weighted_scatter
from ..extensions import lacking
from . import pointnet2_batch

__getattr__ = lacking("pointnet2_stack_cuda")

farthest_point_sampling_wrapper = pointnet2_batch.farthest_point_sampling_wrapper


def stack_farthest_point_sampling_wrapper(
    xyz: Tensor, scratch: Tensor, counts: Tensor, out: Tensor, out_counts: Tensor
) -> None:
    ends = counts.cumsum(0), out_counts.cumsum(0)
    out.copy_(search.packed_furthest_point_sample(xyz, *ends, total=len(out)))


def ball_query_wrapper(*arguments: Any) -> None:
    *_, radius, count, centres, centre_counts, xyz, counts, out = arguments
    out.copy_(search.ball_query(0, radius, count, xyz, centres, counts, centre_counts))


def voxel_query_wrapper(*arguments: Any) -> None:
    *_, count, radius, z, y, x, centres, xyz, coords, table, out = arguments
    out.copy_(voxel_query((z, y, x), radius, count, xyz, centres, coords, table))


def three_nn_wrapper(*arguments: Tensor) -> None:
    queries, query_counts, xyz, counts, squared_distances, out = arguments
    rows, distances = search.packed_knn(3, xyz, counts.cumsum(0), queries, query_counts.cumsum(0))
    squared_distances.copy_(distances.square())
    out.copy_(rows)


def group_points_wrapper(*arguments: Any) -> None:
    *_, features, counts, indices, index_counts, out = arguments
    ext.gather_columns(features.to(out.dtype), indices, None, counts, index_counts, out)


def group_points_grad_wrapper(*arguments: Any) -> None:
    *_, grad, indices, index_counts, counts, out = arguments
    ext.scatter_columns(out, indices, None, counts, index_counts, grad)


def three_interpolate_wrapper(features: Tensor, rows: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(weighted_gather(features, rows, weight))


def three_interpolate_grad_wrapper(grad: Tensor, rows: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(weighted_scatter(grad, rows, weight, len(out)))
