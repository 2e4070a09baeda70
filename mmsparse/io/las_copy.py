"""Copying a LAS or LAZ file with labels. Every byte that need not change is the source's."""

import struct
from pathlib import Path
from typing import BinaryIO

from mmsparse.io import las, laz
from mmsparse.io.copy_plan import ValuesOf
from mmsparse.io.las_labels import LabelledPoints
from mmsparse.io.las_layout import (
    COMPRESSED_BIT,
    EXTENDED_RECORDS_AT,
    EXTRA_BYTES,
    FORMAT_AT,
    HEADING,
    LASZIP,
    SIZES_AT,
    WAVEFORMS_AT,
    Layout,
    Record,
    read_layout,
    read_span,
    unpack_at,
)

_WAVEFORM_FORMATS = (4, 5, 9, 10)
_WAVEFORM_SUFFIXES = (".wdp", ".wdz", ".WDP", ".WDZ")
_LAS_1_0_RECORD_MARK = 0xAABB


def waveform_files(path: Path) -> list[Path]:
    """The files beside a LAS or LAZ file that hold its waveforms."""
    beside = [side for side in map(path.with_suffix, _WAVEFORM_SUFFIXES) if side.is_file()]
    return beside if beside and read_layout(path).point_format in _WAVEFORM_FORMATS else []


def write(points: LabelledPoints, values_of: ValuesOf, file: BinaryIO, compress: bool) -> None:
    """Copies a cloud into `file`, with new values in its points."""
    layout, point_bytes = points.layout, points.point_bytes
    if compress and layout.point_format > 5 and layout.minor_version < 4:
        raise ValueError(
            f"{layout.path}: LAS 1.{layout.minor_version} has no point format "
            f"{layout.point_format}, so it cannot be compressed; write a .las file"
        )
    points.measure(values_of)

    # The data of one record that takes the place of all of its kind. No data removes them.
    replaced = {LASZIP: laz.laszip_record(layout.point_format, point_bytes) if compress else b""}
    if points.descriptors.tobytes() != points.fields.descriptors.tobytes():
        # One record for all the fields, since most programs read no second one.
        replaced[EXTRA_BYTES] = points.descriptors.tobytes()
    # COPC's index holds byte offsets into the old file. Without it, this is plain LAZ.
    every_record = layout.records + layout.extended_records
    replaced |= {record.key: b"" for record in every_record if record.key[0] == b"copc"}

    with open(layout.path, "rb") as source:
        records = _records_ahead(layout, source, replaced)
        records_end = layout.records[-1].end if layout.records else len(layout.header)
        between = b"".join(records) + read_span(source, records_end, layout.points_start)
        header = bytearray(layout.header)
        points_start = len(header) + len(between)
        point_format = layout.point_format | (COMPRESSED_BIT if compress else 0)
        struct.pack_into("<HII", header, SIZES_AT, len(header), points_start, len(records))
        struct.pack_into("<BH", header, FORMAT_AT, point_format, point_bytes)

        file.seek(points_start)
        chunks = points.chunks(values_of)
        if compress:
            laz.pack(file, chunks, layout.point_format, point_bytes)
        else:
            file.writelines(chunk.data for chunk in chunks)
        left_out = [record for record in layout.extended_records if record.key in replaced]
        _copy_tail(layout, source, file, header, left_out)
    file.seek(0)
    file.write(header + between)


def _records_ahead(
    layout: Layout, source: BinaryIO, replaced: dict[tuple[bytes, int], bytes]
) -> list[bytes]:
    records, waiting = [], {key: data for key, data in replaced.items() if data}
    for record in layout.records:
        if record.key not in replaced:
            records.append(read_span(source, record.start, record.end))
        elif data := waiting.pop(record.key, None):
            reserved, *key, _, description = unpack_at(source, record.start, HEADING.format)
            records.append(HEADING.pack(reserved, *key, len(data), description) + data)
    reserved = _LAS_1_0_RECORD_MARK if layout.minor_version == 0 else 0
    added = [HEADING.pack(reserved, *key, len(data), b"") + data for key, data in waiting.items()]
    return records + added


def _copy_tail(
    layout: Layout, source: BinaryIO, file: BinaryIO, header: bytearray, left_out: list[Record]
) -> None:
    """Copies what follows the points, and makes `header` lead to its new place."""
    if layout.compressed:
        start = laz.points_end(layout, source)
    else:
        start = layout.points_start + layout.count * layout.point_bytes
    shift = file.tell() - start

    def follow(pointer_at: int) -> None:
        (position,) = struct.unpack_from("<Q", header, pointer_at)
        if start <= position <= layout.size:
            gone = sum(record.end - record.start for record in left_out if record.end <= position)
            struct.pack_into("<Q", header, pointer_at, position + shift - gone)

    if layout.minor_version >= 3:
        follow(WAVEFORMS_AT)
    if layout.extended_records:
        follow(EXTENDED_RECORDS_AT)
        remaining = len(layout.extended_records) - len(left_out)
        struct.pack_into("<I", header, EXTENDED_RECORDS_AT + 8, remaining)
        if not remaining:
            struct.pack_into("<Q", header, EXTENDED_RECORDS_AT, 0)

    starts = [start, *(record.end for record in left_out)]
    ends = [*(record.start for record in left_out), layout.size]
    for first, end in zip(starts, ends, strict=True):
        for position in range(first, end, las.CHUNK_BYTES):
            file.write(read_span(source, position, min(position + las.CHUNK_BYTES, end)))
