"""What the point backbones share."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from mmsparse import ops
from mmsparse.graphs.obstacles import unwatched
from mmsparse.nn.point_parts import RowMLP
from mmsparse.ops.runtime.precision import as_type, autocast_dtype
from mmsparse.sparse import CoordSet, PointSet, SparseTensor
from mmsparse.utils.checks import check_count, check_fraction

OFFSETS = [f"offset in {axis}" for axis in "xyz"]  # columns that come before a neighbour's features


def _cloud_sizes(sites: CoordSet) -> list[int] | Tensor:
    """The rows of each sample, by which `sites` are sorted. In a graph they stay on the device."""
    if sites.count is None and sites.batch_size == 1:
        return [sites.coords.shape[0]]
    samples = torch.arange(sites.batch_size + 1, dtype=torch.int32, device=sites.coords.device)
    own = sites.coords[:, 0].where(sites.in_use(), sites.batch_size)
    sizes = torch.searchsorted(own, samples).diff()
    return sizes.tolist() if sites.count is None else sizes


def point_levels(voxels: SparseTensor, stride: int, count: int) -> list[PointSet]:
    """The voxels' points, whose positions are their first features, and ever coarser samples."""
    levels = [PointSet(voxels.features[:, :3], _cloud_sizes(voxels.sites))]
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

    @property
    def shields_from_spare_rows(self) -> list[str]:
        """The parts whose gradients it keeps the spare rows of a graph out of."""
        parts = [("norm", self.norm), *self.mlp.named_modules(prefix="mlp")]
        return [name for name, part in parts if type(part) in (nn.LayerNorm, nn.Linear)]

    def forward(
        self,
        x: Tensor,
        neighborhoods: Any,
        count: Tensor | None = None,
        position: tuple[Tensor, nn.LayerNorm] | None = None,
    ) -> Tensor:
        """Returns (N, C) features, with zeros in spare rows. Under autocast they have its type.

        Args:
            x: (N, C) features.
            neighborhoods: What the attention takes after the features.
            count: (1,) int32: how many leading rows are in use, if the rest are spare.
            position: (N, C) features and their layer norm, whose result is first added to `x`.
        """
        x, branch, branch_norm = as_type(x, autocast_dtype(x) or x.dtype), None, None
        if position is not None:
            branch, branch_norm = as_type(position[0], x.dtype), position[1]
        rate = self.drop_rate if self.training else 0.0
        x, normed = _add_norm(x, branch, self.norm, branch_norm, 0.0, count)
        branch = self.attention(normed, neighborhoods)
        if _is_plain_mlp(self.mlp):
            x, normed = _add_norm(x, branch, self.mlp[0], None, rate, count)
            first, second = cast(nn.Linear, self.mlp[1]), cast(nn.Linear, self.mlp[3])
            layers = first.weight, first.bias, second.weight, second.bias
            branch = ops.gelu_mlp(normed, *layers, count)
        else:
            x, _ = ops.add_layer_norm(x, branch, drop_rate=rate, count=count)
            branch = self.mlp(x)
        return ops.add_layer_norm(x, branch, drop_rate=rate, count=count)[0]


def _is_plain_mlp(mlp: nn.Sequential) -> bool:
    """Whether nobody could tell that the parts of `mlp` are not called."""
    kinds = [nn.LayerNorm, nn.Linear, nn.GELU, nn.Linear]
    plain = list(map(type, mlp)) == kinds and mlp[2].approximate == "none"
    return plain and unwatched(mlp) and all(map(unwatched, mlp))


def _add_norm(
    x: Tensor,
    branch: Tensor | None,
    norm: nn.Module,
    branch_norm: nn.Module | None,
    drop_rate: float,
    count: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`ops.add_layer_norm` with modules. One that is watched or of another kind is called."""
    state, branch_state = _fusable(norm), _fusable(branch_norm)
    if branch_norm is not None and branch_state is None:
        branch = branch_norm(branch)
    x, normed = ops.add_layer_norm(x, branch, state, branch_state, drop_rate, count)
    return x, norm(x) if state is None else normed


def _fusable(norm: nn.Module | None) -> ops.RowNorm | None:
    if type(norm) is not nn.LayerNorm or not unwatched(norm):
        return None
    return ops.RowNorm(norm.weight, norm.bias, norm.eps)


class TransitionUp(nn.Module):
    """Adds a projection of the skip to an interpolated projection of the coarser level."""

    ignores_spare_rows = "in inference"

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.coarse, self.skip = RowMLP(in_channels, out_channels), RowMLP(*[out_channels] * 2)
        self.stride = stride

    def forward(self, x: Tensor, points: PointSet, skip: Tensor) -> Tensor:
        spread = ops.weighted_gather(self.coarse(x), *points.interpolation(self.stride))
        return spread + self.skip(skip)
