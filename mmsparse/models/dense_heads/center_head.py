"""The head of CenterPoint: its outputs, targets, loss and decoding."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from mmsparse.models.checks import MAX_COUNT, norm_arguments
from mmsparse.models.conv_stack import ConvStack
from mmsparse.models.dense_heads.base import BoxHead
from mmsparse.models.dense_heads.branches import run_branches
from mmsparse.models.losses.detection import BoxLoss, ScoreLoss
from mmsparse.models.parts import build_as
from mmsparse.models.task_modules.center_coding import CenterBoxCoder
from mmsparse.models.task_modules.peak_assigner import PeakAssigner
from mmsparse.models.task_modules.suppression import Candidates, Suppression, checked_scores
from mmsparse.registry import MODELS, TASK_UTILS
from mmsparse.utils.checks import check_count, check_numbers
from mmsparse.utils.classes import class_indices

_BOX_BRANCHES = {"reg": 2, "height": 1, "dim": 3, "rot": 2}
_HEAT_BIAS = -2.19  # a score of 0.1
_NO_SCORE = -1e4  # a finite logit whose sigmoid is 0


class CenterTargets(NamedTuple):
    """What a batch's cells are to learn, with a row for each of its M boxes.

    Attributes:
        score_targets: (B, H, W, classes), as the head's `loss_cls` prepared them.
        score_weights: The same.
        places: (M, values), where each box's values lie in the flattened outputs.
        values: (M, values), its coded box and any velocity.
        value_weights: (M, values), with 0 in spare rows and for unknown velocities.
    """

    score_targets: Tensor
    score_weights: Tensor
    places: Tensor
    values: Tensor
    value_weights: Tensor


@MODELS.register_module()
class CenterHead(BoxHead):
    """Predicts a heat map of object centres for each class, and a box in each cell for each task.

    Args:
        in_channels, classes, point_range, map_shape: The detector supplies them.
        tasks: Lists of the classes that share their box branches and suppress each other.
            By default all classes are one task.
        channels: Of the hidden layers.
        velocity: Also predict each box's velocity in x and y.
        loss_weights: Of the heat map, box and velocity losses.
        candidates: How many of a task's best cells are decoded.
        score_threshold, nms_iou, max_boxes: What is kept of them, for each task.
        nms_radii: For each class name, the distance within which a box suppresses others' centres.
            If given, this circle NMS replaces the rotated one.
        norm_eps, norm_momentum: Of the batch norms.
        loss_cls: The config of a `ScoreLoss`, for the heat maps.
        loss_bbox: Of a `BoxLoss`, for boxes and velocities.
        assigner: Of a `PeakAssigner`.
        bbox_coder: Of a `CenterBoxCoder`.
    """

    ignores_spare_rows = True
    padding = MappingProxyType({"places": 0, "values": 0, "value_weights": 0})
    origin: Tensor
    step: Tensor
    cells: Tensor
    channel_of_label: Tensor
    channels_of_task: Tensor
    labels_of_task: Tensor
    task_of_channel: Tensor
    value_weights: Tensor

    def __init__(
        self,
        in_channels: int,
        classes: Sequence[str],
        point_range: Sequence[float],
        map_shape: Sequence[int],
        tasks: Sequence[Sequence[str]] | None = None,
        channels: int = 64,
        velocity: bool = False,
        loss_weights: Sequence[float] = (1.0, 0.25, 0.05),
        candidates: int = 500,
        score_threshold: float = 0.1,
        nms_iou: float | None = 0.2,
        nms_radii: Mapping[str, float] | None = None,
        max_boxes: int = 83,
        norm_eps: float = 1e-5,
        norm_momentum: float = 0.1,
        loss_cls: Mapping[str, Any] = dict(type="GaussianFocalLoss"),
        loss_bbox: Mapping[str, Any] = dict(type="L1Loss"),
        assigner: Mapping[str, Any] = dict(type="PeakAssigner"),
        bbox_coder: Mapping[str, Any] = dict(type="CenterBoxCoder"),
    ) -> None:
        super().__init__(classes, candidates, score_threshold, nms_iou, max_boxes)
        check_count("channels", channels, 1, MAX_COUNT)
        self.nms_radii = None if nms_radii is None else _read_radii(nms_radii, classes)
        self.tasks = _read_tasks([classes] if tasks is None else tasks, classes)  # of labels
        self.velocity = velocity
        if velocity:
            self.target_fields = ("boxes", "labels", "velocities")
        self.map_shape = (map_shape[0], map_shape[1])
        self.heat_weight, *weights = check_numbers("loss_weights", loss_weights, 3)
        self._branches = _BOX_BRANCHES | ({"vel": 2} if velocity else {})
        self.num_values = sum(self._branches.values())

        labels = [label for task in self.tasks for label in task]  # of each heat map
        names = [classes[label] for label in labels]
        self.loss_cls = build_as("loss_cls", loss_cls, ScoreLoss, classes=names)
        self.loss_bbox = build_as("loss_bbox", loss_bbox, BoxLoss)
        self.assigner = build_as("assigner", assigner, PeakAssigner, TASK_UTILS)
        self.bbox_coder = build_as("bbox_coder", bbox_coder, CenterBoxCoder, TASK_UTILS)

        cells = np.array(map_shape[::-1])  # x, y
        origin = np.array(point_range[:2], float)
        heat_maps = list(torch.arange(len(labels)).split([len(task) for task in self.tasks]))
        buffers = {
            "origin": torch.tensor(origin).float(),
            "step": torch.tensor((point_range[3:5] - origin) / cells).float(),
            "cells": torch.tensor(cells),
            "channel_of_label": torch.tensor(np.argsort(labels)),
            # A narrow task is filled up with a channel past the last, which never scores.
            "channels_of_task": pad_sequence(heat_maps, True, len(labels)),
            "labels_of_task": pad_sequence([torch.tensor(task) for task in self.tasks], True),
            "task_of_channel": torch.tensor([i for i, task in enumerate(self.tasks) for _ in task]),
            "value_weights": torch.tensor([weights[0]] * 8 + [weights[1]] * 2 * velocity),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

        norm = norm_arguments(norm_eps, norm_momentum)

        def hidden(before: int) -> ConvStack:
            return ConvStack([nn.Conv2d(before, channels, 3, padding=1, bias=False)], **norm)

        def branch(values: int, bias: float = 0) -> nn.Module:
            last: Any = nn.Conv2d(channels, values, 3, padding=1)
            last.weight.data = last.weight.data.contiguous(memory_format=torch.channels_last)
            nn.init.constant_(last.bias, bias)
            return nn.Sequential(hidden(channels), last)

        self.shared_conv = hidden(in_channels)
        self.task_heads = nn.ModuleList()
        for task in self.tasks:
            branches = {name: branch(values) for name, values in self._branches.items()}
            self.task_heads.append(
                nn.ModuleDict(branches | {"heatmap": branch(len(task), _HEAT_BIAS)})
            )

    def row_names(self) -> dict[str, list[str]]:
        """Returns a name for each row of each key of the state_dict that depends on the classes.

        A heat map's last layer has a row for each class. With several tasks, every other layer of
        a task belongs to its set of classes. A single task's suit any classes, and are not named.
        """
        names = {}
        for number, task in enumerate(self.tasks):
            classes = [self.classes[label].casefold() for label in task]
            for key, tensor in self.task_heads[number].state_dict().items():
                if key.startswith("heatmap.1."):
                    rows = [f"{name}/{key}" for name in classes]
                elif len(self.tasks) > 1 and tensor.dim():
                    rows = [f"{'+'.join(sorted(classes))}/{key}/{i}" for i in range(len(tensor))]
                else:
                    continue
                names[f"task_heads.{number}.{key}"] = rows
        return names

    def forward(self, x: Tensor) -> Tensor:
        """Returns (B, H, W, classes + tasks * values) from the map `x` (B, C, H, W).

        The heat maps' logits come first, in the order of `tasks`, and then each task's values.
        """
        x = self.shared_conv(x)
        heads: list[Any] = list(self.task_heads)
        branches = [head["heatmap"] for head in heads]
        branches += [head[name] for head in heads for name in self._branches]
        return run_branches(branches, x)

    def targets(
        self, boxes: Tensor, labels: Tensor, velocities: Tensor | None = None
    ) -> CenterTargets:
        """The targets of a whole batch, without a sync. Boxes centred off the map have none.

        Args:
            boxes: (B, G, 7).
            labels: (B, G), with -1 in spare rows.
            velocities: (B, G, 2), with NaN where unknown.

        Returns:
            Targets with a row for each of the B * G boxes.
        """
        batch, device, (height, width) = len(boxes), boxes.device, self.map_shape
        position = (boxes[..., :2] - self.origin) / self.step
        values = self.bbox_coder.encode(boxes, position.frac())
        used = ((position >= 0) & (position < self.cells)).all(2)
        used &= (labels >= 0) & values.isfinite().all(2)
        cells = position.where(used[..., None], 0).long()
        channels = self.channel_of_label[labels.clamp_min(0)]
        tasks = self.task_of_channel[channels]

        sizes, shape = boxes[..., 3:5] / self.step, (height, width, self.num_classes)
        heat = self.assigner.draw(cells, sizes, channels.where(used, -1), shape)
        peaks_in_task = self._count_by_task(self.task_of_channel, (heat == 1).sum((0, 1, 2)))
        scores = self.loss_cls.prepare(heat, self.heat_weight / peaks_in_task[self.task_of_channel])

        if self.velocity:
            if velocities is None:
                raise ValueError("a head with velocity=True needs the boxes' velocities")
            values = torch.cat([values, velocities], 2)
        known = used[..., None] & values.isfinite()
        boxes_in_task = self._count_by_task(tasks.flatten(), used.flatten().long())
        value_weights = known * self.value_weights / boxes_in_task[tasks][..., None]
        rows = torch.arange(batch, device=device)[:, None] * height + cells[..., 1]
        first = (rows * width + cells[..., 0]) * self._width() + tasks * self.num_values
        places = first[..., None] + torch.arange(self.num_values, device=device) + self.num_classes
        by_box = (part.flatten(0, 1) for part in (places, values.where(known, 0), value_weights))
        return CenterTargets(scores[0], scores[1], *by_box)

    def _width(self) -> int:
        return self.num_classes + len(self.tasks) * self.num_values

    def _count_by_task(self, tasks: Tensor, counts: Tensor) -> Tensor:
        return counts.new_zeros(len(self.tasks)).index_add_(0, tasks, counts).clamp_min_(1)

    def loss(self, outputs: Tensor, targets: CenterTargets) -> dict[str, Tensor]:
        """Returns the `heatmap`, `box` and any `velocity` terms of `outputs` against `targets`."""
        logits = outputs[..., : self.num_classes]
        heat = self.loss_cls(logits, targets.score_targets, targets.score_weights).sum()
        values = outputs.flatten().index_select(0, targets.places.flatten()).view_as(targets.values)
        errors = self.loss_bbox(values, targets.values, targets.value_weights)
        terms = {"heatmap": heat, "box": errors[:, :8].sum()}
        return terms | ({"velocity": errors[:, 8:].sum()} if self.velocity else {})

    def find_boxes(self, outputs: Tensor, count: int) -> Candidates:
        """Returns the `count` best (cell, class) pairs of `outputs`, in a group for each task."""
        maps, columns = outputs.flatten(1, 2), self.map_shape[1]
        tasks, width = self.channels_of_task.shape
        heat = F.pad(maps[..., : self.num_classes], (0, 1), value=_NO_SCORE)
        heat = heat[..., self.channels_of_task].transpose(1, 2).flatten(2)  # (B, tasks, pairs)
        picks = heat.topk(min(count, heat.shape[2]), sorted=False).indices
        picks = picks.sort().values  # equal scores go to the lower cell, on any device
        cells, task = picks // width, torch.arange(tasks, device=picks.device)[:, None]
        values = maps[..., self.num_classes :].unflatten(2, (tasks, -1)).transpose(1, 2)
        values = values.gather(2, cells[..., None].expand(-1, -1, -1, self.num_values))

        numbers = torch.cat([heat.gather(2, picks)[..., None], values], 3).float()
        labels = self.labels_of_task[task, picks % width]
        corners = torch.stack([cells % columns, cells // columns], 3) * self.step + self.origin
        boxes = self.bbox_coder.decode(numbers[..., 1:9], corners, self.step).float()
        scores = checked_scores(numbers[..., :1], numbers)[..., 0]
        return Candidates(boxes, scores, labels, numbers[..., 9:] if self.velocity else None)

    def suppression(self) -> Suppression:
        """Returns the rule: rotated or circle NMS within each task, and `max_boxes` of each."""
        task_of = {label: number for number, task in enumerate(self.tasks) for label in task}
        groups = [task_of[label] for label in range(self.num_classes)]
        iou, most = self.nms_iou if self.nms_radii is None else None, self.max_boxes
        return Suppression(groups, iou, self.nms_radii, most, most * len(self.tasks))


def _read_tasks(tasks: Any, classes: Sequence[str]) -> list[list[int]]:
    if not isinstance(tasks, list | tuple) or not all(isinstance(t, list | tuple) for t in tasks):
        raise ValueError(f"tasks must be a list of lists of class names, not {tasks!r}")
    # A task is left empty when its classes are taken out of the config.
    labels = [class_indices(task, classes, "tasks") for task in tasks if task]
    for label, name in enumerate(classes):
        if (count := sum(task.count(label) for task in labels)) != 1:
            raise ValueError(f"tasks must name each class once, and name {name} {count} times")
    return labels


def _read_radii(radii: Any, classes: Sequence[str]) -> list[float]:
    if not isinstance(radii, Mapping):
        raise ValueError(f"nms_radii must map class names to distances, not {radii!r}")
    by_label = dict(zip(class_indices(radii, classes, "nms_radii"), radii.values(), strict=True))
    for label, name in enumerate(classes):
        radius = by_label.get(label)
        if not isinstance(radius, int | float) or not 0 <= radius < math.inf:
            raise ValueError(f"nms_radii.{name} must be a distance, not {radius!r}")
    return [float(by_label[label]) for label in range(len(classes))]
