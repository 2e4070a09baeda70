"""LAS and LAZ tiles, read into bins on disk that are as wide as a model's near reach."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsparse.datasets.encoding import WITHHELD
from mmsparse.inference.bins import FURTHEST_BIN, BinnedPoints, windows
from mmsparse.inference.inputs import NOISE
from mmsparse.inference.predictor import Predictor
from mmsparse.inference.sites import Units
from mmsparse.io import PointCloud
from mmsparse.io.las import read_parts
from mmsparse.io.las_crs import read_crs
from mmsparse.io.las_layout import read_layout
from mmsparse.io.limits import MAX_POINTS

PART_POINTS = 2_000_000  # are read and sorted at a time
# Tiles that are not needed at the moment stay on disk for later, up to these sums.
SPARE_POINTS, SPARE_TILES = 100_000_000, 64
_HEADER_SLACK = 0.1  # bins; a header's bounds may be rounded


@dataclass(frozen=True, eq=False)
class BinnedTile:
    """A tile in the model's units."""

    path: Path
    points: BinnedPoints
    outline: BinnedPoints
    scale: np.ndarray  # (3,) the model's units in one of the file's
    within_bounds: bool  # those of its header, by which its neighbours were chosen


class BinnedTiles:
    """Reads tiles into temporary files in `folder`, and keeps those that were used last."""

    def __init__(
        self, model: Predictor, folder: Path, divide: Mapping[str, float], check: bool
    ) -> None:
        assert model.reach is not None
        self._model, self._folder, self._check = model, folder, check
        self._divide = model.divisors(divide)
        self._near, inputs = model.reach.near, [key.lower() for key in model.encoding.fields]
        marks = model.encoding.skip_noise
        self._read_fields = [*inputs, WITHHELD, "classification"] if marks else inputs
        self._fields = [*inputs, NOISE] if marks else inputs
        self._tiles: dict[Path, BinnedTile] = {}  # the one that was used last comes last
        self._unusable: set[Path] = set()

    def get(self, path: Path) -> BinnedTile:
        self._tiles[path] = self._tiles.pop(path) if path in self._tiles else self._read(path)
        return self._tiles[path]

    def neighbour(self, path: Path) -> BinnedTile | None:
        """None for a tile that others must do without."""
        try:
            tile = None if path in self._unusable else self.get(path)
        except ValueError as error:
            self._unusable.add(path)
            warnings.warn(f"the tiles beside it are labelled without it: {error}", stacklevel=1)
            return None
        return tile if tile and tile.within_bounds else None

    def forget_spare(self, needed: Collection[Path]) -> None:
        spare = [path for path in self._tiles if path not in needed]
        points = sum(len(self._tiles[path].points) for path in spare)
        while len(spare) > SPARE_TILES or points > SPARE_POINTS:
            points -= len(self._tiles[spare[0]].points)
            self._forget(spare.pop(0))

    def close(self) -> None:
        for path in list(self._tiles):
            self._forget(path)

    def scale(self, units: Units) -> np.ndarray:
        """(3,) the model's units in one of a file's, along each axis."""
        if "xyz" in self._divide:
            return np.full(3, 1 / self._divide["xyz"])
        return self._model.encoding.factors(units)

    def _forget(self, path: Path) -> None:
        tile = self._tiles.pop(path)
        tile.points.rows.close()
        tile.outline.rows.close()

    def _read(self, path: Path) -> BinnedTile:
        layout, within_bounds = read_layout(path), True
        scale = self.scale(read_crs(layout).units)
        slack = _HEADER_SLACK * self._near / scale[0]
        low, high = layout.bounds[0, :2] - slack, layout.bounds[1, :2] + slack
        points, outline = (BinnedPoints(self._folder, self._near, self._fields) for _ in range(2))
        with ExitStack() as after_a_fault:
            after_a_fault.enter_context(closing(points.rows))
            after_a_fault.enter_context(closing(outline.rows))
            for part in read_parts(layout, self._read_fields, PART_POINTS):
                within_bounds &= bool(((part.xyz[:, :2] >= low) & (part.xyz[:, :2] <= high)).all())
                points.add(self._in_model_units(path, part))
            if self._check:  # the first part may be spread thinly over the whole tile
                self._model.check(points.as_cloud(points.patch(PART_POINTS)), str(path))
            for area in windows([points], [points], 0, PART_POINTS):
                check_density(path, points.count(area), self._near)
                rows = points.read(area)
                outline.add(points.as_cloud(rows[self._model.outline(points.as_cloud(rows))]))
            after_a_fault.pop_all()
        return BinnedTile(path, points, outline, scale, within_bounds)

    def _in_model_units(self, path: Path, part: PointCloud) -> PointCloud:
        if self._check:
            self._model.check_unit(part, self._divide, str(path))
        part = self._model.in_model_units(part, self._divide)
        if np.abs(part.xyz[:, :2]).max() > FURTHEST_BIN * self._near:
            raise ValueError(
                f"{path}: a point lies more than the limit of {FURTHEST_BIN * self._near:.3g} from "
                "the origin"
            )
        return part


def check_density(path: Path, count: int, width: float) -> None:
    if count > MAX_POINTS:
        raise ValueError(
            f"{path}: {count:,} points lie in a square {width:g} wide, which the model must see at "
            f"once; the limit is {MAX_POINTS:,}. Thin the cloud"
        )
