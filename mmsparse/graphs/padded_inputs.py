"""Inputs, copied into buffers whose shapes and addresses never change."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..ops.sparse.kernel_map import KernelMap
from ..sparse.coord_set import CoordSet
from ..sparse.tensor import OnSites
from .parts import COUNTED, SCALARS, Parts, members


def checked_headroom(headroom: float) -> float:
    """`headroom`, if buffers of that many times an input's rows would hold it."""
    if not headroom >= 1:
        raise ValueError(f"headroom must be at least 1, got {headroom}")
    return headroom


def with_headroom(rows: int, headroom: float) -> int:
    """The rows to allocate for `rows`."""
    return (int(rows * headroom) // 256 + 1) * 256


class _PaddedSites(CoordSet):
    """Notes whether its grid was looked at. If not, the graph holds for any grid."""

    grid_matters = False

    @property
    def spatial_shape(self) -> tuple[int, ...] | None:
        self.grid_matters = True
        return super().spatial_shape


class _Withheld:
    """Stands for a value that a replay could not follow, and refuses to be used."""

    def __init__(self, name: str, value: Any) -> None:
        self._what = f"the input {name!r} ({type(value).__name__})"

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"{self._what} cannot be read in a CUDA graph; make it a tensor, or set"
            " cuda_graph=False"
        )

    __bool__ = __len__ = __iter__ = __getitem__ = __getattr__ = __eq__ = _refuse


class PaddedInputs:
    """Buffers with room to spare, which hold `parts` until others are loaded.

    Args:
        parts: The first inputs.
        headroom: Each buffer whose length varies has this many times the rows that it needs.
        outgrown: The `capacities` of buffers that proved too small. None of these will be smaller.
        device: Of the buffers. By default that of the inputs.

    Attributes:
        capacities: The rows of each buffer.
        counts: For each set of sites, (1,) int32: its rows in use.
        sets: The sets of sites in the latest `mirror`.
    """

    def __init__(
        self,
        parts: Parts,
        headroom: float,
        outgrown: list[int] | None = None,
        device: torch.device | None = None,
    ) -> None:
        if outgrown is None or len(outgrown) != len(parts.tensors):
            outgrown = [0] * len(parts.tensors)
        self._buffers: list[Tensor] = []
        for tensor, fill, least in zip(parts.tensors, parts.fills, outgrown, strict=True):
            shape = list(tensor.shape)
            if fill is not None:
                shape[0] = max(least, with_headroom(shape[0], headroom))
            self._buffers.append(tensor.new_zeros(shape, device=device))
        self.capacities = [
            0 if fill is None else len(buffer)
            for buffer, fill in zip(self._buffers, parts.fills, strict=True)
        ]
        self._layout, self._fills = parts.layout, parts.fills
        self._grids = [sites.spatial_shape for sites in parts.sets]
        self._counts = self._buffers[0].new_zeros(len(parts.sets), dtype=torch.int32)
        self.counts = list(self._counts[:, None])
        self.sets: list[_PaddedSites] = []
        self.load(parts)

    def fits(self, parts: Parts) -> bool:
        """Whether what was recorded on the latest `mirror` holds for `parts` too."""
        if parts.layout != self._layout:
            return False
        for exact, padded, grid in zip(parts.sets, self.sets, self._grids, strict=False):
            if padded.grid_matters and exact.spatial_shape != grid:
                return False
        for tensor, rows in zip(parts.tensors, self.capacities, strict=True):
            if rows and tensor.shape[0] > rows:
                return False
        return True

    def load(self, parts: Parts) -> None:
        """Copies in `parts`, which must fit, without a sync."""
        self.blank()
        self.copy(parts)

    def blank(self) -> None:
        """Makes every row spare, in the buffers that mark such rows by a value."""
        for fill, buffer in zip(self._fills, self._buffers, strict=True):
            if fill is not None and fill is not COUNTED:
                buffer.fill_(fill)  # type: ignore[arg-type]

    def copy(self, parts: Parts) -> None:
        """`load`, for buffers that are blank."""
        by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor, fill, buffer in zip(parts.tensors, parts.fills, self._buffers, strict=True):
            targets, sources = by_type.setdefault(tensor.dtype, ([], []))
            targets.append(buffer if fill is None else buffer[: tensor.shape[0]])
            sources.append(tensor)
        for targets, sources in by_type.values():
            if len(targets) == 1:  # quicker, as is `fill_` for a single count
                targets[0].copy_(sources[0], non_blocking=True)
            else:
                torch._foreach_copy_(targets, sources)
        if len(parts.sets) == 1:
            self._counts.fill_(len(parts.sets[0]))
        elif parts.sets:
            rows = [len(sites) for sites in parts.sets]
            pinned = torch.tensor(rows, dtype=torch.int32, pin_memory=self._counts.is_cuda)
            self._counts.copy_(pinned, non_blocking=True)

    def mirror(self, parts: Parts) -> Any:
        """The nested inputs of `parts` on the buffers, with nothing yet derived from them."""
        buffers = iter(self._buffers[parts.first_of_sets :])
        twins: dict[CoordSet, _PaddedSites] = {}
        tables = {}
        for exact, count in zip(parts.sets, self.counts, strict=True):
            grid, batch_size = exact.spatial_shape, exact.batch_size
            twins[exact] = _PaddedSites(next(buffers), grid, batch_size, check=False, count=count)
            for spec in exact.maps if parts.with_maps else ():
                tables[exact, spec] = next(buffers)
        for (exact, spec), table in tables.items():
            found, reached = exact.maps[spec]
            sites, outputs = twins[exact], None if reached is None else twins[reached]
            kernel_map = KernelMap(
                table,
                len(sites),
                symmetric=found.symmetric,
                fan_out=found.fan_out,
                input_count=sites.count,
                output_count=sites.count if outputs is None else outputs.count,
            )
            sites.maps[spec] = kernel_map, outputs
        self.sets = list(twins.values())
        return _mirror("", parts.inputs, iter(self._buffers), twins)


def _mirror(name: str, value: Any, buffers: Iterator[Tensor], twins: Mapping[Any, CoordSet]) -> Any:
    if isinstance(value, Tensor):
        return next(buffers)
    if isinstance(value, OnSites):
        return value.converted(next(buffers), twins.__getitem__)
    if isinstance(value, CoordSet):
        return twins[value]
    if isinstance(value, SCALARS):
        return value
    inner = members(name, value)
    if inner is None:
        return _Withheld(name, value)
    mirrored = [_mirror(*member, buffers, twins) for member in inner]
    if isinstance(value, Mapping):
        return dict(zip(value, mirrored, strict=True))
    return type(value)(*mirrored) if hasattr(value, "_fields") else type(value)(mirrored)
