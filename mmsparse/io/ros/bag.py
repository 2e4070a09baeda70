"""The messages of a recording, whichever files hold them."""

import functools
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import zstandard
from rosbags.typesys import Stores, get_typestore

from mmsparse.io.limits import blaming
from mmsparse.io.ros.mcap_file import McapFile
from mmsparse.io.ros.ros1_file import Ros1File
from mmsparse.io.ros.sqlite_file import SqliteFile
from mmsparse.io.ros.storage import Channel, Message, Storage

CLOUD = "sensor_msgs/msg/PointCloud2"
ODOMETRY = "nav_msgs/msg/Odometry"
TRANSFORMS = "tf2_msgs/msg/TFMessage"
_OLD_NAMES = {"tf/msg/tfMessage": TRANSFORMS}
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Bag:
    """The recording `path`, which is made of `files`. `closed` is False where it shows a cut."""

    def __init__(self, path: Path, files: Sequence[Path], closed: bool) -> None:
        self.path = path
        self._storages = [self._open(file) for file in files]
        self.counts: Counter[Channel] = Counter()
        for storage in self._storages:
            self.counts += Counter(storage.counts)
        self.cut_short = not closed or any(storage.cut_short for storage in self._storages)

    def channels(self, type_name: str) -> list[Channel]:
        """Those of a type that have messages."""
        return sorted(
            channel
            for channel in self.counts
            if _type_of(channel) == type_name and channel.encoding in ("ros1", "cdr")
        )

    def messages(self, channels: Collection[Channel]) -> Iterator[Message]:
        for storage in self._storages:
            with blaming(storage.path, "a recording"):
                yield from storage.messages(channels)

    def _open(self, file: Path) -> Storage:
        with blaming(file, "a recording"):
            if file.suffix.lower() == ".zstd":
                packed, file = file, self._scratch() / file.stem
                with open(packed, "rb") as source, open(file, "wb") as target:
                    zstandard.ZstdDecompressor().copy_stream(source, target)
            if file.suffix.lower() == ".db3":
                return SqliteFile(file, self._scratch)
            return McapFile(file) if file.suffix.lower() == ".mcap" else Ros1File(file)

    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp(prefix="mmsparse-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


@functools.cache
def message_types() -> Any:
    """The messages that are read have had one layout in every release of ROS 2."""
    return get_typestore(Stores.ROS2_HUMBLE)


def decode(message: Message) -> Any:
    """The message's fields, under the names that ROS 2 gives them."""
    data, type_name, types = message.data, _type_of(message.channel), message_types()
    if message.channel.encoding == "ros1":
        data = types.ros1_to_cdr(data, type_name)
    elif data[:4] == _ZSTD_MAGIC:  # ROS 2 can compress each message
        data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
    return types.deserialize_cdr(data, type_name)


def stamp_of(header: Any, message: Message) -> int:
    """In nanoseconds. Where the sender left it at 0, the recorder's time stands in."""
    return header.stamp.sec * 10**9 + header.stamp.nanosec or message.logged


def _type_of(channel: Channel) -> str:
    return _OLD_NAMES.get(channel.type, channel.type)
