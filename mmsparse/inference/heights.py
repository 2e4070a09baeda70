"""Running a detector of recentred clouds over ground that lies at several heights."""

from collections.abc import Iterable, Iterator
from itertools import islice, tee
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmsparse.datasets.floors import CELLS, cells_of, ground_map
from mmsparse.inference.tiling import Output, Pass, Piece, join_boxes, take
from mmsparse.utils.columns import take_rows, within_range

AGREEING_CELLS = 5  # of 3 x 3 make level ground; fewer are a pit, an object or a tree
AROUND_A_BOX = [30, 70]  # percentiles of the ground; a box may stand at any height between
UP = np.array([0, 0, 1])


class _Plan(NamedTuple):
    rows: np.ndarray | slice
    origin: np.ndarray
    ground: np.ndarray  # a map of its heights above the origin
    floors: np.ndarray  # the heights to run from


class HeightCover:
    """A `Pass` that runs again, from another floor, where the model cannot reach the ground.

    The first pass is measured as in training. Each box comes from a pass that suits the ground
    around it, so a pit that drags that floor down neither hides objects nor invents any.

    Attributes:
        seen: (N,) whether each point of `xyz` has been within the model's range.
        reached: (N,) whether any point of its cell has, as the ground below a tree.
    """

    def __init__(self, model: Any, xyz: np.ndarray, run: Pass) -> None:
        self._xyz, self._run = xyz, run
        self.seen, self.reached = np.zeros((2, len(xyz)), bool)
        self._low, self._high = np.reshape(model.point_range, (2, 3))
        self._cell = (self._high - self._low)[:2] / CELLS
        bottom, top = self._low[2], self._high[2]
        anchors = getattr(model.bbox_head, "grid", None)
        # On level ground, objects fill about two thirds of the range that `init` gives them.
        self._tallest = anchors.shapes[:, 3].max() if anchors else (top - bottom) * 2 / 3
        slack = self._tallest / 8
        # How far the ground may lie from a pass's floor, with objects on it well within the range.
        self._below = min(bottom + slack, -slack)
        self._above = max(top - self._tallest - 2 * slack, slack)

    def __call__(self, pieces: Iterable[Piece]) -> Iterator[Output]:
        ahead, behind = tee(self._plan(*piece) for piece in pieces)
        outputs = self._run(
            (plan.rows, plan.origin + floor * UP) for plan in ahead for floor in plan.floors
        )
        for plan in behind:
            yield self._join(plan, list(islice(outputs, len(plan.floors))))

    def _plan(self, rows: np.ndarray | slice, origin: np.ndarray) -> _Plan:
        xyz = take_rows(self._xyz, rows) - origin
        cells = cells_of(xyz, self._low[:2], self._high[:2])
        ground = ground_map(cells, xyz[:, 2])
        floors = np.array([0, *self._further_floors(ground)])
        for shift in np.outer(floors, UP):
            seen = within_range(xyz, np.concatenate([self._low + shift, self._high + shift]))
            self.seen[rows] |= seen
            self.reached[rows] |= (np.bincount(cells[seen], minlength=CELLS**2) > 0)[cells]
        return _Plan(rows, origin, ground, floors)

    def _join(self, plan: _Plan, outputs: list[Output]) -> Output:
        if len(outputs) == 1:
            return outputs[0]
        parts = []
        for number, output in enumerate(outputs):
            places, sides = output["boxes"][:, :2] - plan.origin[:2], output["boxes"][:, 3:5]
            suits = self._suited(plan.ground, plan.floors, places, sides)
            suits[:, 0] |= ~suits.any(1)
            parts.append(take(output, suits[:, number]))
        return join_boxes(parts)

    def _further_floors(self, ground: np.ndarray) -> list[float]:
        """Few floors that reach all the level ground that the floor at 0 does not."""
        patches = sliding_window_view(np.pad(ground, 1, constant_values=np.inf), (3, 3))
        patches = patches.reshape(-1, 9)
        middle = np.median(patches, 1)
        agree = np.isclose(patches, middle[:, None], rtol=0, atol=self._tallest / 2).sum(1)
        left = np.sort(middle[(agree >= AGREEING_CELLS) & np.isfinite(middle)])
        left = left[(left < self._below) | (left > self._above)]
        floors = []
        while len(left):
            reached = left <= left[0] + self._above - self._below
            floors.append(max(left[0], left[reached][-1] - self._above))
            left = left[~reached]
        return floors

    def _suited(
        self, ground: np.ndarray, floors: np.ndarray, places: np.ndarray, sides: np.ndarray
    ) -> np.ndarray:
        """(G, floors) whether each floor reaches the ground around boxes at (G, 2) `places`."""
        filled = np.isfinite(ground)
        centres = self._low[:2] + (np.argwhere(filled) + 0.5) * self._cell
        reach = np.linalg.norm(sides, axis=1) / 2 + self._cell.max()
        near = np.linalg.norm(places[:, None] - centres, axis=2) <= reach[:, None]
        suits = np.zeros((len(places), len(floors)), bool)
        for row in np.flatnonzero(near.any(1)):
            low, high = np.percentile(ground[filled][near[row]], AROUND_A_BOX, method="nearest")
            suits[row] = (low <= floors + self._above) & (high >= floors + self._below)
        return suits
