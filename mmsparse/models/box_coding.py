"""Boxes as offsets from anchors. Both are (x, y, z bottom, dx, dy, dz, yaw)."""

import math

import numpy as np
import torch
from torch import Tensor


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:  # (N, 7), (N, 7) -> (N, 7)
    xy, z, size, yaw = (boxes - anchors).split([2, 1, 3, 1], 1)
    length, width, height = anchors[:, 3:6].split(1, 1)
    middle = z.add(size[:, 2:], alpha=0.5)
    ratio = boxes[:, 3:6] / anchors[:, 3:6]
    return torch.cat([xy / torch.hypot(length, width), middle / height, ratio.log(), yaw], 1)


def direction_bin(yaw: Tensor) -> Tensor:
    """0 for a heading towards +x, else 1. The box loss cannot tell a box from its half turn."""
    return ((yaw + math.pi / 2) % (2 * math.pi) >= math.pi).long()


def decode(deltas: np.ndarray, bins: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Undoes `encode` and `direction_bin`, on the host. Yaws lie in [-pi/2, 3pi/2)."""
    boxes = np.empty_like(anchors)
    boxes[:, :2] = anchors[:, :2] + deltas[:, :2] * np.hypot(anchors[:, 3:4], anchors[:, 4:5])
    # The cap keeps an untrained model's boxes finite.
    boxes[:, 3:6] = anchors[:, 3:6] * np.exp(np.minimum(deltas[:, 3:6], 10))
    boxes[:, 2] = anchors[:, 2] + (deltas[:, 2] + 0.5) * anchors[:, 5] - boxes[:, 5] / 2
    yaw = anchors[:, 6] + deltas[:, 6]
    boxes[:, 6] = (yaw + math.pi / 2) % math.pi - math.pi / 2 + math.pi * bins
    return boxes
