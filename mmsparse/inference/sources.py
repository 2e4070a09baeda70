"""The clouds that `predict` works through: files, and the frames of recordings, alike."""

import functools
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from mmsparse.datasets.folder.timeline import USUAL_RATE, Timeline
from mmsparse.datasets.sweeps import is_recent, join_sweeps
from mmsparse.io import PointCloud, RecordedFrame, Recording, is_recording, read_poses
from mmsparse.io.poses import STILL, no_pose

Read = Callable[[Path], PointCloud]


class Sweep(NamedTuple):
    read: Callable[[], PointCloud]
    time: int
    pose: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Source:
    """One cloud.

    Attributes:
        path: Its file, or the `path` of its frame.
        read: Gives the cloud, and keeps it.
        size: Its bytes as they are stored.
        sequence: Its recording or folder.
        stamp: Its time in nanoseconds, if that is known.
        time: Its stamp, or one from its place in the folder.
        pose: (4, 4), if there are poses and they are needed.
        earlier: The sweeps that the model sees with it, the latest first.
        frame: What a recording has of it.
    """

    path: Path
    read: Callable[[], PointCloud]
    size: int = 0
    sequence: Path = Path()
    stamp: int | None = None
    time: int = 0
    pose: np.ndarray | None = None
    earlier: Sequence[Sweep] = ()
    frame: RecordedFrame | None = None

    def read_with_sweeps(self) -> PointCloud:
        if not self.earlier:
            return self.read()
        reads, times, poses = zip((self.read, self.time, self.pose), *self.earlier, strict=True)
        return join_sweeps([read() for read in reads], times, poses)


class Motion(NamedTuple):
    """What a job needs to know of time and place, and the user's `poses` and `rate`."""

    needs_times: bool = False
    needs_poses: bool = False
    sweeps: int = 0
    poses: str | None = None
    rate: float | None = None


class Sources:
    """Making one opens the recordings and reads the poses, so that their faults come first.

    Attributes:
        inputs: For each cloud, the files that it is made from.
        frames: For each frame of a recording, the file that it would be beside the recording.
        sequences: The name and first cloud of each recording, and each folder read in order.
        recordings: Those among the paths, opened.
        notes: For the user, a line on each recording, and on each folder that is read in order.
    """

    def __init__(
        self, paths: Sequence[Path], topic: str | None, read: Read, motion: Motion
    ) -> None:
        self._read, self._motion = read, motion
        self.inputs: dict[Path, Sequence[Path]] = {}
        self.frames: dict[Path, Path] = {}
        self.notes: list[str] = []
        self._uses_rate = False
        self.sequences: dict[Path, tuple[str, Path]] = {}
        self._readers: list[Callable[[Collection[Path]], Iterator[Source]]] = []
        recordings = [path for path in paths if is_recording(path)]
        if topic and not recordings:
            raise ValueError("--topic is for recordings, and none is given")
        folders: dict[object, list[Path]] = {}
        for path in (path for path in paths if path not in recordings):
            key = (path.parent.absolute(), path.suffix.lower()) if motion.needs_times else None
            folders.setdefault(key, []).append(path)
        count = len(recordings) + len(folders)
        if count > 1 and motion.poses and Path(motion.poses).expanduser().is_file():
            raise ValueError(f"{motion.poses} fits one recording or folder, and not {count}")
        for clouds in folders.values():
            (self._add_folder if motion.needs_times else self._add_files)(clouds)
        if motion.rate is not None and not self._uses_rate:
            raise ValueError("--rate is for clouds without time stamps, and these have their own")
        self.recordings = [Recording(path, topic) for path in recordings]
        for recording in self.recordings:
            self._add_recording(recording)

    def each(self, clouds: Collection[Path]) -> Iterator[Source]:
        """Those of `clouds`, in the order of `inputs`. A faulty one raises when it is read."""
        wanted = set(clouds)
        for reader in self._readers:
            yield from reader(wanted)

    def _add_files(self, clouds: list[Path]) -> None:
        def each(wanted: Collection[Path]) -> Iterator[Source]:
            for cloud in filter(wanted.__contains__, clouds):
                yield Source(cloud, _kept(self._read, cloud), _size(cloud), cloud.parent)

        self.inputs |= {cloud: [cloud] for cloud in clouds}
        self._readers.append(each)

    def _add_folder(self, clouds: list[Path]) -> None:
        motion, folder = self._motion, clouds[0].parent
        timeline = Timeline(clouds[0], motion.poses if motion.needs_poses else STILL, motion.rate)
        self._uses_rate |= timeline.stamps is None
        if timeline.stamps is None and motion.rate is None:
            warnings.warn(
                f"{folder} has no time stamps, so it is taken for {USUAL_RATE} clouds a second; "
                "--rate states another number",
                stacklevel=1,
            )
        self._note(folder, f"{len(clouds):,} clouds", timeline.poses and str(timeline.tables[0]))
        clouds = sorted(clouds, key=timeline.index)
        self.sequences[folder] = folder.resolve().name, clouds[0]
        for cloud in clouds:
            sweeps = timeline.earlier(cloud, motion.sweeps)
            self.inputs[cloud] = [cloud, *timeline.tables, *(file for file, *_ in sweeps)]

        def each(wanted: Collection[Path]) -> Iterator[Source]:
            reader = functools.lru_cache(motion.sweeps + 1)(functools.partial(_kept, self._read))
            for cloud in filter(wanted.__contains__, clouds):
                stamp, time, pose = timeline.moment(cloud)
                if pose is None and timeline.poses:
                    yield _faulty(cloud, no_pose(cloud, timeline.tables[0]))
                    continue
                oldest_first = timeline.earlier(cloud, motion.sweeps)[::-1]
                sweeps = [Sweep(reader(file), at, place) for file, at, place in oldest_first][::-1]
                read = reader(cloud.absolute())
                yield Source(cloud, read, _size(cloud), folder, stamp, time, pose, sweeps)

        self._readers.append(each)

    def _add_recording(self, recording: Recording) -> None:
        motion = self._motion
        poses = read_poses(recording, motion.poses) if motion.needs_poses else None
        self._note(
            recording.path,
            f"{len(recording):,} clouds on {recording.topic}",
            poses and poses.source,
        )
        files = [*recording.files, *([Path(poses.source)] if poses else [])]
        paths = [recording.path_of(index) for index in range(len(recording))]
        self.inputs |= dict.fromkeys(paths, files)
        self.sequences[recording.path] = recording.name, paths[0]
        self.frames |= {path: recording.path.parent / f"{path.name}.pcd" for path in paths}

        def each(wanted: Collection[Path]) -> Iterator[Source]:
            before: deque[Sweep] = deque(maxlen=motion.sweeps)
            left = deque(filter(wanted.__contains__, paths))
            frames = iter(recording)
            while left:
                try:
                    frame = next(frames)
                    pose = poses.of(frame) if poses else None
                except (StopIteration, ValueError) as error:
                    cause = str(error) or f"{recording.path} has fewer frames than it states"
                    yield _faulty(
                        left[0], ValueError(f"{cause}; {len(left):,} frames are not read")
                    )
                    return
                source = _recorded(recording, frame, pose, before)
                if poses and pose is None:
                    source = _faulty(frame.path, no_pose(frame.path, poses.source))
                else:
                    before.appendleft(Sweep(source.read, frame.stamp, pose))
                if frame.path == left[0]:
                    left.popleft()
                    yield source

        self._readers.append(each)

    def _note(self, sequence: Path, clouds: str, poses: object) -> None:
        motion = self._motion
        if motion.sweeps and not poses and motion.poses != STILL:
            raise ValueError(
                f"{sequence} has no poses, by which the model joins {motion.sweeps} earlier sweeps "
                f"to each cloud. Give --poses FILE, --poses {STILL} for a sensor that stands "
                "still, or --sweeps 0 to predict each cloud alone, less well"
            )
        used = f", with poses from {poses}" if poses else ", without poses"
        self.notes.append(f"{sequence}: {clouds}{used if motion.needs_poses else ''}")


def _recorded(
    recording: Recording, frame: RecordedFrame, pose: np.ndarray | None, before: deque[Sweep]
) -> Source:
    stamp, size = frame.stamp, len(frame.message.data)
    sweeps = [sweep for sweep in before if is_recent(sweep.time, stamp)]
    read = _kept(RecordedFrame.read, frame)
    return Source(frame.path, read, size, recording.path, stamp, stamp, pose, sweeps, frame)


def _kept(read: Callable[..., PointCloud], what: object) -> Callable[[], PointCloud]:
    return functools.cache(functools.partial(read, what))


def _faulty(path: Path, error: Exception) -> Source:
    def read() -> NoReturn:
        raise error

    return Source(path, read)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
