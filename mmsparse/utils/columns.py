"""Picking and grouping rows of narrow arrays. NumPy is quickest with each column contiguous."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def take_rows(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """`array[rows]` of an (N, C) array, by numbers, a mask or a slice, in the same memory order."""
    if isinstance(rows, slice):
        return array[rows]
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    return array.T.take(rows, 1).T if array.flags.f_contiguous else array.take(rows, 0)


def rows_by_key(keys: np.ndarray) -> dict[Any, np.ndarray]:
    """The rows that have each of (N,) `keys`, ascending."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys[order[:1]] - 1))
    return dict(zip(keys[order[starts]].tolist(), np.split(order, starts[1:]), strict=False))


def within_range(places: np.ndarray, bounds: Sequence[float] | np.ndarray) -> np.ndarray:
    """(N,) whether each row lies from (x0, y0, z0) up to (x1, y1, z1). `bounds` may have no z."""
    inside, axes = np.ones(len(places), bool), len(bounds) // 2
    for axis in range(axes):
        values = np.ascontiguousarray(places[:, axis])
        inside &= (values >= bounds[axis]) & (values < bounds[axes + axis])
    return inside
