"""`pointops_cuda`, for batches of equal clouds. Sizes come first, and the outputs last."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..extensions import lacking
from ..mmcv import points

__getattr__ = lacking("PAConv's pointops_cuda")


def _after(sizes: int, function: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        if any(isinstance(size, Tensor) for size in arguments[:sizes]):
            raise TypeError(
                "mmsparse stands in for PAConv's pointops_cuda, and this is another's call"
            )
        function(*arguments[sizes:])

    return call


furthestsampling_cuda = _after(3, points.furthest_point_sampling_forward)
gathering_forward_cuda = _after(4, points.gather_points_forward)
gathering_backward_cuda = _after(4, points.gather_points_backward)
nearestneighbor_cuda = _after(3, points.three_nn_forward)
interpolation_forward_cuda = _after(4, points.three_interpolate_forward)
interpolation_backward_cuda = _after(4, points.three_interpolate_backward)
grouping_forward_cuda = _after(5, points.group_points_forward)
grouping_backward_cuda = _after(5, points.group_points_backward)
knnquery_cuda = knnquery_heap_cuda = _after(4, points.knn_forward)


def ballquery_cuda(
    b: int, n: int, m: int, radius: float, nsample: int, centres: Tensor, xyz: Tensor, out: Tensor
) -> None:
    points.ball_query_forward(centres, xyz, out, min_radius=0, max_radius=radius)
