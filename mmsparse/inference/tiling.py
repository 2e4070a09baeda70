"""Running a model over a cloud that is larger than what it sees at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from mmsparse import ops
from mmsparse.datasets.block_grid import MAX_BLOCKS_ACROSS, Block, BlockGrid
from mmsparse.datasets.floors import Floor
from mmsparse.utils.columns import rows_by_key, take_rows
from mmsparse.utils.progress import track

CONTEXT = 1 / 6  # of a block's width: how far a segmentor sees past each of its sides
TILE_MARGIN = 1 / 8  # of the range's width: how far a tile sees past what it answers for
OWN_FLOOR = 0.1  # with more than this share of a cloud beyond it, a tile has another floor
SEAM_IOU = 0.1  # boxes of two blocks that overlap more are one object

Output = dict[str, np.ndarray]
Piece = tuple[np.ndarray | slice, np.ndarray]  # rows of the cloud, and the origin for them
# Gives each piece's results in the cloud's frame. It may read ahead, to run several at once.
Pass = Callable[[Iterable[Piece]], Iterator[Output]]


def label_in_blocks(xyz: np.ndarray, size: float, floor: Floor, run: Pass, name: str) -> Output:
    """The (N,) labels of (N, 3) points."""
    labels = np.empty(len(xyz), np.int64)
    for block, output in _passes(BlockGrid(xyz, size, name), CONTEXT * size, floor, run, wide=True):
        labels[block.rows] = output["labels"][: len(block.rows)]
    return {"labels": labels}


def block_margin(size: float, point_range: Sequence[float]) -> float:
    """How far a detector sees past every side of a block."""
    x0, y0, _, x1, y1, _ = point_range
    return max(min(-x0, -y0, x1, y1) - size / 2, 0)


def detect_in_blocks(
    xyz: np.ndarray, size: float, point_range: Sequence[float], floor: Floor, run: Pass, name: str
) -> Output:
    """Blocks keep the boxes a little past their sides, so that none falls between two."""
    margin = block_margin(size, point_range)
    return join_boxes(
        take(output, _within(output["boxes"], block.centre, block.half + margin / 4))
        for block, output in _passes(BlockGrid(xyz, size, name), margin, floor, run, wide=False)
    )


def _passes(
    grid: BlockGrid, margin: float, floor: Floor, run: Pass, wide: bool
) -> Iterator[tuple[Block, Output]]:
    """Each block, measured as in training, with the points around it after its own."""
    blocks = grid.blocks()
    origins = grid.origins(blocks, floor, wide)
    pieces = (
        (np.concatenate([block.rows, grid.surroundings(blocks, number, margin)]), origins[number])
        for number, block in blocks.items()
    )
    return zip(track(blocks.values(), "Predicting blocks"), run(pieces), strict=True)


def detect_in_tiles(
    xyz: np.ndarray,
    origin: np.ndarray,
    point_range: Sequence[float],
    floor: Floor,
    run: Pass,
    name: str,
) -> Output:
    """For a detector of recentred clouds: the pass at `origin`, and more for what that misses.

    The further passes lie on a grid around the first, each measured from its own floor.
    """
    low, high = np.reshape(point_range, (2, 3))[:, :2]
    middle, half = origin[:2] + (low + high) / 2, (high - low) / 2
    beyond = ~_within(xyz, middle, half)
    if not beyond.any():
        return next(run([(slice(None), origin)]))
    if OWN_FLOOR < beyond.mean() < 1:
        origin = floor(take_rows(xyz, ~beyond), origin[:2])
    first = next(run([(np.flatnonzero(~beyond), origin)]))
    margin = 2 * half * TILE_MARGIN
    step = 2 * (half - margin)

    def tile_of(places: np.ndarray) -> np.ndarray:  # as x + iy, which sorts and compares whole
        return np.round((places[:, :2] - middle) / step) @ [1, 1j]

    tile = tile_of(xyz)
    if np.abs(tile).max() > MAX_BLOCKS_ACROSS:
        raise ValueError(f"{name} spans {np.abs(tile).max():.3g} tiles; is it damaged?")
    rows_of = rows_by_key(tile)
    further = np.unique(tile[beyond])

    own = _within(first["boxes"], middle, step / 2 + margin / 4)
    parts = [take(first, own | ~np.isin(tile_of(first["boxes"]), further))]
    shifts = np.c_[further.real, further.imag] * step

    def piece(one: complex, shift: np.ndarray) -> Piece:
        around = (one + x + y * 1j for x in (-1, 0, 1) for y in (-1, 0, 1))
        rows = np.sort(np.concatenate([rows_of[near] for near in around if near in rows_of]))
        rows = rows[_within(take_rows(xyz, rows), middle + shift, half)]
        return rows, floor(take_rows(xyz, rows), origin[:2] + shift)

    outputs = run(map(piece, further.tolist(), shifts))
    for shift, output in zip(track(shifts, "Predicting tiles"), outputs, strict=True):
        parts.append(take(output, _within(output["boxes"], middle + shift, step / 2 + margin / 4)))
    return join_boxes(parts)


def _within(places: np.ndarray, centre: np.ndarray, half: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(places[:, :2] - centre) <= half).all(1))


def take(output: Output, rows: np.ndarray) -> Output:
    """Those `rows` of the boxes, and of all that goes with them."""
    return {key: values[rows] for key, values in output.items()}


def join_boxes(outputs: Iterable[Output]) -> Output:
    """Best first, without the second sightings of objects on a seam."""
    parts = list(outputs)
    found = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    kept = np.zeros(len(found["labels"]), bool)
    for label in np.unique(found["labels"]):
        rows = np.flatnonzero(found["labels"] == label)
        boxes = found["boxes"][rows, :7]
        boxes[:, :3] -= boxes[0, :3]
        scores = torch.from_numpy(found["scores"][rows])
        kept[rows[ops.nms3d(torch.from_numpy(boxes).float(), scores, SEAM_IOU).numpy()]] = True
    return take(found, np.flatnonzero(kept)[np.argsort(-found["scores"][kept], kind="stable")])
