"""Point Transformer, a U-Net of vector attention."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from mmsparse import ops
from mmsparse.models.backbones.point_parts import TransitionUp, norm_columns, point_levels
from mmsparse.models.checks import check_stages
from mmsparse.nn import PointTransformerAttention, SetAbstraction
from mmsparse.nn.fusion import normalize
from mmsparse.nn.point_parts import RowMLP
from mmsparse.registry import MODELS
from mmsparse.sparse import PointSet, SparseTensor
from mmsparse.utils.checks import check_count


class Geometry(NamedTuple):
    levels: list[PointSet]
    clouds: ops.Segments  # of the coarsest level


class _Block(nn.Module):
    ignores_spare_rows = "in inference"

    def __init__(self, channels: int, neighbors: int, share: int) -> None:
        super().__init__()
        self.before = RowMLP(channels, channels)
        self.attention = PointTransformerAttention(channels, neighbors, share)
        self.attention_norm = nn.BatchNorm1d(channels)
        self.linear = nn.Linear(channels, channels, bias=False)
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor, points: PointSet) -> Tensor:
        hidden = normalize(self.attention(self.before(x), points), self.attention_norm)
        return normalize(self.linear(hidden), self.norm, residual=x)


@MODELS.register_module()
class PointTransformer(nn.Module):
    """The decoder has one block a level, and starts by giving each point its cloud's mean.

    Args:
        in_channels: How many values a point has, x, y and z first.
        channels, blocks, neighbors: For each level of the encoder, finest first.
        sample_stride: Each level after the first keeps one point in this many.
        share: As in `PointTransformerAttention`.
    """

    ignores_spare_rows = "in inference"

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int] = (32, 64, 128, 256, 512),
        blocks: Sequence[int] = (1, 1, 1, 1, 1),
        neighbors: Sequence[int] = (8, 16, 16, 16, 16),
        sample_stride: int = 4,
        share: int = 8,
    ) -> None:
        super().__init__()
        count = len(check_stages("channels", channels))
        check_stages("blocks", blocks, count)
        self.neighbors = check_stages("neighbors", neighbors, count)
        self.sample_stride = stride = check_count("sample_stride", sample_stride, 1)
        self.input_norm = nn.BatchNorm1d(in_channels)
        self.stem = RowMLP(in_channels, channels[0])
        self.down, self.encoder = nn.ModuleList(), nn.ModuleList()
        self.up, self.decoder = nn.ModuleList(), nn.ModuleList()
        for level, (width, depth, near) in enumerate(zip(channels, blocks, neighbors, strict=True)):
            if level:
                self.down.append(SetAbstraction(channels[level - 1], [width], stride, near))
                self.up.append(TransitionUp(width, channels[level - 1], stride))
            self.encoder.append(nn.ModuleList(_Block(width, near, share) for _ in range(depth)))
            self.decoder.append(_Block(width, near, share))
        self.summary = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.merge = RowMLP(2 * width, width)
        self.head = RowMLP(channels[0], channels[0])
        self.out_channels = channels[0]

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        return norm_columns(names) | {"stem.linears.0.weight": names}

    def prepare(self, voxels: SparseTensor) -> Geometry:
        """Returns the sampled points of each level, and their neighbours, for `voxels`."""
        levels = point_levels(voxels, self.sample_stride, len(self.neighbors))
        for level, count in enumerate(self.neighbors):
            levels[level].neighbors(count)
            if level:
                levels[level - 1].neighbors(count, self.sample_stride)
        return Geometry(levels, ops.Segments(levels[-1].clouds(), voxels.batch_size))

    def forward(self, voxels: SparseTensor, geometry: Geometry) -> SparseTensor:
        """Returns (V, out_channels) on the sites of `voxels`. `geometry` is from `prepare`."""
        levels, clouds = geometry
        x = self.stem(normalize(voxels.features, self.input_norm, relu=False))
        skips = []
        for level, blocks in enumerate(self.encoder):
            if level:
                skips.append(x)
                x = self.down[level - 1](x, levels[level - 1])
            for block in blocks.children():
                x = block(x, levels[level])
        summary = self.summary(ops.segment_reduce(x, clouds, "mean"))
        x = self.merge(ops.segment_broadcast(summary, clouds, x, "concatenate"))
        x = self.decoder[-1](x, levels[-1])
        for level in reversed(range(len(skips))):
            x = self.decoder[level](self.up[level](x, levels[level], skips.pop()), levels[level])
        return voxels.replace_features(self.head(x))
