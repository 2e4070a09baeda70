"""Files with a label for each point of a cloud."""

import re
from pathlib import Path

import numpy as np

from mmsparse.io import text
from mmsparse.io.arrays import read_array
from mmsparse.io.cloud import PointCloud
from mmsparse.io.fields import AXES, LABEL_FIELDS, plain_name
from mmsparse.io.limits import check_claim, check_file
from mmsparse.io.table import Table
from mmsparse.io.text_tables import read_table
from mmsparse.io.whole_numbers import is_whole
from mmsparse.utils.files import StrPath

POINT_LABEL_SUFFIXES = (".label", ".bin", ".npy", ".labels", ".seg", ".txt", ".csv", ".tsv")
"""The suffixes that `read_point_labels` reads."""
MAX_NAME_LENGTH = 256


def read_point_labels(path: StrPath, cloud: PointCloud | None = None) -> np.ndarray:
    """Reads a file that has a label for each point of a cloud.

    Args:
        path: The file, with one of `POINT_LABEL_SUFFIXES`.
        cloud: The cloud that it labels. If given, the number of labels is checked, and those of its
            non-finite points are left out.

    Returns:
        (N,) labels: int64, or str where the file has names.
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
    known = {*LABEL_FIELDS, *AXES, "id"}
    table = read_table(path, known, _start_with_numbers, text.MAX_TEXT_CLOUD_BYTES)
    names = list(map(plain_name, table.heading))
    is_wide = bool(names[1:] and table.rows and table.cells(table.rows[0])[1:])
    headed = is_wide or not set(LABEL_FIELDS).isdisjoint(names)
    rows = table.rows if headed else text.filled_rows(table.lines)
    cells = (
        _column(table, names) if headed and names[1:] else [text.bare(table.lines[r]) for r in rows]
    )
    if len(cells) == 1 and all(map(text.is_numeric, parts := re.split(r"[\s,;]+", cells[0]))):
        cells, rows = parts, rows * len(parts)
    # `1,0` may be two columns.
    numbers = {c: text.to_float(c) for c in set(cells) if text.is_numeric(c) and "," not in c}
    if 2 * sum(cell in numbers for cell in cells) < len(cells):
        # Among names, a title shows only by the count.
        titled = cloud is not None and len(cells) == len(cloud.kept) + 1
        titles = int(titled and not headed and cells.count(cells[0]) == 1)
        return _names(table, cells[titles:], rows[titles:])
    titles = 0 if headed else next((i for i, c in enumerate(cells) if c in numbers), 0)
    values = np.array([numbers.get(cell, np.nan) for cell in cells[titles:]])
    if (bad := np.flatnonzero(~is_whole(values)) + titles).size:
        cell = cells[bad[0]][:40]
        raise ValueError(f"{table.where(rows[bad[0]])}: {cell!r} is not a whole number")
    return values.astype(np.int64)


def _start_with_numbers(line: str, following: str) -> bool:
    return all(text.count_numbers(text.cells_of(row)[:1]) for row in (line, following or line))


def _column(table: Table, names: list[str]) -> list[str]:
    if len(found := [name for name in names if name in LABEL_FIELDS]) != 1:
        others = f", and no other like it: it has {' and '.join(found)}" if found else ""
        where = table.where(table.heading_row)
        raise ValueError(f"{where}: name the column of labels `label`{others}")
    return table.columns(len(names))[names.index(found[0])]


def _names(table: Table, cells: list[str], rows: list[int]) -> np.ndarray:
    names = {cell: text.composed(cell) for cell in dict.fromkeys(cells)}
    for cell in names:
        parts, separator = text.best_split(cell)
        # "zone 2" is a name.
        if text.count_numbers(parts) > (separator == " ") or not 0 < len(cell) <= MAX_NAME_LENGTH:
            where = table.where(rows[cells.index(cell)])
            raise ValueError(f"{where}: expected one label, not {cell[:40]!r}")
    return np.array([names[cell] for cell in cells], str)
