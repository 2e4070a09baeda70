"""The stamps, poses and sweeps that go with clouds into a labelling tool's folder."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from mmsparse.datasets.folder.extraction import poses_to_keep, write_timeline
from mmsparse.datasets.folder.file_kinds import is_timeline, plain_stem
from mmsparse.datasets.folder.timeline import SWEEPS_FOLDER, Timeline
from mmsparse.inference.sources import Source, Sources
from mmsparse.io import RecordingPoses
from mmsparse.io.pcd import write_cloud
from mmsparse.io.pose_files import read_pose_table


class CarriedPoses:
    """Gives `folder` what `extract` would, so that its clouds can be tracked and joined to sweeps.

    A tool's folder is one sequence, so nothing is carried over from several.

    Args:
        sources: The clouds of the job.
        folder: The tool's.
        choice: The user's `--poses`.
    """

    def __init__(self, sources: Sources, folder: Path, choice: str | None) -> None:
        self._folder, self._notes_frames = folder, False
        self._names: list[str] = []
        self._stamps: list[int] = []
        self._poses: list[np.ndarray | None] = []
        self._recorded: RecordingPoses | None = None
        self._timeline: Timeline | None = None
        self._written = {plain_stem(sources.frames.get(one, one)) for one in sources.inputs}
        folders = defaultdict(list)
        for cloud in sources.inputs.keys() - sources.frames.keys():
            folders[cloud.parent.absolute(), cloud.suffix.lower()].append(cloud)
        timelines = [one for own in folders.values() if (one := _timeline(sorted(own), choice))]
        if not (timelines or sources.recordings):
            return
        in_place = all(folder.resolve() in cloud.resolve().parents for cloud in sources.inputs)
        tables = sorted(filter(is_timeline, folder.glob("*")))
        if not choice and (in_place or (tables and _names_all(tables[0], self._written))):
            return
        if len(folders) + len(sources.recordings) > 1:
            _warn("the clouds are of several folders or recordings. Give each an --out of its own")
        elif tables:
            _warn(f"{tables[0]} is there already. Give each sequence an --out of its own")
        elif timelines:
            self._timeline = timeline = timelines[0]
            self._names, self._stamps = timeline.names, timeline.stamps or []
            self._poses = timeline.poses or []
        else:
            self._notes_frames = True
            self._recorded = poses_to_keep(sources.recordings[0], choice, needed=False)

    def add(self, source: Source) -> None:
        """Is given every cloud, in order."""
        if self._notes_frames and source.frame:
            self._names.append(source.frame.name)
            self._stamps.append(source.frame.stamp)
            self._poses += [self._recorded.of(source.frame)] if self._recorded else []
        elif self._timeline:
            files = self._timeline.earlier(source.path, len(source.earlier))
            for (file, *_), sweep in zip(files, source.earlier, strict=False):
                if (name := plain_stem(file)) not in self._written:
                    write_cloud(self._folder / SWEEPS_FOLDER / f"{name}.pcd", sweep.read())
                    self._written.add(name)

    def finish(self, moved: bool) -> list[str]:
        """Writes the table, unless the tool has `moved` the clouds. Gives lines to show."""
        if not self._names:
            return []
        if moved:
            _warn("the clouds are moved, and no longer fit them")
            return []
        files = [f"{name}.pcd" for name in self._names]
        table = write_timeline(self._folder, files, self._stamps, self._poses)
        return [f"{table} has the clouds' {'poses' if self._poses else 'stamps'}"]


def _timeline(clouds: Sequence[Path], choice: str | None) -> Timeline | None:
    """Of some clouds of one folder, if it has a table. Stamps in names travel with the names."""
    try:
        timeline = Timeline(clouds[0], choice)
        for cloud in clouds if timeline.tables else ():
            timeline.index(cloud)
    except ValueError as error:
        if choice:
            raise
        _warn(str(error))
        return None
    return timeline if timeline.tables and (timeline.stamps or timeline.poses) else None


def _names_all(table: Path, names: Collection[str]) -> bool:
    return set(names) <= {plain_stem(Path(file)) for file in read_pose_table(table).files or ()}


def _warn(why: str) -> None:
    warnings.warn(f"no stamps or poses go into the tool's folder: {why}", stacklevel=1)
