"""Which LAS and LAZ tiles are parts of one site, by their headers."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmsparse.io.las_crs import read_crs
from mmsparse.io.las_layout import read_layout

Units = tuple[float, float] | None


class _Header(NamedTuple):
    path: Path
    system: tuple[str | None, Units]
    corners: np.ndarray  # (2, 2) the lowest x and y, and the highest
    step: float  # between two coordinates


def find_neighbours(
    paths: Sequence[Path], reach_in: Callable[[Units], float]
) -> dict[Path, list[Path]]:
    """For each tile, the others of its site that come within reach of it, the nearest first.

    `reach_in` gives that distance for a file of some units. Tiles of one coordinate system are a
    site. If any of them overlap, each folder is a site of its own, and a tile that overlaps another
    of its folder belongs to none.
    """
    headers = []
    for path in paths:
        with suppress(OSError, ValueError):  # it is reported when its turn comes
            headers += _header(path)
    systems = _grouped(headers, lambda header: header.system)
    if len(systems) > 1:
        warnings.warn(
            f"the tiles state {len(systems)} different coordinate systems, or none, as do "
            f"{_listed(group[0] for group in systems)}. Each sees only the tiles of its own",
            stacklevel=2,
        )
    neighbours: dict[Path, list[Path]] = {path: [] for path in paths}
    for site in (site for group in systems for site in _sites(group) if site):
        corners, reach = _corners(site), reach_in(site[0].system[1])
        for index, header in enumerate(site):
            gaps = -_shared_width(corners, header)
            near = sorted(np.flatnonzero(gaps <= reach), key=gaps.__getitem__)
            neighbours[header.path] = [site[other].path for other in near if other != index]
    return neighbours


def _header(path: Path) -> list[_Header]:
    """Empty for a file without points, or without bounds."""
    layout = read_layout(path)
    crs, corners = read_crs(layout), layout.bounds[:, :2]
    header = _Header(path, (crs.plane, crs.units), corners, np.abs(layout.scales[:2]).max())
    return [header] if layout.count and np.isfinite(corners).all() else []


def _sites(group: list[_Header]) -> list[list[_Header]]:
    if not (overlapping := _overlapping(group)):
        return [group]
    warnings.warn(
        f"{len(overlapping)} tiles overlap another, as do {_listed(overlapping.values())}. So a "
        "tile sees only those of its own folder, and one that overlaps there is labelled alone",
        stacklevel=3,
    )
    sites = []
    for folder in _grouped(group, lambda header: os.path.abspath(header.path.parent)):
        alone = _overlapping(folder)
        sites.append([header for header in folder if header.path not in alone])
    return sites


def _overlapping(headers: list[_Header]) -> dict[Path, _Header]:
    """Tiles that were cut apart may share an edge, and so a step or two of their coordinates."""
    corners, steps = _corners(headers), np.array([header.step for header in headers])
    found = {}
    for index, header in enumerate(headers):
        overlaps = _shared_width(corners, header) > 2.5 * np.maximum(steps, header.step)
        if np.delete(overlaps, index).any():
            found[header.path] = header
    return found


def _corners(headers: list[_Header]) -> np.ndarray:
    """(2, 2, T)."""
    return np.stack([header.corners for header in headers], axis=2)


def _shared_width(corners: np.ndarray, header: _Header) -> np.ndarray:
    """(T,) of what each tile has in common with this one, at its narrowest. A gap is negative."""
    low, high = header.corners[:, :, None]
    return (np.minimum(corners[1], high) - np.maximum(corners[0], low)).min(0)


def _grouped(headers: list[_Header], key: Callable[[_Header], Hashable]) -> list[list[_Header]]:
    groups = defaultdict(list)
    for header in headers:
        groups[key(header)].append(header)
    return list(groups.values())


def _listed(headers: Iterable[_Header]) -> str:
    return ", ".join([str(header.path) for header in headers][:3])
