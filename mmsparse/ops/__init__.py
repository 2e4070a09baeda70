"""Functions on plain tensors, each with a CPU kernel, a CUDA kernel and a twin in `reference`."""

# Exported files may hold the operators of the first three.
from . import assertion, attention_steps, coord_faults  # noqa: F401
from .assign_score_withk import assign_score_withk
from .attention import pair_attention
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
from .curves import serialize
from .dense import to_bev, to_dense
from .frustum import FrustumCells, bev_pool
from .group_points import gather_points, grouping_operation, three_interpolate
from .interpolate import corner_table, weighted_gather, weighted_scatter
from .kernel_choice import force_kernels
from .kernel_map import KernelMap
from .norm import Norm, batch_norm_act
from .pairs import PairList
from .pool import sparse_max_pool, sparse_sum_pool
from .query_and_group import QueryAndGroup
from .search import (
    ball_query,
    furthest_point_sample,
    knn,
    packed_furthest_point_sample,
    packed_knn,
    three_nn,
)
from .segment import Segments, instance_norm, segment_broadcast, segment_reduce
from .sites import select_rows, union, union_sum
from .spline import grid_count, grid_grad, grid_pull, grid_push, identity_grid
from .spline_prefilter import spline_coeff_nd
from .stratified import stratified_pairs
from .vector_attention import gather_rows, vector_aggregate, vector_subtract
from .voxel_scatter import DynamicScatter, dynamic_scatter
from .voxels import Voxelization, Voxels, voxelization, voxelize

__all__ = [
    "DynamicScatter",
    "FrustumCells",
    "KernelMap",
    "Norm",
    "PairList",
    "QueryAndGroup",
    "Segments",
    "Voxelization",
    "Voxels",
    "assign_score_withk",
    "ball_query",
    "batch_norm_act",
    "batched_nms_rotated",
    "bev_pool",
    "box_iou_rotated",
    "boxes_iou3d",
    "build_index",
    "corner_table",
    "dynamic_scatter",
    "force_kernels",
    "furthest_point_sample",
    "gather_points",
    "gather_rows",
    "grid_count",
    "grid_grad",
    "grid_pull",
    "grid_push",
    "grouping_operation",
    "identity_grid",
    "instance_norm",
    "knn",
    "nms3d",
    "nms_rotated",
    "packed_furthest_point_sample",
    "packed_knn",
    "pair_attention",
    "points_in_boxes_all",
    "points_in_boxes_part",
    "segment_broadcast",
    "segment_reduce",
    "select_rows",
    "serialize",
    "sparse_channelwise_conv",
    "sparse_conv",
    "sparse_max_pool",
    "sparse_sum_pool",
    "spline_coeff_nd",
    "stratified_pairs",
    "three_interpolate",
    "three_nn",
    "to_bev",
    "to_dense",
    "union",
    "union_sum",
    "unique_coords",
    "vector_aggregate",
    "vector_subtract",
    "voxelization",
    "voxelize",
    "weighted_gather",
    "weighted_scatter",
]
