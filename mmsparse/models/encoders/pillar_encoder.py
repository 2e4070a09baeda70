"""The encoder of PointPillars: from columns of points to a bird's-eye-view map."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from mmsparse.models.checks import MAX_COUNT, norm_arguments
from mmsparse.models.encoders.base import Encoder, Pillars
from mmsparse.models.parts import Scale
from mmsparse.ops import Norm
from mmsparse.ops.points.pillars import pillar_map
from mmsparse.ops.runtime.tracing import tracing
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet, SparseTensor
from mmsparse.utils.checks import check_count

_SLOTS_IN_A_SUM = 1024  # that float32 adds up before float64 takes over


@MODELS.register_module()
class PillarEncoder(Encoder):
    """A linear layer, a norm and a ReLU on each point, then the maximum over each pillar.

    Empty slots take part as zeros, in the maximum and in the norm's statistics, as they did when
    published weights were trained. Without gradients it is one op. Otherwise, with `absolute_xyz`
    and when it is exported, it uses plain torch operations. Its one sparse scale is the pillars.

    Args:
        in_channels, grid_shape, point_range, voxel_size: The detector supplies them.
        channels: Of the map.
        norm_eps, norm_momentum: Of the batch norm.
        absolute_xyz: The layer sees each point's own x, y and z, as in OpenPCDet. Otherwise it
            sees the offset from the pillar's centre in their place, as in mmdetection3d.
    """

    ignores_spare_rows = True
    shields_from_spare_rows = ("linear", "norm")
    takes = "pillars"
    padding = MappingProxyType({"points": 0, "coords": 0, "num_points": 0})
    out_channels: int
    origin: Tensor
    step: Tensor

    def __init__(
        self,
        in_channels: int,
        grid_shape: Sequence[int],
        point_range: Sequence[float],
        voxel_size: Sequence[float],
        channels: int = 64,
        norm_eps: float = 1e-3,
        norm_momentum: float = 0.01,
        absolute_xyz: bool = False,
    ) -> None:
        super().__init__()
        if grid_shape[0] != 1:
            raise ValueError(
                "a pillar is as high as point_range, so the z of voxel_size must be "
                f"{point_range[5] - point_range[2]:g}, not {voxel_size[2]:g}"
            )
        self.map_shape, self.absolute_xyz = tuple(grid_shape[1:]), absolute_xyz
        self.out_channels = check_count("channels", channels, 1, MAX_COUNT)
        self.scales = [Scale(channels, 1)]
        self.linear = nn.Linear(in_channels + 6, channels, bias=False)
        self.norm = nn.BatchNorm1d(channels, **norm_arguments(norm_eps, norm_momentum))
        step = torch.tensor(voxel_size)
        self.register_buffer("step", step, persistent=False)
        self.register_buffer("origin", torch.tensor(point_range[:3]) + step / 2, persistent=False)

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        offsets = [f"{axis} from the {what}" for what in ("mean", "centre") for axis in "xyz"]
        return {"linear.weight": names + offsets}

    def prepare(self, pillars: Pillars) -> list[CoordSet]:
        """Returns any sites of `pillars`. It needs no kernel map."""
        return [] if pillars.sites is None else [pillars.sites]

    def sparse_features(self, pillars: Pillars) -> list[SparseTensor]:
        """Returns the features of `pillars`, on a grid 1 high."""
        if pillars.sites is None:
            raise ValueError("sparse features need pillars that have their sites")
        rows = self._encode(pillars).where(pillars.num_points[:, None] > 0, 0)
        return [SparseTensor(rows, pillars.sites)]

    def forward(self, pillars: Pillars) -> Tensor:
        """Returns the map (B, channels, H, W) of `pillars`, with zeros where there is none."""
        weight, norm = self.linear.weight, self.norm
        fits_the_op = (
            pillars.points.dtype is weight.dtype is torch.float32 and not self.absolute_xyz
        )
        if fits_the_op and not (norm.training or torch.is_grad_enabled() or tracing()):
            shape = pillars.batch_size, *self.map_shape
            return pillar_map(*pillars[:3], shape, self.origin, self.step, weight, Norm.of(norm))

        rows, used = self._encode(pillars), pillars.num_points > 0
        height, width = self.map_shape
        sample, _, y, x = pillars.coords.long().unbind(1)
        spare = pillars.batch_size * height * width  # a cell past the maps, for padding
        cells = torch.where(used, (sample * height + y) * width + x, spare)
        maps = rows.new_zeros(spare + 1, self.out_channels).index_copy_(0, cells, rows)
        return maps[:spare].view(-1, height, width, self.out_channels).permute(0, 3, 1, 2)

    def _encode(self, pillars: Pillars) -> Tensor:  # -> (V, channels)
        features = self._describe_points(pillars)
        scale, shift = self._norm_as_affine(features, pillars.num_points > 0)
        # With the norm folded in, only one product and the maximum touch every slot.
        rows = F.linear(features, self.linear.weight * scale[:, None]).max(1).values
        return (rows + shift.to(rows.dtype)).relu()

    def _describe_points(self, pillars: Pillars) -> Tensor:  # -> (V, max_points, C + 6)
        points, counts = pillars.points, pillars.num_points[:, None, None]
        xyz = points[..., :3]
        from_mean = xyz - xyz.sum(1, keepdim=True) / counts.clamp_min(1)
        from_centre = xyz - (pillars.coords[:, None, 1:].flip(2) * self.step + self.origin)
        position = xyz if self.absolute_xyz else from_centre
        features = torch.cat([position, points[..., 3:], from_mean, from_centre], 2)
        return features * (torch.arange(points.shape[1], device=points.device)[:, None] < counts)

    def _norm_as_affine(self, features: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
        norm: Any = self.norm
        mean, variance = norm.running_mean, norm.running_var
        if norm.training:
            mean, variance = self._batch_statistics(features, used)
        scale = norm.weight * (variance + norm.eps).rsqrt()
        return scale, norm.bias - mean * scale

    def _batch_statistics(self, features: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of the linear layer's outputs, from the moments of its inputs."""
        norm: Any = Norm.of(self.norm)
        sums = _sums_of_products(features, used)
        if norm.group is not None:
            distributed.all_reduce(sums, group=norm.group)
        count, weight = sums[-1, -1], self.linear.weight.double()
        moments = sums[:-1] / count.clamp_min(1)
        mean = weight @ moments[:, -1]
        variance = (((weight @ moments[:, :-1]) * weight).sum(1) - mean.square()).clamp_min(0)
        mean, variance = mean.to(features.dtype), variance.to(features.dtype)
        with torch.no_grad():
            rate = (count > 1).to(mean.dtype) * norm.momentum
            norm.running_mean.lerp_(mean, rate)
            norm.running_var.lerp_(variance * (count / (count - 1).clamp_min(1)), rate)
            norm.num_batches_tracked.add_(1)
        return mean, variance


def _sums_of_products(features: Tensor, used: Tensor) -> Tensor:
    """The float64 (C + 1, C + 1) sums of products of `features` (V, S, C) and a 1, where `used`.

    Many cards are slow in float64. Taken about the mean, the long sums do without it.
    """
    _, slots, width = features.shape
    count = used.sum() * slots
    mean = features.sum((0, 1)) / count.clamp_min(1)
    centred = torch.addcmul(features, used[:, None, None], mean, value=-1).flatten(0, 1)
    parts = F.pad(centred, (0, 0, 0, -len(centred) % _SLOTS_IN_A_SUM))
    parts = parts.view(-1, _SLOTS_IN_A_SUM, width)
    with torch.autocast(features.device.type, enabled=False):
        spread = (parts.mT @ parts).sum(0, dtype=torch.float64)
    centre = F.pad(mean.double(), (0, 1), value=1)
    return F.pad(spread, (0, 1, 0, 1)) + count * centre.outer(centre)
