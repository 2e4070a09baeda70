"""Cutting a tile into columns that do not overlap, for training and for prediction."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mmsparse.datasets.floors import Floor
from mmsparse.utils.columns import rows_by_key, take_rows

MAX_BLOCKS_ACROSS = 2**30


class Block(NamedTuple):
    rows: np.ndarray  # of the cloud's points, in their order
    centre: np.ndarray  # (2,) x, y
    half: np.ndarray  # (2,) half its sides


class BlockGrid:
    """Equal columns at most `size` wide that cover a cloud. Only the occupied ones are listed."""

    def __init__(self, xyz: np.ndarray, size: float, name: str) -> None:
        self.xyz = np.asfortranarray(xyz)
        self.xy = self.xyz[:, :2]
        filled = self.xy if len(xyz) else np.zeros((1, 2))
        self.low, high = filled.min(0), filled.max(0)
        counts = np.maximum(np.ceil((high - self.low) / size), 1)
        if counts.max() > MAX_BLOCKS_ACROSS:
            raise ValueError(f"{name} spans {counts.max():.3g} blocks of {size}; is it damaged?")
        self.counts = counts.astype(np.int64)
        self.step = np.maximum((high - self.low) / counts, size * 1e-6)

    def cell_of(self, xy: np.ndarray) -> np.ndarray:
        """(N, 2+) -> (N,) numbers of blocks. Places outside belong to the nearest."""
        cell = ((xy[:, :2] - self.low) / self.step).clip(0, self.counts - 1).astype(np.int64)
        return cell[:, 0] * self.counts[1] + cell[:, 1]

    def blocks(self, cells: np.ndarray | None = None) -> dict[int, Block]:
        """By number. `cells` may put points into other blocks than they lie in."""
        cells = self.cell_of(self.xy) if cells is None else cells
        rows_of = rows_by_key(cells)
        numbers = np.array(list(rows_of), np.int64)
        centres = self.low + (np.stack(np.divmod(numbers, self.counts[1]), 1) + 0.5) * self.step
        parts = zip(rows_of, rows_of.values(), centres, strict=True)
        return {number: Block(rows, centre, self.step / 2) for number, rows, centre in parts}

    def origins(
        self, blocks: Mapping[int, Block], floor: Floor, wide: bool
    ) -> dict[int, np.ndarray]:
        """The middle of each block's floor.

        `wide` lowers it to its neighbours' floors, so that a block of nothing but roof is high up.
        """
        own = {
            n: floor(take_rows(self.xyz, block.rows), block.centre) for n, block in blocks.items()
        }
        origins = {number: origin.copy() for number, origin in own.items()}
        for number, origin in origins.items() if wide else ():
            near = (own[n][2] for n in self._neighbours(number, self.step) if n in own)
            origin[2] = min([origin[2], *near])
        return origins

    def surroundings(self, blocks: Mapping[int, Block], number: int, margin: float) -> np.ndarray:
        """The rows of other blocks within `margin` of a block."""
        block = blocks[number]
        near = [blocks[n].rows for n in self._neighbours(number, margin) if n in blocks]
        rows = np.concatenate([block.rows[:0], *near])
        return rows[(np.abs(take_rows(self.xy, rows) - block.centre) <= block.half + margin).all(1)]

    def _neighbours(self, number: int, margin: float | np.ndarray) -> Iterator[int]:
        cell, reach = np.array(divmod(number, self.counts[1])), np.ceil(margin / self.step)
        low = np.maximum(cell - reach, 0).astype(int)
        high = np.minimum(cell + reach + 1, self.counts).astype(int)
        for x in range(low[0], high[0]):
            start = x * int(self.counts[1])
            yield from (start + y for y in range(low[1], high[1]) if start + y != number)
