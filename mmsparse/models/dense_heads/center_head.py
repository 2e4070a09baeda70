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
from mmsparse.models.dense_heads.branches import HEAT_BIAS, box_branches, run_branches
from mmsparse.models.dense_heads.heat_map_head import HeatMapHead
from mmsparse.models.losses.detection import BoxLoss, ScoreLoss
from mmsparse.models.losses.weights import check_weight
from mmsparse.models.parts import build_as
from mmsparse.models.task_modules.center_coding import CenterBoxCoder
from mmsparse.models.task_modules.peak_assigner import PeakAssigner
from mmsparse.models.task_modules.suppression import Candidates, Suppression, checked_scores
from mmsparse.registry import MODELS, TASK_UTILS
from mmsparse.utils.checks import check_count, check_numbers
from mmsparse.utils.classes import class_indices

NO_SCORE = -1e4  # a finite logit whose sigmoid is 0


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
class CenterHead(HeatMapHead):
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
        yaw_weight: A further factor on the box loss of the yaw's sine and cosine.
    """

    ignores_spare_rows = True
    padding = MappingProxyType({"places": 0, "values": 0, "value_weights": 0})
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
        map_shape: Sequence[Any],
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
        yaw_weight: float = 1.0,
    ) -> None:
        kept = candidates, score_threshold, nms_iou, max_boxes
        super().__init__(classes, point_range, map_shape, velocity, *kept)
        check_count("channels", channels, 1, MAX_COUNT)
        self.nms_radii = None if nms_radii is None else _read_radii(nms_radii, classes)
        self.tasks = _read_tasks([classes] if tasks is None else tasks, classes)  # of labels
        self.heat_weight, of_box, of_velocity = check_numbers("loss_weights", loss_weights, 3)
        of_yaw = of_box * check_weight("yaw_weight", yaw_weight)
        self._branches = box_branches(velocity)
        self.num_values = sum(self._branches.values())

        labels = [label for task in self.tasks for label in task]  # of each heat map
        names = [classes[label] for label in labels]
        self.loss_cls = build_as("loss_cls", loss_cls, ScoreLoss, classes=names)
        self.loss_bbox = build_as("loss_bbox", loss_bbox, BoxLoss)
        self.assigner = build_as("assigner", assigner, PeakAssigner, TASK_UTILS)
        self.bbox_coder = build_as("bbox_coder", bbox_coder, CenterBoxCoder, TASK_UTILS)

        heat_maps = list(torch.arange(len(labels)).split([len(task) for task in self.tasks]))
        self._keep(
            channel_of_label=torch.tensor(np.argsort(labels)),
            # A narrow task is filled up with a channel past the last, which never scores.
            channels_of_task=pad_sequence(heat_maps, True, len(labels)),
            labels_of_task=pad_sequence([torch.tensor(task) for task in self.tasks], True),
            task_of_channel=torch.tensor([i for i, task in enumerate(self.tasks) for _ in task]),
            value_weights=torch.tensor([of_box] * 6 + [of_yaw] * 2 + [of_velocity] * 2 * velocity),
        )

        norm = norm_arguments(norm_eps, norm_momentum)
        self.shared_conv = self._hidden_layer(in_channels, channels, norm)
        self.task_heads = nn.ModuleList()
        for task in self.tasks:
            branches: Any = nn.ModuleDict()
            for name, values in (self._branches | {"heatmap": len(task)}).items():
                branches[name] = self._branch(channels, values, norm)
                nn.init.constant_(branches[name][1].bias, HEAT_BIAS if name == "heatmap" else 0)
            self.task_heads.append(branches)

    def _hidden_layer(self, before: int, channels: int, norm: dict[str, Any]) -> nn.Module:
        return ConvStack([nn.Conv2d(before, channels, 3, padding=1, bias=False)], **norm)

    def _branch(self, channels: int, values: int, norm: dict[str, Any]) -> nn.Module:
        last: Any = nn.Conv2d(channels, values, 3, padding=1)
        last.weight.data = last.weight.data.contiguous(memory_format=torch.channels_last)
        return nn.Sequential(self._hidden_layer(channels, channels, norm), last)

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
        return run_branches(self._ordered_branches(), self.shared_conv(x))

    def _ordered_branches(self) -> list[Any]:
        heads: list[Any] = list(self.task_heads)
        branches = [head["heatmap"] for head in heads]
        return branches + [head[name] for head in heads for name in self._branches]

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
        height, width = self.map_shape
        position, channels = self._locate(boxes, labels)
        cells, sizes = position.long(), boxes[..., 3:5] / self.step
        heat = self.assigner.draw(cells, sizes, channels, (height, width, self.num_classes))
        rows = torch.arange(len(boxes), device=boxes.device)[:, None] * height + cells[..., 1]
        values = self.bbox_coder.encode(boxes, position.frac())
        return self._targets_at(rows * width + cells[..., 0], heat, channels, values, velocities)

    def _locate(self, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each box's centre in cells and its heat map, or 0 and -1 if it is not to be learnt."""
        position, used = self._on_map(boxes, labels)
        return position, self.channel_of_label[labels.clamp_min(0)].where(used, -1)

    def _targets_at(
        self,
        rows: Tensor,  # (B, G): each box's cell or site, numbered across the batch
        heat: Tensor,  # (..., classes)
        channels: Tensor,  # (B, G), from `_locate`
        values: Tensor,  # (B, G, 8), the coded boxes
        velocities: Tensor | None,
    ) -> CenterTargets:
        used, tasks = channels >= 0, self.task_of_channel[channels.clamp_min(0)]
        peaks_in_task = self._count_by_task(self.task_of_channel, (heat == 1).flatten(0, -2).sum(0))
        scores = self.loss_cls.prepare(heat, self.heat_weight / peaks_in_task[self.task_of_channel])

        values = self._with_velocities(values, velocities)
        known = used[..., None] & values.isfinite()
        boxes_in_task = self._count_by_task(tasks.flatten(), used.flatten().long())
        value_weights = known * self.value_weights / boxes_in_task[tasks][..., None]
        first = rows * self._width() + tasks * self.num_values + self.num_classes
        places = first[..., None] + torch.arange(self.num_values, device=rows.device)
        by_box = (part.flatten(0, 1) for part in (places, values.where(known, 0), value_weights))
        return CenterTargets(scores[0], scores[1], *by_box)

    def _width(self) -> int:
        return self.num_classes + len(self.tasks) * self.num_values

    def _count_by_task(self, tasks: Tensor, counts: Tensor) -> Tensor:
        return counts.new_zeros(len(self.tasks)).index_add_(0, tasks, counts).clamp_min_(1)

    def loss(self, outputs: Tensor, targets: CenterTargets) -> dict[str, Tensor]:
        """Returns the `heatmap`, `box` and any `velocity` terms of `outputs` against `targets`."""
        return self._terms(outputs[..., : self.num_classes], outputs, targets)

    def _terms(self, logits: Tensor, outputs: Tensor, targets: CenterTargets) -> dict[str, Tensor]:
        heat = self.loss_cls(logits, targets.score_targets, targets.score_weights).sum()
        values = outputs.flatten().index_select(0, targets.places.flatten()).view_as(targets.values)
        errors = self.loss_bbox(values, targets.values, targets.value_weights)
        return {"heatmap": heat} | self._box_terms(errors)

    def find_boxes(self, outputs: Tensor, count: int) -> Candidates:
        """Returns the `count` best (cell, class) pairs of `outputs`, in a group for each task."""
        maps, columns = outputs.flatten(1, 2), self.map_shape[1]
        count = min(count, maps.shape[1] * self.channels_of_task.shape[1])
        logits, cells, labels = self._best_pairs(maps[..., : self.num_classes], count)
        values = maps[..., self.num_classes :].unflatten(2, (len(self.tasks), -1)).transpose(1, 2)
        values = values.gather(2, cells[..., None].expand(-1, -1, -1, self.num_values))
        position = torch.stack([cells % columns, cells // columns], 3)
        return self._decoded(logits, values, labels, position)

    def _best_pairs(self, heat: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, cells and labels (B, tasks, K) of the best of `heat` (B, cells, classes)."""
        tasks, width = self.channels_of_task.shape
        heat = F.pad(heat, (0, 1), value=NO_SCORE)
        heat = heat[..., self.channels_of_task].transpose(1, 2).flatten(2)  # (B, tasks, pairs)
        picks = heat.topk(count, sorted=False).indices
        picks = picks.sort().values  # equal scores go to the lower cell, on any device
        task = torch.arange(tasks, device=picks.device)[:, None]
        return heat.gather(2, picks), picks // width, self.labels_of_task[task, picks % width]

    def _decoded(
        self, logits: Tensor, values: Tensor, labels: Tensor, position: Tensor
    ) -> Candidates:
        numbers = torch.cat([logits[..., None], values], 3).float()
        corners = position * self.step + self.origin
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
