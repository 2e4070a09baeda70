"""What the point backbones share."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmsparse import ops
from mmsparse.nn.point_parts import RowMLP
from mmsparse.sparse import PointSet, SparseTensor
from mmsparse.utils.checks import check_count, check_fraction

OFFSETS = [f"offset in {axis}" for axis in "xyz"]  # columns that come before a neighbour's features


def cloud_sizes(coords: Sequence[Tensor], batch_size: int) -> list[list[int]]:
    """The rows of each sample in each of `coords` (N, 1 + D), which are sorted by it. One sync."""
    samples = torch.arange(batch_size + 1, dtype=torch.int32, device=coords[0].device)
    starts = [torch.searchsorted(one[:, 0].contiguous(), samples) for one in coords]
    return torch.stack(starts).cpu().diff().tolist()


def point_levels(voxels: SparseTensor, stride: int, count: int) -> list[PointSet]:
    """The voxels' points, whose positions are their first features, and ever coarser samples."""
    levels = [PointSet(voxels.features[:, :3], *cloud_sizes([voxels.coords], voxels.batch_size))]
    while len(levels) < count:
        levels[-1].interpolation(stride)
        levels.append(levels[-1].sample(stride))
    return levels


def norm_columns(names: list[str]) -> dict[str, list[str]]:
    """The part of a backbone's `input_columns` that belongs to its `input_norm`."""
    kinds = ("weight", "bias", "running_mean", "running_var")
    return {f"input_norm.{kind}": names for kind in kinds}


def drop_rates(highest: float, blocks: int) -> Iterator[float]:
    """Stochastic depth that grows evenly from 0."""
    if check_fraction("drop_path", highest) == 1:
        raise ValueError("drop_path must be below 1")
    return (highest * index / max(blocks - 1, 1) for index in range(blocks))


class TransformerBlock(nn.Module):
    """Attention and an MLP, each after a layer norm. A point skips each with `drop_rate`."""

    ignores_spare_rows = True
    shields_from_spare_rows = ("norm", "mlp.0", "mlp.1", "mlp.3")

    def __init__(
        self, attention: nn.Module, channels: int, mlp_ratio: int, drop_rate: float
    ) -> None:
        super().__init__()
        hidden = channels * check_count("mlp_ratio", mlp_ratio, 1, 64)
        self.norm, self.attention = nn.LayerNorm(channels), attention
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, hidden),
            nn.GELU(),
            nn.Linear(hidden, channels),
        )
        self.drop_rate = drop_rate

    def forward(
        self,
        x: Tensor,
        neighborhoods: Any,
        count: Tensor | None = None,
        position: tuple[Tensor, nn.LayerNorm] | None = None,
    ) -> Tensor:
        """Returns (N, C) features, with zeros in spare rows.

        Args:
            x: (N, C) features.
            neighborhoods: What the attention takes after the features.
            count: (1,) int32: how many leading rows are in use, if the rest are spare.
            position: (N, C) features and their layer norm, whose result is first added to `x`.
        """

        def used(rows: Tensor) -> Tensor:
            if count is None:
                return rows
            return rows.where(torch.arange(len(rows), device=rows.device)[:, None] < count, 0)

        def dropped(branch: Tensor) -> Tensor:
            if not (self.training and self.drop_rate):
                return used(branch)
            keep = 1 - self.drop_rate
            return used(branch) * x.new_empty(len(x), 1).bernoulli_(keep).div_(keep)

        if position is not None:
            x = x + position[1](used(position[0]))
        x = used(x)
        x = x + dropped(self.attention(used(self.norm(x)), neighborhoods))
        return x + dropped(self.mlp(x))


class TransitionUp(nn.Module):
    """Adds a projection of the skip to an interpolated projection of the coarser level."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.coarse, self.skip = RowMLP(in_channels, out_channels), RowMLP(*[out_channels] * 2)
        self.stride = stride

    def forward(self, x: Tensor, points: PointSet, skip: Tensor) -> Tensor:
        spread = ops.weighted_gather(self.coarse(x), *points.interpolation(self.stride))
        return spread + self.skip(skip)
