"""Detectors such as SECOND, PointPillars, CenterPoint and PV-RCNN, put together from parts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmsparse import ops
from mmsparse.models.base import Model, build_part, keeps
from mmsparse.models.dense_heads.base import BoxHead
from mmsparse.models.encoders.base import Encoder, Pillars
from mmsparse.models.parts import FeatureLayout, Features, Scale, build_as, part_class
from mmsparse.models.roi_heads.base import FirstStage, RawPoints, RoIHead
from mmsparse.models.task_modules.suppression import Detections, trim
from mmsparse.models.voting import build_test_augmentation
from mmsparse.ops.points.voxel_grid import voxel_grid
from mmsparse.ops.points.voxels import MAX_POINTS, Voxels, group_voxels
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet, SparseTensor
from mmsparse.sparse.room import reserve_rows
from mmsparse.structures import Batch, Field
from mmsparse.utils.checks import check_count, check_point_range, check_sizes

MAX_MAP_CELLS = 2048 * 2048  # SECOND on KITTI has 200 x 176
MAX_GRID_HEIGHT = 4096  # and 40

PartConfig = Mapping[str, Any] | None


class DetectorInputs(NamedTuple):
    """What `VoxelDetector.prepare` gives.

    Attributes:
        voxels: What the encoder takes.
        targets: The head's, or None outside training.
        roi_points: What a second stage makes of the raw points, or None.
        roi_targets: A second stage's, or None.
    """

    voxels: SparseTensor | Pillars
    targets: Any = None
    roi_points: Any = None
    roi_targets: Any = None


@MODELS.register_module()
class VoxelDetector(Model):
    """Connects an encoder, an optional backbone and neck, a head, and an optional second stage.

    Grid shapes and input widths are derived and handed to the parts. With a backbone and a neck,
    prediction runs in these stages, each of which can be called alone:

        voxels = model.voxelize(batch)
        bev = model.middle_encoder(voxels)
        features = model.neck(model.backbone(bev))
        outputs = model.bbox_head(features)
        predictions = model.bbox_head.decode(outputs)

    Args:
        classes: The class names.
        point_range: Lowest x, y, z, then highest x, y, z.
        voxel_size: x, y, z.
        middle_encoder: The config of an `Encoder`.
        backbone: Of a module from a map to a list of maps, its stages. Without one, the encoder's
            map is the only stage.
        neck: Of a module from the stages to one map. Without one, the head takes the last stage.
        bbox_head: Of a `BoxHead`, which is required.
        in_channels: The number of values of a point.
        max_points: A voxel is the mean of its first so many points, and a pillar keeps so many.
        max_voxels: The most voxels of a sample in training. Of a pair, as mmdetection3d writes it,
            the first counts. Evaluation keeps every voxel.
        roi_head: The config of a `RoIHead`, which then gives the final boxes.
        test_augmentation: The `scales`, `angles` and `flips` of the copies of a cloud whose boxes
            are fused in `mmsparse test`, and in `predict` on request.

    Attributes:
        voting: None, or while `predict` fuses copies, the `Field` that says which values turn.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        classes: Sequence[str],
        point_range: Sequence[float],
        voxel_size: Sequence[float],
        middle_encoder: Mapping[str, Any],
        backbone: PartConfig = None,
        neck: PartConfig = None,
        bbox_head: PartConfig = None,
        in_channels: int = 4,
        max_points: int = 5,
        max_voxels: int | Sequence[int] = 16000,
        roi_head: PartConfig = None,
        test_augmentation: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(classes, in_channels)
        self.max_points = check_count("max_points", max_points, 1)
        if isinstance(max_voxels, Sequence) and len(max_voxels) == 2:
            max_voxels = max_voxels[0]
        self.max_voxels = check_count("max_voxels", max_voxels, 1)
        self.point_range = list(check_point_range(point_range))
        self.voxel_size = check_sizes("voxel_size", voxel_size)
        self.grid_shape = tuple(voxel_grid(self.voxel_size, self.point_range).extents[::-1])
        if self.grid_shape[0] > MAX_GRID_HEIGHT:
            high = f"{self.grid_shape[0]} voxels high; the limit is {MAX_GRID_HEIGHT}"
            raise self._too_large(f"too large a grid, {high}")
        space = {"point_range": self.point_range, "voxel_size": self.voxel_size}

        derived: dict[str, Any] = {"in_channels": in_channels, "grid_shape": self.grid_shape}
        if part_class("middle_encoder", middle_encoder, Encoder).takes == "pillars":
            derived |= space
        encoder = build_part("middle_encoder", middle_encoder, **derived)

        self.backbone: Any = None
        self.neck: Any = None
        if part_class("bbox_head", bbox_head, BoxHead).takes == "sparse":
            if not encoder.scales:
                raise ValueError("bbox_head takes sparse features, and middle_encoder gives none")
            if backbone is not None or neck is not None:
                raise ValueError("bbox_head takes sparse features: set backbone=None and neck=None")
            layout = FeatureLayout(list(encoder.scales), None, None)
            derived = {"scales": layout.scales, **space}
        else:
            if encoder.out_channels is None:
                raise ValueError("bbox_head takes a map, and middle_encoder gives none")
            encoded = Scale(encoder.out_channels, encoder.stride)
            head_map = self._build_map_parts(encoded, backbone, neck)
            layout = FeatureLayout(list(encoder.scales), encoded, head_map)
            self.map_cells = math.prod(self._map_shape(head_map.stride))
            derived = {
                "in_channels": head_map.channels,
                "point_range": self.point_range,
                "map_shape": self._map_shape(head_map.stride),
            }
        self.bbox_head = build_as("bbox_head", bbox_head, BoxHead, classes=self.classes, **derived)
        self.middle_encoder = encoder  # after the head, as in mmdetection3d's state_dict

        self.roi_head: Any = None
        if roi_head is not None:
            derived = {"layout": layout, "point_channels": in_channels, **space}
            self.roi_head = build_as("roi_head", roi_head, RoIHead, classes=self.classes, **derived)
        self.padding = _joined_padding(encoder, self.bbox_head, self.roi_head)
        self.test_augmentation = build_test_augmentation(test_augmentation)
        self.voting: Field | None = None

    def _build_map_parts(self, encoded: Scale, backbone: PartConfig, neck: PartConfig) -> Scale:
        """Builds the backbone and the neck, and describes the map that the head will take."""
        channels, strides = [encoded.channels], [1]  # each stage's, relative to the one before
        if backbone is not None:
            self.backbone = build_part("backbone", backbone, in_channels=encoded.channels)
            channels, strides = self.backbone.out_channels, self.backbone.strides
        if neck is None:
            self._map_shape(encoded.stride * strides[0])  # the largest stage has the same limit
            return Scale(channels[-1], encoded.stride * math.prod(strides))
        self.neck = build_part("neck", neck, in_channels=channels, in_strides=strides)
        return Scale(self.neck.out_channels, encoded.stride * self.neck.stride)

    def _map_shape(self, stride: int) -> list[int]:
        height, width = (math.ceil(cells / stride) for cells in self.grid_shape[1:])
        if height * width > MAX_MAP_CELLS:
            fault = f"a dense map of {height} x {width} cells; the limit is {MAX_MAP_CELLS} in all"
            raise self._too_large(fault)
        return [height, width]

    def _too_large(self, fault: str) -> ValueError:
        return ValueError(
            f"point_range {self.point_range} with voxel_size {self.voxel_size} gives {fault}"
        )

    def voxelize(self, batch: Batch) -> SparseTensor | Pillars:
        """Returns the voxels or pillars of `batch` for the encoder, on the model's device."""
        batch = batch.to(next(self.parameters()).device)
        return self.voxelize_points(self._points(batch), batch["batch_index"], len(batch))

    def voxelize_points(
        self, points: Tensor, batch_index: Tensor | None = None, batch_size: int = 1
    ) -> SparseTensor | Pillars:
        """As `voxelize`, from tensors on the model's device.

        Args:
            points: (P, C).
            batch_index: (P,), each point's sample, never falling. None is for a single cloud.
            batch_size: The number of samples.

        Returns:
            What the encoder takes.
        """
        voxels = ops.voxelize(points, batch_index, *self._voxel_settings(batch_size))
        return self._for_encoder(voxels, batch_size)

    def _voxel_settings(self, batch_size: int) -> tuple[Any, Any, int, int, int, str | None]:
        most = self.max_voxels if self.training else MAX_POINTS
        reduce = None if self.middle_encoder.takes == "pillars" else "mean"
        return self.voxel_size, self.point_range, self.max_points, most, batch_size, reduce

    def _for_encoder(
        self, voxels: Voxels, batch_size: int, count: Tensor | None = None
    ) -> SparseTensor | Pillars:
        pillars = self.middle_encoder.takes == "pillars"
        shape = self.grid_shape if pillars else self.middle_encoder.spatial_shape
        sites = CoordSet(voxels.coords, shape, batch_size, check=False, count=count)
        if pillars:
            return Pillars(*voxels, batch_size, sites if self._reads_scales() else None)
        return SparseTensor(voxels.features, sites)

    def _reads_scales(self) -> bool:
        wanted = self.bbox_head.takes == "sparse" or self.roi_head is not None
        return wanted and bool(self.middle_encoder.scales)

    def prepare(self, batch: Batch) -> Any:
        """Returns `DetectorInputs`: the voxels of `batch`, their kernel maps and any targets.

        A batch to be predicted by voting stays as it is: `predict` prepares each copy.
        """
        return self._prepare(batch) if self.training or self.voting is None else batch

    def _prepare(self, batch: Batch) -> DetectorInputs:
        batch = batch.to(next(self.parameters()).device)
        head, roi_head = self.bbox_head, self.roi_head
        voxels = self.voxelize(batch)
        sites = self.middle_encoder.prepare(voxels)
        if self._reads_scales() and len(sites) != len(self.middle_encoder.scales):
            raise ValueError("middle_encoder.prepare must give the sites of each of its scales")
        where = {}
        if head.takes == "sparse":
            head.prepare(sites)
            where["sites"] = sites
        targets = roi_points = roi_targets = None
        if self.training:
            targets = head.targets(*(batch[name] for name in head.target_fields), **where)
        if roi_head is not None:
            points = RawPoints(batch["points"], batch["batch_index"], len(batch))
            roi_points = roi_head.prepare(points, sites)
            if self.training:
                roi_targets = roi_head.targets(*(batch[name] for name in roi_head.target_fields))
        return DetectorInputs(voxels, targets, roi_points, roi_targets)

    def features(self, voxels: SparseTensor | Pillars) -> Features:
        """Returns what the encoder, the backbone and the neck make of `voxels`."""
        encoder = self.middle_encoder
        scales = encoder.sparse_features(voxels) if self._reads_scales() else []
        if self.bbox_head.takes == "sparse":
            return Features(scales, None, None)
        encoded = encoder.to_map(scales) if scales else encoder(voxels)
        stages = [encoded] if self.backbone is None else self.backbone(encoded)
        return Features(scales, encoded, stages[-1] if self.neck is None else self.neck(stages))

    def forward(self, voxels: SparseTensor | Pillars) -> Any:
        """Returns the raw outputs of `bbox_head` for `voxels`."""
        return self._head_outputs(self.features(voxels))

    def _head_outputs(self, features: Features) -> Any:
        sparse = self.bbox_head.takes == "sparse"
        return self.bbox_head(features.scales if sparse else features.head_map)

    def _first_stage(self, inputs: DetectorInputs) -> tuple[Any, FirstStage]:
        features = self.features(inputs.voxels)
        outputs = self._head_outputs(features)
        with torch.no_grad():
            proposals = self.roi_head.propose(self.bbox_head, outputs)
        return outputs, FirstStage(proposals, features, inputs.roi_points)

    def first_stage_of(
        self, voxels: SparseTensor | Pillars, points: Tensor, batch_index: Tensor | None = None
    ) -> FirstStage:
        """Runs the first stage and `roi_head.prepare`, on inputs that `prepare` has not seen.

        Args:
            voxels: What the encoder takes.
            points, batch_index: Those that gave the voxels, as for `voxelize_points`.

        Returns:
            What the second stage works from.
        """
        _, stage = self._first_stage(DetectorInputs(voxels))
        if batch_index is None:
            batch_index = torch.zeros_like(points[:, 0], dtype=torch.int32)
        raw = RawPoints(points, batch_index, voxels.batch_size)
        sites = [scale.sites for scale in stage.features.scales]
        return stage._replace(points=self.roi_head.prepare(raw, sites))

    def loss(self, inputs: DetectorInputs) -> dict[str, Tensor]:
        """Returns the head's scalar terms for `inputs`, and a second stage's, named `roi_...`."""
        if inputs.targets is None:
            raise ValueError("the inputs have no targets: call prepare in training mode")
        if self.roi_head is None:
            return self.bbox_head.loss(self(inputs.voxels), inputs.targets)
        outputs, stage = self._first_stage(inputs)
        terms = self.bbox_head.loss(outputs, inputs.targets)
        later = self.roi_head.loss(stage, inputs.roi_targets)
        return terms | {f"roi_{name}": term for name, term in later.items()}

    def detect(self, inputs: DetectorInputs) -> Detections:
        """Returns the final boxes for `inputs`, in tensors of fixed shape and without a sync."""
        with torch.no_grad():
            if self.roi_head is None:
                return self.bbox_head.detect(self(inputs.voxels))
            return self._second_stage(self._first_stage(inputs)[1])

    def _second_stage(self, stage: FirstStage) -> Detections:
        found = self.roi_head.detect(stage)
        return found._replace(finite=found.finite & stage.proposals.finite)

    def predict(self, inputs: DetectorInputs | Batch) -> list[dict[str, np.ndarray]]:
        """Finds the boxes in prepared `inputs`.

        Returns:
            For each sample, its `boxes` (K, 7), `scores` (K,), `labels` (K,) and any `velocities`
            (K, 2), best first.
        """
        if isinstance(inputs, Batch):
            clouds = self._points(inputs).cpu().split(inputs.sizes)
            return [self._vote(cloud.numpy()) for cloud in clouds]
        if self.roi_head is not None:
            return self.detect(inputs).trimmed()
        with torch.no_grad():
            return self.bbox_head.decode(self(inputs.voxels))

    def _vote(self, points: np.ndarray) -> dict[str, np.ndarray]:
        def detect(copy: np.ndarray) -> dict[str, np.ndarray]:
            inputs = self._prepare(Batch.pack([{"points": copy}]))
            (found,) = self.predict(inputs)
            # Of a copy that has left the range, the biases alone could give boxes.
            return found if len(inputs.voxels.coords) else {k: v[:0] for k, v in found.items()}

        if self.test_augmentation is None or self.voting is None:
            raise ValueError("predict takes what prepare gave, in the same mode")
        return self.test_augmentation.fused_boxes(points, self.voting, detect, self.point_range)

    def predicts_padded(self) -> bool:
        """Returns true without voting, unless a step of `predict` is replaced or may sync."""
        return (
            (self.roi_head is None or self.roi_head.prepares_without_sync)
            and self.voting is None
            and keeps(self.bbox_head, BoxHead, "decode")
            and keeps(self, VoxelDetector, "prepare", "predict", "voxelize", "voxelize_points")
        )

    def predict_padded(
        self, points: Tensor, batch_index: Tensor | None, batch_size: int
    ) -> dict[str, Tensor]:
        """Returns the fields of `Detections` for `points`, `batch_index` and `batch_size`."""
        settings = self._voxel_settings(batch_size)
        voxels, count = group_voxels(points, batch_index, *settings, reserve=reserve_rows)
        inputs = self._for_encoder(voxels, batch_size, count)
        if self.roi_head is None:
            return self.bbox_head.detect(self(inputs)).named()
        return self._second_stage(self.first_stage_of(inputs, points, batch_index)).named()

    def unpadded(
        self, arrays: Mapping[str, np.ndarray], sizes: Sequence[int]
    ) -> list[dict[str, np.ndarray]]:
        """Returns the boxes in `arrays` for each of the clouds of `sizes`, as `predict` does."""
        return trim(arrays)[: len(sizes)]


def _joined_padding(*parts: Encoder | BoxHead | RoIHead | None) -> dict[str, float]:
    joined: dict[str, float] = {}
    for part in parts:
        for field, value in ({} if part is None else part.padding).items():
            if joined.setdefault(field, value) != value:
                raise ValueError(
                    f"{type(part).__name__} pads its field {field} with {value}, and another part "
                    f"pads its own with {joined[field]}: rename one of the fields"
                )
    return joined
