"""What every kind of file in a recording gives: its channels, and their messages."""

import bz2
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import lz4.frame
import zstandard

_PIECE = 1 << 16


class Channel(NamedTuple):
    topic: str
    type: str  # as ROS 2 spells it: sensor_msgs/msg/PointCloud2
    encoding: str  # "ros1", "cdr", or one that is not ROS's


class Message(NamedTuple):
    channel: Channel
    logged: int  # nanoseconds, by the recorder's clock
    data: bytes


class Storage(Protocol):
    path: Path
    counts: dict[Channel, int]
    cut_short: bool

    def messages(self, channels: Collection[Channel]) -> Iterator[Message]: ...


def channel_of(topic: str, type_name: str, encoding: str) -> Channel:
    package, _, name = type_name.replace("/msg/", "/").rpartition("/")
    return Channel(topic, f"{package}/msg/{name}" if package else name, encoding)


def unpacked(compression: str, data: bytes) -> io.BytesIO:
    """As much of a chunk as can be had, where its end may be missing."""
    if compression in ("", "none"):
        return io.BytesIO(data)
    kinds: dict[str, Any] = {
        "bz2": bz2.BZ2Decompressor,
        "lz4": lz4.frame.LZ4FrameDecompressor,
        "zstd": zstandard.ZstdDecompressor().decompressobj,
    }
    decompressor, pieces = kinds[compression](), []
    with suppress(EOFError, OSError, RuntimeError, zstandard.ZstdError):
        for start in range(0, len(data), _PIECE):
            pieces.append(decompressor.decompress(data[start : start + _PIECE]))
    return io.BytesIO(b"".join(pieces))


def read_up_to(file: Any, size: int) -> bytes:
    """A damaged length must not set memory aside for more than the file has."""
    start = file.tell()
    left = file.seek(0, io.SEEK_END) - start
    file.seek(start)
    return file.read(min(size, left))
