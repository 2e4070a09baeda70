"""A path for each point's own values, around a backbone that sees only voxels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmsparse import ops
from mmsparse.registry import MODELS
from mmsparse.utils.checks import check_count, check_sizes

HEIGHT_SCALES = (0.5, 2, 8, 32, 128)  # in voxels
SHAPES = ("rough", "thick", "spread", "level", "sparse", "above mean", "above lowest")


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
        neighbours: A point also reads the shape of this many nearest points, such as how flat they
            lie. That tells roofs of any pitch from trees. `predict` then replays no CUDA graph.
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
        neighbours: int = 0,
    ) -> None:
        super().__init__()
        self.channels = check_count("channels", channels, 1)
        self.out_channels = check_count("out_channels", out_channels, 1)
        self.neighbours = check_count("neighbours", neighbours)
        shapes = SHAPES if neighbours else ()
        self._derived = [*shapes, *(f"z/{scale}" for scale in HEIGHT_SCALES)]
        cell = torch.tensor(check_sizes("voxel_size", voxel_size), dtype=torch.float32)
        self.register_buffer("cell", cell, persistent=False)
        self.register_buffer("heights", cell[2] * torch.tensor(HEIGHT_SCALES), persistent=False)
        self.own = nn.Sequential(
            nn.Linear(in_channels + len(self._derived), out_channels),
            nn.ReLU(inplace=True),
            nn.Linear(out_channels, channels),
        )
        self.from_point = nn.Linear(channels, out_channels, bias=False)
        self.mix = nn.Linear(out_channels, out_channels)
        for layer in self.own:
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def follow(self, voxel_channels: int) -> None:
        """Adds the layer that reads a backbone's `voxel_channels` features."""
        self.from_voxel = nn.Linear(voxel_channels, self.out_channels)

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        return {"own.0.weight": [*names, *(f"({name})" for name in self._derived)]}

    def with_shapes(self, points: Tensor, ends: Tensor) -> Tensor:
        """Returns `points` (P, C), followed by their neighbours' shapes if the branch reads those.

        `ends` (B,) has the row at which each cloud ends.
        """
        if not self.neighbours:
            return points
        xyz = points[:, :3].contiguous()
        with torch.autocast(xyz.device.type, enabled=False):
            rows, _ = ops.packed_knn(self.neighbours, xyz, ends)
            offsets = ops.gather_rows(xyz, rows).sub_(xyz[:, None]).div_(self.cell[2])
            return torch.cat([points, _shapes(offsets)], 1)

    def describe(self, points: Tensor, cells: Tensor) -> Tensor:
        """Returns the own features (P, channels) of `points` in `cells` (P, 3).

        The points are as `with_shapes` gives them.
        """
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


def _shapes(offsets: Tensor) -> Tensor:
    """(P, K, 3) offsets of neighbours, in voxel heights -> (P, SHAPES), each within -1 and 1."""
    x, y, z = offsets.permute(2, 1, 0).contiguous()
    lowest, mean = z.amin(0), z.mean(0)
    x, y, z = x - x.mean(0), y - y.mean(0), z - mean
    xx, yy, zz, xy, xz, yz = (
        (a * b).mean(0) for a, b in ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z))
    )
    # The covariance's invariants give all that its eigenvalues would, and far sooner.
    trace, flat = xx + yy + zz + 1e-6, xx * yy - xy * xy
    minors = (flat + xx * zz - xz * xz + yy * zz - yz * yz).clamp_min(1e-4 * trace * trace)
    determinant = zz * flat - xx * yz * yz - yy * xz * xz + 2 * xy * xz * yz
    thickness = (determinant / minors).clamp_min(0).sqrt()
    shapes = (
        6 * thickness / trace.sqrt(),
        4 * thickness,
        3 * minors / (trace * trace),
        flat / minors,
        trace.sqrt() / 4,
        -mean,
        -lowest,
    )
    return torch.stack(shapes, 1).tanh()
