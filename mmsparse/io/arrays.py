"""Clouds in NumPy's .npy and .npz files. Pickled objects are refused."""

import io
import math
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from mmsparse.io.cloud import Columns
from mmsparse.io.fields import AXES, COLOURS, LABEL_FIELDS, field_names, plain_name, unnamed_fields
from mmsparse.io.limits import MAX_COLUMNS, MAX_FILE_BYTES, blaming, check_claim, check_file
from mmsparse.io.whole_numbers import check_labels_fit, whole_range

POINT_KEYS = ("xyz", "points", "coords", "coord", "positions", "pos", "vertices")
COLOUR_KEYS = ("rgb", "color", "colors", "colour", "colours")
# NumPy parses a header with `ast`, which in Python 3.11 can fail if two threads use it at once.
_PARSING = threading.Lock()


def read_array(path: Path) -> np.ndarray:
    size = check_file(path)
    with open(path, "rb") as file, blaming(path, "a .npy file"), _PARSING:
        return _read_member(path, file, size)


def _read_member(path: Path, file: IO[bytes], size: int) -> np.ndarray:
    start = io.BytesIO(file.read(1 << 16))  # the header's own length may be damaged
    old = npy.read_magic(start) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(start)
    if dtype.hasobject:
        raise ValueError(f"{path}: holds pickled objects, which could run code; save plain arrays")
    rows = max(shape, default=1)
    check_claim(path, rows, math.prod(shape) // max(rows, 1) * dtype.itemsize, size - start.tell())
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    check_file(path)
    arrays = {}
    with blaming(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise ValueError(
                f"{path}: unpacks to more than the limit of {MAX_FILE_BYTES >> 30} GiB"
            )
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file, _PARSING:
                    arrays[member.filename[:-4]] = _read_member(path, file, member.file_size)
    return arrays


def has_names(path: Path) -> bool:
    """Whether a .npy file holds records."""
    with blaming(path, "a .npy file"), _PARSING:
        return bool(np.load(path, mmap_mode="r").dtype.names)


def read_npy(path: Path) -> Columns:
    return _columns(path, read_array(path))


def read_npz(path: Path) -> Columns:
    return _archive_columns(path, _read_archive(path))


def write_npy(path: Path, file: BinaryIO, field: str, values: np.ndarray) -> None:
    array = read_array(path)
    if field not in _columns(path, array):
        array = _widened(array, field, _new_type(values))
        last = array[field] if array.dtype.names else array[..., -1]
    else:
        last = _columns(path, array)[field]
    _assign(path, field, last, values)
    # Given a real file, numpy writes past Python and misses a disk that fills in the last block.
    npy.write_array(SimpleNamespace(write=file.write), array, allow_pickle=False)


def write_npz(path: Path, file: BinaryIO, field: str, values: np.ndarray) -> None:
    arrays = _read_archive(path)
    if (column := _archive_columns(path, arrays).get(field)) is None:
        if field in arrays:
            raise ValueError(f"{path}: its array {field} is not one value a point")
        column = arrays[field] = np.zeros(len(values), _new_type(values))
    _assign(path, field, column, values)
    with zipfile.ZipFile(path) as source:
        deflated = any(member.compress_type for member in source.infolist())
    # Not np.savez, which would take an array named "file" for its own argument.
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED if deflated else 0) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def _assign(path: Path, field: str, column: np.ndarray, values: np.ndarray) -> None:
    if column.dtype.kind not in "biuf":
        raise ValueError(f"{path}: {field} holds text, so it cannot take numbers")
    check_labels_fit(path, f"{field} ({column.dtype.name})", values, *whole_range(column.dtype))
    column[...] = values


def _new_type(values: np.ndarray) -> str:
    return "<f4" if values.dtype.kind == "f" else "<i4"


def _widened(array: np.ndarray, field: str, dtype: str) -> np.ndarray:
    if not array.dtype.names:
        return np.column_stack([array, np.zeros(len(array), array.dtype)])
    names = list(array.dtype.names)
    wider = np.zeros(len(array), [*((name, array.dtype[name]) for name in names), (field, dtype)])
    wider[names] = array
    return wider


def _columns(path: Path, array: np.ndarray) -> Columns:
    """Views of an array's columns."""
    if array.dtype.names and array.ndim == 1:
        return _named_columns(path, {name: array[name] for name in array.dtype.names})
    if not (_is_matrix(array) and array.shape[1] <= MAX_COLUMNS):
        raise ValueError(
            f"{path}: points must be (N, 3) numbers or wider, up to {MAX_COLUMNS:,} columns, or "
            f"records with x, y and z; this is {array.shape} {array.dtype}"
        )
    if len(array) in (3, 4) and array.shape[1] > 64:
        raise ValueError(f"{path}: {array.shape} has a point a column; save its transpose")
    return dict(zip(unnamed_fields(str(path), list(array.T)), array.T, strict=True))


def _is_matrix(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.shape[1] >= 3 and array.dtype.kind in "iuf"


def _archive_columns(path: Path, arrays: dict[str, np.ndarray]) -> Columns:
    if len(arrays) == 1:
        return _columns(path, *arrays.values())
    return _named_columns(path, arrays)


def _named_columns(path: Path, arrays: dict[str, np.ndarray]) -> Columns:
    """From arrays with a row a point. Those of other lengths, such as a pose, are left out."""
    named = dict(zip(field_names(list(arrays)), arrays.values(), strict=True))
    columns: Columns = {}
    if not all(axis in named and named[axis].ndim == 1 for axis in AXES):
        keys = [key for key in POINT_KEYS if key in named][:1]
        keys = keys or [key for key in named if _is_matrix(named[key]) and key not in COLOUR_KEYS]
        if len(keys) != 1:
            raise ValueError(
                f"{path}: name the coordinates xyz, points, or x, y and z; it has "
                f"{', '.join(map(plain_name, list(arrays)[:20])) or 'no arrays'}"
            )
        columns = _columns(path, named.pop(keys[0]))
    if "x" not in columns and "x" not in named:
        return columns
    rows = len(columns["x"] if "x" in columns else named["x"])
    for name, array in named.items():
        if array.shape[:1] != (rows,) or array.ndim > 2 or array.dtype.kind not in "biufUS":
            if name in (*AXES, *COLOURS, "intensity", *LABEL_FIELDS):
                raise ValueError(
                    f"{path}: {name} is {array.shape} {array.dtype} for {rows:,} points"
                )
        elif array.ndim == 1 or array.shape[1] == 1:
            columns[name] = array if array.ndim == 1 else array[:, 0]
        elif name in COLOUR_KEYS and array.shape[1] in (3, 4):
            columns |= zip(COLOURS, array.T, strict=False)
        else:
            columns |= {f"{name}_{i}": part for i, part in enumerate(array.T[:MAX_COLUMNS])}
    return columns
