"""Functions on plain tensors, each with a CPU kernel, a CUDA kernel and a twin in `reference`."""

from . import assertion, coord_faults  # noqa: F401  (exported files hold their operators)
from .boxes import (
    batched_nms_rotated,
    box_iou_rotated,
    boxes_iou3d,
    nms3d,
    nms_rotated,
    points_in_boxes_all,
    points_in_boxes_part,
)
from .channelwise import sparse_channelwise_conv
from .conv import sparse_conv
from .coords import build_index, unique_coords
from .dense import to_bev, to_dense
from .interpolate import corner_table, weighted_gather, weighted_scatter
from .kernel_choice import force_kernels
from .kernel_map import KernelMap
from .norm import Norm, batch_norm_act
from .pool import sparse_max_pool, sparse_sum_pool
from .segment import Segments, instance_norm, segment_broadcast, segment_reduce
from .sites import select_rows, union, union_sum
from .voxels import DynamicScatter, Voxelization, Voxels, dynamic_scatter, voxelization, voxelize

__all__ = [
    "DynamicScatter",
    "KernelMap",
    "Norm",
    "Segments",
    "Voxelization",
    "Voxels",
    "batch_norm_act",
    "batched_nms_rotated",
    "box_iou_rotated",
    "boxes_iou3d",
    "build_index",
    "corner_table",
    "dynamic_scatter",
    "force_kernels",
    "instance_norm",
    "nms3d",
    "nms_rotated",
    "points_in_boxes_all",
    "points_in_boxes_part",
    "segment_broadcast",
    "segment_reduce",
    "select_rows",
    "sparse_channelwise_conv",
    "sparse_conv",
    "sparse_max_pool",
    "sparse_sum_pool",
    "to_bev",
    "to_dense",
    "union",
    "union_sum",
    "unique_coords",
    "voxelization",
    "voxelize",
    "weighted_gather",
    "weighted_scatter",
]

# isort: off
from ._exports_search import *  # noqa: F403
from ._exports_search import __all__ as _search
from ._exports_grouping import *  # noqa: F403
from ._exports_grouping import __all__ as _grouping
from ._exports_attention import *  # noqa: F403
from ._exports_attention import __all__ as _attention
from ._exports_spline import *  # noqa: F403
from ._exports_spline import __all__ as _spline

__all__ += _search + _grouping + _attention + _spline
