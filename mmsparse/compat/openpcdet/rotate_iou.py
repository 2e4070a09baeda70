"""Stands in for `rotate_iou` of the KITTI evaluation, which numba compiles for CUDA on import.

mmdetection3d has the same module. This one runs on the CPU.
"""

import numpy as np
import torch

from ...ops.boxes import box_iou_rotated
from ..extensions import lacking

__getattr__ = lacking("rotate_iou")


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = -1, device_id: int = 0
) -> np.ndarray:
    """(N, K) float32 overlaps of (N, 5) and (K, 5) boxes, whose angles turn clockwise.

    The shared area is divided by the union if `criterion` is -1, by the query's area if it is 0,
    by the box's if it is 1, and otherwise by nothing.
    """
    first, queries = (torch.from_numpy(np.array(x, np.float32)) for x in (boxes, query_boxes))
    if criterion == 0:
        return box_iou_rotated(queries, first, "iof", clockwise=False).T.numpy()
    overlaps = box_iou_rotated(first, queries, "iou" if criterion == -1 else "iof", clockwise=False)
    return (overlaps if criterion in (-1, 1) else overlaps * first[:, 2:3] * first[:, 3:4]).numpy()
