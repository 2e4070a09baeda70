"""Rows of cells in text: parsing them as columns, and changing one."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

import numpy as np

from mmsparse.io import text
from mmsparse.io.limits import MAX_COLUMNS, check_claim

_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
_OPEN_QUOTE = re.compile(r'(^|[\s,;|])"([^"]|"")*$')
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass
class Table:
    """The lines of a file that hold values, and what stands above them."""

    path: Path
    lines: list[str]
    rows: list[int]  # indices into `lines`, as are `titles` and `heading_row`
    titles: list[int] = field(default_factory=list)
    heading: list[str] = field(default_factory=list)  # its cells, if there is one
    heading_row: int = 0
    heading_separator: str = " "
    lines_above: int = 0  # in the file, ahead of `lines`

    def __post_init__(self) -> None:
        check_claim(self.path, len(self.rows), 0)
        first = self.lines[self.rows[0]] if self.rows else ""
        # A heading shows that the space in `1,zone 2` separates nothing.
        stated = self.heading_separator
        fits = stated != " " and len(text.split(first, stated)) >= len(self.heading) > 1
        self.separator = stated if fits else text.best_split(first)[1]

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines_above + row + 1}"

    def check_quotes(self, row: int) -> None:
        if self.lines[row].count('"') % 2 and _OPEN_QUOTE.search(self._values(row)):
            raise ValueError(f"{self.where(row)}: a quote is not closed; keep a cell on one line")

    def cells(self, row: int) -> list[str]:
        self.check_quotes(row)
        return text.split(self._values(row), self.separator)

    def _values(self, row: int) -> str:
        line = self.lines[row].rstrip("\r\n")
        has_comment = " # " in line and (self.separator == " " or self._ends_in_numbers)
        return text.without_comment(line) if has_comment else line

    @cached_property
    def _ends_in_numbers(self) -> bool:
        """If not, `12 # 4` is a cell like `pole # 4`."""
        rows = (text.split(text.without_comment(self.lines[r]), self.separator) for r in self.rows)
        ends = {(len(cells), text.is_numeric(cells[-1] or "0")) for cells in rows}
        return len(ends) == 1 and ends.pop()[1]

    def columns(self, width: int, rows: Sequence[list[str]] = ()) -> list[list[str]]:
        """The cells as `width` columns. `rows` stand in for the file's own."""
        flat: list[str] = []
        for row, cells in zip(self.rows, rows or map(self.cells, self.rows), strict=True):
            if len(cells) < width or any(cells[width:]):
                raise ValueError(f"{self.where(row)}: {len(cells)} values, expected {width}")
            flat += cells[:width]
        return [flat[position::width] for position in range(width)]

    def numbers(self, columns: Sequence[list[str]]) -> list[np.ndarray]:
        """Columns of cells as float64, with NaN for a missing value."""
        cells = [cell for column in columns for cell in column]
        joined = " ".join(cells)
        gaps = dict.fromkeys(filterfalse(text.NUMBER.fullmatch, cells))
        odd = [cell for cell in gaps if cell.lower() not in _MISSING]
        problem = "is not a number"
        commas = [cell for cell in cells if "," in cell]
        # Semicolons are what programs separate by where the comma is decimal.
        may_group = self.separator != ";" and all(map(_THOUSANDS.fullmatch, commas))
        if commas and not odd and (may_group or "." in joined):
            odd = commas
            problem = "has a comma that may group thousands; use decimal points and no grouping"
        if odd:
            row = self.rows[cells.index(odd[0]) % len(self.rows)]
            raise ValueError(f"{self.where(row)}: {odd[0][:40]!r} {problem}")
        if gaps:
            joined = " ".join(["nan" if cell in gaps else cell for cell in cells])
        values = np.fromstring(text.plain_digits(joined), sep=" ")
        return list(values.reshape(len(columns), len(self.rows)))

    def parse(self, width: int, may_be_words: Sequence[int] = ()) -> list[np.ndarray]:
        """`width` float64 columns. One at a place in `may_be_words` is str if it is mostly so."""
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
            pass  # it has quotes, words, gaps or decimal commas, or a line that is wrong
        columns = self.columns(width)
        words = {at: columns[at] for at in may_be_words if _are_words(columns[at])}
        numbers = iter(self.numbers([c for at, c in enumerate(columns) if at not in words]))
        return [
            np.array(list(map(text.composed, words[at]))) if at in words else next(numbers)
            for at in range(width)
        ]

    def put_column(self, position: int, values: np.ndarray) -> None:
        """Replaces a column, or adds one after the last."""
        olds = list(map(self._values, self.rows))  # comments are found before any line changes
        cells = [cell.removesuffix(".0") for cell in values.astype(str).tolist()]
        if any("." in cell for cell in cells) and self._has_decimal_commas():
            cells = [cell.replace(".", ",") for cell in cells]
        for row, old, cell in zip(self.rows, olds, cells, strict=True):
            new = text.with_cell(old, self.separator, position, cell)
            self.lines[row] = new + self.lines[row][len(old) :]

    def _has_decimal_commas(self) -> bool:
        cells = (cell for row in self.rows for cell in self.cells(row))
        return any("," in cell and text.is_numeric(cell) for cell in cells)


def _are_words(cells: list[str]) -> bool:
    given = {cell: n for cell, n in Counter(cells).items() if cell.lower() not in _MISSING}
    numbers = sum(n for cell, n in given.items() if text.is_numeric(cell))
    return 2 * numbers < sum(given.values()) and max(map(len, given)) <= 256
