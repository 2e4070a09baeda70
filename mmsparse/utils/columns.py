"""Narrow arrays with each column contiguous, on which NumPy is several times as quick."""

import numpy as np


def take_rows(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """`array[rows]` of an (N, C) array, by numbers, a mask or a slice, in the same memory order."""
    if isinstance(rows, slice):
        return array[rows]
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    return array.T.take(rows, 1).T if array.flags.f_contiguous else array.take(rows, 0)
