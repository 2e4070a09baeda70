"""The vertices of PLY files, as text or in either byte order. Faces are only carried along."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mmsparse.io.cloud import Columns
from mmsparse.io.records import Header, Records
from mmsparse.io.table import Table
from mmsparse.io.text import encode
from mmsparse.io.whole_numbers import check_labels_fit, whole_range
from mmsparse.utils.files import atomic_write

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in (*_TYPES.values(), "i8", "u8")}


@dataclass
class _Element:
    name: str
    count: int
    names: list[str] = field(default_factory=list)
    # One dtype for a scalar; those of the length and of the items for a list.
    types: list[list[np.dtype]] = field(default_factory=list)
    end: int = 0  # the number of header lines up to its last property


class _Ply:
    def __init__(self, path: Path) -> None:
        self.header = Header(path)
        self.order, elements = _parse_header(self.header)
        index = next((i for i, element in enumerate(elements) if element.name == "vertex"), None)
        if index is None:
            raise ValueError(f"{path}: has no vertex element")
        self.before, self.vertex, self.after = (
            elements[:index],
            elements[index],
            elements[index + 1 :],
        )
        if any(len(types) > 1 for types in self.vertex.types):
            raise ValueError(f"{path}: vertices with list properties are not supported")
        types = [types[0] for types in self.vertex.types]
        self.records = Records(self.header, self.vertex.count, self.vertex.names, types)

    def table(self) -> Table:
        lines, rows = self.header.text_body()
        rows = rows[sum(element.count for element in self.before) :]
        following = sum(element.count for element in self.after if element.names)
        if following and self.vertex.count <= len(rows) < self.vertex.count + following:
            raise ValueError(
                f"{self.header.path}, line {len(self.header.lines) + len(lines)}: truncated: "
                f"{self.vertex.count + following - len(rows):,} more rows were announced"
            )
        return self.records.table(lines, rows, more_follows=following > 0)

    def vertex_start(self) -> int:
        """In a binary file, the byte at which the vertices begin."""
        start = self.header.size
        for element in self.before:
            start = self._skip(element, start)
        return start

    def _skip(self, element: _Element, start: int) -> int:
        least = element.count * sum(types[0].itemsize for types in element.types)
        if start + least > self.header.file_size:
            raise ValueError(f"{self.header.path}: truncated within its {element.name} element")
        if all(len(types) == 1 for types in element.types):
            return start + least
        data = self.header.path.read_bytes()
        for _ in range(element.count):
            for first, *items in element.types:
                length = data[start : start + first.itemsize]
                start += first.itemsize
                if items:
                    big = self.order == ">"
                    start += int.from_bytes(length, "big" if big else "little") * items[0].itemsize
            if start > len(data):
                raise ValueError(f"{self.header.path}: truncated within its {element.name} element")
        return start


def read(path: Path) -> Columns:
    ply = _Ply(path)
    if ply.order == "=":
        return ply.records.parse(ply.table())
    return ply.records.unpack(ply.records.read_packed(ply.vertex_start()))


def write(path: Path, file: BinaryIO, field: str, values: np.ndarray) -> None:
    ply = _Ply(path)
    records, lines = ply.records, list(ply.header.lines)
    if field in records.names:
        dtype = records.types[records.position(field)]
    else:
        kind = "float" if values.dtype.kind == "f" else "int"
        dtype = np.dtype(ply.order + _TYPES[kind])
        last = lines[ply.vertex.end - 1]
        lines.insert(
            ply.vertex.end, encode(f"property {kind} {field}") + last[len(last.rstrip(b"\r\n")) :]
        )
    check_labels_fit(path, field, values, *whole_range(dtype))
    file.writelines(lines)
    if ply.order == "=":
        table = ply.table()
        table.put_column(records.position(field), values)
        file.writelines(map(encode, table.lines))
        return
    start = ply.vertex_start()
    packed = records.read_packed(start)
    with open(path, "rb") as source:
        source.seek(ply.header.size)
        file.write(source.read(start - ply.header.size))
        file.write(records.repack(packed, field, values.astype(dtype)).tobytes())
        source.seek(start + packed.size)
        shutil.copyfileobj(source, file)


def write_new(path: Path, columns: Columns) -> None:
    """Writes a binary file of vertices, whole or not at all."""
    kinds = {name: _kind_for(values) for name, values in columns.items()}
    layout = [(name, f"<{_TYPES[kind]}") for name, kind in kinds.items()]
    points = np.rec.fromarrays(list(columns.values()), layout)
    properties = "".join(f"property {kind} {name}\n" for name, kind in kinds.items())
    with atomic_write(path) as file:
        file.write(encode(f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n"))
        file.write(encode(f"{properties}end_header\n"))
        file.write(points.data)


def _kind_for(values: np.ndarray) -> str:
    """The first of PLY's types that holds the values."""
    if values.dtype.kind == "f":
        return "float" if values.itemsize <= 4 else "double"
    own = (kind for kind in ("uchar", "ushort") if values.dtype == _TYPES[kind])
    return next(own, "int" if (values == values.astype(np.int32)).all() else "double")


def _parse_header(header: Header) -> tuple[str, list[_Element]]:
    order, begun = None, False
    elements: list[_Element] = []
    for key, *words in header:
        if not begun:  # titles may stand above
            begun = key == "ply" and not words
        elif key == "format" and words and words[0] in _BYTE_ORDERS:
            order = _BYTE_ORDERS[words[0]]
        elif key == "element" and len(words) == 2:
            elements.append(_Element(words[0], header.count(words[1])))
        elif key == "property" and order and elements and len(words) >= 2:
            kinds, name = (words[1:3], words[3:]) if words[0] == "list" else (words[:1], words[1:])
            if not name or not all(kind in _TYPES for kind in kinds):
                raise header.error(f"{' '.join(words)[:60]!r} is not a type and a name")
            elements[-1].names.append("_".join(name))
            elements[-1].types.append([np.dtype(order + _TYPES[kind]) for kind in kinds])
            elements[-1].end = len(header.lines)
        elif key == "end_header" and order:
            return order, elements
        elif key not in ("comment", "obj_info") and not key.startswith("#"):
            raise header.error(f"unexpected in a PLY header: {' '.join([key, *words])[:60]!r}")
    problem = "truncated: its header has no end" if begun else "empty, or not a PLY file"
    raise ValueError(f"{header.path}: {problem}")
