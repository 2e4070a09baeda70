"""Models as modules from one cloud's points (P, C) to a dict of tensors, with no host code."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from mmsparse import ops
from mmsparse.export.pillars import standard_pillars
from mmsparse.export.scaling import Divisors, Scaling
from mmsparse.inference.passes import device_of
from mmsparse.models import (
    Candidates,
    Detections,
    GridRoIHead,
    Model,
    VoxelDetector,
    VoxelSegmentor,
    suppress,
)
from mmsparse.models.checks import NOT_FINITE
from mmsparse.models.conv_stack import ConvStack
from mmsparse.models.segmentors.voxel_segmentor import SegmentorInputs, best_classes
from mmsparse.ops.points.voxel_grid import MAX_EXTENT
from mmsparse.ops.runtime.assertion import asserted
from mmsparse.sparse import CoordSet, SparseTensor

Boxes = dict[str, Tensor]  # boxes (K, 7), scores (K,), labels (K,) and perhaps velocities (K, 2)


def check_exportable(model: Model) -> None:
    if isinstance(model, VoxelDetector):
        if not isinstance(model.roi_head, GridRoIHead | None):
            raise ValueError(
                f"a detector with a {_name(model.roi_head)} cannot be exported: of second stages "
                "(model.roi_head), only a GridRoIHead can"
            )
    elif not isinstance(model, VoxelSegmentor):
        raise ValueError(f"a {_name(model)} cannot be exported")


def _name(module: nn.Module) -> str:
    return type(module).__name__


class Program(nn.Module):
    def __init__(self, model: Model, divisors: Divisors = ()) -> None:
        super().__init__()
        self.scaling = Scaling(divisors, model.in_channels).to(device_of(model))
        self.model: Any = copy.deepcopy(model)
        for parent in list(self.model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, ConvStack):
                    setattr(parent, name, _folded(child))
        self.eval().requires_grad_(False)
        for tensor in (*self.parameters(), *self.buffers()):
            # From a GPU, torch may save other layouts wrongly.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)

    def traced(self, example: Tensor) -> "torch.export.ExportedProgram":
        sizes = {"points": {0: torch.export.Dim.DYNAMIC}}
        with torch.no_grad():
            program = torch.export.export(self, (example,), dynamic_shapes=sizes, strict=False)
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of this machine
        return program


def _folded(stack: ConvStack) -> nn.Sequential:
    layers: list[Any] = list(stack)
    folded = nn.Sequential()
    for conv, norm in zip(layers[::3], layers[1::3], strict=True):
        folded.extend([fuse_conv_bn_eval(conv, norm, conv.transposed), nn.ReLU(inplace=True)])
    return folded


def last_head(model: VoxelDetector) -> Any:
    """The part whose `suppression` and `score_threshold` decide the final boxes."""
    return model.bbox_head if model.roi_head is None else model.roi_head


def _candidates(model: VoxelDetector, voxels: Any, points: Tensor, counted: Tensor) -> Candidates:
    if model.roi_head is None:
        found = model.bbox_head.find_boxes(model(voxels), model.bbox_head.candidates)
    else:
        found = model.roi_head.find_boxes(model.first_stage_of(voxels, points))
    # With no points, the biases alone could give boxes. ONNX Runtime's CUDA sum needs a value.
    count = nn.functional.pad(counted.float(), (0, 1)).sum()
    return found._replace(scores=found.scores * count.clamp_max(1))


def trimmed(found: Detections) -> Boxes:
    """The first sample's boxes without their spare rows, as `Detections.trimmed` gives them."""
    fields = found.named()
    labels = asserted(found.labels, fields.pop("finite"), NOT_FINITE)
    rows = (labels[0] >= 0).nonzero()[:, 0]
    return {name: field[0].index_select(0, rows) for name, field in fields.items()}


class Detection(Program):
    """Gives the boxes of `predict`."""

    score_threshold: Tensor

    def __init__(self, model: VoxelDetector, divisors: Divisors = ()) -> None:
        super().__init__(model, divisors)
        threshold = next(model.parameters()).new_tensor(last_head(model).score_threshold)
        self.register_buffer("score_threshold", threshold)

    def forward(self, points: Tensor) -> Boxes:
        model, (points, counted) = self.model, self.scaling(points)
        found = _candidates(model, model.voxelize_points(points), points, counted)
        return trimmed(suppress(found, last_head(model).suppression(), self.score_threshold))


class GroupedCandidates(Program):
    """Gives a detector's boxes before suppression, as `Candidates` without the axis of samples."""

    def forward(self, points: Tensor) -> Boxes:
        model, (points, counted) = self.model, self.scaling(points)
        found = _candidates(model, model.voxelize_points(points), points, counted)
        fields = found._asdict().items()
        return {name: field.squeeze(0) for name, field in fields if field is not None}


class PillarCandidates(Program):
    """Gives a pillar detector's boxes before suppression, with none of our operators."""

    def forward(self, points: Tensor) -> Boxes:
        points, counted = self.scaling(points)
        pillars = standard_pillars(self.model, points)
        found = _candidates(self.model, pillars, points, counted).joined()
        rows = found.scores[0, 0].sort(descending=True, stable=True).indices
        return {
            name: field[0, 0].index_select(0, rows)
            for name, field in found._asdict().items()
            if field is not None
        }


class Segmentation(Program):
    """Gives the labels of `predict`, and any scores that it adds up over blocks.

    The grid, which `predict` finds on the host, is traced.
    """

    def forward(self, points: Tensor) -> dict[str, Tensor]:
        model, (points, counted) = self.model, self.scaling(points)
        rows = counted.nonzero()[:, 0]
        points = points.index_select(0, rows)
        # So that there is always a voxel, the first point is repeated, or else the origin added.
        some = torch.cat([points, nn.functional.pad(points, (0, 0, 0, 1))[:1]])
        xyz = some[:, :3]
        bounds = torch.stack([xyz.amin(0), xyz.amax(0)])
        low, extents = model.grid(*model.cells(bounds, model.cell).unbind())
        most = getattr(model.backbone, "max_extent", MAX_EXTENT)
        extents = asserted(extents, extents <= most, f"the cloud spans over {most} voxels")

        cells = (model.cells(xyz, model.cell) - low).int()
        coords, first, inverse = ops.unique_coords(nn.functional.pad(cells, (1, 0)))
        torch._check(coords.shape[0] >= 1)
        features, inverse = some.index_select(0, first), inverse[:-1]
        if model.centred:
            features = torch.cat([features[:, :2] - bounds[:, :2].mean(0), features[:, 2:]], 1)
        shape = extents.long().tolist()
        for extent in shape:  # or torch warns of unused sizes when it loads a point model
            torch._check(extent >= 1)
        sites = CoordSet(coords, shape, 1, check=False)
        if model.point_branch is not None:
            points = model.point_branch.with_shapes(points, counted.sum()[None])
        inputs = SegmentorInputs(SparseTensor(features, sites), inverse, [], None, None, points)
        if model.blocks is None:
            found = model.label(inputs)
        else:
            logits = model.logits(inputs)
            found = {"labels": best_classes(logits), "logits": logits}
        found["labels"] = asserted(found["labels"].long(), found["labels"] >= 0, NOT_FINITE)
        return {
            name: values.new_full(
                (counted.shape[0], *values.shape[1:]), -1 if name == "labels" else 0
            ).index_copy(0, rows, values)
            for name, values in found.items()
        }
