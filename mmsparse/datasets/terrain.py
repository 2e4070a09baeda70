"""A ground filter, and the heights of points above the ground that it finds.

It opens the map of lowest points with growing windows, as Pingel et al. do in "An improved simple
morphological filter" (2013), but on what is left when the slope is taken away. Roofs that are
wider than any window are known by their walls. Lengths are in metres, and a cell is a metre wide.
"""

from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, sparse, special

from mmsparse.datasets.rasters import (
    RIM,
    Sheet,
    nearest_filled,
    sample,
    sheets,
    window_min,
    window_sum,
)

ROUNDS = 3  # of filtering, each on the slope that the last one found
LARGEST_RADIUS = 16
ROUGHNESS, STEEPNESS = 0.15, 0.15  # a window of radius r may take ROUGHNESS + r * STEEPNESS off
WALL = 2.0  # a step this high between two cells
WIDEST_ROOF = 200
STOREYS = 4  # of roofs that rise from other roofs
EDGE, IN_LINE = 6, 0.12  # how far ground is followed to an edge, and how straight it must go on
NEARBY = 48  # the radius in which a field's values are compared
PIT = 1.5  # a point this far below all around it is noise
PIT_LAYERS = 6  # of noise, of which the deeper hides the next
HOLE = 1.0  # so is a point this far below a smooth surface
SMOOTH_CELLS, SMOOTH = 8, 0.6  # that is so many of 5 x 5 cells within this height


def measure(
    xyz: np.ndarray, fields: np.ndarray, rows: np.ndarray, noise: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Measures some of a cloud's points against their surroundings.

    Args:
        xyz: (N, 3), in metres.
        fields: (N, C), such as intensity.
        rows: (R,) the points to measure. Of the others, only `lowest_points` matter.
        noise: (N,) bool, the points that are known not to be on any surface.

    Returns:
        (R,) heights above the ground, and (R, C) how high each value is among those nearby, from 0
        to 1. A scanner's gain changes that little.
    """
    heights, ranks = np.zeros(len(xyz)), np.zeros(fields.shape, np.float32)
    for sheet in sheets(xyz, rows, noise):
        heights[sheet.rows] = xyz[sheet.rows, 2] - sample(_ground(xyz, sheet), sheet.places)
        for column, values in enumerate(fields.T):
            ranks[sheet.rows, column] = _ranks(values, sheet)
    return heights[rows], ranks[rows]


def _ranks(values: np.ndarray, sheet: Sheet) -> np.ndarray:
    filled = sheet.lowest >= 0
    count = window_sum(filled, NEARBY).clip(1)
    logs = np.arcsinh(values[sheet.lowest], dtype=np.float64) * filled
    mean = window_sum(logs, NEARBY) / count
    spread = np.sqrt((window_sum(logs**2, NEARBY) / count - mean**2).clip(0)) + 1e-3
    above = np.arcsinh(values[sheet.rows]) - sample(mean, sheet.places)
    return special.expit(above / sample(spread, sheet.places))


def _ground(xyz: np.ndarray, sheet: Sheet) -> np.ndarray:
    """(X, Y) the ground's height in the middle of each cell."""
    filled = sheet.lowest >= 0
    points = np.where(filled, np.moveaxis(xyz[sheet.lowest], 2, 0), 0)
    places = np.where(filled, points[:2] - sheet.corner[:, None, None], np.indices(filled.shape))
    z, slope = points[2], np.zeros(filled.shape)
    gaps = ndimage.distance_transform_cdt(~filled)
    for _ in range(ROUNDS):
        level = z - _at(slope, places)
        usable = filled & ~_pits(level, filled)
        ground = usable & ~_objects(level, usable)
        for _ in range(STOREYS):
            roofs = ground & _roofs(level, ground, gaps)
            ground &= ~roofs
            if not roofs.any():
                break
        slope = _refined(_planes(places, z, ground), places, z, ground, (8, 4))
    for _ in range(EDGE):
        ground |= usable & (_in_line(z, ground) | _in_line(level, ground))
    return _refined(slope, places, z, ground, (2, 1, 1, 0))


def _at(surface: np.ndarray, places: np.ndarray) -> np.ndarray:
    return sample(surface, places.reshape(2, -1)).reshape(surface.shape)


def _pits(z: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """Cells whose lowest point is noise. One that is missed would sink all the ground around it."""
    usable, crowded = filled & ~_holes(z, filled), window_sum(filled, 5) > 30
    for _ in range(PIT_LAYERS):
        # Far below the many around them, alone or with two others.
        low = usable & (z < window_min(np.where(usable, z, np.inf), 5) + PIT)
        pits = low & crowded & (window_sum(low, 5) < 3.5)
        if not pits.any():
            break
        usable &= ~pits
    return filled & ~usable


def _holes(z: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """Cells below a smooth surface, with at most two neighbours at their own height.

    Treetops are not smooth, so the ground that is seen between them stays.
    """
    heights = np.where(filled, z, np.nan).astype(np.float32)
    holes = filled & (z + HOLE < -window_min(np.where(filled, -z, np.inf), 2))
    around = sliding_window_view(np.pad(heights, 2, constant_values=np.nan), (5, 5))[holes]
    above = np.sort(around.reshape(-1, 25) - heights[holes][:, None], axis=1)
    bottom, top = above[:, : 1 - SMOOTH_CELLS], above[:, SMOOTH_CELLS - 1 :]
    covered = ((bottom > HOLE) & (top - bottom < SMOOTH)).any(1)
    holes[holes] = covered & ((np.abs(above) < SMOOTH / 2).sum(1) <= 3)
    return holes


def _objects(z: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Cells that drop when a window grows too wide to fit on them."""
    heights = np.where(usable, z, np.inf).astype(np.float32)
    objects, before = np.zeros_like(usable), heights
    for radius in range(1, LARGEST_RADIUS + 1):
        eroded = np.where(usable, window_min(heights, radius), -np.inf)
        opened = -window_min(-eroded, radius)
        objects |= usable & (before > opened + min(ROUGHNESS + STEEPNESS * radius, WALL))
        before = opened
    return objects


def _roofs(z: np.ndarray, ground: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Cells of the surfaces whose outline is mostly walls going down.

    `gaps` has each cell's distance from one with a point. Across a gap a wall must be higher.
    """
    cells = np.arange(z.size).reshape(z.shape)
    source = nearest_filled(cells, ground).ravel()
    heights = z.ravel()[source]
    a = np.concatenate([cells[:-1].ravel(), cells[:, :-1].ravel()])
    b = np.concatenate([cells[1:].ravel(), cells[:, 1:].ravel()])
    gap, step = gaps.ravel()[a] + gaps.ravel()[b], heights[a] - heights[b]
    joined = (gap <= 4) & (np.abs(step) < WALL)
    links = sparse.coo_array((np.ones(joined.sum(), bool), (a[joined], b[joined])), (z.size,) * 2)
    count, surface = sparse.csgraph.connected_components(links, directed=False)
    surface = surface[source]  # a gap belongs to the surface beside it

    sheer = (gap < 2 * RIM - 2) & (np.abs(step) >= WALL + gap / 2)
    walls = np.flatnonzero(sheer & (surface[a] != surface[b]))
    a, b, step = a[walls], b[walls], step[walls]
    # A terrace and a roof that the data's edge cuts look alike, but for the height of the wall.
    down = np.bincount(surface[np.where(step > 0, a, b)], (np.abs(step) / 8).clip(1, 4), count)
    up = np.bincount(surface[np.where(step > 0, b, a)], minlength=count)
    unseen = np.bincount(surface[gaps.ravel() == 3], minlength=count)
    raised = down > up + 0.7 * unseen

    surface = surface.reshape(z.shape)
    spans = ndimage.find_objects(np.where(raised[surface] & ground, surface + 1, 0), count)
    for index in np.flatnonzero(raised):
        raised[index] = all(span.stop - span.start <= WIDEST_ROOF for span in spans[index] or ())
    return raised[surface]


def _in_line(z: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """Cells that go straight on from the ground, as the edges that opening cuts off do."""
    heights, votes = np.where(ground, z, np.nan), np.zeros(z.shape, np.int8)
    for step in product((-1, 0, 1), repeat=2):
        if any(step):
            before = np.roll(heights, step, (0, 1))
            votes += np.abs(z - 2 * before + np.roll(before, step, (0, 1))) < IN_LINE
    return votes >= 2


def _planes(places: np.ndarray, z: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """(X, Y) the plane through the ground around each cell, at that cell."""
    radius = 2 * LARGEST_RADIUS
    count = window_sum(ground, radius)
    known, count = count > 0.5, count.clip(1)

    def mean(values: np.ndarray) -> np.ndarray:
        return window_sum(values * ground, radius) / count

    x, y = places
    mx, my, mz = mean(x), mean(y), mean(z)
    xx, yy = mean(x * x) - mx * mx + 0.1, mean(y * y) - my * my + 0.1
    xy, xz, yz = mean(x * y) - mx * my, mean(x * z) - mx * mz, mean(y * z) - my * mz
    determinant = xx * yy - xy * xy
    along_x, along_y = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
    rows, columns = np.indices(z.shape)
    return nearest_filled(mz + along_x * (rows - mx) + along_y * (columns - my), known)


def _refined(
    surface: np.ndarray, places: np.ndarray, z: np.ndarray, ground: np.ndarray, radii: tuple
) -> np.ndarray:
    """`surface`, drawn towards the ground's points in ever smaller windows."""
    for radius in radii:
        error = np.where(ground, z - _at(surface, places), 0)
        error = nearest_filled(error, ground)
        surface = surface + ndimage.gaussian_filter(error, max(radius, 0.5), mode="nearest")
    return surface
