"""Points in a temporary file, sorted into square bins so that any area can be read back."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mmsparse.io import PointCloud
from mmsparse.utils.columns import take_rows

FURTHEST_BIN = 2**30
WIDEST_WINDOW = 32  # bins; what lies around a window grows with its sides
_IN_MEMORY = 1 << 20  # bytes; many small tiles would use up the files that may be open


class Area(NamedTuple):
    """The bins from the first to the last along x and y, both included."""

    first_x: int
    first_y: int
    last_x: int
    last_y: int

    @classmethod
    def around(cls, bins: np.ndarray) -> "Area":
        """The least that holds (B, 2) bins."""
        return cls(*bins.min(0).tolist(), *bins.max(0).tolist())

    @property
    def width(self) -> int:
        """In bins, along its longer side."""
        return max(self.last_x - self.first_x, self.last_y - self.first_y) + 1

    def grown(self, by: int) -> "Area":
        return Area(self.first_x - by, self.first_y - by, self.last_x + by, self.last_y + by)

    def holds(self, bins: np.ndarray) -> np.ndarray:
        """(B,) bool, of (B, 2) bins."""
        x, y = bins.T
        return (x >= self.first_x) & (x <= self.last_x) & (y >= self.first_y) & (y <= self.last_y)


class RowFile:
    """An array of records on disk. Its file has no name, so not even a kill leaves it behind."""

    def __init__(self, folder: Path, dtype: np.dtype) -> None:
        self.dtype, self._length = dtype, 0
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder))  # noqa: SIM115

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, end: int) -> np.ndarray:
        self._file.seek(start * self.dtype.itemsize)
        return np.frombuffer(self._file.read((end - start) * self.dtype.itemsize), self.dtype)

    def write(self, start: int, rows: np.ndarray) -> None:
        self._length = max(self._length, start + len(rows))
        if self._length * self.dtype.itemsize > _IN_MEMORY:
            self._file.fileno()  # moves it to the disk before a seek can fill memory with zeros
        self._file.seek(start * self.dtype.itemsize)
        self._file.write(rows.view(np.uint8).data)

    def close(self) -> None:
        self._file.close()


class BinnedPoints:
    """Each part that is added keeps its place in the file, and is sorted within it.

    A row has `xyz`, `fields`, and `place`: where it was in its part.

    Attributes:
        rows: All of them.
        ends: The rows at which the parts begin and end.
    """

    def __init__(self, folder: Path, width: float, fields: list[str]) -> None:
        self._width, self._fields, self.ends = width, fields, [0]
        layout = [("xyz", "f8", (3,)), ("fields", "f4", (len(fields),)), ("place", "u4")]
        self.rows = RowFile(folder, np.dtype(layout))
        self._index: list[tuple[np.ndarray, np.ndarray]] = []  # a part's keys, and their rows
        self._columns = np.zeros(0, np.int64)  # each x that a bin has, ascending

    def __len__(self) -> int:
        return self.ends[-1]

    def bins_of(self, xyz: np.ndarray) -> np.ndarray:
        """(N, 2) int64."""
        return np.floor(xyz[:, :2] / self._width).astype(np.int64)

    def add(self, part: PointCloud) -> None:
        bins = self.bins_of(part.xyz).T
        # numpy sorts numbers of up to 16 bits in linear time.
        offsets = (along - along.min(initial=FURTHEST_BIN) for along in bins[::-1])
        order = np.lexsort([one.astype(np.min_scalar_type(one.max(initial=0))) for one in offsets])
        keys, rows = _keys(*bins)[order], np.empty(len(part), self.rows.dtype)
        rows["xyz"], rows["place"] = take_rows(part.xyz, order), order
        for column, name in enumerate(self._fields):
            rows["fields"][:, column] = part.fields[name][order]
        self.rows.write(len(self), rows)
        starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        self._index.append((keys[starts], len(self) + np.append(starts, len(part))))
        self._columns = np.union1d(self._columns, keys[starts] >> 32)
        self.ends.append(len(self) + len(part))

    def bins(self) -> np.ndarray:
        """(B, 2) those that have a point."""
        keys = np.unique(np.concatenate([np.zeros(0, np.int64), *(k for k, _ in self._index)]))
        return np.column_stack([keys >> 32, (keys & 0xFFFFFFFF) - 2**31])

    def runs(self, area: Area) -> np.ndarray:
        """(R, 2) where the rows of the area's points begin and end."""
        columns = self._columns[(self._columns >= area.first_x) & (self._columns <= area.last_x)]
        limits = np.column_stack([_keys(columns, area.first_y), _keys(columns, area.last_y + 1)])
        parts = (starts[np.searchsorted(keys, limits)] for keys, starts in self._index)
        runs = np.concatenate([np.zeros((0, 2), np.int64), *parts])
        return runs[runs[:, 0] < runs[:, 1]]

    def count(self, area: Area) -> int:
        return int(np.diff(self.runs(area)).sum())

    def read(self, area: Area) -> np.ndarray:
        """The area's rows, run after run."""
        return self._read_runs(self.runs(area))

    def patch(self, size: int) -> np.ndarray:
        """About `size` rows that lie together, where there are many. Of fewer rows, all."""
        if not len(bins := self.bins()):
            return self.rows.read(0, 0)
        while len(bins) > 1 and self.count(Area.around(bins)) > size:
            bins = max(_halves(bins), key=lambda half: self.count(Area.around(half)))
        runs = self.runs(Area.around(bins))
        return self._read_runs(runs[: np.searchsorted(np.cumsum(np.diff(runs)), size) + 1])

    def _read_runs(self, runs: np.ndarray) -> np.ndarray:
        return joined([self.rows.read(*run) for run in [(0, 0), *runs.tolist()]])

    def as_cloud(self, rows: np.ndarray) -> PointCloud:
        fields = dict(zip(self._fields, np.ascontiguousarray(rows["fields"].T), strict=True))
        return PointCloud(np.ascontiguousarray(rows["xyz"]), fields, np.ones(len(rows), bool))


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Records one after another. As bytes, they are copied several times as fast."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def windows(
    own: Sequence[BinnedPoints], seen: Sequence[BinnedPoints], margin: int, most: int
) -> list[Area]:
    """Areas that hold each point of `own` once.

    With `margin` bins around it, each holds at `most` so many points of `seen`, or is a single bin.
    """

    def fits(area: Area) -> bool:
        counts = (points.count(area.grown(margin)) for points in seen)
        return area.width <= WIDEST_WINDOW and sum(counts) <= most

    return list(_halved(np.unique(np.concatenate([one.bins() for one in own]), axis=0), fits))


def _halved(bins: np.ndarray, fits: Callable[[Area], bool]) -> Iterator[Area]:
    if not len(bins):
        return
    area = Area.around(bins)
    if len(bins) == 1 or fits(area):
        yield area
        return
    for half in _halves(bins):
        yield from _halved(half, fits)


def _halves(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the area of (B, 2) bins, cut across its longer side."""
    along = bins[:, np.ptp(bins, axis=0).argmax()]
    is_low = along <= (along.min() + along.max()) // 2
    return bins[is_low], bins[~is_low]


def _keys(x: np.ndarray, y: np.ndarray | int) -> np.ndarray:
    """They sort by x, and then by y."""
    return (x << 32) + (y + 2**31)
