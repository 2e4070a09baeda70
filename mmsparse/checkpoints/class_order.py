"""Putting the rows of another project's head in the order of our classes.

`labels` holds, for each of our classes, its label in the checkpoint.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmsparse.models import AnchorHead, CenterHead, TransFusionHead


def their_tasks(
    head: CenterHead, labels: Sequence[int], bias_of: Callable[[int], Any]
) -> list[int]:
    """For each of the head's tasks, its number in the checkpoint, where labels run on in order.

    `bias_of` gives the stored bias of such a task's heat maps, if there is one.
    """
    groups = [sorted(labels[label] for label in task) for task in head.tasks]
    tasks, start = [sorted(groups).index(group) for group in groups], 0
    for number, group in enumerate(sorted(groups)):
        bias = bias_of(number)
        count = bias.numel() if isinstance(bias, Tensor) else len(group)  # else reported as missing
        if group != list(range(start, start + count)):
            raise ValueError(f"its task {number} has other classes than any of bbox_head.tasks")
        start += count
    return tasks


def reordered(state: dict[str, Tensor], head: Any, labels: list[int]) -> dict[str, Tensor]:
    """`state`, with our order in the rows of `head` that go by class. None is a segmentor's."""
    rows = {
        f"{layer}.{kind}": index
        for layer, index in _class_rows(head, labels).items()
        for kind in ("weight", "bias")
    }
    if isinstance(head, TransFusionHead):
        rows["bbox_head.class_encoding"] = labels
    return state | {key: state[key][index] for key, index in rows.items()}


def _class_rows(head: Any, labels: list[int]) -> dict[str, list[int]]:
    """For each layer whose outputs go by class, their row for each of ours."""
    if isinstance(head, CenterHead):
        groups = [np.take(labels, task) for task in head.tasks]
        layers = (f"bbox_head.task_heads.{task}.heatmap.1" for task in range(len(groups)))
        return {layer: (g - g.min()).tolist() for layer, g in zip(layers, groups, strict=True)}
    if isinstance(head, AnchorHead):
        # Rows go by the anchor's class, then its yaw, then the value.
        def rows(values: int) -> np.ndarray:
            return np.arange(head.grid.per_cell * values).reshape(len(labels), -1, values)[labels]

        layers_rows = {
            "conv_cls": rows(len(labels))[..., labels],
            "conv_reg": rows(7),
            "conv_dir_cls": rows(2),
        }
        return {f"bbox_head.{name}": index.ravel().tolist() for name, index in layers_rows.items()}
    if isinstance(head, TransFusionHead):
        return {"bbox_head.heatmap.1": labels, "bbox_head.branches.score.3": labels}
    return {"decode_head.conv_seg": labels} if head is None else {}
