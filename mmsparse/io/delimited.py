"""Clouds as delimited text: .txt, .csv, .tsv, .xyz, .asc and .pts."""

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mmsparse.io import text
from mmsparse.io.cloud import Columns
from mmsparse.io.fields import AXES, field_names, plain_name, unnamed_fields
from mmsparse.io.limits import MAX_COLUMNS
from mmsparse.io.table import Table
from mmsparse.io.whole_numbers import is_whole

MAX_TITLE_LINES = 200

_FRACTION = re.compile(r"[-+]?\d+([.,\s]\d{3})*[.,]\d+(?![\d.])")  # at the start of a cell


def read(path: Path) -> Columns:
    return _parse(path)[2]


def write(path: Path, file: BinaryIO, field: str, values: np.ndarray) -> None:
    table, header, columns = _parse(path)
    names = list(columns)
    position = names.index(field) if field in names else len(names)
    table.put_column(position, values)
    lines = table.lines
    if field not in names and header is not None:
        cells, separator = _header_cells(lines[header], table.separator)
        mark = lines[header][: len(lines[header]) - len(lines[header].lstrip("\ufeff# /%"))]
        cells = [cells[0].lstrip("# /%"), *cells[1:position], field]
        lines[header] = mark + text.join(cells, separator) + (text.line_end(lines[header]) or "\n")
    elif field not in names:  # without names, the new column would read back as something else
        lines[0] = lines[0].lstrip("\ufeff")
        first = table.rows[0]
        heading = "# " * (table.separator == " ") + text.join([*names, field], table.separator)
        lines.insert(first, heading + (text.line_end(lines[first]) or "\n"))
    file.writelines(map(text.encode, lines))


def _parse(path: Path) -> tuple[Table, int | None, Columns]:
    """The rows of points, the index of the line that names their columns, and the columns."""
    lines = text.read_lines(path)
    filled = text.filled_rows(lines)
    start = _first_point(lines, filled[:MAX_TITLE_LINES])
    rows = [] if start is None else filled[start:]
    is_pts = path.suffix.lower() == ".pts"
    if is_pts:
        rows = _without_counts(path, lines, filled, rows)
    table = Table(path, lines, rows)
    header, names = _find_header(table)
    if not rows and (header is None or (filled and filled[-1] > header)):
        where = f"{path}, line {filled[-1] + 1}" if filled else path
        raise ValueError(f"{where}: empty, or not a cloud: expected rows of x, y and z")

    width = len(names or text.trimmed(table.cells(rows[0])))
    columns = table.parse(width, words=True)
    if names:
        for name, values in zip(names, columns, strict=True):
            if name in AXES and values.dtype.kind == "U":
                bad = next(i for i, cell in enumerate(values) if not text.is_numeric(cell))
                raise ValueError(f"{table.where(bad)}: {str(values[bad])[:40]!r} is not a number")
    else:
        names = unnamed_fields(columns, intensity_first=is_pts)
        if "z" not in names:
            raise ValueError(f"{table.where(0)}: expected at least three numbers: x, y and z")
    return table, header, {n: _narrowed(n, v) for n, v in zip(names, columns, strict=True)}


def _narrowed(name: str, values: np.ndarray) -> np.ndarray:
    whole = name not in AXES and values.dtype.kind == "f" and is_whole(values).all()
    return values.astype(np.int64) if whole else values


def _first_point(lines: list[str], filled: list[int]) -> int | None:
    """Where in `filled` the titles end. A damaged first point is not taken for a title."""
    rows = [text.trimmed(text.split(lines[row], text.find_separator(lines[row]))) for row in filled]
    for index, cells in enumerate(rows):
        numbers = sum(map(text.is_numeric, cells))
        garbled = sum(bool(_FRACTION.match(cell)) for cell in cells[:3])
        if cells and _FRACTION.match(cells[0]) and (garbled > 1 or numbers == len(cells)):
            return index
        if numbers >= 3 or (numbers == 2 and len(cells) <= 3):
            following = rows[index + 1] if index + 1 < len(rows) else cells
            if text.is_numeric(cells[0]) or not cells[0] or _shape(cells) == _shape(following):
                return index
            if numbers == len(cells) - 1 and len(cells) == len(following):
                return index
    return None


def _shape(cells: list[str]) -> list[bool]:
    return [text.is_numeric(cell) for cell in cells[:3]]


def _without_counts(path: Path, lines: list[str], filled: list[int], rows: list[int]) -> list[int]:
    """A .pts file has a count ahead of each of its scans."""
    cells = ((row, lines[row].strip('\ufeff \t\r\n,;|"')) for row in filled)
    counts = {row: int(cell) for row, cell in cells if cell.isdecimal() and len(cell) < 20}
    rows = [row for row in rows if row not in counts]
    if counts and sum(counts.values()) != len(rows):
        raise ValueError(
            f"{path}, line {min(counts) + 1}: truncated or damaged: it announces "
            f"{sum(counts.values()):,} points, and has {len(rows):,}"
        )
    return rows


def _header_cells(line: str, separator: str) -> tuple[list[str], str]:
    """The column names in a line and what separates them, if x, y and z are among them."""
    for candidate in (separator, *text.SEPARATORS):
        cells = text.trimmed(text.split(line.lstrip("\ufeff# /%"), candidate))
        if candidate == " ":  # a unit belongs to the name before it
            cells = [cell for cell in cells if cell[:1] not in ("(", "[")]
        if set(AXES) <= set(field_names(cells[:MAX_COLUMNS])):
            return cells, candidate
    return [], separator


def _find_header(table: Table) -> tuple[int | None, list[str]]:
    end = table.rows[0] if table.rows else len(table.lines)
    first = table.cells(end) if table.rows else []
    above = [row for row in range(end) if table.lines[row].strip()][-MAX_TITLE_LINES:]
    for row in reversed(above):
        cells = _header_cells(table.lines[row], table.separator)[0]
        if cells and (not first or len(text.trimmed(first[:])) <= len(cells) <= len(first)):
            if any(list(map(plain_name, cells)).count(axis) > 1 for axis in AXES):
                raise ValueError(f"{table.path}, line {row + 1}: names a coordinate twice")
            return row, field_names(cells)
        if cells and field_names(cells)[0] in AXES:
            raise ValueError(
                f"{table.where(0)}: {len(first)} values, but line {row + 1} names {len(cells)}"
            )
    # Under other names, such as id, a, b, c, the coordinates need not come first.
    if above and first:
        cells = table.cells(above[-1])
        are_words = len(cells) == len(first) and all(c and not text.is_numeric(c) for c in cells)
        axes = len(set(field_names(cells[:MAX_COLUMNS])) & set(AXES))
        if are_words and (axes == 2 or (len(first) > 3 and table.separator != " ")):
            raise ValueError(
                f"{table.path}, line {above[-1] + 1}: name three of the columns x, y and z"
            )
    return None, []
