"""Files with a label for each point of a cloud."""

from pathlib import Path

import numpy as np

from mmsparse.io import table as text
from mmsparse.io.arrays import read_array
from mmsparse.io.cloud import LABEL_FIELDS, PointCloud, check_claim, check_file, is_whole
from mmsparse.utils.files import StrPath

POINT_LABEL_SUFFIXES = (".label", ".bin", ".npy", ".labels", ".seg", ".txt", ".csv")
MAX_NAME_LENGTH = 256


def read_point_labels(path: StrPath, cloud: PointCloud | None = None) -> np.ndarray:
    """Reads a label for each row of a cloud's file: int64, or str where the file has names.

    Given the `cloud`, it checks their number and returns those of its finite points.
    """
    path = Path(path)
    kind = path.suffix.lower()
    if kind not in POINT_LABEL_SUFFIXES:
        raise ValueError(f"{path}: point labels are read from {' '.join(POINT_LABEL_SUFFIXES)}")
    if kind == ".label":
        labels = _read_packed(path, np.dtype("<u4")) & 0xFFFF  # the high half is the instance
    elif kind == ".bin":
        labels = _read_packed(path, np.dtype("u1"))
    else:
        labels = _read_npy(path) if kind == ".npy" else _read_text(path, cloud)
    if cloud is None or len(labels) == len(cloud):
        return labels
    if len(labels) != len(cloud.kept):
        raise ValueError(
            f"{path}: {len(labels):,} labels for {len(cloud.kept):,} points; it is truncated, or "
            "belongs to another cloud"
        )
    return labels[cloud.kept]


def _read_packed(path: Path, dtype: np.dtype) -> np.ndarray:
    size = check_file(path)
    if size % dtype.itemsize:
        raise ValueError(f"{path}: truncated: {size:,} bytes are not labels of {dtype.itemsize}")
    check_claim(path, size // dtype.itemsize, dtype.itemsize)
    return np.fromfile(path, dtype).astype(np.int64)


def _read_npy(path: Path) -> np.ndarray:
    array = read_array(path)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 1 and array.dtype.kind == "U":
        return array
    if array.ndim != 1 or array.dtype.kind not in "biuf" or not is_whole(array).all():
        raise ValueError(
            f"{path}: must be (N,) whole numbers or names, not {array.shape} {array.dtype}"
        )
    return array.astype(np.int64)


def _read_text(path: Path, cloud: PointCloud | None) -> np.ndarray:
    lines = text.read_lines(path)
    rows = text.filled_rows(lines)
    check_claim(path, len(rows), 0)
    cells = [lines[row].strip('\ufeff \t\r\n,;|"') for row in rows]
    if len(cells) == 1 and all(
        map(text.is_numeric, parts := cells[0].replace(",", " ").replace(";", " ").split())
    ):
        cells, rows = parts, rows * len(parts)
    distinct = set(cells)
    numbers = {cell: text.to_float(cell) for cell in distinct if text.is_numeric(cell)}
    if 2 * sum(cell in numbers for cell in cells) < len(cells):
        return _names(path, cells, rows, cloud)
    titles = next((i for i, cell in enumerate(cells) if cell in numbers), 0)
    values = np.array([numbers.get(cell, np.nan) for cell in cells[titles:]])
    if (bad := np.flatnonzero(~is_whole(values)) + titles).size:
        cell = cells[bad[0]][:40]
        raise ValueError(f"{path}, line {rows[bad[0]] + 1}: {cell!r} is not a whole number")
    return values.astype(np.int64)


def _names(path: Path, cells: list[str], rows: list[int], cloud: PointCloud | None) -> np.ndarray:
    titles = next((i + 1 for i, cell in enumerate(cells[:9]) if cell.lower() in LABEL_FIELDS), 0)
    if cloud is not None and len(cells) == len(cloud.kept) + 1 and cells.count(cells[0]) == 1:
        titles = 1
    for cell in dict.fromkeys(cells[titles:]):
        numbers = sum(map(text.is_numeric, text.split(cell, text.find_separator(cell))))
        if numbers > 1 or len(cell) > MAX_NAME_LENGTH:
            line = rows[cells.index(cell)] + 1
            raise ValueError(f"{path}, line {line}: expected one label, not {cell[:40]!r}")
    return np.array(cells[titles:], str)
