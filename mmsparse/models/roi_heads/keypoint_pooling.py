"""PV-RCNN's pooling: keypoints sum up the scene, and grid points read the keypoints."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmsparse import ops
from mmsparse.models.checks import MAX_COUNT, check_stages
from mmsparse.models.losses.detection import FocalLoss
from mmsparse.models.parts import FeatureLayout
from mmsparse.models.roi_heads.base import FirstStage, RawPoints, TrueBoxes
from mmsparse.models.roi_heads.layers import DenseStack, LinearNorm
from mmsparse.models.roi_heads.neighbours import Neighbours, Places, VoxelPlaces
from mmsparse.models.roi_heads.pooling import RoIPooling, chosen_scales
from mmsparse.models.roi_heads.set_abstraction import SetAbstraction
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet
from mmsparse.utils.checks import check_count

MARGIN = 0.1  # keypoints this close outside a box are neither object nor background


class Keypoints(NamedTuple):
    """The K keypoints of each sample, and their neighbours.

    Attributes:
        xyz: (B, K, 3), infinite for a sample with no points.
        point_fields: (P, C - 3), the raw points' values after x, y and z.
        neighbours: For the raw points and then for each scale, those of each radius.
    """

    xyz: Tensor
    point_fields: Tensor
    neighbours: list[list[Neighbours]]


@MODELS.register_module()
class KeypointPooling(RoIPooling):
    """PV-RCNN's pooling. Keypoints gather from the map, the raw points and the encoder's voxels.

    Each is weighed by a learnt score for lying on an object, and the grid points gather from them.
    A set of balls is a dict of `radii`, as many counts of `neighbours`, and each ball's `channels`.

    Args:
        layout, point_channels, point_range, voxel_size: The head supplies them.
        keypoints: How many are spread over the points of a cloud.
        point_balls: The balls in which a keypoint reads the raw points.
        scales: Which of the encoder's sparse scales it reads. 0 is the finest.
        scale_balls: The balls for each of those.
        channels: Of a keypoint.
        score_channels: Of the hidden layers that score it.
        grid_balls: The balls in which a grid point reads the keypoints.
        any_height: Points above and below `point_range` count too, as in OpenPCDet.
    """

    ignores_spare_rows = True
    padding = MappingProxyType({"point_fields": 0})
    low: Tensor
    high: Tensor
    cell: Tensor

    def __init__(
        self,
        layout: FeatureLayout,
        point_channels: int,
        point_range: Sequence[float],
        voxel_size: Sequence[float],
        keypoints: int = 2048,
        point_balls: Mapping[str, Any] = dict(radii=(0.4, 0.8), neighbours=(16, 16), channels=16),
        scales: Sequence[int] = (0, 1, 2, 3),
        scale_balls: Sequence[Mapping[str, Any]] = (
            dict(radii=(0.4, 0.8), neighbours=(16, 16), channels=16),
            dict(radii=(0.8, 1.2), neighbours=(16, 32), channels=32),
            dict(radii=(1.2, 2.4), neighbours=(16, 32), channels=64),
            dict(radii=(2.4, 4.8), neighbours=(16, 32), channels=64),
        ),
        channels: int = 128,
        score_channels: Sequence[int] = (256, 256),
        grid_balls: Mapping[str, Any] = dict(radii=(0.8, 1.6), neighbours=(16, 16), channels=64),
        any_height: bool = False,
    ) -> None:
        super().__init__()
        chosen = chosen_scales(layout, scales)
        if not isinstance(scale_balls, Sequence) or len(scale_balls) != len(chosen):
            raise ValueError(f"scale_balls needs an entry for each of the scales {list(scales)}")
        self.scales, self.keypoints = list(scales), check_count("keypoints", keypoints, 1)
        self.places = nn.ModuleList(VoxelPlaces(one, point_range, voxel_size) for one in chosen)
        sources = [SetAbstraction("point_balls", point_channels - 3, point_balls)]
        for index, (scale, balls) in enumerate(zip(chosen, scale_balls, strict=True)):
            sources.append(SetAbstraction(f"scale_balls[{index}]", scale.channels, balls))
        self.sources: Any = nn.ModuleList(sources)
        map_channels, stride = (0, 1) if layout.encoded is None else layout.encoded[:2]
        gathered = map_channels + sum(source.out_channels for source in sources)
        self.fusion = LinearNorm(gathered, check_count("channels", channels, 1, MAX_COUNT))
        widths = [gathered, *check_stages("score_channels", score_channels)]
        self.score, self.loss_score = DenseStack(widths, outputs=1), FocalLoss(["object"])
        self.to_grid = SetAbstraction("grid_balls", channels, grid_balls)
        self.out_channels = self.to_grid.out_channels
        cell = [size * stride for size in voxel_size[:2]]
        low, high = torch.tensor(point_range, dtype=torch.float32).view(2, 3)
        if any_height:
            low[2], high[2] = torch.finfo(low.dtype).min, torch.finfo(low.dtype).max
        for name, values in (("low", low), ("high", high), ("cell", torch.tensor(cell))):
            self.register_buffer(name, values.clone(), persistent=False)

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        balls = range(len(self.sources[0].balls)) if len(names) > 3 else ()
        return {f"sources.0.balls.{ball}.feature.weight": names[3:] for ball in balls}

    def prepare(self, points: RawPoints, sites: Sequence[CoordSet]) -> Keypoints:
        """Returns the keypoints of `points`, with their neighbours among those and the `sites`."""
        xyz, fields = points.raw_points[:, :3], points.raw_points[:, 3:]
        samples = points.batch_index.where(((xyz >= self.low) & (xyz <= self.high)).all(1), -1)
        places = [Places.of(xyz, samples, samples, points.batch_size)]
        places += [find(sites[one]) for find, one in zip(self.places, self.scales, strict=True)]
        keypoints = self._spread_over(places[0])
        found = [one.search(own, keypoints) for one, own in zip(self.sources, places, strict=True)]
        return Keypoints(keypoints, fields.where(samples[:, None] >= 0, 0), found)

    def _spread_over(self, points: Places) -> Tensor:
        """(B, K, 3). A cloud with fewer points repeats them in turn."""
        samples, count, device = points.sizes.shape[0], self.keypoints, points.sizes.device
        ends = torch.arange(1, samples + 1, device=device) * count
        picks = ops.packed_furthest_point_sample(
            points.place_xyz, points.stacked_sizes().cumsum(0), ends, samples * count
        )
        turns = torch.arange(count, device=device) % points.sizes.clamp_min(1)[:, None]
        return points.place_xyz[picks.view(samples, count).gather(1, turns)]

    def forward(
        self, stage: FirstStage, grid: Tensor, targets: TrueBoxes | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the features of `stage` at `grid` (B, Q, 3), and the loss for any `targets`."""
        xyz = stage.points.xyz
        gathered = self._gather(stage)
        logits = self.score(gathered)
        features = self.fusion(gathered) * logits.sigmoid()
        rows = torch.arange(features.shape[0], dtype=torch.int32, device=xyz.device)
        sizes = torch.full(xyz.shape[:1], self.keypoints, device=xyz.device)
        found = self.to_grid.search(Places(xyz.flatten(0, 1), rows, sizes), grid)
        terms = {} if targets is None else {"keypoint": self._loss(logits, xyz, targets)}
        return self.to_grid(features, found), terms

    def _gather(self, stage: FirstStage) -> Tensor:
        """(B * K, all channels)."""
        keypoints, encoded = stage.points, stage.features.encoded
        features = [keypoints.point_fields.to(self.low.dtype)]
        for voxels in (stage.features.scales[scale] for scale in self.scales):
            features.append(voxels.features.where(voxels.sites.in_use()[:, None], 0))
        parts = [] if encoded is None else [self._read_map(encoded, keypoints.xyz)]
        for source, own, found in zip(self.sources, features, keypoints.neighbours, strict=True):
            parts.append(source(own, found))
        return torch.cat(parts, 1)

    def _read_map(self, encoded: Tensor, xyz: Tensor) -> Tensor:
        """Interpolates between cells' low corners. Past the last of those it gives zeros."""
        samples, channels, height, width = encoded.shape
        x, y = ((xyz - self.low)[..., :2] / self.cell).unbind(2)
        inside = (x < width - 1) & (y < height - 1)
        x, y = x.where(inside, 0), y.where(inside, 0)
        first_rows = torch.arange(samples, device=xyz.device)[:, None] * height
        first = (first_rows + y.long()) * width + x.long()
        rows = torch.stack([first, first + 1, first + width, first + width + 1], 2)
        x, y = x.frac(), y.frac()
        weights = torch.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y], 2)
        cells = encoded.permute(0, 2, 3, 1).reshape(-1, channels)
        rows = rows.where(inside[..., None], -1)
        return ops.weighted_gather(cells, rows.flatten(0, 1), weights.flatten(0, 1))

    def _loss(self, logits: Tensor, xyz: Tensor, targets: TrueBoxes) -> Tensor:
        boxes = targets.boxes.where(targets.labels[..., None] >= 0, math.nan)
        xy, bottom, size, yaw = boxes.split([2, 1, 3, 1], 2)
        grown = torch.cat([xy, bottom - MARGIN, size + 2 * MARGIN, yaw], 2)
        inside, close = (ops.points_in_boxes_part(xyz, one) >= 0 for one in (boxes, grown))
        counted = (inside | ~close) & xyz[..., 0].isfinite()
        signs, weights = self.loss_score.prepare(
            inside.view(-1, 1).to(self.low.dtype), counted.view(-1, 1)
        )
        return self.loss_score(logits, signs, weights).sum() / inside.sum().clamp_min(1)
