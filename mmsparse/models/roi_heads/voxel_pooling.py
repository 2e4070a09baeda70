"""Voxel R-CNN's pooling: grid points read the encoder's voxels around them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmsparse import ops
from mmsparse.models.checks import MAX_COUNT
from mmsparse.models.parts import FeatureLayout
from mmsparse.models.roi_heads.base import FirstStage, RawPoints, TrueBoxes
from mmsparse.models.roi_heads.folded_norm import pair_sums, scale_and_shift
from mmsparse.models.roi_heads.layers import LinearNorm
from mmsparse.models.roi_heads.neighbours import PLACES_PADDING, Neighbours, Places, VoxelPlaces
from mmsparse.models.roi_heads.pooling import RoIPooling, chosen_scales
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet, SparseTensor
from mmsparse.utils.checks import check_count, check_sizes


class ScalePooling(nn.Module):
    """A layer on the voxels plus one on their offsets, a ReLU, a maximum and a last layer."""

    ignores_spare_rows = True
    shields_from_spare_rows = ("position", "position_norm")

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.before = LinearNorm(in_channels, channels, relu=False)
        self.position = nn.Linear(3, channels, bias=False)
        self.position_norm = nn.BatchNorm1d(channels)
        self.after = LinearNorm(channels, channels)
        for layer in (self.before.linear, self.position, self.after.linear):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, voxels: SparseTensor, neighbours: Neighbours) -> Tensor:
        features, weight = self.before(voxels.features, voxels.sites.count), self.position.weight
        sums = pair_sums(neighbours, weight) if self.position_norm.training else None
        scale, shift = scale_and_shift(self.position_norm, sums)
        return self.after(ops.neighbour_max(features, *neighbours, weight * scale[:, None], shift))


@MODELS.register_module()
class VoxelPooling(RoIPooling):
    """Voxel R-CNN's pooling: at several scales, a maximum over the voxels near each grid point.

    Args:
        layout, point_channels, point_range, voxel_size: The head supplies them.
        scales: Which of the encoder's sparse scales are read. 0 is the finest.
        radii: For each, how far a voxel's centre may be from the grid point.
        neighbours: The most voxels that a grid point reads of a scale.
        channels: What each scale gives.
    """

    ignores_spare_rows = True
    padding = PLACES_PADDING

    def __init__(
        self,
        layout: FeatureLayout,
        point_channels: int,
        point_range: Sequence[float],
        voxel_size: Sequence[float],
        scales: Sequence[int] = (1, 2, 3),
        radii: Sequence[float] = (0.4, 0.8, 1.6),
        neighbours: int = 16,
        channels: int = 32,
    ) -> None:
        super().__init__()
        chosen = chosen_scales(layout, scales)
        check_count("the number of scales", len(chosen), 1)
        self.scales, self.radii = list(scales), check_sizes("radii", radii, len(chosen))
        self.slots = check_count("neighbours", neighbours, 1, MAX_COUNT)
        self.out_channels = check_count("channels", channels, 1, MAX_COUNT) * len(chosen)
        self.places = nn.ModuleList(VoxelPlaces(one, point_range, voxel_size) for one in chosen)
        self.levels = nn.ModuleList(ScalePooling(one.channels, channels) for one in chosen)

    def prepare(self, points: RawPoints, sites: Sequence[CoordSet]) -> list[Places]:
        """Returns where the `sites` of each chosen scale lie. The `points` are not read."""
        return [find(sites[scale]) for find, scale in zip(self.places, self.scales, strict=True)]

    def forward(
        self, stage: FirstStage, grid: Tensor, targets: TrueBoxes | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the features of `stage` at `grid` (B, Q, 3), and no loss for `targets`."""
        parts = zip(self.levels, self.scales, stage.points, self.radii, strict=True)
        pooled = [
            level(stage.features.scales[scale], places.near(grid, radius, self.slots))
            for level, scale, places, radius in parts
        ]
        return torch.cat(pooled, 1), {}
