"""Stands in for `pointnet2_batch_cuda`. Each function takes sizes, then inputs, then results."""

from typing import Any

from ...ops.ext_loader import ext
from ...ops.points import search
from ..extensions import lacking

__getattr__ = lacking("pointnet2_batch_cuda")


def ball_query_wrapper(*arguments: Any) -> None:
    *_, radius, count, centres, xyz, out = arguments
    out.copy_(search.ball_query(0, radius, count, xyz, centres))


def farthest_point_sampling_wrapper(*arguments: Any) -> None:
    *_, count, xyz, _scratch, out = arguments
    out.copy_(search.furthest_point_sample(xyz, count))


def three_nn_wrapper(*arguments: Any) -> None:
    *_, queries, xyz, squared_distances, out = arguments
    distances, indices = search.three_nn(queries, xyz)
    squared_distances.copy_(distances.square())
    out.copy_(indices)


def group_points_wrapper(*arguments: Any) -> None:
    *_, features, indices, out = arguments
    ext.gather_columns(features.to(out.dtype), indices, None, None, None, out)


def group_points_grad_wrapper(*arguments: Any) -> None:
    *_, grad, indices, out = arguments
    ext.scatter_columns(out, indices, None, None, None, grad)


def three_interpolate_wrapper(*arguments: Any) -> None:
    *_, features, indices, weight, out = arguments
    ext.gather_columns(features.to(out.dtype), indices, weight, None, None, out)


def three_interpolate_grad_wrapper(*arguments: Any) -> None:
    *_, grad, indices, weight, out = arguments
    ext.scatter_columns(out, indices, weight, None, None, grad)


gather_points_wrapper, gather_points_grad_wrapper = group_points_wrapper, group_points_grad_wrapper
