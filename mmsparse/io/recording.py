"""The clouds of a ROS 1 bag, a ROS 2 bag or an MCAP file, one after another."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmsparse.io.cloud import PointCloud
from mmsparse.io.cloud_message import cloud_of_message
from mmsparse.io.limits import blaming
from mmsparse.io.text import read_text
from mmsparse.utils.files import StrPath

_SUFFIX = r"\.(bag(\.active)?|(mcap|db3)(\.zstd)?)"
_FILE = re.compile(rf"([^.].*?){_SUFFIX}", re.IGNORECASE)
_PART = re.compile(r"([^.].*)_(\d+)\.(mcap|db3)(\.zstd)?")  # as ROS 2 names a bag's files
_METADATA, _INFORMATION = "metadata.yaml", "rosbag2_bagfile_information"
_MOST_LISTED = 20


@dataclass(frozen=True, eq=False)
class RecordedFrame:
    """One cloud of a recording, which is not unpacked until it is read.

    Attributes:
        path: The recording, with the topic and the frame's `name` below it. No such file exists.
        index: Its place among the topic's clouds, from 0.
        stamp: The time in its header, in nanoseconds. Where that is 0, the time it was recorded.
        frame_id: ROS's name for its coordinates.
        message: The `sensor_msgs/PointCloud2`.
    """

    path: Path
    index: int
    stamp: int
    frame_id: str
    message: Any = field(repr=False)

    @property
    def name(self) -> str:
        """Such as `drive_000012`: what `predict` and `extract` call the frame's files."""
        return self.path.name

    def read(self) -> PointCloud:
        """Returns the points, row by row, less those that are not finite or are at (0, 0, 0)."""
        return cloud_of_message(self.path, self.message)


class Recording:
    """The `sensor_msgs/PointCloud2` messages of one topic. It needs the extra `mmsparse[ros]`.

    Iterating gives a `RecordedFrame` for each, in the order of recording, and holds one at a time.
    A recording that was cut short gives its whole frames, with a warning.

    Args:
        path: A `.bag`, `.mcap` or `.db3` file, or the folder of a ROS 2 bag.
        topic: Needed where several topics have clouds.

    Attributes:
        name: The path's name, without its suffix.
        topic: The topic that is read.
        files: Those that hold its messages.
    """

    def __init__(self, path: StrPath, topic: str | None = None) -> None:
        from mmsparse.io.ros.bag import CLOUD, Bag

        self.path = Path(path).expanduser()
        if not self.path.exists():
            raise FileNotFoundError(f"{self.path}: no such file or folder")
        if not is_recording(self.path):
            raise ValueError(f"{self.path}: not a .bag, .mcap or .db3 file, or a ROS 2 bag folder")
        own_name = self.path.resolve().name if self.path.is_dir() else self.path.name
        self.name = named[1] if (named := _FILE.fullmatch(own_name)) else own_name
        self.files, closed = _files_of(self.path)
        self.bag = Bag(self.path, self.files, closed)
        clouds = self.bag.channels(CLOUD)
        self.topic = self._choose(sorted({channel.topic for channel in clouds}), topic)
        self._channels = [channel for channel in clouds if channel.topic == self.topic]
        if self.bag.cut_short:
            warnings.warn(
                f"{self.path} was cut short; its {len(self):,} whole frames are read", stacklevel=2
            )

    def __len__(self) -> int:
        return sum(self.bag.counts[channel] for channel in self._channels)

    def __iter__(self) -> Iterator[RecordedFrame]:
        from mmsparse.io.ros.bag import decode, stamp_of

        for index, raw in enumerate(self.bag.messages(self._channels)):
            with blaming(path := self.path_of(index), "a PointCloud2"):
                message = decode(raw)
            header = message.header
            yield RecordedFrame(path, index, stamp_of(header, raw), header.frame_id, message)

    def path_of(self, index: int) -> Path:
        """Returns the `path` of frame `index`."""
        return self.path / self.topic.strip("/") / f"{self.name}_{index:06}"

    def _choose(self, topics: list[str], wanted: str | None) -> str:
        if not topics:
            others = [f"{one.topic} ({one.type or one.encoding})" for one in self.bag.counts]
            cut = " before it was cut short" if self.bag.cut_short else ""
            raise ValueError(
                f"{self.path} has no whole sensor_msgs/PointCloud2 message{cut}; its topics are "
                f"{', '.join(sorted(others)[:_MOST_LISTED]) or 'empty'}"
            )
        fitting = [one for one in topics if wanted is None or one.lstrip("/") == wanted.lstrip("/")]
        if len(fitting) != 1:
            problem = f"no clouds on {wanted}" if wanted and not fitting else "several topics"
            raise ValueError(f"{self.path} has {problem}: give --topic one of {', '.join(topics)}")
        return fitting[0]


def is_recording(path: StrPath) -> bool:
    """Tells a recording from a cloud, or from a folder of clouds, by the names of its files.

    Args:
        path: A file or a folder.

    Returns:
        Whether it is one for `Recording`.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        return _FILE.fullmatch(path.name) is not None
    return _has_metadata(path) or bool(_parts(path))


def _has_metadata(folder: Path) -> bool:
    return (folder / _METADATA).is_file() and _INFORMATION in read_text(folder / _METADATA)


def _parts(folder: Path) -> list[Path]:
    """The files of a ROS 2 bag whose recorder did not live to list them, if that is all it has."""
    others = (_METADATA, "-wal", "-shm", "-journal")
    names = [path.name for path in folder.iterdir()]
    parts = [_PART.fullmatch(n) for n in names if n[0] != "." and not n.endswith(others)]
    numbered = {int(part[2]): folder / part[0] for part in parts if part}
    is_one = len({part and part[1] for part in parts}) == 1 and 0 in numbered
    return [numbered[number] for number in sorted(numbered)] if is_one else []


def _files_of(path: Path) -> tuple[list[Path], bool]:
    """A recording's files in order, and whether their list is complete."""
    if not path.is_dir():
        return [path], True
    if not _has_metadata(path):
        return _parts(path), False
    import yaml

    with blaming(path / _METADATA, "a ROS 2 bag's metadata"):
        listed = yaml.safe_load(read_text(path / _METADATA))[_INFORMATION]["relative_file_paths"]
        files = [path / Path(name).name for name in listed]
    if missing := [file for file in files if not file.is_file()]:
        raise FileNotFoundError(f"{missing[0]}: missing, though {_METADATA} lists it")
    return files, True
