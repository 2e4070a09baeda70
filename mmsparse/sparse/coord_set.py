"""A set of sites, with its index and the kernel maps that start from it."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..ops.runtime.tracing import size, tracing
from ..ops.sparse.coord_faults import checked_coords, describe_fault
from ..ops.sparse.coords import (
    GATHER,
    MIRROR,
    SCATTER,
    build_index,
    neighbor_table,
    rank_sites,
    reach_sites,
)
from ..ops.sparse.kernel_map import KernelMap
from .kernel_spec import MAX_AXES, KernelSpec, output_extents, output_shape, per_axis, rules
from .room import reserve_rows


class CoordSet:
    """Distinct sites on a grid. The coordinates must not be changed afterwards.

    Args:
        coords: (N, 1 + D) int32: the batch index, then the axes of `spatial_shape`.
        spatial_shape: The grid's D extents. With None it is unbounded, and coordinates may be
            negative.
        batch_size: Batch indices lie below this.
        check: False for coordinates that are known to be distinct and in bounds. Others are
            checked when first used, in the same wait for the device as the first map needs.
        count: In a CUDA graph, (1,) int32: how many leading rows are in use. The rest are spare.

    Attributes:
        maps: What `kernel_map` has built: each map and its outputs, or None if those are this set.
        extents: (B, D) int32 or None: a grid for each sample that only the device knows. Layers
            make no sites beyond it, as if it were that sample's `spatial_shape`.
    """

    extents: Tensor | None = None
    _maps_onto: "WeakKeyDictionary[CoordSet, dict[KernelSpec, KernelMap]] | None" = None

    def __init__(
        self,
        coords: Tensor,
        spatial_shape: Sequence[int] | None,
        batch_size: int,
        check: bool = True,
        count: Tensor | None = None,
    ) -> None:
        if not isinstance(coords, Tensor) or coords.dtype != torch.int32:
            found = coords.dtype if isinstance(coords, Tensor) else type(coords).__name__
            raise TypeError(f"coordinates must be an int32 tensor, got {found}")
        self._grid: tuple[int, ...] = ()  # empty if unbounded
        if spatial_shape is not None:
            axes = len(spatial_shape)
            if coords.dim() != 2 or coords.shape[1] != 1 + axes or not 1 <= axes <= MAX_AXES:
                raise ValueError(
                    f"coordinates must have shape (N, {1 + axes}), a batch index and a column for"
                    f" each of the 1 to {MAX_AXES} axes of spatial_shape {tuple(spatial_shape)},"
                    f" got {tuple(coords.shape)}"
                )
            self._grid = (
                tuple(spatial_shape)  # traced extents may depend on the data
                if tracing()
                else per_axis("spatial_shape", spatial_shape, axes, 1)
            )
        elif coords.dim() != 2 or not 2 <= coords.shape[1] <= 1 + MAX_AXES:
            raise ValueError(
                f"coordinates must have shape (N, 1 + D), a batch index and 1 to {MAX_AXES} axes,"
                f" got {tuple(coords.shape)}"
            )
        self.coords = coords.contiguous()
        self.batch_size = size(batch_size)
        if not 0 <= self.batch_size < 2**31:
            raise ValueError(f"batch_size must be an int32 of 0 or more, got {batch_size}")
        self.count = count
        self._unchecked = check
        self._index: Tensor | None = None
        self.maps: dict[KernelSpec, tuple[KernelMap, CoordSet | None]] = {}

    @property
    def spatial_shape(self) -> tuple[int, ...] | None:
        """The grid's extents, or None if it is unbounded."""
        return self._grid or None

    def __len__(self) -> int:
        return self.coords.shape[0]

    def __repr__(self) -> str:
        grid = self._grid or "unbounded"
        return f"CoordSet({len(self)} sites, {grid}, batch_size={self.batch_size})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_maps_onto": None}

    def with_coords(self, coords: Tensor) -> "CoordSet":
        """Returns a set like this one, but with the rows `coords` (N, 1 + D), taken on trust."""
        return self._derived(coords, self.spatial_shape or (), self.count, self.extents)

    def _derived(
        self, coords: Tensor, grid: tuple[int, ...], count: Tensor | None, extents: Tensor | None
    ) -> "CoordSet":
        other = object.__new__(CoordSet)  # nothing here needs checking
        other.coords, other._grid, other.batch_size = coords, grid, self.batch_size
        other.count, other._unchecked, other._index, other.maps = count, False, None, {}
        other.extents = extents
        return other

    def in_use(self) -> Tensor:
        """Returns (N,) bool: false for the spare rows of a CUDA graph."""
        if self.count is None:
            return self.coords.new_ones(self.coords.shape[0], dtype=torch.bool)
        return torch.arange(self.coords.shape[0], device=self.coords.device) < self.count

    def apply_to_rows(self, function: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        """Returns `function(features)`, to whose weights' gradients spare rows add nothing.

        Args:
            function: From (N, C) to (N, any C), each row by itself, such as a `Linear`.
            features: (N, C), one row for each site.
        """
        if self.count is None or not torch.is_grad_enabled():
            return function(features)
        used = self.in_use()[:, None]
        return function(features.where(used, 0)).where(used, 0)

    def index(self) -> Tensor:
        """Returns the hash index of the sites, for our kernels. Built once, then reused."""
        if self._index is None:
            bounds = (self.batch_size, *self._grid) if self._grid else ()
            self._index = build_index(self.coords, bounds, self.count)
            if not bounds and self.extents is None and (self._unchecked or self.count is not None):
                batch = self.coords[:, 0]
                strays = (batch < 0) | (batch >= self.batch_size)
                strays = strays if self.count is None else strays & self.in_use()
                self._index[-1].masked_fill_(strays.any(), 0)
        return self._index

    def check(self) -> None:
        """Raises if a site repeats or lies outside the grid."""
        if self._unchecked and tracing():
            self.coords = checked_coords(self.coords, self._grid, self.batch_size)
            self._unchecked = False
        elif self._unchecked:
            self.settle(int(self.index()[-1]))

    def is_faulty(self) -> bool:
        """Returns whether `check` would raise. While tracing, that check is left to the graph."""
        if self._unchecked and not tracing() and int(self.index()[-1]) == -1:
            self._unchecked = False
        return self._unchecked and not tracing()

    def settle(self, verdict: int) -> None:
        """Does `check`, given the `verdict`: the last word of an index of these coordinates."""
        if self._unchecked and verdict != -1:
            raise ValueError(describe_fault(self.coords, self._grid, self.batch_size))
        self._unchecked = False

    def kernel_map(self, spec: KernelSpec) -> "tuple[KernelMap, CoordSet]":
        """Returns the map of the kernel `spec` from here, and its output sites. Built once."""
        found = self.maps.get(spec)
        if found is None:
            outputs = None if spec.kind == "submanifold" else self.reach(spec)
            # None stands for this set, which would otherwise be in a reference cycle.
            found = self.maps[spec] = (
                self.map_onto(self if outputs is None else outputs, spec),
                outputs,
            )
        return found[0], self if found[1] is None else found[1]

    def kept_map_onto(self, outputs: "CoordSet", spec: KernelSpec) -> KernelMap:
        """Returns the `map_onto` of `outputs` and `spec`, which is kept while both sets live."""
        if outputs is self and spec.kind == "submanifold":
            return self.kernel_map(spec)[0]
        if self._maps_onto is None:
            self._maps_onto = WeakKeyDictionary()
        maps = self._maps_onto.setdefault(outputs, {})
        if spec not in maps:
            maps[spec] = self.map_onto(outputs, spec)
        return maps[spec]

    def map_onto(self, outputs: "CoordSet", spec: KernelSpec) -> KernelMap:
        """Returns a new map from these sites onto `outputs`, through the kernel `spec`."""
        self._require_axes(spec)
        if outputs is not self:
            outputs._require_axes(spec)
        if tracing():  # eagerly the checks come last, so that they wait for the device once
            self.check()
            outputs.check()
        rule = rules(spec, self.coords.device)
        symmetric = rule.symmetric and outputs is self
        if spec.kind == "regular" and not symmetric:
            # Few offsets lead on from an input, and all lead back from an output.
            index, count = outputs.index(), self.count
            table = neighbor_table(
                self.coords, rule.to_outputs, outputs.coords, index, count, SCATTER
            )
        else:
            index, count, mode = self.index(), outputs.count, MIRROR if symmetric else GATHER
            table = neighbor_table(outputs.coords, rule.to_inputs, self.coords, index, count, mode)
        self.check()
        outputs.check()
        return KernelMap(
            table,
            self.coords.shape[0],
            symmetric=symmetric,
            fan_out=rule.fan_out,
            input_count=self.count,
            output_count=outputs.count,
        )

    def _require_axes(self, spec: KernelSpec) -> None:
        axes = len(self._grid) or self.coords.shape[1] - 1
        if len(spec.size) != axes:
            found = f"spatial shape {self._grid}" if self._grid else f"{axes} spatial axes"
            raise ValueError(f"a {len(spec.size)}-D layer got a tensor of {found}")

    def reach(self, spec: KernelSpec) -> "CoordSet":
        """Returns a new set: the outputs that `spec` leads to, in order of first appearance.

        It waits for the device to count them, except in a CUDA graph.
        """
        self._require_axes(spec)
        grid = self.spatial_shape
        shape = output_shape(spec, grid) if grid else ()
        rule = rules(spec, self.coords.device)
        bounds = (self.batch_size, *shape) if shape else ()
        if tracing():
            self.check()
            offsets, stride, divide = rule.to_outputs
            coords = reach_sites(self.coords, offsets, stride, divide, bounds, rule.fan_out)
            return CoordSet(coords, shape or None, self.batch_size, check=False)
        index = self.index() if self._unchecked else None
        extents = None if self.extents is None else output_extents(spec, self.extents)
        ranking = rank_sites(
            self.coords, rule.to_outputs, bounds, self.count, rule.fan_out, index, extents
        )
        if self.count is not None:
            total = ranking.total
            return self._derived(ranking.sites(reserve_rows(total)), shape, total, extents)
        rows, verdict = ranking.read()
        self.settle(verdict)
        return self._derived(ranking.sites(rows), shape, None, extents)


def require_same_sites(first: CoordSet, second: CoordSet, who: str) -> None:
    """Raises, naming `who`, unless both sets have the same rows in the same order."""
    if first is not second and not torch.equal(first.coords, second.coords):
        raise ValueError(f"{who} needs the same sites in the same order, got {first} and {second}")
