"""The head of VoxelNeXt: CenterPoint's, on sparse sites in place of a map."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse.models.dense_heads.center_head import NO_SCORE, CenterHead, CenterTargets
from mmsparse.models.flattening import flat_sites, flatten
from mmsparse.models.parts import Scale, part_class
from mmsparse.models.task_modules.site_assigner import NearestSiteAssigner
from mmsparse.models.task_modules.suppression import Candidates
from mmsparse.nn import SparseConvModule, SparseSequential, SubMConv3d, prefetch_maps
from mmsparse.registry import MODELS, TASK_UTILS
from mmsparse.sparse import CoordSet, SparseTensor
from mmsparse.utils.checks import check_count


@MODELS.register_module()
class SparseCenterHead(CenterHead):
    """Predicts scores and a box for each task at each site of the encoder's last scale.

    If that scale is more than one slice high, it is summed over its height first. Nothing is
    dense, so time and memory follow the number of voxels and not the range.

    Args:
        scales, classes, point_range, voxel_size: The detector supplies them.
        channels: Of the hidden layers.
        kernel_size: Of each branch's hidden layer, in x and y. It must be odd.
        assigner: The config of a `NearestSiteAssigner`.
        **settings: The other keys of `CenterHead`.
    """

    ignores_spare_rows = True
    takes = "sparse"
    padding = MappingProxyType({**CenterHead.padding, "score_targets": 0, "score_weights": 0})

    def __init__(
        self,
        scales: Sequence[Scale],
        classes: Sequence[str],
        point_range: Sequence[float],
        voxel_size: Sequence[float],
        channels: int = 128,
        kernel_size: int = 1,
        assigner: Mapping[str, Any] = dict(type="NearestSiteAssigner"),
        **settings: Any,
    ) -> None:
        if not check_count("kernel_size", kernel_size, 1) % 2:
            raise ValueError(f"kernel_size must be odd, not {kernel_size}")
        self.kernel_size = kernel_size
        part_class("assigner", assigner, NearestSiteAssigner, TASK_UTILS)
        width, stride, _ = scales[-1]
        cells = [(point_range[3 + i] - point_range[i]) / (voxel_size[i] * stride) for i in (1, 0)]
        super().__init__(
            width, classes, point_range, cells, channels=channels, assigner=assigner, **settings
        )

    def _hidden_layer(
        self, before: int, channels: int, norm: dict[str, Any], size: int = 3
    ) -> nn.Module:
        return SparseConvModule(before, channels, (1, size, size), norm_cfg=dict(norm, type="BN1d"))

    def _branch(self, channels: int, values: int, norm: dict[str, Any]) -> nn.Module:
        hidden = self._hidden_layer(channels, channels, norm, self.kernel_size)
        return SparseSequential(hidden, SubMConv3d(channels, values, 1))

    def prepare(self, sites: Sequence[CoordSet]) -> None:
        """Builds the kernel maps on the last of `sites`, so that `forward` never syncs."""
        prefetch_maps(self, _from_above(sites[-1]))

    def forward(self, scales: Sequence[SparseTensor]) -> SparseTensor:  # type: ignore[override]
        """Returns (N, classes + tasks * values) on a grid 1 high, from the last of `scales`.

        The columns are in the order of `CenterHead.forward`.
        """
        x = scales[-1]
        x = self.shared_conv(x if _is_flat(x.sites) else flatten([x]))
        outputs = [branch(x).features for branch in self._ordered_branches()]
        return x.with_features(torch.cat(outputs, 1))

    def targets(  # type: ignore[override]
        self,
        boxes: Tensor,
        labels: Tensor,
        velocities: Tensor | None = None,
        *,
        sites: Sequence[CoordSet],
    ) -> CenterTargets:
        """The targets of a whole batch. Boxes centred outside the range have none.

        Args:
            boxes: (B, G, 7).
            labels: (B, G), with -1 in spare rows.
            velocities: (B, G, 2), with NaN where unknown.
            sites: Of each scale.

        Returns:
            Scores (N, classes) for the N sites of the outputs, and a row for each box.
        """
        coords = _from_above(sites[-1]).coords
        corners = coords[:, 2:].flip(1).to(boxes.dtype)
        position, channels = self._locate(boxes, labels)
        sizes = boxes[..., 3:5] / self.step
        heat, rows = boxes.new_zeros(len(coords), self.num_classes), torch.zeros_like(labels)
        offsets = torch.zeros_like(position)
        for sample in range(len(boxes)):
            own = (coords[:, 0] == sample).nonzero()[:, 0]
            if not len(own):
                channels[sample] = -1
                continue
            nearest, heat[own] = self.assigner.assign(
                corners[own], position[sample], sizes[sample], channels[sample], self.num_classes
            )
            rows[sample] = own[nearest]
            offsets[sample] = position[sample] - corners[rows[sample]]
        values = self.bbox_coder.encode(boxes, offsets)
        return self._targets_at(rows, heat, channels, values, velocities)

    def loss(  # type: ignore[override]
        self, outputs: SparseTensor, targets: CenterTargets
    ) -> dict[str, Tensor]:
        """Returns the `heatmap`, `box` and any `velocity` terms of `outputs` against `targets`."""
        # With one row more, the boxes of a batch without sites have a place too.
        rows = F.pad(outputs.features.where(outputs.sites.in_use()[:, None], 0), (0, 0, 0, 1))
        return self._terms(rows[:-1, : self.num_classes], rows, targets)

    def find_boxes(self, outputs: SparseTensor, count: int) -> Candidates:  # type: ignore[override]
        """Returns the `count` best (site, class) pairs of `outputs`, in a group for each task."""
        # Rows of no sample follow, so that there are always enough.
        used, filler = outputs.sites.in_use()[:, None], (0, 0, 0, count)
        numbers = F.pad(outputs.features.where(used, 0), filler)
        coords = F.pad(outputs.coords.where(used, -1), filler, value=-1)
        samples = torch.arange(outputs.batch_size, device=coords.device)[:, None, None]
        heat = numbers[:, : self.num_classes].where(coords[:, :1] == samples, NO_SCORE)
        logits, rows, labels = self._best_pairs(heat, count)
        task = torch.arange(len(self.tasks), device=coords.device)[:, None]
        values = numbers[:, self.num_classes :].unflatten(1, (len(self.tasks), -1))[rows, task]
        return self._decoded(logits, values, labels, coords[rows][..., 2:].flip(3))


def _is_flat(sites: Any) -> bool:
    return sites.spatial_shape[0] == 1


def _from_above(sites: CoordSet) -> CoordSet:
    return sites if _is_flat(sites) else flat_sites([sites])
