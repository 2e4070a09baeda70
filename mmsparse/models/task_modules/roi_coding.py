"""Boxes and points in the frame of a proposal. Boxes are (x, y, z bottom, dx, dy, dz, yaw)."""

import math

import torch
from torch import Tensor

from mmsparse.models.task_modules.box_coding import decode_size


def centred(boxes: Tensor) -> Tensor:
    """`boxes` (..., 7) with the z of their middle."""
    xy, bottom, rest = boxes.split([2, 1, 4], -1)
    return torch.cat([xy, bottom + boxes[..., 5:6] / 2, rest], -1)


def points_of(boxes: Tensor, shares: Tensor) -> Tensor:
    """(..., P, 3): the points of `boxes` (..., 7) at `shares` (P, 3) of their sides, from -0.5."""
    middle, size, yaw = centred(boxes)[..., None, :].split([3, 3, 1], -1)
    return _turned(shares * size, yaw) + middle


def encode(boxes: Tensor, rois: Tensor) -> Tensor:
    """The deltas (..., 7) from `rois` to `boxes`, or to their half turns if those are nearer."""
    shift, _, turn = (centred(boxes) - centred(rois)).split([3, 3, 1], -1)
    shift = _turned(shift, -rois[..., 6:]) / _units(rois)
    turn = (turn + math.pi / 2) % math.pi - math.pi / 2
    return torch.cat([shift, (boxes[..., 3:6] / rois[..., 3:6]).log(), turn], -1)


def decode(deltas: Tensor, rois: Tensor) -> Tensor:
    """The boxes (..., 7) that `deltas` make of `rois`."""
    shift, log_ratio, turn = deltas.split([3, 3, 1], -1)
    middle, size, yaw = centred(rois).split([3, 3, 1], -1)
    xy, z = (middle + _turned(shift * _units(rois), yaw)).split([2, 1], -1)
    size = size * decode_size(log_ratio)
    return torch.cat([xy, z - size[..., 2:] / 2, size, yaw + turn], -1)


def _units(rois: Tensor) -> Tensor:
    """(..., 3): shifts count in the footprint's diagonal, and in the height."""
    diagonal = torch.hypot(rois[..., 3], rois[..., 4])
    return torch.stack([diagonal, diagonal, rois[..., 5]], -1)


def _turned(xyz: Tensor, yaw: Tensor) -> Tensor:
    (x, y, z), cos, sin = xyz.split(1, -1), yaw.cos(), yaw.sin()
    return torch.cat([x * cos - y * sin, x * sin + y * cos, z], -1)
