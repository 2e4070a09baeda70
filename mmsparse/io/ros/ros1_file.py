"""A ROS 1 bag. One whose recorder was stopped has no index, and is read from its start."""

import io
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag1 import Reader, ReaderError
from rosbags.rosbag1.reader import Header, RecordType, read_uint32

from mmsparse.io.ros.storage import Channel, Message, channel_of, read_up_to, unpacked

MAGIC = b"#ROSBAG V2.0\n"


class Ros1File:
    def __init__(self, path: Path) -> None:
        self.path, self.cut_short = path, False
        self.counts: dict[Channel, int] = Counter()
        try:
            with Reader(path) as reader:
                for one in reader.connections:
                    self.counts[channel_of(one.topic, one.msgtype, "ros1")] += one.msgcount
        except ReaderError as error:
            if "index" not in str(error):
                raise
            self.cut_short = True
            self.counts = Counter(message.channel for message in self._from_start())

    def messages(self, channels: Collection[Channel]) -> Iterator[Message]:
        if self.cut_short:
            yield from (message for message in self._from_start() if message.channel in channels)
            return
        with Reader(self.path) as reader:
            named = {c.id: channel_of(c.topic, c.msgtype, "ros1") for c in reader.connections}
            wanted = [one for one in reader.connections if named[one.id] in channels]
            for one, logged, data in reader.messages(wanted) if wanted else ():
                yield Message(named[one.id], logged, data)

    def _from_start(self) -> Iterator[Message]:
        with open(self.path, "rb") as file:
            file.seek(len(MAGIC))
            yield from _whole_messages(file, {})


def _whole_messages(file: BinaryIO, channels: dict[int, Channel]) -> Iterator[Message]:
    with suppress(ReaderError):  # which is how the file ends
        while True:
            header, size = Header.read(file), read_uint32(file)
            kind = header.get_uint8("op")
            if kind == RecordType.CHUNK:
                # Plain records just follow. A chunk that was still open states no size.
                if (compression := header.get_string("compression")) != "none":
                    packed = read_up_to(file, size) if size else file.read()
                    yield from _whole_messages(unpacked(compression, packed), channels)
                continue
            if len(data := read_up_to(file, size)) < size:
                return
            if kind == RecordType.CONNECTION:
                details = Header.read(io.BytesIO(size.to_bytes(4, "little") + data))
                topic, type_name = header.get_string("topic"), details.get_string("type")
                channels[header.get_uint32("conn")] = channel_of(topic, type_name, "ros1")
            elif kind == RecordType.MSGDATA:
                yield Message(channels[header.get_uint32("conn")], header.get_time("time"), data)
