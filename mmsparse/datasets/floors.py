"""Where the ground of a cloud lies."""

from collections.abc import Callable

import numpy as np

from mmsparse.utils.columns import take_rows

CELLS = 10  # along each side of a map of the ground
STRAY_SHARE = 0.1  # of a cell's points may lie below its ground

# From (N, 3) points and an x, y to the (3,) origin there.
Floor = Callable[[np.ndarray, np.ndarray], np.ndarray]


def floor_origin(xyz: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """(3,) at `centre`, as low as all but the stray points of `xyz`."""
    return np.append(centre, np.percentile(xyz[:, 2], 2))


def origin_above_pits(xyz: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """`floor_origin` without the points that lie well below three quarters of the ground."""
    low, high = np.percentile(xyz[:, :2], [1, 99], axis=0)
    ground = ground_map(cells_of(xyz, low, high), xyz[:, 2])
    lower, upper = np.percentile(ground[np.isfinite(ground)], [25, 75])
    # The usual fence for outliers, which a slope stays within, and some room on flat ground.
    fence = lower - 1.5 * (upper - lower) - (high - low).max() / 100
    return floor_origin(take_rows(xyz, xyz[:, 2] >= fence), centre)


def cells_of(xyz: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """(N,) each point's cell in a map from `low` to `high` in x and y, or the nearest cell."""
    shares = (xyz[:, :2] - low) / np.maximum(high - low, 1e-9)
    x, y = (shares * CELLS).clip(0, CELLS - 1).astype(np.int16).T
    return x * CELLS + y


def ground_map(cells: np.ndarray, z: np.ndarray) -> np.ndarray:
    """(CELLS, CELLS) the height of each cell's low points, or infinity if it has none."""
    ends = np.bincount(cells, minlength=CELLS**2).cumsum()
    ground = np.full(CELLS**2, np.inf)
    for cell, heights in enumerate(np.split(z[np.argsort(cells, kind="stable")], ends[:-1])):
        if len(heights):
            rank = int(len(heights) * STRAY_SHARE)
            ground[cell] = np.partition(heights, rank)[rank]
    return ground.reshape(CELLS, CELLS)
