"""Per-point classification with any sparse backbone."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse import ops
from mmsparse.models.base import Model, build_part
from mmsparse.models.batch import Batch
from mmsparse.models.checks import check_sizes
from mmsparse.nn import prefetch_maps
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet, SparseTensor

MAX_EXTENT = 2**24  # voxels along an axis; float32 cannot count further


class SegmentorInputs(NamedTuple):
    voxels: SparseTensor
    point_voxel: Tensor  # (P,) each point's row in `voxels`
    sizes: list[int]  # points in each sample
    labels: Tensor | None  # (V,) with -1 ignored; None outside training


@MODELS.register_module()
class VoxelSegmentor(Model):
    """A voxel takes the values and label of its first point; a point takes its voxel's class.

    Voxels lie on a grid of (x, y, z) that starts at each cloud's lowest corner. The backbone
    is given `in_channels`, maps a SparseTensor to one on the same sites and has `out_channels`.
    If it has a `stride`, the grid is at least that large.
    """

    cell: Tensor
    padding = MappingProxyType({"point_voxel": 0, "labels": -1})

    def __init__(
        self,
        classes: Sequence[str],
        voxel_size: Sequence[float],
        backbone: Mapping[str, Any],
        in_channels: int = 4,
    ) -> None:
        super().__init__(classes, in_channels)
        self.voxel_size = check_sizes("voxel_size", voxel_size)
        self.register_buffer("cell", torch.tensor(self.voxel_size), persistent=False)
        self.backbone = build_part("backbone", backbone, in_channels=in_channels)
        classifier = nn.Linear(self.backbone.out_channels, len(classes))
        nn.init.normal_(classifier.weight, std=0.01)
        nn.init.zeros_(classifier.bias)
        self.decode_head = nn.Sequential(OrderedDict(conv_seg=classifier))

    def prepare(self, batch: Batch) -> SegmentorInputs:
        # Rounding keeps order, so the bounds found on the host give the grid without a sync.
        low, high = np.round(batch.bounds / np.array(self.voxel_size, np.float32)).swapaxes(0, 1)
        extents = high - low + 1
        for name, extent in zip(batch.ids, extents, strict=True):
            if not np.isfinite(extent).all():
                raise ValueError(f"sample {name} has points that are not finite")
            if extent.max() > MAX_EXTENT:
                raise ValueError(
                    f"sample {name} spans {extent.max():.0f} voxels; the limit is {MAX_EXTENT}"
                )
        least = getattr(self.backbone, "stride", 1)
        shape = [max(int(extent), least) for extent in extents.max(0)]

        batch = batch.to(self.cell.device)
        points, sample = self._points(batch), batch["batch_index"]
        corner = torch.from_numpy(low).to(points.device).index_select(0, sample)
        cells = (points[:, :3] / self.cell).round_().sub_(corner).int()
        coords, first, inverse = ops.unique_coords(torch.cat([sample[:, None], cells], 1))
        sites = CoordSet(coords, shape, len(batch), check=False)
        prefetch_maps(self.backbone, sites)
        labels = batch["point_labels"].index_select(0, first) if self.training else None
        voxels = SparseTensor(points.index_select(0, first), sites)
        return SegmentorInputs(voxels, inverse, batch.sizes, labels)

    def forward(self, voxels: SparseTensor) -> Tensor:  # -> (V, classes) logits
        return self.decode_head(self.backbone(voxels).features)

    def loss(self, inputs: SegmentorInputs) -> dict[str, Tensor]:
        if inputs.labels is None:
            raise ValueError("the inputs have no targets: call prepare in training mode")
        counted = inputs.labels >= 0
        # Spare rows may hold anything, and NaN times a zero gradient would reach the weights.
        features = self.backbone(inputs.voxels).features.where(counted[:, None], 0)
        logits = self.decode_head(features)
        # torch's own mean runs in one CUDA block, and is NaN where every label is ignored.
        each = F.cross_entropy(logits, inputs.labels, ignore_index=-1, reduction="none")
        return {"class": each.sum() / counted.sum().clamp_min_(1)}

    def predict(self, inputs: SegmentorInputs) -> list[dict[str, np.ndarray]]:
        best, labels = self(inputs.voxels).detach().max(1)
        labels = labels.masked_fill_(~best.isfinite(), -1).index_select(0, inputs.point_voxel).cpu()
        if (labels < 0).any():
            raise FloatingPointError("the model's outputs are not finite")
        return [{"labels": part.numpy()} for part in labels.split(inputs.sizes)]
