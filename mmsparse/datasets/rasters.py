"""Maps of a cloud's lowest points, on cells that are fixed in the cloud's own coordinates.

Lengths are in cells. Nothing here depends on where a map begins or ends, or on the order of the
points, so a part of a site gets the values that the whole would.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from mmsparse.utils.columns import rows_by_key, take_rows

SHEET = 1024  # cells along the side of what one map answers for
REACH = 256  # cells around a sheet that its map holds too
RIM = 12  # empty cells around a map's points
MAX_CELLS = 2**29  # from the origin


class Sheet(NamedTuple):
    """A map, and the points that it answers for."""

    rows: np.ndarray  # of those points
    places: np.ndarray  # (2, rows) their x and y on the map, whose cells are centred on integers
    lowest: np.ndarray  # (X, Y) the row of each cell's lowest point, or -1
    corner: np.ndarray  # (2,) the middle of the map's first cell, in the cloud


def cell_keys(cells: np.ndarray) -> np.ndarray:
    """(N, 2) whole numbers -> (N,) int64, equal for equal cells."""
    if max(cells.max(initial=0), -cells.min(initial=0)) > 2 * MAX_CELLS:
        raise ValueError(f"a point lies over {MAX_CELLS:.3g} cells from the origin; is it damaged?")
    x, y = cells.astype(np.int64).T
    return (x << 32) + y


def keys_around(key: int) -> list[int]:
    """A key of `cell_keys` and its eight neighbours."""
    return [key + (x << 32) + y for x in (-1, 0, 1) for y in (-1, 0, 1)]


def lowest_points(xyz: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
    """The row of the lowest of (N, 3) points in each cell. Of equals, that of the least x, y.

    Points that are marked in `noise` (N,) take no part.
    """
    if noise is not None and noise.any():
        others = np.flatnonzero(~noise)
        return others[lowest_points(take_rows(xyz, others))]
    _, cells = np.unique(cell_keys(np.floor(xyz[:, :2])), return_inverse=True)
    least = np.full(cells.max(initial=-1) + 1, np.inf)
    np.minimum.at(least, cells, xyz[:, 2])
    rows = np.flatnonzero(xyz[:, 2] == least[cells])
    rows = rows[np.lexsort((xyz[rows, 1], xyz[rows, 0], cells[rows]))]
    return rows[np.diff(cells[rows], prepend=-1) != 0]


def sheets(xyz: np.ndarray, rows: np.ndarray, noise: np.ndarray | None = None) -> Iterator[Sheet]:
    """Maps of (N, 3) points that together answer for `rows`, but for `noise` far from any other."""
    lowest = lowest_points(xyz, noise)
    cells = np.floor(take_rows(xyz, lowest)[:, :2]).astype(np.int64)
    xy = take_rows(xyz, rows)[:, :2]
    start = np.floor(xy.min(0, initial=MAX_CELLS))
    cells_of = rows_by_key(cell_keys((cells - start) // SHEET))
    for key, own in rows_by_key(cell_keys((xy - start) // SHEET)).items():
        places = np.ascontiguousarray(take_rows(xy, own).T)
        near = np.concatenate([cells_of.get(one, lowest[:0]) for one in keys_around(key)])
        low, high = places.min(1) - REACH, places.max(1) + REACH
        near = near[((cells[near] >= low) & (cells[near] <= high)).all(1)]
        if not len(near):
            continue
        first = cells[near].min(0) - RIM
        table = np.full(cells[near].max(0) - first + 1 + RIM, -1)
        table[tuple((cells[near] - first).T)] = lowest[near]
        yield Sheet(rows[own], places - (first[:, None] + 0.5), table, first + 0.5)


def sample(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """(N,) a map's values at (2, N) places, between its cells."""
    return ndimage.map_coordinates(values, places, order=1, mode="nearest")


def window_sum(values: np.ndarray, radius: int) -> np.ndarray:
    """Over the square around each cell."""
    side = 2 * radius + 1
    return ndimage.uniform_filter(values, side, output=np.float64, mode="constant") * side**2


def window_min(values: np.ndarray, radius: int) -> np.ndarray:
    """Over the square around each cell."""
    return ndimage.minimum_filter(values, 2 * radius + 1, mode="constant", cval=np.inf)


def nearest_filled(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`values`, with those of the nearest `known` cell in all others."""
    nearest = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    return values[tuple(nearest)]
