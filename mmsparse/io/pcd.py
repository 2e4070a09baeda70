"""PCL's PCD files: ascii, binary and binary_compressed."""

import struct
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mmsparse.io.cloud import Columns, PointCloud
from mmsparse.io.fields import AXES, COLOURS
from mmsparse.io.limits import MAX_COLUMNS, blaming
from mmsparse.io.records import PADDING, Header, Records
from mmsparse.io.table import Table
from mmsparse.io.text import encode
from mmsparse.io.whole_numbers import check_labels_fit, is_whole, whole_range
from mmsparse.utils.files import atomic_write

_TITLE = ".PCD v0.7 - Point Cloud Data file format"
_ENCODINGS = ("ascii", "binary", "binary_compressed")
_TYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"f2", "f4", "f8"}
_LISTS = ("fields", "size", "type", "count")
_NUMBERS = ("width", "height", "points")
_FLOAT32_ERROR = 1e-4  # beyond which coordinates are written as float64
_MOST_LZF_GROWTH = 88  # three bytes stand for at most 264


class _Pcd:
    def __init__(self, path: Path) -> None:
        self.path, self.header = path, Header(path)
        self.line_of: dict[str, int] = {}
        entries, numbers = self._parse_header()
        fields = entries["fields"]
        sizes, kinds, counts = (
            entries.get(key, [default] * len(fields))
            for key, default in (("size", "4"), ("type", "f"), ("count", "1"))
        )
        names: list[str] = []
        types, self.field_bytes = [], []
        for name, size, kind, count in zip(fields, sizes, kinds, map(int, counts), strict=True):
            if kind + size not in _TYPES:
                raise ValueError(f"{path}: field {name[:40]} has TYPE {kind[:9]} and SIZE {size}")
            if len(names) + count > MAX_COLUMNS:
                raise ValueError(f"{path}: more than the limit of {MAX_COLUMNS:,} values a point")
            single = count == 1 or name == PADDING
            names += [name if single else f"{name}_{index}" for index in range(count)]
            types += [np.dtype(f"<{kind}{size}")] * count
            self.field_bytes.append(count * int(size))
        grid = numbers["width"] * numbers.get("height", 1) if "width" in numbers else None
        if (points := numbers.get("points", grid)) is None:
            raise ValueError(f"{path}: its header has neither POINTS nor WIDTH")
        self.records = Records(self.header, points, names, types)
        if grid and grid != points:
            raise ValueError(f"{path}: damaged: POINTS is {points:,}, WIDTH x HEIGHT is {grid:,}")

    def _parse_header(self) -> tuple[dict[str, list[str]], dict[str, int]]:
        header = self.header
        entries: dict[str, list[str]] = {}
        numbers: dict[str, int] = {}
        for key, *words in header:
            key = "fields" if key == "columns" else key
            if key != "fields" and not entries:  # the version, comments and titles
                continue
            if key in _LISTS:
                if len(words) != len(entries.setdefault("fields", words)):
                    raise header.error(f"{len(words)} values for {len(entries['fields'])} fields")
                if key in ("size", "count"):
                    words = [str(header.count(word)) for word in words]
                entries[key], self.line_of[key] = words, len(header.lines) - 1
            elif key in _NUMBERS and len(words) == 1:
                numbers[key] = header.count(words[0])
            elif key == "data" and len(words) == 1 and words[0] in _ENCODINGS:
                self.encoding = words[0]
                return entries, numbers
            elif key not in ("version", "viewpoint") and not key.startswith("#"):
                raise header.error(f"unexpected in a PCD header: {' '.join([key, *words])[:60]!r}")
        problem = "truncated: its header has no DATA" if entries else "empty, or not a PCD file"
        raise ValueError(f"{self.path}: {problem}")

    def table(self) -> Table:
        return self.records.table(*self.header.text_body())

    def packed(self) -> np.ndarray:
        """(points, bytes of a point) uint8."""
        points, start = self.records.count, self.header.size
        if self.encoding == "binary" or not points:
            return self.records.read_packed(start)
        import lzf

        with open(self.path, "rb") as file, blaming(self.path, "a compressed PCD file"):
            file.seek(start)
            stored, size = struct.unpack("<II", file.read(8))
            if stored > self.header.file_size - start - 8:
                raise ValueError(f"{self.path}: truncated within its {stored:,} bytes of points")
            fits = size == points * self.records.point_bytes <= stored * _MOST_LZF_GROWTH
            data = lzf.decompress(file.read(stored), size) if fits else None
        if data is None or len(data) != size:
            raise ValueError(f"{self.path}: damaged: its data does not hold {points:,} points")
        # Compressed files hold one field after the other.
        blocks = np.split(np.frombuffer(data, np.uint8), points * np.cumsum(self.field_bytes)[:-1])
        return np.hstack([block.reshape(points, len(block) // points) for block in blocks])


def read(path: Path) -> Columns:
    pcd = _Pcd(path)
    records = pcd.records
    columns = (
        records.parse(pcd.table()) if pcd.encoding == "ascii" else records.unpack(pcd.packed())
    )
    sizes = (dtype.itemsize for dtype in records.types)
    return with_colours(columns, dict(zip(records.names, sizes, strict=True)))


def with_colours(columns: Columns, stored_sizes: Mapping[str, int]) -> Columns:
    """With red, green and blue in place of a field of four bytes that packs them."""
    columns = dict(columns)
    for name in ("rgb", "rgba"):
        if name in columns and stored_sizes[name] == 4 and not columns.keys() & set(COLOURS):
            columns |= _unpack_colours(columns.pop(name))
    return columns


def _unpack_colours(values: np.ndarray) -> Columns:
    """PCL keeps 0xAARRGGBB in the bits of a float32, which text gives as a float or an integer."""
    with np.errstate(invalid="ignore", over="ignore"):
        if values.dtype.kind == "f" and not (
            values.itemsize == 8
            and (is_whole(values) & (values >= 0)).all()
            and values.max(initial=0) >= 2**24
        ):
            bits = values.astype(np.float32).view(np.uint32)
        else:
            bits = values.astype(np.int64)
    shifts = zip(COLOURS, (16, 8, 0), strict=True)
    return {colour: (bits >> shift & 255).astype(np.uint8) for colour, shift in shifts}


def write(path: Path, file: BinaryIO, field: str, values: np.ndarray) -> None:
    pcd = _Pcd(path)
    records, lines, field_bytes = pcd.records, list(pcd.header.lines), list(pcd.field_bytes)
    if field in records.names:
        dtype = records.types[records.position(field)]
    else:
        # PCL's own labels are unsigned; the oldest headers have no TYPE, and only floats.
        as_floats = values.dtype.kind == "f" or "type" not in pcd.line_of
        kind = "F" if as_floats else "I" if (values < 0).any() else "U"
        dtype = np.dtype(f"<{kind.lower()}4")
        field_bytes.append(4)
        for key, word in zip(_LISTS, (field, "4", kind, "1"), strict=True):
            if (row := pcd.line_of.get(key)) is not None:
                words = lines[row].rstrip(b"\r\n")
                lines[row] = words.rstrip() + encode(f" {word}") + lines[row][len(words) :]
    check_labels_fit(path, field, values, *whole_range(dtype))
    file.writelines(lines)
    if pcd.encoding == "ascii":
        table = pcd.table()
        table.put_column(records.position(field), values)
        file.writelines(map(encode, table.lines))
        return
    packed = records.repack(pcd.packed(), field, values.astype(dtype))
    file.write(
        packed.tobytes() if pcd.encoding == "binary" else _compress(path, packed, field_bytes)
    )


def stored_points(cloud: PointCloud) -> np.ndarray:
    """(N,) little-endian records of x, y, z and the fields of numbers, as PCL and ROS keep them."""
    single = cloud.xyz.astype(np.float32)
    precise = np.abs(single - cloud.xyz).max(initial=0) < _FLOAT32_ERROR
    columns = dict(zip(AXES, (single if precise else cloud.xyz).T, strict=True))
    for name, values in cloud.fields.items():
        if values.dtype.kind in "biuf":
            columns[name] = values.astype(np.uint8) if values.dtype.kind == "b" else values
    if all(name in columns and columns[name].dtype == np.uint8 for name in COLOURS):
        red, green, blue = (columns.pop(name).astype(np.uint32) for name in COLOURS)
        columns["rgb"] = (red << 16 | green << 8 | blue).view(np.float32)
    layout = [(name, values.dtype.newbyteorder("<")) for name, values in columns.items()]
    return np.rec.fromarrays(list(columns.values()), layout).view(np.ndarray)


def read_comments(path: Path) -> list[str]:
    """The comments in a file's header."""
    lines = _Pcd(path).header.lines
    return [line[1:].strip().decode(errors="replace") for line in lines if line.startswith(b"#")]


def write_cloud(path: Path, cloud: PointCloud, comments: Sequence[str] = ()) -> None:
    """Writes a new binary file, whole or not at all. Each of `comments` is one line."""
    points = stored_points(cloud)
    names = points.dtype.names or ()
    lines = "".join(f"# {line}\n" for line in (_TITLE, *comments))
    header = (
        f"{lines}VERSION 0.7\nFIELDS {' '.join(names)}\n"
        f"SIZE {' '.join(str(points.dtype[name].itemsize) for name in names)}\n"
        f"TYPE {' '.join(points.dtype[name].kind.upper() for name in names)}\n"
        f"COUNT{' 1' * len(names)}\nWIDTH {len(points)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\n"
        f"POINTS {len(points)}\nDATA binary\n"
    )
    with atomic_write(path) as file:
        file.write(encode(header) + points.tobytes())


def _compress(path: Path, packed: np.ndarray, field_bytes: list[int]) -> bytes:
    import lzf

    bounds = pairwise(np.cumsum([0, *field_bytes]))
    data = b"".join(packed[:, start:end].tobytes() for start, end in bounds)
    room = len(data) + len(data) // 16 + 64  # noise grows a little
    if room >= 2**31:
        raise ValueError(f"{path}: with labels it is too large for binary_compressed")
    stored = lzf.compress(data, room) if data else b""
    return struct.pack("<II", len(stored), len(data)) + stored
