"""LAS and LAZ files, through laspy and lazrs."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mmsparse.io.cloud import Columns
from mmsparse.io.fields import AXES, field_names
from mmsparse.io.limits import blaming, check_claim, check_file
from mmsparse.io.whole_numbers import check_labels_fit, whole_range

CHUNK_BYTES = 32 << 20  # memory follows the points that are there, not the header's count

_KIND = "a LAS or LAZ file"
_VLR_BYTES, _EVLR_BYTES = 54, 60
# How many layers each kind of item has in a chunk of LAS 1.4 points. Extra bytes have one each.
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}


def read(path: Path) -> Columns:
    las = _load(path)
    with blaming(path, _KIND), np.errstate(invalid="ignore", over="ignore"):
        columns = {axis: np.asarray(las[axis]) for axis in AXES}
        for name, stored in _dimensions(las).items():
            values = np.asarray(las[stored])
            if values.ndim == 1:
                columns[name] = values
            else:
                columns |= {f"{name}_{index}": part for index, part in enumerate(values.T)}
    return columns


def write(path: Path, file: BinaryIO, field: str, values: np.ndarray, compress: bool) -> None:
    import laspy

    las = _load(path)
    stored = _dimensions(las).get(field)
    if stored is None:
        if len(field.encode()) > 32:
            raise ValueError(f"{path}: a LAS field has a name of at most 32 bytes, unlike {field}")
        las.add_extra_dim(laspy.ExtraBytesParams(stored := field, np.int32))
    dimension = las.point_format.dimension_by_name(stored)
    if dimension.is_scaled or dimension.num_elements > 1:
        raise ValueError(f"{path}: {field} is scaled or a vector, so it cannot hold labels")
    is_bits = dimension.kind == laspy.DimensionKind.BitField
    bounds = (0, int(dimension.max)) if is_bits else whole_range(dimension.dtype)
    check_labels_fit(path, f"{field} of point format {las.point_format.id}", values, *bounds)
    las[stored] = values.astype(np.uint8 if is_bits else dimension.dtype)
    # COPC's index holds byte offsets into the old file. Without it, this is plain LAZ.
    for records in (las.header.vlrs, las.header.evlrs or []):
        records[:] = [record for record in records if record.user_id != "copc"]
    try:
        with (
            np.errstate(over="ignore"),
            laspy.LasWriter(
                file, las.header, compress, laspy.LazBackend.Lazrs, False, encoding_errors="replace"
            ) as writer,
        ):
            writer.write_points(las.points)
            if las.header.evlrs:
                writer.write_evlrs(las.header.evlrs)
    except (laspy.LaspyException, UnicodeError) as error:
        raise ValueError(f"{path}: cannot be written again ({error})") from error


def _dimensions(las: Any) -> dict[str, str]:
    """laspy's name for each of ours, without the coordinates."""
    stored = list(las.point_format.dimension_names)
    return dict(list(zip(field_names(stored), stored, strict=True))[3:])


def _load(path: Path) -> Any:
    import laspy

    size = check_file(path)
    with open(path, "rb") as file, blaming(path, _KIND):
        _check_records(path, file, size)
        file.seek(0)
        # Not the parallel backend: its threads do not survive the fork of a data loader.
        reader = laspy.LasReader(file, closefd=False, laz_backend=laspy.LazBackend.Lazrs)
        header = reader.header
        points, point_bytes = header.point_count, header.point_format.size
        if not (np.isfinite([*header.scales, *header.offsets]).all() and header.scales.all()):
            raise ValueError(f"{path}: damaged: a scale is zero, or a scale or offset not finite")
        start = header.offset_to_point_data
        end = min(header.start_of_first_evlr, size) if header.number_of_evlrs else size
        check_claim(
            path, points, point_bytes, None if header.are_points_compressed else end - start
        )
        if header.are_points_compressed and points:
            _check_chunks(path, file, header, size)
            file.seek(start)
        chunks = [chunk.array for chunk in reader.chunk_iterator(CHUNK_BYTES // point_bytes)]
        array = np.concatenate(chunks or [np.zeros(0, header.point_format.dtype())])
        if len(array) != points:
            raise ValueError(f"{path}: truncated: it has {len(array):,} of its {points:,} points")
        return laspy.LasData(header, laspy.PackedPointRecord(array, header.point_format))


def _unpack(file: BinaryIO, position: int, layout: str) -> tuple[int, ...]:
    file.seek(position)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _check_records(path: Path, file: BinaryIO, size: int) -> None:
    """laspy trusts the counts and lengths of the records around the points."""
    if file.read(4) != b"LASF":
        raise ValueError(f"{path}: empty, or not {_KIND}: it does not start with LASF")
    (minor,) = _unpack(file, 25, "B")
    header_bytes, start, records = _unpack(file, 94, "<HII")
    if not header_bytes + records * _VLR_BYTES <= start <= size:
        raise ValueError(f"{path}: truncated or damaged in the records ahead of its points")
    position, records = _unpack(file, 235, "<QI") if minor >= 4 else (0, 0)
    for _ in range(records):
        if start <= position <= size - _EVLR_BYTES:
            position += _EVLR_BYTES + _unpack(file, position + 20, "<Q")[0]
            if position <= size:
                continue
        raise ValueError(f"{path}: truncated or damaged in the records after its points")


def _check_chunks(path: Path, file: BinaryIO, header: Any, size: int) -> None:
    """lazrs allocates what a chunk claims, and ends the process if it cannot."""
    import lazrs

    damaged = ValueError(f"{path}: truncated or damaged in its compressed points")
    record = header.vlrs.get("LasZipVlr")[0].record_data
    compressor, item_count = struct.unpack_from("<H30xH", record)
    items = list(struct.iter_unpack("<HHH", record[34 : 34 + 6 * item_count]))
    point_bytes = header.point_format.size
    if sum(item_bytes for _, item_bytes, _ in items) != point_bytes:
        raise damaged
    layers = sum(n if kind == 14 else _LAYERS.get(kind, 0) for kind, n, _ in items)
    if compressor == 1 and not layers:  # the oldest kind has no chunks
        return
    start = header.offset_to_point_data
    (table,) = _unpack(file, start, "<q")
    if table == -1:
        (table,) = _unpack(file, size - 8, "<q")
    if not start < table <= size - 8 or _unpack(file, table + 4, "<I")[0] > table - start:
        raise damaged
    file.seek(start)
    chunks = lazrs.read_chunk_table(file, lazrs.LazVlr(record))
    if sum(points for points, _ in chunks) < header.point_count:
        raise damaged
    for position, end in _spans(start + 8, chunks):
        if end > table:
            raise damaged
        if layers and end > position:
            sizes = _unpack(file, position + point_bytes + 4, f"<{layers}I")
            if position + point_bytes + 4 + 4 * layers + sum(sizes) != end:
                raise damaged


def _spans(position: int, chunks: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for _, chunk_bytes in chunks:
        yield position, position + chunk_bytes
        position += chunk_bytes
