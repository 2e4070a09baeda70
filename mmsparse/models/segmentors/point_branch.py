"""A path for each point's own values, around a backbone that sees only voxels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmsparse import ops
from mmsparse.registry import MODELS
from mmsparse.utils.checks import check_count, check_sizes

HEIGHT_SCALES = (0.5, 2, 8, 32, 128)  # in voxels


@MODELS.register_module()
class PointBranch(nn.Module):
    """Pools points into voxels before the backbone, and tells them apart again after it.

    It reads a point's place in its voxel, its z and its other values, but not its x and y. So an
    object looks the same wherever it stands, and the order of the points does not matter.

    Args:
        in_channels: How many values a point has, x, y and z first.
        voxel_size: x, y, z.
        channels: Of a point's own features, and of the backbone's input.
        out_channels: Of what the head gets for each point.
    """

    cell: Tensor
    heights: Tensor
    ignores_spare_rows = True
    shields_from_spare_rows = ("own.0", "own.2", "from_voxel", "from_point", "mix")

    def __init__(
        self,
        in_channels: int,
        voxel_size: Sequence[float],
        channels: int = 16,
        out_channels: int = 32,
    ) -> None:
        super().__init__()
        self.channels = check_count("channels", channels, 1)
        self.out_channels = check_count("out_channels", out_channels, 1)
        cell = torch.tensor(check_sizes("voxel_size", voxel_size), dtype=torch.float32)
        self.register_buffer("cell", cell, persistent=False)
        self.register_buffer("heights", cell[2] * torch.tensor(HEIGHT_SCALES), persistent=False)
        self.own = nn.Sequential(
            nn.Linear(in_channels + len(HEIGHT_SCALES), out_channels),
            nn.ReLU(inplace=True),
            nn.Linear(out_channels, channels),
        )
        self.from_point = nn.Linear(channels, out_channels, bias=False)
        self.mix = nn.Linear(out_channels, out_channels)
        for layer in (self.own[0], self.own[2]):
            nn.init.kaiming_normal_(layer.weight)

    def follow(self, voxel_channels: int) -> None:
        """Adds the layer that reads a backbone's `voxel_channels` features."""
        self.from_voxel = nn.Linear(voxel_channels, self.out_channels)

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        return {"own.0.weight": [*names, *(f"z in {scale} voxels" for scale in HEIGHT_SCALES)]}

    def describe(self, points: Tensor, cells: Tensor) -> Tensor:
        """Returns the own features (P, channels) of `points` (P, C) in `cells` (P, 3)."""
        within = (points[:, :3] / self.cell - cells).to(points.dtype)
        heights = (points[:, 2:3] / self.heights).tanh()
        return self.own(torch.cat([2 * within, points[:, 3:], heights], 1))

    def forward(self, own: Tensor, voxels: Tensor, segments: ops.Segments) -> Tensor:
        """Returns (P, out_channels) from the points' `own` features and their `voxels` (V, C).

        `segments` has each point's voxel.
        """
        # A spare voxel may hold anything, and NaN times a zero gradient would reach the weights.
        around = ops.segment_broadcast(voxels, segments)
        return self.mix((self.from_voxel(around) + self.from_point(own)).relu_()).relu_()
