"""Rows of cells in text: parsing them as columns, and changing one."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsparse.io.limits import MAX_COLUMNS, check_claim
from mmsparse.io.text import (
    check_decimal_marks,
    composed,
    find_separator,
    is_numeric,
    join,
    line_end,
    split,
    to_float,
)

_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}


@dataclass
class Table:
    """Some lines of a file, each with the same number of cells."""

    path: Path
    lines: list[str]
    rows: list[int]  # indices into `lines`
    lines_above: int = 0  # in the file, ahead of `lines`

    def __post_init__(self) -> None:
        check_claim(self.path, len(self.rows), 0)
        self.separator = find_separator(self.lines[self.rows[0]]) if self.rows else " "

    def cells(self, row: int) -> list[str]:
        return split(self.lines[row], self.separator)

    def where(self, index: int) -> str:
        return f"{self.path}, line {self._line(index)}"

    def _line(self, index: int) -> int:
        return self.lines_above + self.rows[index] + 1

    def parse(self, width: int, words: bool = False) -> list[np.ndarray]:
        """`width` float64 columns. With `words`, a column that is mostly words is str."""
        if width > MAX_COLUMNS:
            raise ValueError(f"{self.path}: {width:,} columns; the limit is {MAX_COLUMNS:,}")
        if not self.rows:
            return [np.zeros(0) for _ in range(width)]
        try:
            delimiter = None if self.separator == " " else self.separator
            chosen = (self.lines[row] for row in self.rows)
            values = np.loadtxt(chosen, delimiter=delimiter, comments=None, ndmin=2)
            if values.shape == (len(self.rows), width):
                return list(values.T)
        except ValueError:
            pass
        return self._parse_by_cell(width, words)

    def _parse_by_cell(self, width: int, words: bool) -> list[np.ndarray]:
        """For quotes, words, gaps and decimal commas, and to find the line that is wrong."""
        flat: list[str] = []
        for index, row in enumerate(self.rows):
            cells = self.cells(row)
            if len(cells) < width or any(cells[width:]):
                raise ValueError(f"{self.where(index)}: {len(cells)} values, expected {width}")
            flat += cells[:width]
        columns = []
        marked: dict[str, tuple[int, str]] = {}
        for position in range(width):
            cells = flat[position::width]
            numeric = list(map(is_numeric, cells))
            odd = [i for i, c in enumerate(cells) if not numeric[i] and c.lower() not in _MISSING]
            if words and len(odd) > sum(numeric) and max(map(len, cells)) <= 256:
                columns.append(np.array(list(map(composed, cells))))
                continue
            if odd:
                raise ValueError(f"{self.where(odd[0])}: {cells[odd[0]][:40]!r} is not a number")
            for mark in ",.":
                if (at := next((i for i, c in enumerate(cells) if mark in c), None)) is not None:
                    marked.setdefault(mark, (self._line(at), cells[at]))
            pairs = zip(cells, numeric, strict=True)
            columns.append(np.array([to_float(cell) if ok else np.nan for cell, ok in pairs]))
        check_decimal_marks(self.path, marked.values())
        return columns

    def put(self, row: int, position: int, cell: str) -> None:
        """Replaces a cell of a line, or adds one at its end."""
        cells = self.cells(row)
        cells[position : position + 1] = [cell]
        line = self.lines[row]
        mark = "\N{BYTE ORDER MARK}" * line.startswith("\N{BYTE ORDER MARK}")
        comment = "".join(line.rstrip("\r\n").partition(" # ")[1:])
        self.lines[row] = mark + join(cells, self.separator) + comment + line_end(line)

    def put_column(self, position: int, values: np.ndarray) -> None:
        for row, value in zip(self.rows, values.tolist(), strict=True):
            self.put(row, position, str(value).removesuffix(".0"))
