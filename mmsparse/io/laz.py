"""Compressed LAS points.

LASzip packs them, since lazrs gets waveform fields wrong. lazrs unpacks them, since damaged points
can crash LASzip. The kinds that only LASzip knows are unpacked in a process of their own.
"""

import errno
import io
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from mmsparse.io import laz_process
from mmsparse.io.las_layout import (
    FORMAT_AT,
    HEADING,
    KIND,
    LASZIP,
    MINOR_VERSION_AT,
    SCALES_AT,
    SIZES_AT,
    Layout,
    unpack_at,
)
from mmsparse.io.limits import blaming

_UNCHUNKED = 1  # the oldest compressor
_NEWEST_LAZRS_ITEM = 3
_WORTH_A_PROCESS = 30_000  # points
# How many layers each kind of item has in a chunk of LAS 1.4 points. Extra bytes have one each.
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}
_EXTRA_BYTES_ITEM = 14


@contextmanager
def unpacking(layout: Layout, file: BinaryIO, step: int) -> Iterator[Callable[[int], bytes]]:
    """A function that gives the next so many bytes of points, best asked for `step` at a time."""
    import lazrs

    points_end(layout, file)
    record, compressor, items = _compression(layout, file)
    if compressor == _UNCHUNKED or any(version > _NEWEST_LAZRS_ITEM for *_, version in items):
        with _unpacking_apart(layout, step) as read:
            yield read
        return
    # lazrs holds the interpreter's lock, and so would stop the threads that this one works beside.
    if (
        threading.current_thread() is not threading.main_thread()
        and layout.count >= _WORTH_A_PROCESS
    ):
        with _unpacking_apart(layout, step, str(layout.points_start), record.hex()) as read:
            yield read
        return
    file.seek(layout.points_start)
    # Not the parallel one: its threads do not survive the fork of a data loader.
    decompressor = lazrs.LasZipDecompressor(file, record)

    def unpack(size: int) -> bytes:
        points = bytearray(size)
        decompressor.decompress_many(points)
        return bytes(points)

    yield unpack


@contextmanager
def _unpacking_apart(
    layout: Layout, step: int, *for_lazrs: str
) -> Iterator[Callable[[int], bytes]]:
    total = layout.count * layout.point_bytes
    command = [
        sys.executable,
        laz_process.__file__,
        str(layout.path),
        str(total),
        str(step),
        *for_lazrs,
    ]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):

        def read(size: int) -> bytes:
            assert process.stdout is not None
            if len(points := process.stdout.read(size)) < size:
                status = process.wait()
                log.seek(0)
                lines = log.read().decode(errors="replace").strip().splitlines()
                raise RuntimeError(lines[-1] if lines else f"unpacking ended with status {status}")
            return points

        yield read


def _compression(layout: Layout, file: BinaryIO) -> tuple[bytes, int, list[tuple[int, ...]]]:
    """The LASzip record, its compressor, and the kind, bytes and version of each of its items."""
    record = next((record.data(file) for record in layout.records if record.key == LASZIP), None)
    if record is None:
        raise ValueError(f"{layout.path}: damaged: it is compressed, but has no LASzip record")
    compressor, item_count = struct.unpack_from("<H30xH", record)
    return record, compressor, list(struct.iter_unpack("<HHH", record[34 : 34 + 6 * item_count]))


def points_end(layout: Layout, file: BinaryIO) -> int:
    """Where the packed points and their table of chunks end.

    Refuses chunks that do not add up: lazrs allocates what one claims, and ends the process if it
    cannot.
    """
    import lazrs

    if not layout.count:
        return layout.points_limit
    damaged = ValueError(f"{layout.path}: truncated or damaged in its compressed points")
    with blaming(layout.path, KIND):
        record, compressor, items = _compression(layout, file)
        if sum(size for _, size, _ in items) != layout.point_bytes:
            raise damaged
        if compressor == _UNCHUNKED:
            return layout.points_limit
        start = layout.points_start
        (table,) = unpack_at(file, start, "<q")
        if table == -1:  # written to a pipe
            (table,) = unpack_at(file, layout.size - 8, "<q")
        if not start < table <= layout.points_limit - 8:
            raise damaged
        if unpack_at(file, table + 4, "<I")[0] > table - start:
            raise damaged
        file.seek(start)
        chunks = lazrs.read_chunk_table(file, lazrs.LazVlr(record))
        if sum(points for points, _ in chunks) < layout.count:
            raise damaged
        layers = sum(
            size if kind == _EXTRA_BYTES_ITEM else _LAYERS.get(kind, 0) for kind, size, _ in items
        )
        position = start + 8
        for _, chunk_bytes in chunks:
            sizes_at, position = position + layout.point_bytes + 4, position + chunk_bytes
            if position > table:
                raise damaged
            if layers and chunk_bytes:
                sizes = unpack_at(file, sizes_at, f"<{layers}I")
                if sizes_at + 4 * layers + sum(sizes) != position:
                    raise damaged
        # The table is packed too, and nothing states its length.
        packed = io.BytesIO()
        lazrs.write_chunk_table(packed, chunks, lazrs.LazVlr(record))
        return min(table + len(packed.getvalue()), layout.points_limit)


def laszip_record(point_format: int, point_bytes: int) -> bytes:
    """The data of the record that says how `pack` compresses such points."""
    import laszip

    header, empty = _bare_header(point_format, point_bytes), io.BytesIO()
    laszip.LasZipper(empty, header).done()
    (points_start,) = unpack_at(empty, SIZES_AT + 2, "<I")
    return empty.getvalue()[len(header) + HEADING.size : points_start]


def pack(file: BinaryIO, chunks: Iterable[np.ndarray], point_format: int, point_bytes: int) -> None:
    """Writes points, given as (N, bytes) arrays, from the file's position on.

    It spoils what lies ahead of that position, so the header is to be written afterwards.
    """
    import laszip

    # LASzip insists on writing a header, and would alter or refuse many a real one.
    header = _bare_header(point_format, point_bytes)
    record_bytes = HEADING.size + len(laszip_record(point_format, point_bytes))
    file.seek(-len(header) - record_bytes, io.SEEK_CUR)
    try:
        zipper = laszip.LasZipper(file, header)
        for points in chunks:
            zipper.compress(points.reshape(-1))
        zipper.done()
    except laszip.LaszipError as error:  # it hides the error of a failed write
        raise OSError(errno.EIO, f"LASzip could not write ({error})") from error
    file.seek(0, io.SEEK_END)


def _bare_header(point_format: int, point_bytes: int) -> bytes:
    minor, size = (4, 375) if point_format > 5 else (2, 227)
    header = bytearray(b"LASF".ljust(size, b"\0"))
    struct.pack_into("BB", header, MINOR_VERSION_AT - 1, 1, minor)
    struct.pack_into("<HI", header, SIZES_AT, size, size)
    struct.pack_into("<BH", header, FORMAT_AT, point_format, point_bytes)
    struct.pack_into("<3d", header, SCALES_AT, 1, 1, 1)
    return bytes(header)
