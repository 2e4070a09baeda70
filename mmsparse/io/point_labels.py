"""Files with a label for each point of a cloud."""

import re
from pathlib import Path

import numpy as np

from mmsparse.io import text
from mmsparse.io.arrays import read_array
from mmsparse.io.cloud import PointCloud
from mmsparse.io.fields import LABEL_FIELDS, plain_name
from mmsparse.io.limits import check_claim, check_file
from mmsparse.io.whole_numbers import is_whole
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
    if headed := _headed_column(path, lines, rows):
        cells, rows = headed
    else:
        cells = [lines[row].strip('\ufeff \t\r\n,;|"') for row in rows]
        if len(cells) == 1 and all(map(text.is_numeric, parts := re.split(r"[\s,;]+", cells[0]))):
            cells, rows = parts, rows * len(parts)
    numbers = {cell: text.to_float(cell) for cell in set(cells) if text.is_numeric(cell)}
    if 2 * sum(cell in numbers for cell in cells) < len(cells):
        # Among names, a title shows only by the count.
        titled = cloud is not None and len(cells) == len(cloud.kept) + 1
        titles = int(titled and not headed and cells.count(cells[0]) == 1)
        return _names(path, cells[titles:], rows[titles:])
    titles = 0 if headed else next((i for i, cell in enumerate(cells) if cell in numbers), 0)
    values = np.array([numbers.get(cell, np.nan) for cell in cells[titles:]])
    if (bad := np.flatnonzero(~is_whole(values)) + titles).size:
        cell = cells[bad[0]][:40]
        raise ValueError(f"{path}, line {rows[bad[0]] + 1}: {cell!r} is not a whole number")
    return values.astype(np.int64)


def _headed_column(
    path: Path, lines: list[str], rows: list[int]
) -> tuple[list[str], list[int]] | None:
    """The cells under a heading such as `label`, and their rows."""
    for index, row in enumerate(rows[:10]):
        separator = next((mark for mark in text.SEPARATORS[:-1] if mark in lines[row]), ",")
        names = [plain_name(cell) for cell in text.split(lines[row], separator)]
        if heading := next((name for name in LABEL_FIELDS if name in names), None):
            below, column, cells = rows[index + 1 :], names.index(heading), []
            for row in below:
                found = text.split(lines[row], separator)
                if len(found) <= column or any(found[len(names) :]):
                    raise ValueError(
                        f"{path}, line {row + 1}: {len(found)} values, expected {len(names)}"
                    )
                cells.append(found[column])
            return cells, below
    return None


def _names(path: Path, cells: list[str], rows: list[int]) -> np.ndarray:
    names = {}
    for cell in dict.fromkeys(cells):
        separator = text.find_separator(cell)
        numbers = sum(map(text.is_numeric, text.split(cell, separator)))
        if numbers > (separator == " ") or len(cell) > MAX_NAME_LENGTH:  # "zone 2" is a name
            line = rows[cells.index(cell)] + 1
            raise ValueError(f"{path}, line {line}: expected one label, not {cell[:40]!r}")
        names[cell] = text.composed(cell)
    return np.array([names[cell] for cell in cells], str)
