"""What the heads that find boxes at the peaks of a heat map have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmsparse.models.dense_heads.base import BoxHead


class HeatMapHead(BoxHead):
    """Knows where the map's cells lie, and that a box's values may end with its velocity.

    Args:
        classes, point_range, map_shape: The detector supplies them.
        velocity: Whether it predicts one.
        *kept: The other arguments of `BoxHead`.

    Attributes:
        origin, step, cells: (2,) each, in x and y: the map's corner, a cell's sides, and how many
            cells there are.
    """

    origin: Tensor
    step: Tensor
    cells: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        point_range: Sequence[float],
        map_shape: Sequence[Any],
        velocity: bool,
        *kept: Any,
    ) -> None:
        super().__init__(classes, *kept)
        self.map_shape, self.velocity = (map_shape[0], map_shape[1]), velocity
        if velocity:
            self.target_fields = ("boxes", "labels", "velocities")
        origin, cells = np.array(point_range[:2], float), np.array(map_shape[::-1])
        self._keep(
            origin=torch.tensor(origin).float(),
            step=torch.tensor((point_range[3:5] - origin) / cells).float(),
            cells=torch.tensor(cells),
        )

    def _keep(self, **buffers: Tensor) -> None:
        """They follow from the config, so checkpoints leave them out."""
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def _on_map(self, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The centres (B, G, 2) of boxes in cells, and which (B, G) have a size and lie on the map.

        The others' centres are 0.
        """
        position = (boxes[..., :2] - self.origin) / self.step
        used = ((position >= 0) & (position < self.cells)).all(2) & (labels >= 0)
        used &= boxes.isfinite().all(2) & (boxes[..., 3:6] > 0).all(2)
        return position.where(used[..., None], 0), used

    def _with_velocities(self, values: Tensor, velocities: Tensor | None) -> Tensor:
        if not self.velocity:
            return values
        if velocities is None:
            raise ValueError("a head with velocity=True needs the boxes' velocities")
        return torch.cat([values, velocities], 2)

    def _box_terms(self, errors: Tensor) -> dict[str, Tensor]:  # (M, values)
        terms = {"box": errors[:, :8].sum()}
        return terms | ({"velocity": errors[:, 8:].sum()} if self.velocity else {})
