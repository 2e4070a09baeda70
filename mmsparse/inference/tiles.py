"""Labelling LAS and LAZ tiles of any size, a window at a time, each among its neighbours.

A window is an area of the tiles' bins. The model sees it with the bins around it, and with the
outline of those further out.
"""

import math
import warnings
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.inference.binned_tiles import BinnedTile, BinnedTiles, check_density
from mmsparse.inference.bins import Area, RowFile, joined, windows
from mmsparse.inference.pipeline import attempt
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.predictor import Predictor
from mmsparse.inference.sites import find_neighbours
from mmsparse.io import PointCloud
from mmsparse.utils.files import blamed_on
from mmsparse.utils.progress import muted, track

WINDOW_POINTS = 8_000_000  # with those of the bins around it, unless it is a single bin
SAMPLE_POINTS = 1_000_000
_FOUND = np.dtype([("labels", "i4"), ("confidence", "f4"), ("heights", "f4"), ("place", "u4")])
_RAW = f"V{_FOUND.itemsize}"  # moves faster than a record of fields


@dataclass(frozen=True, kw_only=True)
class TilePrediction(Prediction):
    """As a `Prediction` it has only an even sample of a tile's points.

    Attributes:
        sample: Those points.
        rows: The `labels`, `confidence` and `heights` of every point, in the file's order.
    """

    sample: PointCloud
    rows: RowFile

    def parts(self) -> Iterator[Prediction]:
        """Of all the tile's points, some at a time."""
        for start in range(0, len(self.rows), SAMPLE_POINTS):
            yield self.part(slice(start, start + SAMPLE_POINTS))

    def part(self, points: slice) -> Prediction:
        rows = self.rows.read(*points.indices(len(self.rows))[:2])
        columns: Any = {name: rows[name] for name in ("labels", "confidence", "heights")}
        return Prediction(self.classes, class_values=self.class_values, **columns)


class TileLabeller:
    """For a model that has a `reach`. Its temporary files go in `folder`.

    Attributes:
        neighbours: For each of `paths`, the others whose points its labels depend on.
    """

    def __init__(
        self,
        model: Predictor,
        paths: Sequence[Path],
        folder: Path,
        divide: Mapping[str, float],
        check: bool,
    ) -> None:
        assert model.reach is not None
        self._model, self._folder, self._reach = model, folder, model.reach
        self._tiles = tiles = BinnedTiles(model, folder, divide, check)
        self.neighbours = find_neighbours(
            paths, lambda units: self._reach.far / tiles.scale(units)[0]
        )

    def predict(
        self, paths: Sequence[Path]
    ) -> Generator[tuple[Path, TilePrediction | Exception], None, None]:
        """Each tile with its fault or its prediction, which lasts until the next is asked for."""
        waiting = dict.fromkeys(paths)
        with closing(self._tiles):
            for path in filter(waiting.__contains__, paths):
                with ExitStack() as files:
                    found = attempt(self._predict_group, path, waiting, files)
                    for pair in [(path, found)] if isinstance(found, Exception) else found:
                        del waiting[pair[0]]
                        yield pair

    def _predict_group(
        self, first: Path, waiting: Collection[Path], files: ExitStack
    ) -> list[tuple[Path, TilePrediction]]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with blamed_on(self._folder):  # a full disk
            self._tiles.forget_spare({first, *self.neighbours[first]})
            own, others = self._group(self._tiles.get(first), waiting)
            found = [files.enter_context(closing(RowFile(self._folder, _FOUND))) for _ in own]
            points = [tile.points for tile in own + others]
            areas = windows(points[: len(own)], points, 1, WINDOW_POINTS)
            for window in track(areas, first.name):
                with muted() if len(areas) > 1 else nullcontext():
                    self._label_window(window, own, others, found)
            return [
                (tile.path, _in_order(tile, rows, self._model))
                for tile, rows in zip(own, found, strict=True)
            ]

    def _group(
        self, first: BinnedTile, waiting: Collection[Path]
    ) -> tuple[list[BinnedTile], list[BinnedTile]]:
        """The tiles to label at once, as small ones share most of their work, and those around."""
        if not first.within_bounds:
            if len(self.neighbours) > 1:
                warnings.warn(
                    f"{first.path}: its points lie outside the bounds in its header, so it is "
                    "labelled apart from the other tiles. Export it again",
                    stacklevel=1,
                )
            return [first], []
        own, room = {first.path: first}, WINDOW_POINTS - len(first.points)
        for tile in filter(None, map(self._tiles.neighbour, self.neighbours[first.path])):
            if tile.path in waiting and (room := room - len(tile.points)) >= 0:
                own[tile.path] = tile
        around = dict.fromkeys(p for path in own for p in self.neighbours[path] if p not in own)
        return list(own.values()), list(filter(None, map(self._tiles.neighbour, around)))

    def _label_window(
        self, window: Area, own: list[BinnedTile], others: list[BinnedTile], found: list[RowFile]
    ) -> None:
        """A row of `found` is for that row of its tile's bins."""
        cloud, wanted, places = self._view(window, own, others)
        part = self._model.label_part(cloud, wanted, str(own[0].path), check=False)
        rows = np.zeros(len(places), _FOUND)
        rows["labels"], rows["place"] = part.labels, places
        if part.confidence is not None:
            rows["confidence"] = part.confidence
        if part.heights is not None:
            rows["heights"] = part.heights / own[0].scale[2]
        for tile, file in zip(own, found, strict=True):
            for start, end in tile.points.runs(window).tolist():
                file.write(start, rows[: end - start])
                rows = rows[end - start :]

    def _view(
        self, window: Area, own: list[BinnedTile], others: list[BinnedTile]
    ) -> tuple[PointCloud, np.ndarray, np.ndarray]:
        """What the model sees, which of its rows are to be labelled, and their places."""
        tiles, bins, width = own + others, own[0].points, self._reach.near
        near, far = window.grown(1), window.grown(math.ceil(self._reach.far / width))
        check_density(own[0].path, sum(tile.points.count(near) for tile in tiles), 3 * width)
        outline = joined([tile.outline.read(far) for tile in tiles])
        beyond = outline[~near.holds(bins.bins_of(outline["xyz"]))]
        rows = joined([*(tile.points.read(near) for tile in tiles), beyond])
        wanted = window.holds(bins.bins_of(rows["xyz"]))
        wanted[sum(tile.points.count(near) for tile in own) :] = False
        return bins.as_cloud(rows), wanted, rows["place"][wanted]


def _in_order(tile: BinnedTile, found: RowFile, model: Predictor) -> TilePrediction:
    """Sorts `found` back into the file's order, and takes a sample on the way."""
    step = len(found) // SAMPLE_POINTS + 1
    xyz, sampled = [np.zeros((0, 3))], [np.zeros(0, _FOUND)]
    for start, end in pairwise(tile.points.ends):
        rows, in_order = found.read(start, end), np.empty(end - start, _FOUND)
        in_order.view(_RAW)[rows["place"]] = rows.view(_RAW)
        found.write(start, in_order)
        sampled.append(rows[::step].copy())
        xyz.append(tile.points.rows.read(start, end)["xyz"][::step] / tile.scale)
    sample = np.concatenate(sampled)
    return TilePrediction(
        model.classes,
        sample["labels"],
        class_values=model.class_values,
        confidence=sample["confidence"] if model.gives_confidence else None,
        sample=PointCloud(np.concatenate(xyz), {}, np.ones(len(sample), bool)),
        rows=found,
    )
