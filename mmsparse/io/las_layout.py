"""Where the parts of a LAS or LAZ file lie: its header, its records and its points."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mmsparse.io.limits import MAX_FILE_BYTES, blaming, check_claim, check_file, check_room

KIND = "a LAS or LAZ file"
# Positions in the header.
MINOR_VERSION_AT, SIZES_AT, FORMAT_AT, SCALES_AT, BOUNDS_AT = 25, 94, 104, 131, 179
WAVEFORMS_AT, EXTENDED_RECORDS_AT, COUNT_AT = 227, 235, 247
COMPRESSED_BIT = 0x80
# A record's owner and number.
EXTRA_BYTES, LASZIP = (b"LASF_Spec", 4), (b"laszip encoded", 22204)
# Reserved, owner, number, length of the data, description.
HEADING, _EXTENDED_HEADING = struct.Struct("<H16sHH32s"), struct.Struct("<H16sHQ32s")


@dataclass(frozen=True)
class Record:
    """A variable-length record, ahead of the points or after them."""

    key: tuple[bytes, int]  # owner and number
    start: int
    data_start: int
    end: int

    def data(self, file: BinaryIO) -> bytes:
        return read_span(file, self.data_start, self.end)


@dataclass(frozen=True)
class Layout:
    path: Path
    size: int
    header: bytes
    records: list[Record]  # ahead of the points
    extended_records: list[Record]  # after them
    points_start: int
    count: int
    point_format: int
    point_bytes: int
    compressed: bool
    scales: np.ndarray
    offsets: np.ndarray

    @property
    def minor_version(self) -> int:
        return self.header[MINOR_VERSION_AT]

    @property
    def bounds(self) -> np.ndarray:
        """(2, 3) the lowest and the highest corner of the points, if the header is right."""
        return np.frombuffer(self.header, "<f8", 6, BOUNDS_AT).reshape(3, 2).T[::-1]

    @property
    def points_limit(self) -> int:
        """The position that the points cannot go past."""
        return self.extended_records[0].start if self.extended_records else self.size


def read_span(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def unpack_at(file: BinaryIO, position: int, types: str) -> tuple:
    return struct.unpack(types, read_span(file, position, position + struct.calcsize(types)))


def read_layout(path: Path, in_memory: bool = False) -> Layout:
    """Refuses a file whose parts do not fit in it, or too large a one to hold `in_memory`."""
    size = check_file(path, MAX_FILE_BYTES if in_memory else None)
    with open(path, "rb") as file, blaming(path, KIND):
        if file.read(4) != b"LASF":
            raise ValueError(f"{path}: empty, or not {KIND}: it does not start with LASF")
        header_bytes, start, record_count = unpack_at(file, SIZES_AT, "<HII")
        if not header_bytes + record_count * HEADING.size <= start <= size:
            raise ValueError(f"{path}: truncated or damaged in the records ahead of its points")
        header = read_span(file, 0, header_bytes)
        minor = header[MINOR_VERSION_AT]
        if header_bytes < (375 if minor >= 4 else 235 if minor == 3 else 227):
            raise ValueError(f"{path}: damaged: its header is too short for LAS 1.{minor}")
        point_format, point_bytes, count = struct.unpack_from("<BHI", header, FORMAT_AT)
        extended_start = extended_count = 0
        if minor >= 4:
            extended_start, extended_count = struct.unpack_from("<QI", header, EXTENDED_RECORDS_AT)
            count = struct.unpack_from("<Q", header, COUNT_AT)[0] or count
        extended = _records(path, file, _EXTENDED_HEADING, extended_start, size, extended_count)
        if len(extended) < extended_count or (extended and extended_start < start):
            raise ValueError(f"{path}: truncated or damaged in the records after its points")
        scales, offsets = np.frombuffer(header, "<f8", 6, SCALES_AT).reshape(2, 3)
        layout = Layout(
            path=path,
            size=size,
            header=header,
            records=_records(path, file, HEADING, header_bytes, start, record_count),
            extended_records=extended,
            points_start=start,
            count=count,
            point_format=point_format & 0x3F,
            point_bytes=point_bytes,
            compressed=bool(point_format & COMPRESSED_BIT),
            scales=scales,
            offsets=offsets,
        )
    if in_memory:
        check_claim(path, count, point_bytes)
    _check_points(layout)
    return layout


def _records(
    path: Path, file: BinaryIO, heading: struct.Struct, position: int, limit: int, count: int
) -> list[Record]:
    records: list[Record] = []
    while len(records) < count and position + heading.size <= limit:
        _, owner, number, length, _ = unpack_at(file, position, heading.format)
        data_start = position + heading.size
        key = (owner.partition(b"\0")[0], number)
        records.append(Record(key, position, data_start, data_start + length))
        position = data_start + length
        if position > limit:
            raise ValueError(f"{path}: truncated or damaged in the records around its points")
    return records


def _check_points(layout: Layout) -> None:
    path, room = layout.path, layout.points_limit - layout.points_start
    with np.errstate(invalid="ignore", over="ignore"):
        reach = np.abs(layout.scales) * 2**31 + np.abs(layout.offsets)
    if not (np.isfinite(reach).all() and layout.scales.all()):
        raise ValueError(f"{path}: damaged: a scale is zero, or a scale or offset not finite")
    if not layout.compressed:
        check_room(path, layout.count, layout.point_bytes, room)
    if not layout.count and not layout.compressed and room >= layout.point_bytes:
        raise ValueError(
            f"{path}: damaged or never finished: its header counts no points, but {room:,} bytes "
            "follow it. Export it again"
        )
