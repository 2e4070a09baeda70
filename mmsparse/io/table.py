"""Rows of cells in text, whatever separates them: finding, parsing and changing them."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsparse.io.cloud import MAX_COLUMNS, check_claim, check_file

MAX_TEXT_CLOUD_BYTES = 2 << 30
SEPARATORS = (";", "|", "\t", ",", " ")  # " " is any run of white space

_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?((\d+([.,]\d+|\.)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)",
    re.IGNORECASE | re.ASCII,
)
_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
# Separators alone, or a comment. A spreadsheet's #N/A or #DIV/0! is not one.
_UNFILLED = re.compile(r'[\s,;|"\x1a\ufeff]*(\Z|//|#(?!N/A|[A-Z/0]+[!?]))')
_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')


def read_lines(path: Path, limit: int = MAX_TEXT_CLOUD_BYTES, start: int = 0) -> list[str]:
    """The lines from byte `start` on, with their ends. `encode` gives the same bytes back."""
    check_file(path, limit)
    with open(path, "rb") as raw, io.TextIOWrapper(raw, "utf-8", "surrogateescape", "") as file:
        raw.seek(start)
        lines = file.readlines()
    if any("\0" in line for line in lines[:4]):
        raise ValueError(f"{path}: not UTF-8 text; it is damaged, or was saved as UTF-16")
    return lines


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def filled_rows(lines: Sequence[str]) -> list[int]:
    """The indices of the lines that hold more than separators or a comment."""
    return [row for row, line in enumerate(lines) if not _UNFILLED.match(line)]


def line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def split(line: str, separator: str) -> list[str]:
    line = line.rstrip("\r\n").lstrip("\N{BYTE ORDER MARK}").partition(" # ")[0]
    if separator == " ":
        line = line.strip().rstrip(",;")
        if line[:1] == line[-1:] == '"' and line.count('"') == 2:  # one column of a spreadsheet
            line = line[1:-1]
        if '"' not in line:
            return line.split()
        return [word or quoted.replace('""', '"') for quoted, word in _WORD.findall(line)]
    cells = line.split(separator)
    if '"' in line and len(line) < csv.field_size_limit() and "\0" not in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def join(cells: Sequence[str], separator: str) -> str:
    def quoted(cell: str) -> str:
        plain = cell.split() == [cell] if separator == " " else separator not in cell
        return cell if plain and '"' not in cell else '"' + cell.replace('"', '""') + '"'

    return separator.join(map(quoted, cells))


def composed(name: str) -> str:
    """An accent may be saved with its letter or after it. Both spell one name."""
    return unicodedata.normalize("NFC", name)


def is_numeric(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def to_float(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def find_separator(line: str) -> str:
    """The separator that finds most numbers in a line."""
    present = [separator for separator in SEPARATORS if separator in line] or [" "]
    return max(present, key=lambda separator: sum(map(is_numeric, split(line, separator))))


def check_decimal_marks(path: Path, cells: Collection[tuple[int, str]]) -> None:
    """Beside 1.5, the comma of 1,234 may group thousands. `cells` are (line number, number)."""
    comma = next(((line, cell) for line, cell in cells if "," in cell), None)
    if comma and any("." in cell for _, cell in cells):
        raise ValueError(
            f"{path}, line {comma[0]}: {comma[1][:40]!r} has a comma, and other numbers have a "
            "decimal point; save the file without thousands separators"
        )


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
