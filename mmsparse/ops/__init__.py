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
from .coords import unique_coords
from .voxels import DynamicScatter, Voxelization, Voxels, dynamic_scatter, voxelization, voxelize

__all__ = [
    "DynamicScatter",
    "Voxelization",
    "Voxels",
    "batched_nms_rotated",
    "box_iou_rotated",
    "boxes_iou3d",
    "dynamic_scatter",
    "nms3d",
    "nms_rotated",
    "points_in_boxes_all",
    "points_in_boxes_part",
    "unique_coords",
    "voxelization",
    "voxelize",
]
