"""Per-point classification with any sparse or point backbone."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsparse import ops
from mmsparse.models.base import Model, build_part, keeps
from mmsparse.models.checks import NOT_FINITE
from mmsparse.models.segmentors.blocks import Blocks
from mmsparse.models.segmentors.padded_voxels import cloud_bounds, distinct_sites
from mmsparse.models.segmentors.point_branch import PointBranch
from mmsparse.models.voting import build_test_augmentation
from mmsparse.nn import prefetch_maps
from mmsparse.ops.points.voxel_grid import MAX_EXTENT
from mmsparse.ops.runtime.tracing import tracing
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet, SparseTensor
from mmsparse.structures import Batch, Field
from mmsparse.utils.checks import check_sizes

_OVERFLOWED = -2  # in place of a label
# Points that are stored in millimetres often lie on a floor's border, where the last bit decides.
_ROUNDING_TYPES = {"nearest": torch.float32, "floor": torch.float64}


class SegmentorInputs(NamedTuple):
    voxels: SparseTensor
    point_voxel: Tensor  # (P,) each point's row in `voxels`
    sizes: list[int]  # points in each sample
    labels: Tensor | None  # (V,), or (P,) with a point branch. -1 is ignored. Only in training
    geometry: Any = None  # from the backbone's `prepare`, if it has one
    points: Tensor | None = None  # for a point branch, from its `with_shapes`


@MODELS.register_module()
class VoxelSegmentor(Model):
    """A voxel takes the values and label of its first point; a point takes its voxel's class.

    With a `point_branch`, a voxel pools all its points, and each point gets a class of its own.

    Voxels lie on a grid of (x, y, z) that starts at each cloud's lowest corner. The backbone
    is given `in_channels`, maps a SparseTensor to one on the same sites and has `out_channels`.
    If it has a `stride`, the grid is at least that large; if a `max_extent`, at most that.

    A backbone with a `prepare(voxels)` is called with that method's result as a second argument.
    One with a `penalties()` adds those terms to the loss.

    Args:
        classes: The names of the classes.
        voxel_size: x, y, z.
        backbone: Its config.
        in_channels: How many values a point has, x, y and z among them.
        centred: Give the backbone x and y from the middle of each sample or block.
        block_size: Predict in columns of this extent in x and y: one number, or two.
        block_overlap: The least share of a block that the next one covers too.
        block_points: Predict a block with more points in random parts of this many.
        decode_head: The head's config, by default a `LinearHead`'s. A head is given `in_channels`
            and `classes`. It maps features (V, C) to logits (V, classes), and its
            `loss(features, labels)` gives a dict of terms.
        rounding: Whether a point's cell is the "nearest" multiple of `voxel_size`, or the "floor".
        test_augmentation: The `scales`, `angles` and `flips` of the copies of a cloud that vote in
            `mmsparse test`, and in `predict` on request.
        point_branch: The config of a `PointBranch`. The backbone then reads that branch's
            features, and the head a row for each point.
        aligned: Start the grid at a multiple of the backbone's `stride`, so that a point's voxel
            at every level does not depend on the other points.

    Attributes:
        voting: None, or while `predict` votes, the `Field` that says which values of a point turn.
    """

    cell: Tensor
    point_branch: PointBranch | None
    ignores_spare_rows = True
    padding: Mapping[str, float] | None = MappingProxyType({"point_voxel": 0, "labels": -1})

    def __init__(
        self,
        classes: Sequence[str],
        voxel_size: Sequence[float],
        backbone: Mapping[str, Any],
        in_channels: int = 4,
        centred: bool = False,
        block_size: float | Sequence[float] | None = None,
        block_overlap: float = 0.25,
        block_points: int | None = None,
        decode_head: Mapping[str, Any] | None = None,
        rounding: str = "nearest",
        test_augmentation: Mapping[str, Any] | None = None,
        point_branch: Mapping[str, Any] | None = None,
        aligned: bool = False,
    ) -> None:
        super().__init__(classes, in_channels)
        self.voxel_size = check_sizes("voxel_size", voxel_size)
        if rounding not in _ROUNDING_TYPES:
            raise ValueError(f"rounding must be nearest or floor, not {rounding!r}")
        self.rounding = rounding
        cell = torch.tensor(self.voxel_size, dtype=_ROUNDING_TYPES[rounding])
        self.register_buffer("cell", cell, persistent=False)
        self.aligned, self.point_branch, width = aligned, None, in_channels
        if point_branch is not None:
            self.point_branch = build_part(
                "point_branch", point_branch, in_channels=width, voxel_size=self.voxel_size
            )
            self.padding = {"point_voxel": -1, "labels": -1, "points": 0}
            width = self.point_branch.channels
        self.backbone = build_part("backbone", backbone, in_channels=width)
        if not hasattr(self.backbone, "out_channels"):
            raise ValueError("backbone needs an attribute out_channels, the width of its features")
        if self.point_branch is not None:
            if hasattr(self.backbone, "prepare"):
                raise ValueError("point_branch needs a sparse convolutional backbone, as MinkUNet")
            self.point_branch.follow(self.backbone.out_channels)
        self.decode_head = build_part(
            "decode_head",
            {"type": "LinearHead"} if decode_head is None else decode_head,
            in_channels=(self.point_branch or self.backbone).out_channels,
            classes=self.classes,
        )
        if not hasattr(self.decode_head, "loss"):
            raise ValueError(
                "decode_head needs a method loss(features, labels), as a SegmentationHead has"
            )
        self.centred = centred
        self.blocks = None
        if block_size is not None:
            self.blocks = Blocks(block_size, block_overlap, block_points)
            if any(np.less(self.blocks.size, self.voxel_size[:2])):
                raise ValueError(f"block_size {block_size} is smaller than a voxel")
        elif block_points is not None:
            raise ValueError("block_points needs a block_size")
        self.test_augmentation = build_test_augmentation(test_augmentation)
        self.voting: Field | None = None

    def prepare(self, batch: Batch) -> SegmentorInputs | Batch:
        """Returns the voxels of `batch`, with their labels in training mode.

        A batch to be predicted in blocks or by voting stays as it is: `predict` prepares each pass.
        """
        if self.training or self._needs_one_pass():
            return self._voxelize(batch)
        self._grids(batch)
        self._points(batch)
        return batch

    def _needs_one_pass(self) -> bool:
        return self.blocks is None and self.voting is None

    def _grids(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's lowest cell and its extent in cells, both (B, 3)."""
        # Rounding keeps order, so the bounds found on the host give the grid without a sync.
        size = torch.tensor(self.voxel_size, dtype=_ROUNDING_TYPES[self.rounding])
        bounds = self.cells(torch.from_numpy(batch.bounds), size).unbind(1)
        low, extents = (one.numpy() for one in self.grid(*bounds))
        for name, extent in zip(batch.ids, extents, strict=True):
            if not np.isfinite(extent).all():
                raise ValueError(f"sample {name} has points that are not finite")
            self._check_extent(f"sample {name}", extent.max())
        return low, extents

    def _check_extent(self, name: str, voxels: float) -> None:
        if voxels > (most := getattr(self.backbone, "max_extent", MAX_EXTENT)):
            raise ValueError(
                f"{name} spans {voxels:.0f} voxels; the limit is {most}. Remove stray points, "
                "or use larger voxels or blocks"
            )

    def cells(self, xyz: Tensor, size: Tensor) -> Tensor:
        """Returns the cells of `xyz` (..., 3) as whole floats, for voxels of `size` (3,)."""
        return (xyz / size).floor_() if self.rounding == "floor" else (xyz / size).round_()

    @property
    def stride(self) -> int:
        """How many voxels wide the backbone's coarsest cell is."""
        return getattr(self.backbone, "stride", 1)

    def grid(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first cell and the extent of a grid that holds the cells `low` to `high`."""
        if not self.aligned:
            return low, (high - low + 1).clamp_min(self.stride)
        low, high = (low / self.stride).floor(), (high / self.stride).floor()
        return low * self.stride, (high - low + 1) * self.stride

    def _voxelize(self, batch: Batch) -> SegmentorInputs:
        low, extents = self._grids(batch)
        shape = [int(extent) for extent in extents.max(0)]

        batch = batch.to(self.cell.device)
        points, sample = self._points(batch), batch["batch_index"]
        corner = torch.from_numpy(low).to(points.device).index_select(0, sample)
        cells = self.cells(points[:, :3], self.cell).sub_(corner).int()
        coords, first, inverse = ops.unique_coords(torch.cat([sample[:, None], cells], 1))
        sites = CoordSet(coords, shape, len(batch), check=False)
        labels = batch["point_labels"] if self.training else None
        if self.point_branch is not None:
            prefetch_maps(self.backbone, sites)
            ends = torch.tensor(batch.sizes).cumsum(0).to(points.device)
            own = self.point_branch.with_shapes(points, ends)
            return SegmentorInputs(_bare(sites), inverse, batch.sizes, labels, None, own)
        labels = None if labels is None else labels.index_select(0, first)
        features = points.index_select(0, first)
        if self.centred:
            middle = torch.from_numpy(batch.bounds[:, :, :2].mean(1)).to(points.device)
            features[:, :2] -= middle.index_select(0, coords[:, 0])
        voxels, geometry = SparseTensor(features, sites), None
        if hasattr(self.backbone, "prepare"):
            geometry = self.backbone.prepare(voxels)
        else:
            prefetch_maps(self.backbone, sites)
        return SegmentorInputs(voxels, inverse, batch.sizes, labels, geometry)

    def forward(self, voxels: SparseTensor, geometry: Any = None) -> Tensor:
        """Returns logits (V, classes) of the `voxels` and `geometry` that `prepare` gave."""
        if self.point_branch is not None:
            raise ValueError("with a point_branch, each point has its own logits: call `logits`")
        return self.decode_head(self._features(voxels, geometry))

    def logits(self, inputs: SegmentorInputs) -> Tensor:
        """Returns the logits (P, classes) of the points of the prepared `inputs`."""
        if self.point_branch is not None:
            return self.decode_head(self._point_features(inputs))
        return self(inputs.voxels, inputs.geometry).index_select(0, inputs.point_voxel)

    def _point_features(self, inputs: SegmentorInputs) -> Tensor:
        branch, points, voxels = self.point_branch, inputs.points, inputs.voxels
        assert branch is not None and points is not None
        segments = ops.Segments(inputs.point_voxel, voxels.features.shape[0])
        own = branch.describe(points, self.cells(points[:, :3], self.cell))
        pooled = SparseTensor(ops.segment_reduce(own, segments, "max"), voxels.sites)
        return branch(own, self.backbone(pooled).features, segments)

    def _features(self, voxels: SparseTensor, geometry: Any) -> Tensor:
        if not hasattr(self.backbone, "prepare"):
            return self.backbone(voxels).features
        geometry = self.backbone.prepare(voxels) if geometry is None else geometry
        return self.backbone(voxels, geometry).features

    def loss(self, inputs: SegmentorInputs | Batch) -> dict[str, Tensor]:
        """Returns the head's terms and the backbone's penalties, on prepared `inputs`."""
        if isinstance(inputs, Batch) or inputs.labels is None:
            raise ValueError("the inputs have no targets: call prepare in training mode")
        if self.point_branch is None:
            features = self._features(inputs.voxels, inputs.geometry)
        else:
            features = self._point_features(inputs)
        terms = self.decode_head.loss(features, inputs.labels)
        return terms | self.backbone.penalties() if hasattr(self.backbone, "penalties") else terms

    def predict(self, inputs: SegmentorInputs | Batch) -> list[dict[str, np.ndarray]]:
        """Returns for each sample of the prepared `inputs` its points' `labels`, (P,) int64.

        With a point branch there are the classes' probabilities too: `shares`, (P, classes).
        """
        if isinstance(inputs, Batch):
            clouds = inputs["points"].cpu().split(inputs.sizes)
            return [
                self._label_in_passes(name, cloud.numpy())
                for name, cloud in zip(inputs.ids, clouds, strict=True)
            ]
        found = self.label(inputs)
        return _by_cloud({key: rows.cpu().numpy() for key, rows in found.items()}, inputs.sizes)

    def label(self, inputs: SegmentorInputs) -> dict[str, Tensor]:
        """Returns what `predict` does for all `inputs` as tensors. An overflow is the label -2."""
        if self.point_branch is not None:
            logits = self.logits(inputs).detach()
            return {"labels": best_classes(logits), "shares": logits.float().softmax(1)}
        return {"labels": best_classes(self(inputs.voxels, inputs.geometry))[inputs.point_voxel]}

    def predicts_padded(self) -> bool:
        """Returns true without blocks, voting or `neighbours`, unless the backbone may sync."""
        syncs = hasattr(self.backbone, "prepare") and not vars(type(self.backbone)).get(
            "ignores_spare_rows"
        )
        return (
            self._needs_one_pass()
            and not syncs
            and not getattr(self.point_branch, "neighbours", 0)
            and keeps(self, VoxelSegmentor, "prepare", "predict")
        )

    def predict_padded(
        self, points: Tensor, batch_index: Tensor | None, batch_size: int
    ) -> dict[str, Tensor]:
        """Labels `points`, each on the grid that its cloud would have alone.

        Args:
            points, batch_index, batch_size: As for any `Model`.

        Returns:
            `labels` (P,), with -1 in spare rows, any `shares`, and the grids' `extents` (B, 3).
        """
        xyz = points[:, :3]
        spare = (xyz - xyz).sum(1).isnan()
        sample = -spare.int() if batch_index is None else batch_index.masked_fill(spare, -1)
        low, high = cloud_bounds(xyz, sample, batch_size)
        corner, extents = self.grid(self.cells(low, self.cell), self.cells(high, self.cell))
        grids = extents.nan_to_num(MAX_EXTENT).clamp_(self.stride, MAX_EXTENT).int()

        def of_sample(values: Tensor, samples: Tensor) -> Tensor:
            return values if batch_index is None else values.index_select(0, samples.clamp_min(0))

        cells = self.cells(xyz, self.cell).sub_(of_sample(corner, sample)).int()
        sites, first, inverse = distinct_sites(torch.cat([sample[:, None], cells], 1), grids)
        if self.point_branch is not None:
            voxels = _bare(sites)
        else:
            features = ops.gather_rows(points, first[:, None])[:, 0]  # torch is slow on short rows
            if self.centred:
                features[:, :2] -= of_sample((low + high)[:, :2] / 2, sample.index_select(0, first))
            voxels = SparseTensor(features, sites)
        found = self.label(SegmentorInputs(voxels, inverse, [], None, None, points))
        found["labels"].masked_fill_(spare, -1)
        return found | {"extents": extents}

    def unpadded(
        self, arrays: Mapping[str, np.ndarray], sizes: Sequence[int]
    ) -> list[dict[str, np.ndarray]]:
        """Returns the labels in `arrays` for each of the clouds of `sizes`, as `predict` does."""
        self._check_extent("a cloud", np.nan_to_num(arrays["extents"], nan=np.inf).max())
        return _by_cloud({key: rows for key, rows in arrays.items() if key != "extents"}, sizes)

    def point_logits(self, batch: Batch) -> Tensor:
        """Returns the logits (P, classes) of the points of `batch`, with no cutting into blocks."""
        return self.logits(self._voxelize(batch))

    @torch.no_grad()
    def _label_in_passes(self, name: str, points: np.ndarray) -> dict[str, np.ndarray]:
        def logits_of(clouds: Sequence[np.ndarray]) -> Tensor:
            return self.point_logits(Batch.pack([{"id": name, "points": one} for one in clouds]))

        def scores_of(clouds: Sequence[np.ndarray]) -> Tensor:
            if self.voting is None or self.test_augmentation is None:
                return logits_of(clouds)
            return self.test_augmentation.class_shares(clouds, self.voting, logits_of)

        if self.training or self._needs_one_pass():
            raise ValueError("predict takes what prepare gave, in the same mode")
        if self.blocks is not None:
            return {"labels": self.blocks.label(points, len(self.classes), scores_of)}
        votes = scores_of([points]).cpu()
        found = {"labels": best_classes(votes).numpy()}
        if self.point_branch is not None:
            found["shares"] = (votes / votes.sum(1, keepdim=True)).numpy()
        return _by_cloud(found, [len(points)])[0]


def _bare(sites: CoordSet) -> SparseTensor:
    """Voxels with no channels, as a point branch gives them their features."""
    return SparseTensor(sites.coords.new_empty(len(sites), 0, dtype=torch.float32), sites)


def best_classes(logits: Tensor) -> Tensor:
    """(V,) the best class of `logits` (V, classes), or -2 where they have overflowed."""
    best, labels = logits.detach().max(1)
    if logits.shape[1] < 2**15 and not tracing():  # ONNX Runtime does little in int16
        labels = labels.short()  # less to copy to the host
    return labels.masked_fill_((best - best).isnan(), _OVERFLOWED)


def _by_cloud(found: Mapping[str, np.ndarray], sizes: Sequence[int]) -> list[dict[str, np.ndarray]]:
    clouds = []
    for start, end in pairwise(accumulate(sizes, initial=0)):
        labels = found["labels"][start:end]
        if labels.min(initial=0) == _OVERFLOWED:
            raise FloatingPointError(NOT_FINITE)
        clouds.append({"labels": labels.astype(np.int64)})
        if "shares" in found:
            clouds[-1]["shares"] = found["shares"][start:end].copy()  # a graph reuses its buffers
    return clouds
