"""The layers of PointNet++."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ..sparse.point_set import PointSet
from ..utils.checks import check_count
from .point_parts import RowMLP, check_features


def _widths(channels: Sequence[int]) -> Sequence[int]:
    if not isinstance(channels, Sequence) or not channels:
        raise ValueError(f"channels must be a list of widths, not {channels!r}")
    return channels


class SetAbstraction(nn.Module):
    """The maximum, over each sampled point's neighbours, of an MLP of their offsets and features.

    Args:
        in_channels: The width of the input, which may be 0.
        channels: The widths of the MLP.
        stride: One in so many points is kept, by furthest point sampling.
        neighbors: How many points each of those sees: the nearest, or the first within `radius`.
    """

    ignores_spare_rows = "in inference"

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
        """Returns (P, channels[-1]) on `points.sample(stride)`, of `features` (N, in_channels)."""
        check_features(features, points, self.in_channels)
        rows, offsets = points.neighbors(self.neighbors, self.stride, self.radius)
        edges = torch.cat([offsets.to(features.dtype), ops.gather_rows(features, rows)], 2)
        return self.mlp(edges.flatten(0, 1)).unflatten(0, rows.shape).max(1).values


class FeaturePropagation(nn.Module):
    """Interpolates from the three nearest sampled points, appends `skip` and applies an MLP.

    Args:
        in_channels, skip_channels: The widths of the sampled points' features and of `skip`.
        channels: The widths of the MLP.
        stride: That of the sample.
    """

    ignores_spare_rows = "in inference"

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
        features: Tensor,
        points: PointSet,
        skip: Tensor | None = None,
    ) -> Tensor:
        """Goes from the sample back to all points.

        Args:
            features: (P, in_channels), on `points.sample(stride)`.
            points: The N points.
            skip: (N, skip_channels).

        Returns:
            (N, channels[-1]).
        """
        skip = features.new_empty(points.xyz.shape[0], 0) if skip is None else skip
        check_features(skip, points, self.skip_channels)
        check_features(features, points.sample(self.stride), self.in_channels)
        spread = ops.weighted_gather(features, *points.interpolation(self.stride))
        return self.mlp(torch.cat([spread, skip.to(spread.dtype)], 1))
