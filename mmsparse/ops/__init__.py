"""Functions on plain tensors, each with a CPU kernel, a CUDA kernel and a twin in `reference`."""

from .boxes import (
    batched_nms_rotated,
    box_iou_rotated,
    boxes_iou3d,
    nms3d,
    nms_rotated,
    points_in_boxes_all,
    points_in_boxes_part,
)
from .conv import sparse_conv
from .coords import unique_coords
from .dense import to_bev, to_dense
from .kernel_choice import force_kernels
from .kernel_map import KernelMap
from .norm import Norm, batch_norm_act
from .pool import sparse_max_pool
from .voxels import DynamicScatter, Voxelization, Voxels, dynamic_scatter, voxelization, voxelize

__all__ = [
    "DynamicScatter",
    "KernelMap",
    "Norm",
    "Voxelization",
    "Voxels",
    "batch_norm_act",
    "batched_nms_rotated",
    "box_iou_rotated",
    "boxes_iou3d",
    "dynamic_scatter",
    "force_kernels",
    "nms3d",
    "nms_rotated",
    "points_in_boxes_all",
    "points_in_boxes_part",
    "sparse_conv",
    "sparse_max_pool",
    "to_bev",
    "to_dense",
    "unique_coords",
    "voxelization",
    "voxelize",
]
