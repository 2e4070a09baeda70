"""When and where each cloud of a folder was taken, by the tables of times and poses beside it."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mmsparse.datasets.folder.file_kinds import (
    CLOUD_SUFFIXES,
    POSES,
    TIMES,
    Kind,
    is_note,
    kind_of,
    place_of,
    plain_stem,
)
from mmsparse.datasets.folder.layout import natural_order
from mmsparse.datasets.sweeps import is_recent
from mmsparse.io import text
from mmsparse.io.pose_files import PoseTable, lidar_poses, read_pose_table, stamp_in, trajectory_of
from mmsparse.io.poses import SECOND, STILL
from mmsparse.utils.checks import check_sizes

SWEEPS_FOLDER = "earlier_sweeps"
USUAL_RATE = 10
_LEVELS = 4  # of folders above a cloud, in which a table may name it
# Ends in seconds, microseconds or nanoseconds since 1970.
_STAMP_NAME = re.compile(r"(?:.*[_-])?(1\d{9}(?:\.\d+|\d{6}|\d{9}))")


class Timeline:
    """The sequence that `cloud` belongs to: its folder's clouds, or those that a table names.

    Args:
        cloud: Any of the clouds.
        poses: A file of poses, in place of the folder's own. "none" reads no poses.
        rate: Clouds a second, where they have no stamps.

    Attributes:
        names: The clouds' stems, in order. Those of a table need not all have a file.
        stamps, poses: One for each name, or None where the folder has none at all.
        tables: The files that those came from, the poses' first.
    """

    def __init__(self, cloud: Path, poses: str | None = None, rate: float | None = None) -> None:
        self._period = SECOND / check_sizes("--rate", [USUAL_RATE if rate is None else rate], 1)[0]
        self._cloud = cloud = cloud.absolute()
        self._own = {plain_stem(path): path for path in _siblings(cloud)}
        given = poses not in (None, STILL)
        places = read_pose_table(Path(str(poses)).expanduser()) if given else self._table(POSES)
        tables = [table for table in (places, self._table(TIMES)) if table]
        self.tables = [table.path for table in tables]
        self._naming = next((table for table in tables if table.files), None)
        self.names = _stems(self._naming) if self._naming else list(self._own)
        self._index = {name: index for index, name in enumerate(self.names)}
        self.stamps = self._stamps(tables, places)
        self.poses = self._poses(places) if places and poses != STILL else None

    def index(self, cloud: Path) -> int:
        if (name := plain_stem(cloud)) not in self._index:
            raise ValueError(f"{cloud} has no row in {' or '.join(map(str, self.tables))}")
        return self._index[name]

    def moment(self, cloud: Path) -> tuple[int | None, int, np.ndarray | None]:
        """The cloud's stamp if it has one, its time in any case, and its pose if it has one."""
        index = self.index(cloud)
        return self.stamps[index] if self.stamps else None, self._time(index), self._pose(index)

    def earlier(self, cloud: Path, count: int) -> list[tuple[Path, int, np.ndarray | None]]:
        """The file, time and pose of up to `count` sweeps before `cloud`, the latest first."""
        now = self.index(cloud)
        sweeps: list[tuple[Path, int, np.ndarray | None]] = []
        for index in reversed(range(max(now - count, 0), now)):
            time, pose = self._time(index), self._pose(index)
            if not is_recent(time, self._time(now)) or (self.poses and pose is None):
                continue
            if (file := self.file(index)) is None:
                raise FileNotFoundError(
                    f"{cloud} needs the earlier sweep {self.names[index]}, which is not there: "
                    f"extract the recording with --sweeps {count}, or use {len(sweeps)} sweeps"
                )
            sweeps.append((file, time, pose))
        return sweeps

    def _time(self, index: int) -> int:
        return self.stamps[index] if self.stamps else round(index * self._period)

    def _pose(self, index: int) -> np.ndarray | None:
        return self.poses[index] if self.poses else None

    def file(self, index: int) -> Path | None:
        """The cloud at that place in the sequence, if it is there."""
        name = self.names[index]
        return self._own.get(name) or self._elsewhere.get(name)

    @cached_property
    def _elsewhere(self) -> dict[str, Path]:
        """Named clouds may lie among the sweeps, or in another split's folder."""
        paths = sorted(self._naming.path.parent.rglob("*")) if self._naming else []
        suffixes = (".pcd", self._cloud.suffix)
        return {plain_stem(path): path for path in paths if path.suffix in suffixes}

    def _table(self, stem: str) -> PoseTable | None:
        """One that names no clouds must lie beside them, or beside a folder such as `lidar`."""
        for folder in self._cloud.parents[:_LEVELS]:
            near = not place_of(self._cloud.relative_to(folder))
            alike = folder.glob("".join(f"[{letter}{letter.upper()}]" for letter in stem) + ".*")
            paths = [path for path in alike if path.name.lower() in (f"{stem}.csv", f"{stem}.txt")]
            paths = [path for path in paths if path.is_file() and (near or _names_files(path))]
            if paths[1:]:
                raise ValueError(
                    f"{folder} has both {paths[0].name} and {paths[1].name}: remove one"
                )
            for table in map(read_pose_table, paths):
                if near or self._own.keys() & set(_stems(table)):
                    return table
        return None

    def _stamps(self, tables: list[PoseTable], places: PoseTable | None) -> list[int] | None:
        for table in tables:
            if table.stamps and (table.files or table is not places):
                return self._by_name(table, table.stamps)
        if all(named := [_STAMP_NAME.fullmatch(name) for name in self.names]):
            return [stamp_in(match[1]) for match in named if match]
        fits = places and places.stamps and len(places.stamps) == len(self.names)
        return places.stamps if places and fits else None

    def _poses(self, table: PoseTable) -> list[np.ndarray | None]:
        poses = lidar_poses(table, self._cloud.parents[:2])
        if table.stamps and self.stamps and not table.files:
            trajectory = trajectory_of(table)
            return [trajectory.at(stamp) for stamp in self.stamps]
        return self._by_name(table, poses)

    def _by_name(self, table: PoseTable, column: list[Any]) -> list[Any]:
        """A table's `column`, in the order of `names`."""
        if not table.files:
            if len(column) != len(self.names):
                raise ValueError(
                    f"{table.path} has {len(column):,} rows for the {len(self.names):,} clouds of "
                    f"{self._cloud.parent}: give it a row for each, or a column of their files"
                )
            return column
        named = dict(zip(_stems(table), column, strict=True))
        if missing := [name for name in self.names if name not in named]:
            raise ValueError(f"{table.path} has no row for {missing[0]}")
        return [named[name] for name in self.names]


def stamps_of(clouds: Sequence[Path]) -> list[int] | None:
    """The stamps of clouds of one folder, in nanoseconds. None if the folder has none."""
    timeline = Timeline(clouds[0], STILL)
    return timeline.stamps and [timeline.stamps[timeline.index(cloud)] for cloud in clouds]


def _siblings(cloud: Path) -> list[Path]:
    suffix, folder = cloud.suffix.lower(), cloud.parent
    alike = [p for p in folder.iterdir() if p.suffix.lower() == suffix and p.name[0] != "."]
    if suffix not in CLOUD_SUFFIXES or suffix == ".npy":  # which labels may have too
        alike = [path for path in alike if not is_note(path)]
        alike = [p for p in alike if kind_of(folder, Path(p.name)) is not Kind.LABELS]
    return sorted({cloud, *alike}, key=lambda path: natural_order(path.name))


def _names_files(path: Path) -> bool:
    return any(line.lower().lstrip('"').startswith("file") for line in text.first_lines(path))


def _stems(table: PoseTable) -> list[str]:
    names = [Path(file.replace("\\", "/")) for file in table.files or ()]
    stems = [plain_stem(name) if name.suffix[1:2].isalpha() else name.name for name in names]
    if twice := [one for one, other in pairwise(sorted(stems)) if one == other]:
        raise ValueError(f"{table.path} has two rows for {twice[0]}")
    return stems
