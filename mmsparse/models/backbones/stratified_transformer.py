"""Stratified Transformer, a U-Net of window attention with sparse distant keys."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmsparse import ops
from mmsparse.models.backbones.point_parts import (
    OFFSETS,
    TransformerBlock,
    TransitionUp,
    drop_rates,
    norm_columns,
    point_levels,
)
from mmsparse.models.checks import check_stages
from mmsparse.nn import SetAbstraction, StratifiedAttention
from mmsparse.nn.fusion import normalize
from mmsparse.nn.point_parts import RowMLP
from mmsparse.ops.attention.stratified import padded_stratified_pairs
from mmsparse.registry import MODELS
from mmsparse.sparse import PointSet, SparseTensor
from mmsparse.sparse.room import reserve_rows
from mmsparse.utils.checks import check_count


class Level(NamedTuple):
    points: PointSet
    pairs: Sequence[ops.PairList]  # for plain windows, then for shifted ones
    refusals: Sequence[Tensor] = ()  # in a CUDA graph, for each: true if they could not be listed


@MODELS.register_module()
class StratifiedTransformer(nn.Module):
    """The first embedding and the steps down are `SetAbstraction` layers.

    Args:
        in_channels: How many values a point has, x, y and z first.
        channels, blocks, num_heads: For each level, finest first.
        window_size, quant_size: Of the first level, in the cloud's units. They double at each next.
        sample_stride: Each level after the first keeps one point in this many.
        key_stride: One point in this many is a distant key.
        neighbors: Of the `SetAbstraction` layers.
        mlp_ratio: How many times wider than its block an MLP is.
        drop_path: The last block's rate of stochastic depth.
    """

    ignores_spare_rows = "in inference"

    def __init__(
        self,
        in_channels: int,
        window_size: float,
        quant_size: float,
        channels: Sequence[int] = (48, 96, 192, 384),
        blocks: Sequence[int] = (2, 2, 6, 2),
        num_heads: Sequence[int] = (3, 6, 12, 24),
        sample_stride: int = 4,
        key_stride: int = 8,
        neighbors: int = 16,
        mlp_ratio: int = 4,
        drop_path: float = 0.3,
    ) -> None:
        super().__init__()
        count = len(check_stages("channels", channels))
        self.blocks = check_stages("blocks", blocks, count)
        check_stages("num_heads", num_heads, count)
        self.sample_stride = stride = check_count("sample_stride", sample_stride, 1)
        self.key_stride, self.neighbors = check_count("key_stride", key_stride, 1), neighbors
        self.windows = [(window_size * 2**level, quant_size * 2**level) for level in range(count)]
        rates = drop_rates(drop_path, sum(blocks))
        self.input_norm = nn.BatchNorm1d(in_channels)
        self.down, self.encoder, self.up = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        before = in_channels
        for level, width in enumerate(channels):
            widths, step = ([width], stride) if level else ([width, width], 1)
            self.down.append(SetAbstraction(before, widths, step, neighbors))
            stage = nn.ModuleList()
            for _ in range(blocks[level]):
                attention = StratifiedAttention(width, num_heads[level], *self.windows[level])
                stage.append(TransformerBlock(attention, width, mlp_ratio, next(rates)))
            self.encoder.append(stage)
            if level:
                self.up.append(TransitionUp(width, before, stride))
            before = width
        self.head = RowMLP(channels[0], channels[0])
        self.out_channels = channels[0]

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        return norm_columns(names) | {"down.0.mlp.linears.0.weight": OFFSETS + names}

    def prepare(self, voxels: SparseTensor) -> list[Level]:
        """Returns the sampled points of each level, and their windows' pairs, for `voxels`."""
        sets = point_levels(voxels, self.sample_stride, len(self.blocks))
        sets[0].neighbors(self.neighbors)
        for points in sets[:-1]:
            points.neighbors(self.neighbors, self.sample_stride)
        levels = []
        for points, window, blocks in zip(sets, self.windows, self.blocks, strict=True):
            arguments = points.xyz, points.offset, points.sampled_rows(self.key_stride), *window
            shifts = (False, True)[:blocks]
            if voxels.sites.count is None:
                levels.append(Level(points, [ops.stratified_pairs(*arguments, s) for s in shifts]))
            else:
                found = [padded_stratified_pairs(*arguments, s, reserve_rows) for s in shifts]
                levels.append(Level(points, *zip(*found, strict=True)))
        return levels

    def forward(self, voxels: SparseTensor, levels: Sequence[Level]) -> SparseTensor:
        """Returns (V, out_channels) on the sites of `voxels`. `levels` is from `prepare`."""
        x = normalize(voxels.features, self.input_norm, relu=False)
        source, skips = levels[0].points, []
        for down, stage, (points, pairs, _) in zip(self.down, self.encoder, levels, strict=True):
            x = down(x, source)
            for index, block in enumerate(stage.children()):
                x = block(x, pairs[index % 2])
            source = points
            skips.append((points, x))
        for up, skip in zip(reversed(self.up), reversed(skips[:-1]), strict=True):
            x = up(x, *skip)
        x = self.head(x)
        if refusals := [one for level in levels for one in level.refusals]:
            # A graph cannot raise. On NaN, `predict` runs again without one and names the cause.
            x = x.masked_fill(torch.stack(refusals).any(), torch.nan)
        return voxels.replace_features(x)
