"""Made-up airborne surveys, whose true heights above the ground are known."""

import laspy
import numpy as np
import pyproj

CORNER = np.array([770500.0, 6277500.0, 200.0])
GROUND, TREE, BUILDING = 2, 5, 6


def level(x, y):
    return 0 * x


def slope(x, y):
    return 0.3 * y - 0.2 * x


def hills(x, y):
    return 7 * np.sin(x / 21) * np.cos(y / 29)


def site(relief=level, side=80, houses=((20, 25, 14, 10),), density=3, wooded=0.3, seed=0):
    """xyz, the true heights and classes. A house is x, y and its two sides, and has a level roof.

    In the last `wooded` share of x, one point in five gets through the trees.
    """
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, side, (2, int(density * side**2)))
    heights, classes = rng.normal(0, 0.02, len(x)), np.full(len(x), GROUND)
    trees = (x > (1 - wooded) * side) & (rng.random(len(x)) > 0.2)
    heights[trees], classes[trees] = rng.uniform(4, 18, trees.sum()), TREE
    for left, bottom, width, depth in houses:
        roof = (abs(x - left - width / 2) < width / 2) & (abs(y - bottom - depth / 2) < depth / 2)
        ground = relief(x[roof], y[roof])
        heights[roof], classes[roof] = ground.max() + 5 - ground, BUILDING
    return np.c_[x, y, relief(x, y) + heights] + CORNER, heights, classes


def intensities(classes, seed=0):
    noise = np.random.default_rng(seed).lognormal(0, 0.2, len(classes))
    return (noise * np.where(classes == TREE, 300, 900)).astype(np.uint16)


def save_tile(path, xyz, classes, crs=None):
    header = laspy.LasHeader(point_format=6)
    header.scales, header.offsets = [1e-4] * 3, np.floor(xyz.min(0))
    if crs:
        header.add_crs(pyproj.CRS(crs))
    tile = laspy.LasData(header)
    tile.x, tile.y, tile.z = xyz.T
    tile.classification, tile.intensity = classes, intensities(classes)
    path.parent.mkdir(parents=True, exist_ok=True)
    tile.write(path)
    return path
