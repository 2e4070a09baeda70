"""An MCAP file. One without an index, such as a file that was cut short, is read from its start."""

import io
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import EndOfFile
from mcap.opcode import Opcode
from mcap.reader import SeekingReader

from mmsparse.io.ros.storage import Channel, Message, channel_of, read_up_to, unpacked

MAGIC = b"\x89MCAP0\r\n"
_RECORD_START = struct.Struct("<BQ")


class McapFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            reader = SeekingReader(file)
            file.seek(-len(MAGIC), io.SEEK_END)
            self.cut_short = file.tell() == 0 or file.read() != MAGIC
            summary: Any = None if self.cut_short else reader.get_summary()
        self._indexed = bool(
            summary and summary.statistics and summary.chunk_indexes and summary.schemas
        )
        self.counts: dict[Channel, int] = Counter()
        if self._indexed:
            for key, channel in summary.channels.items():
                count = summary.statistics.channel_message_counts.get(key, 0)
                self.counts[_channel(channel, summary.schemas.get(channel.schema_id))] += count
        if not any(self.counts.values()):
            self._indexed = False
            self.counts = Counter(message.channel for message in self._from_start())

    def messages(self, channels: Collection[Channel]) -> Iterator[Message]:
        every = self._by_index(channels) if self._indexed else self._from_start()
        return (message for message in every if message.channel in channels)

    def _by_index(self, channels: Collection[Channel]) -> Iterator[Message]:
        with open(self.path, "rb") as file:
            reader = SeekingReader(file, validate_crcs=True)
            for schema, channel, message in reader.iter_messages({c.topic for c in channels}):
                yield Message(_channel(channel, schema), message.log_time, message.data)

    def _from_start(self) -> Iterator[Message]:
        with open(self.path, "rb") as file:
            file.seek(len(MAGIC))
            yield from _whole_messages(file, {}, {})


def _channel(channel: records.Channel, schema: records.Schema | None) -> Channel:
    return channel_of(channel.topic, schema.name if schema else "", channel.message_encoding)


def _whole_messages(
    file: BinaryIO, schemas: dict[int, records.Schema], channels: dict[int, Channel]
) -> Iterator[Message]:
    """mcap's own reader would drop all of a chunk that is cut."""
    with suppress(struct.error, EndOfFile):  # which is how the file ends
        while True:
            kind, size = _RECORD_START.unpack(file.read(_RECORD_START.size))
            data = read_up_to(file, size)
            stream = ReadDataStream(io.BytesIO(data))
            if kind == Opcode.CHUNK:
                chunk = records.Chunk.read(stream)
                inside = unpacked(chunk.compression, chunk.data)
                yield from _whole_messages(inside, schemas, channels)
            elif len(data) < size or kind in (0, Opcode.DATA_END):
                return
            elif kind == Opcode.SCHEMA:
                schema = records.Schema.read(stream)
                schemas[schema.id] = schema
            elif kind == Opcode.CHANNEL:
                channel = records.Channel.read(stream)
                channels[channel.id] = _channel(channel, schemas.get(channel.schema_id))
            elif kind == Opcode.MESSAGE:
                message = records.Message.read(stream, size)
                yield Message(channels[message.channel_id], message.log_time, message.data)
