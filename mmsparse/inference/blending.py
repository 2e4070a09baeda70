"""Labelling a cloud in blocks that overlap, on a grid that is fixed in the cloud's coordinates."""

from collections.abc import Iterator
from itertools import tee
from typing import Any

import numpy as np

from mmsparse.datasets.encoding import Encoding
from mmsparse.datasets.rasters import cell_keys, keys_around
from mmsparse.inference.tiling import Output, Pass, Piece
from mmsparse.utils.columns import rows_by_key, take_rows
from mmsparse.utils.progress import track

WIDER = 3  # times as wide as in training, so that less of a block is overlap


def block_reach(encoding: Encoding) -> float:
    """How far, in x and y, the points lie that share a block with a point."""
    assert encoding.block_size and encoding.block_overlap
    return WIDER * encoding.block_size + 2 * encoding.block_overlap


def voxel_lattice(model: Any) -> np.ndarray:
    """(2,) the x and y of a segmentor's coarsest cell."""
    return np.multiply(getattr(model, "voxel_size", [1, 1])[:2], getattr(model, "stride", 1))


def label_blended(
    xyz: np.ndarray,
    wanted: np.ndarray,
    encoding: Encoding,
    lattice: np.ndarray,
    classes: int,
    run: Pass,
) -> Output:
    """Averages each point's scores over its blocks, whose weights fall to 0 at their edges.

    Args:
        xyz: (N, 3).
        wanted: (N,) bool, the points to label.
        encoding: Has the blocks' sizes.
        lattice: Blocks are measured from multiples of these x and y, and so share their voxels.
        classes: How many there are.
        run: Gives `shares` of the classes, or else `labels`, which then count as certain.

    Returns:
        The wanted points' `labels`, and their `confidence` if `run` gave shares.
    """
    assert encoding.block_size and encoding.block_overlap
    size, overlap = WIDER * encoding.block_size, encoding.block_overlap
    keys = cell_keys(xyz[:, :2] // size)
    cells = rows_by_key(keys)
    near = {key for own in np.unique(keys[wanted]).tolist() for key in keys_around(own)}

    def blocks() -> Iterator[tuple[Piece, np.ndarray]]:
        for key in track(sorted(near & cells.keys()), "Predicting blocks"):
            centre = (xyz[cells[key][0], :2] // size + 0.5) * size
            rows = np.sort(np.concatenate([cells[n] for n in keys_around(key) if n in cells]))
            depth = size / 2 + overlap - np.abs(take_rows(xyz, rows)[:, :2] - centre)
            along_x, along_y = (depth / (2 * overlap)).clip(0, 1).T
            weights = along_x * along_y
            inside = weights > 0
            rows, weights = rows[inside], weights[inside]
            if wanted[rows].any():
                corner = np.round(centre / lattice) * lattice
                origin = encoding.floor(take_rows(xyz, rows), corner)
                yield (rows, origin), weights.astype(np.float32)

    place, sums = np.cumsum(wanted) - 1, np.zeros((np.count_nonzero(wanted), classes), np.float32)
    ahead, behind = tee(blocks())
    scored = True
    for output, ((rows, _), weights) in zip(run(piece for piece, _ in ahead), behind, strict=True):
        scored, own = "shares" in output, wanted[rows]
        shares = output["shares"] if scored else output["labels"][:, None] == np.arange(classes)
        sums[place[rows][own]] += shares[own] * weights[own, None]
    confidence = {"confidence": sums.max(1) / sums.sum(1)} if scored else {}
    return {"labels": sums.argmax(1), **confidence}
