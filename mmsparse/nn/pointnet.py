"""The layers of PointNet++, and the shared MLP that all point layers use."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.arguments import check_rows
from ..sparse.point_set import PointSet
from ..utils.checks import check_count
from .fusion import fusable_norm


def normalize(
    x: Tensor, norm: nn.Module, residual: Tensor | None = None, relu: bool = True
) -> Tensor:
    """`relu(norm(x) + residual)` on (N, C), in one op unless `norm` is watched or unusual."""
    state = fusable_norm(norm)
    if state is not None:
        return ops.batch_norm_act(x, state, residual, relu)
    x = norm(x) if residual is None else norm(x) + residual
    return x.relu() if relu else x


def check_features(features: Tensor, points: PointSet, channels: int) -> None:
    if not isinstance(points, PointSet):
        raise TypeError(f"points must be a PointSet, got {type(points).__name__}")
    if check_rows("features", features, len(points)).shape[1] != channels:
        raise ValueError(f"the layer takes {channels} channels, got {features.shape[1]}")


class RowMLP(nn.Module):
    """Linear, batch norm and ReLU from each of `widths` to the next, on (N, C)."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        for width in widths:
            check_count("each count of channels", width, 1)
        self.linears = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])

    def forward(self, x: Tensor) -> Tensor:
        for linear, norm in zip(self.linears, self.norms, strict=True):
            x = normalize(linear(x), norm)
        return x


def _widths(channels: Sequence[int]) -> Sequence[int]:
    if not isinstance(channels, Sequence) or not channels:
        raise ValueError(f"channels must be a list of widths, not {channels!r}")
    return channels


class SetAbstraction(nn.Module):
    """The maximum, over each sampled point's neighbours, of an MLP of their offsets and features.

    Neighbours are the nearest, or with a `radius` the first within it. `in_channels` may be 0.
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        stride: int = 4,
        neighbors: int = 32,
        radius: float | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.stride = check_count("stride", stride, 1)
        self.neighbors = check_count("neighbors", neighbors, 1)
        if radius is not None and not radius > 0:
            raise ValueError(f"radius must be positive or None, not {radius!r}")
        self.radius = radius
        self.mlp = RowMLP(3 + in_channels, *_widths(channels))

    def forward(self, features: Tensor, points: PointSet) -> Tensor:
        """(N, in_channels) to (P, channels[-1]), on `points.sample(stride)`."""
        check_features(features, points, self.in_channels)
        rows, offsets = points.neighbors(self.neighbors, self.stride, self.radius)
        edges = torch.cat([offsets.to(features.dtype), ops.gather_rows(features, rows)], 2)
        return self.mlp(edges.flatten(0, 1)).unflatten(0, rows.shape).max(1).values


class FeaturePropagation(nn.Module):
    """Interpolates from the three nearest sampled points, appends `skip` and applies an MLP."""

    def __init__(
        self, in_channels: int, skip_channels: int, channels: Sequence[int], stride: int = 4
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels, 1)
        self.skip_channels = check_count("skip_channels", skip_channels)
        self.stride = check_count("stride", stride, 1)
        self.mlp = RowMLP(in_channels + skip_channels, *_widths(channels))

    def forward(
        self,
        features: Tensor,  # (P, in_channels), on points.sample(stride)
        points: PointSet,
        skip: Tensor | None = None,  # (N, skip_channels)
    ) -> Tensor:
        """(N, channels[-1])."""
        skip = features.new_empty(len(points), 0) if skip is None else skip
        check_features(skip, points, self.skip_channels)
        check_features(features, points.sample(self.stride), self.in_channels)
        spread = ops.weighted_gather(features, *points.interpolation(self.stride))
        return self.mlp(torch.cat([spread, skip.to(spread.dtype)], 1))
