"""Functions on plain tensors, each with a CPU kernel, a CUDA kernel and a twin in `reference`."""

from .assign_score_withk import assign_score_withk
from .assignment import linear_assignment
from .attention import steps  # noqa: F401 (exported files may hold its operators)
from .attention.fused import pair_attention
from .attention.pairs import PairList
from .attention.patches import patch_attention
from .attention.stratified import stratified_pairs
from .attention.vector import gather_rows, vector_aggregate, vector_subtract
from .boxes import (
    batched_nms_rotated,
    box_iou_rotated,
    boxes_iou3d,
    boxes_overlap_bev,
    nms3d,
    nms3d_normal,
    nms_rotated,
    points_in_boxes_all,
    points_in_boxes_cpu,
    points_in_boxes_part,
)
from .points.curves import serialize
from .points.frustum import FrustumCells, bev_pool
from .points.group_points import gather_points, grouping_operation, three_interpolate
from .points.neighbour_max import neighbour_max
from .points.query_and_group import QueryAndGroup
from .points.rois import (
    RoIAwarePool3d,
    RoIPointPool3d,
    roiaware_pool3d,
    roipoint_pool3d,
    voxel_query,
)
from .points.search import (
    ball_query,
    furthest_point_sample,
    knn,
    packed_furthest_point_sample,
    packed_knn,
    three_nn,
)
from .points.voxel_scatter import DynamicScatter, dynamic_scatter
from .points.voxels import Voxelization, Voxels, voxelization, voxelize
from .rows.layer_norm import RowNorm, add_layer_norm
from .rows.linear import gelu_mlp, linear
from .runtime import assertion  # noqa: F401 (exported files may hold its operators)
from .runtime.kernel_choice import force_kernels
from .sparse import coord_faults  # noqa: F401 (exported files may hold its operators)
from .sparse.channelwise import sparse_channelwise_conv
from .sparse.conv import sparse_conv
from .sparse.coords import build_index, unique_coords
from .sparse.dense import to_bev, to_dense
from .sparse.interpolate import corner_table, weighted_gather, weighted_scatter
from .sparse.kernel_map import KernelMap
from .sparse.norm import Norm, batch_norm_act
from .sparse.pool import sparse_max_pool, sparse_sum_pool
from .sparse.segment import Segments, instance_norm, segment_broadcast, segment_reduce
from .sparse.sites import select_rows, union, union_sum
from .spline.prefilter import spline_coeff_nd
from .spline.sampling import grid_count, grid_grad, grid_pull, grid_push, identity_grid

__all__ = [
    "DynamicScatter",
    "FrustumCells",
    "KernelMap",
    "Norm",
    "PairList",
    "QueryAndGroup",
    "RoIAwarePool3d",
    "RoIPointPool3d",
    "RowNorm",
    "Segments",
    "Voxelization",
    "Voxels",
    "add_layer_norm",
    "assign_score_withk",
    "ball_query",
    "batch_norm_act",
    "batched_nms_rotated",
    "bev_pool",
    "box_iou_rotated",
    "boxes_iou3d",
    "boxes_overlap_bev",
    "build_index",
    "corner_table",
    "dynamic_scatter",
    "force_kernels",
    "furthest_point_sample",
    "gather_points",
    "gather_rows",
    "gelu_mlp",
    "grid_count",
    "grid_grad",
    "grid_pull",
    "grid_push",
    "grouping_operation",
    "identity_grid",
    "instance_norm",
    "knn",
    "linear",
    "linear_assignment",
    "neighbour_max",
    "nms3d",
    "nms3d_normal",
    "nms_rotated",
    "packed_furthest_point_sample",
    "packed_knn",
    "pair_attention",
    "patch_attention",
    "points_in_boxes_all",
    "points_in_boxes_cpu",
    "points_in_boxes_part",
    "roiaware_pool3d",
    "roipoint_pool3d",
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
    "voxel_query",
    "voxelization",
    "voxelize",
    "weighted_gather",
    "weighted_scatter",
]
