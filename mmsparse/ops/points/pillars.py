"""The encoder of PointPillars as one op, for inference. `PillarEncoder` has its plain twin."""

import torch
from torch import Tensor

from ..ext_loader import ext
from ..runtime.arguments import int32s, packed
from ..runtime.precision import autocast_dtype
from ..sparse.norm import Norm


def pillar_map(
    points: Tensor,
    coords: Tensor,
    num_points: Tensor,
    shape: tuple[int, ...],
    origin: Tensor,
    step: Tensor,
    weight: Tensor,
    norm: Norm,
) -> Tensor:
    """Describes each point, applies a linear layer, a norm and a ReLU, and takes each maximum.

    It has no gradient, and does not wait for the device.

    Args:
        points: (V, S, C) float32 points of each pillar, starting with x, y, z.
        coords: (V, 4) sample, z, y, x. No two pillars with points may share them.
        num_points: (V,) points in each pillar. One with none is left out.
        shape: The samples B, and the cells H along y and W along x.
        origin, step: (3,) float32 x, y, z of the first cell's centre, and of a cell's sides.
        weight: (channels, C + 6) float32, of the linear layer.
        norm: The batch norm, whose running statistics are used.

    Returns:
        (B, channels, H, W), channels last, in float32 or the type of autocast.
    """
    dtype = autocast_dtype(points) or torch.float32
    out = points.new_empty(*shape, len(weight), dtype=dtype if points.is_cuda else None)
    ext.pillar_map(
        points.contiguous(), int32s("coords", coords, ("V", 4)),
        int32s("num_points", num_points, ("V",)), origin, step, weight.contiguous(),
        *map(packed, norm[:4]), norm.eps, out,
    )  # fmt: skip
    return out.to(dtype).permute(0, 3, 1, 2)
