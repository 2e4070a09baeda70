"""Packed point clouds, with the samples and neighbourhoods that start from them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .. import ops
from ..ops.runtime.arguments import integers, reals
from ..utils.checks import check_count


class Neighbors(NamedTuple):
    rows: Tensor  # (P, K) int32
    offsets: Tensor  # (P, K, 3): neighbour minus centre


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` on `device`, with no wait for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda" or not array.size:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def check_cloud_sizes(sizes: Sequence[int] | None, rows: int) -> list[int]:
    """The rows in each cloud. None stands for a single cloud."""
    if isinstance(rows, torch.SymInt):  # torch.export does not know the values
        return [rows] if sizes is None else list(sizes)
    counts = [rows] if sizes is None else [check_count("each of sizes", size) for size in sizes]
    if sum(counts) != rows:
        raise ValueError(f"sizes add up to {sum(counts)}, but there are {rows} points")
    return counts


def _ends(sizes: list[int] | Tensor, rows: int, device: torch.device) -> Tensor:
    if isinstance(sizes, Tensor):  # the spare rows are one more cloud
        return F.pad(sizes.cumsum(0, dtype=torch.int32), (0, 1), value=rows)
    if isinstance(rows, torch.SymInt):
        ends = [torch.full((), end, dtype=torch.int32, device=device) for end in accumulate(sizes)]
        return torch.stack(ends)
    return upload(np.cumsum(sizes, dtype=np.int32), device)


def _starts(ends: Tensor) -> Tensor:
    return F.pad(ends, (1, 0))[:-1]


def _numbers(rows: int, device: torch.device) -> Tensor:
    return torch.arange(rows, dtype=torch.int32, device=device)


def _clouds_of(numbers: Tensor, ends: Tensor) -> Tensor:
    return torch.searchsorted(ends, numbers, right=True, out_int32=True)


def _first_of_each(ends: Tensor, kept_ends: Tensor, total: int) -> Tensor:
    """The leading rows of the clouds at `ends`, as many as those at `kept_ends` have."""
    numbers = _numbers(total, ends.device)
    return numbers + _starts(ends - kept_ends).index_select(0, _clouds_of(numbers, kept_ends))


class PointSet:
    """Clouds concatenated along rows. Each search runs once, is kept, and never syncs.

    The positions get no gradient, and must not be changed afterwards.

    Args:
        xyz: (N, 3) positions.
        sizes: The rows in each cloud. By default there is one cloud. For a CUDA graph they are
            (B,) integers on the device, and any rows after the last cloud are spare. Those get
            the position NaN and are nobody's neighbours, and each sample has spare rows in turn.

    Attributes:
        offset: (B,) int32, the end row of each cloud. With `sizes` on the device it is (B + 1,),
            and ends with N.
    """

    def __init__(self, xyz: Tensor, sizes: Sequence[int] | Tensor | None = None) -> None:
        self.xyz = reals("xyz", xyz, ("N", 3))
        self.sizes: list[int] | Tensor
        if isinstance(sizes, Tensor):
            self.sizes = integers("sizes", sizes, ("B",))
            used = _numbers(xyz.shape[0], xyz.device) < sizes.sum()
            self.xyz = self.xyz.where(used[:, None], torch.nan)
        else:
            self.sizes = check_cloud_sizes(sizes, xyz.shape[0])
        self.offset = _ends(self.sizes, xyz.shape[0], xyz.device)
        self._in_sampled_order = False
        self._picks: dict[int, tuple[Tensor, Tensor]] = {}  # the rows, and where each cloud's end
        self._samples: dict[int, PointSet] = {}
        self._neighbors: dict[tuple[int, int, float | None], Neighbors] = {}
        self._blends: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return self.xyz.shape[0]

    def __repr__(self) -> str:
        return f"PointSet({len(self)} points in {len(self.sizes)} clouds)"

    def clouds(self) -> Tensor:
        """Returns (N,) int32: each row's cloud, or B for a spare row."""
        return _clouds_of(_numbers(self.xyz.shape[0], self.xyz.device), self.offset)

    def _kept(self, stride: int) -> tuple[list[int] | Tensor, int]:
        """The sizes of a sample's clouds, and the rows that it needs."""
        rest = check_count("stride", stride, 1) - 1
        if isinstance(self.sizes, Tensor):
            most = min(len(self), (len(self) + len(self.sizes) * rest) // stride)
            return -(self.sizes // -stride), most
        sizes = [(size + rest) // stride for size in self.sizes]
        return sizes, sum(sizes)

    def sampled_rows(self, stride: int) -> Tensor:
        """Returns int32 rows: the first ceil(n / `stride`) furthest points of each cloud of n.

        Spare rows of the result hold 0.
        """
        if stride not in self._picks:
            (sizes, total), device = self._kept(stride), self.xyz.device
            ends = _ends(sizes, total, device)
            # A furthest-point sample starts with every smaller one, so one search serves them all.
            finer = min(self._picks, default=stride)
            if self._in_sampled_order:
                rows = _first_of_each(self.offset, ends, total)
            elif finer < stride:
                picks, their_ends = self._picks[finer]
                places = _first_of_each(their_ends, ends, total).clamp_max_(picks.shape[0] - 1)
                rows = picks.index_select(0, places)
            else:
                rows = ops.packed_furthest_point_sample(self.xyz, self.offset, ends, total)
            if isinstance(sizes, Tensor):
                rows = rows.where(_numbers(total, device) < sizes.sum(), 0)
            self._picks[stride] = rows, ends
        return self._picks[stride][0]

    def sample(self, stride: int) -> "PointSet":
        """Returns the set of the points at `sampled_rows`. A `stride` of 1 gives this set."""
        if stride == 1:
            return self
        if stride not in self._samples:
            xyz = self.xyz.index_select(0, self.sampled_rows(stride))
            sample = self._samples[stride] = PointSet(xyz, self._kept(stride)[0])
            sample._in_sampled_order = True
        return self._samples[stride]

    def neighbors(self, count: int, stride: int = 1, radius: float | None = None) -> Neighbors:
        """Finds neighbours in this set for each of the P points of `sample(stride)`.

        Args:
            count: How many, K. Where there are too few, one of them fills the spare slots.
            stride: That of the sample.
            radius: Take the first points within it, in place of the nearest.

        Returns:
            `rows` (P, K) int32, and `offsets` (P, K, 3): neighbour minus centre.
        """
        key = count, stride, radius
        if key not in self._neighbors:
            centres = self.sample(stride)
            if radius is not None:
                rows = self._within(radius, count, centres)
            elif centres is self:
                rows = ops.packed_knn(count, self.xyz, self.offset)[0]
            else:
                rows = ops.packed_knn(count, self.xyz, self.offset, centres.xyz, centres.offset)[0]
            self._neighbors[key] = Neighbors(rows, self.xyz[rows].sub_(centres.xyz[:, None]))
        return self._neighbors[key]

    def _within(self, radius: float, count: int, centres: "PointSet") -> Tensor:
        starts = _starts(self.offset)
        counts = self.offset - starts, centres.offset - _starts(centres.offset)
        local = ops.ball_query(0, radius, count, self.xyz, centres.xyz, *counts)
        rows = local + starts.index_select(0, centres.clouds())[:, None]
        return rows.clamp_max_(self.xyz.shape[0] - 1)  # only the centres may have spare rows

    def interpolation(self, stride: int) -> tuple[Tensor, Tensor]:
        """Returns each point's nearest rows in the sample of `stride`, and their weights.

        Both are (N, 3), and are the last two arguments of `ops.weighted_gather`. The weights go by
        inverse distance.
        """
        if stride not in self._blends:
            coarse = self.sample(stride)
            rows, distances = ops.packed_knn(3, coarse.xyz, coarse.offset, self.xyz, self.offset)
            weights = distances.add_(1e-8).reciprocal_()
            self._blends[stride] = rows, weights.div_(weights.sum(1, keepdim=True))
        return self._blends[stride]
