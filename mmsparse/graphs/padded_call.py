"""Work on padded inputs that makes sites of its own, and its results without the spare rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..sparse.coord_set import CoordSet
from ..sparse.room import reserving
from ..sparse.tensor import OnSites
from .padded_inputs import PaddedInputs, with_headroom
from .parts import SCALARS, Parts

Work = Callable[[Any], Any]


class PaddedCall:
    """Buffers for `parts`, and room for each set of sites that `work` derives from them.

    It runs `work` to measure those sets, which also fills every cache that capture could not.

    Args:
        headroom: There is room for this many times the rows that `parts` need.
        outgrown: The `capacities` of a call that proved too small.
        device: Of the buffers. By default that of the inputs.

    Attributes:
        inputs: The buffers.
        capacities: The rows of those, and the rows of each derived set.
    """

    def __init__(
        self,
        work: Work,
        parts: Parts,
        headroom: float,
        outgrown: tuple[list[int], list[int]] = ([], []),
        device: torch.device | None = None,
    ) -> None:
        self.inputs = PaddedInputs(parts, headroom, outgrown[0], device)
        trial, self._mirrored = self.inputs.mirror(parts), self.inputs.mirror(parts)
        self._own_sets = [self.inputs.sets[place] for place in parts.own_sets]
        self._room: list[int] = []
        self._no_report = parts.tensors[0].new_empty(0, dtype=torch.int32, device=device)
        self.capacities = self.inputs.capacities, self._room
        earlier = iter(outgrown[1])

        def measure(total: Tensor) -> int:
            self._room.append(max(with_headroom(int(total), headroom), next(earlier, 0)))
            return self._room[-1]

        with reserving(measure):
            self._check(work(trial), work, parts)

    def _check(self, results: Any, work: Work, parts: Parts) -> None:
        shapes = _dense_shapes(results)
        if shapes and shapes != (exact := _dense_shapes(work(parts.inputs))):
            raise ValueError(
                f"a CUDA graph would give dense results of shapes {shapes}, not {exact}; return a"
                " sparse tensor in place of its features, so that its spare rows can be cut off"
            )

    def run(self, work: Work) -> None:
        """Runs `work` on the buffers, with no sync. Call it once, while a graph is recorded."""
        totals: list[Tensor] = []

        def reserve(total: Tensor) -> int:
            totals.append(total)
            return self._room[len(totals) - 1]

        with reserving(reserve):
            self._leaves, self._nesting = tree_flatten(work(self._mirrored))
        self._counts = [*self.inputs.counts, *totals]
        verdicts = [sites.index()[-1:].view(torch.int32)[:1] for sites in self._own_sets]
        self._report = torch.cat(totals + verdicts) if totals or verdicts else self._no_report

    def load(self, parts: Parts) -> None:
        """Copies in the next inputs, which must fit."""
        self.inputs.load(parts)

    def read_rows(self, parts: Parts) -> list[int] | None:
        """The rows of every set of sites, in one sync, or None if some did not fit.

        Raises if the sites of `parts`, which the buffers hold, repeat or lie outside their grid.
        """
        report = self._read_report()
        totals, verdicts = report[: len(self._room)], report[len(self._room) :]
        for place, verdict in zip(parts.own_sets, verdicts, strict=True):
            parts.sets[place].settle(verdict)
        if any(total > room for total, room in zip(totals, self._room, strict=True)):
            return None
        return [*map(len, parts.sets), *totals]

    def _read_report(self) -> list[int]:
        return self._report.tolist()

    def results(self, parts: Parts, rows: list[int]) -> Any:
        """Copies of the results, cut to the `rows` in use, and on the sites of `parts` if due."""
        exact: dict[CoordSet, CoordSet] = dict(zip(self.inputs.sets, parts.sets, strict=True))

        def cut(sites: CoordSet) -> CoordSet:
            if sites not in exact and sites.count is not None:
                place = next(i for i, count in enumerate(self._counts) if count is sites.count)
                coords = sites.coords[: rows[place]].clone()
                exact[sites] = CoordSet(coords, sites.spatial_shape, sites.batch_size, check=False)
            return exact.get(sites, sites)

        def copy(value: Any) -> Any:
            if isinstance(value, OnSites):
                features = value.features[: len(cut(value.sites))].clone()
                return value.converted(features, cut, parts.inputs)
            return value.clone() if isinstance(value, Tensor) else value

        return tree_unflatten([copy(leaf) for leaf in self._leaves], self._nesting)


class HostCall(PaddedCall):
    """One whose dense results come to the host as NumPy arrays, in one copy and with spare rows."""

    _finished = False

    def _check(self, results: Any, work: Work, parts: Parts) -> None:
        pass

    def run(self, work: Work) -> None:
        super().run(work)
        tensors = [*self._leaves, self._report]
        self._bytes = torch.cat([one.contiguous().view(-1).view(torch.uint8) for one in tensors])
        self._layout = np.dtype(
            [("", str(one.dtype).removeprefix("torch."), tuple(one.shape)) for one in tensors]
        )
        self.inputs.blank()  # for the next inputs, which spares the host a launch

    def load(self, parts: Parts) -> None:
        if not self._finished:  # an error or an interrupt cut the last call short
            self.inputs.blank()
        self._finished = False
        self.inputs.copy(parts)

    def _read_report(self) -> list[int]:
        *self._arrays, report = self._bytes.cpu().numpy().view(self._layout)[0]
        self._finished = True
        return report.tolist()

    def results(self, parts: Parts, rows: list[int]) -> Any:
        return tree_unflatten(self._arrays, self._nesting)


def _dense_shapes(results: Any) -> list[tuple[int, ...]]:
    leaves = tree_leaves(results)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, OnSites, *SCALARS)):
            raise TypeError(
                f"a CUDA graph cannot return a {type(leaf).__name__}; return tensors and sparse"
                " tensors, alone or in lists, tuples and dicts"
            )
    return [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor)]
