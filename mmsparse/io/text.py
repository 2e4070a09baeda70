"""Lines of text and their cells, whatever separates them."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from mmsparse.io.limits import check_file
from mmsparse.utils.files import StrPath

MAX_TEXT_BYTES = 16 << 20
MAX_TEXT_CLOUD_BYTES = 2 << 30
SEPARATORS = (";", "|", "\t", ",", " ")  # " " is any run of white space
NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?((\d+([.,]\d+|\.)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)",
    re.IGNORECASE | re.ASCII,
)
# Separators alone, or a comment. #N/A and #DIV/0! are none, nor is "#4" ahead of a number.
_UNFILLED = re.compile(r'[\s,;|"\x1a]*\Z|[\s,;|]*("(?![^"]*"\W+\d))?(//|#(?!N/A|[A-Z/0]+[!?]))')


def decoded(file: BinaryIO, exact: bool = False) -> TextIO:
    """A file as UTF-8 text. With `exact`, `encode` gives its line ends and other bytes back."""
    errors, newline = ("surrogateescape", "") if exact else ("replace", None)
    return io.TextIOWrapper(file, "utf-8-sig", errors, newline)


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def read_text(path: StrPath) -> str:
    """A small file as one string, in which a byte that is not UTF-8 is replaced."""
    return "".join(read_lines(Path(path), MAX_TEXT_BYTES, exact=False))


def first_lines(path: StrPath, size: int = 4096) -> list[str]:
    """The lines in the first `size` characters of a file. The last may be cut short."""
    check_file(Path(path))  # opening a pipe would wait for ever
    with decoded(open(path, "rb")) as file:
        return file.read(size).splitlines()


def read_lines(
    path: Path, limit: int = MAX_TEXT_CLOUD_BYTES, start: int = 0, exact: bool = True
) -> list[str]:
    """The lines from byte `start` on, with their ends."""
    check_file(path, limit)
    with open(path, "rb") as raw, decoded(raw, exact) as file:
        raw.seek(start)
        lines = file.readlines()
    if any("\0" in line for line in (lines[:4] if exact else lines)):
        raise ValueError(f"{path}: not UTF-8 text; it is damaged, or was saved as UTF-16")
    return lines


def filled_rows(lines: Sequence[str]) -> list[int]:
    """The indices of the lines that hold more than separators or a comment."""
    return [
        row for row, line in enumerate(lines) if line[:1].isdigit() or not _UNFILLED.match(line)
    ]


def without_comment(line: str) -> str:
    """Up to its end, or to a ` # ` that is not in quotes."""
    values = line.partition(" # ")[0]
    return (line if values.count('"') % 2 else values).rstrip("\r\n")


def bare(line: str) -> str:
    """A line as one cell, without what a spreadsheet puts around that."""
    line = line.strip().strip(",;| \t")
    return line[1:-1] if line[:1] == line[-1:] == '"' and line.count('"') == 2 else line


def split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = bare(line).replace("\t", " ").strip()
    if '"' not in line or len(line) >= csv.field_size_limit() or "\0" in line:
        cells = line.split(separator.strip(" ") or None)
    else:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def with_cell(line: str, separator: str, position: int, cell: str) -> str:
    """A line with one cell replaced, or added at its end."""
    cells = split(line, separator)
    if position >= len(cells):
        return (bare(line) if separator == " " else line) + separator + _quoted(cell, separator)
    cells[position] = cell
    return separator.join(_quoted(cell, separator) for cell in cells)


def _quoted(cell: str, separator: str) -> str:
    plain = cell.split() == [cell] if separator == " " else separator not in cell
    return cell if plain and not {*cell} & {'"', "#"} else '"' + cell.replace('"', '""') + '"'


def composed(name: str) -> str:
    """An accent may be saved with its letter or after it. Both spell one name."""
    return unicodedata.normalize("NFC", name).lstrip("\N{BYTE ORDER MARK}")  # of joined files


def is_numeric(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def plain_digits(numbers: str) -> str:
    return numbers.replace(",", ".").replace("\N{MINUS SIGN}", "-")


def to_float(cell: str) -> float:
    return float(plain_digits(cell))


def count_numbers(cells: list[str]) -> int:
    return sum(map(is_numeric, cells))


def best_split(
    line: str, score: Callable[[list[str]], int] = count_numbers
) -> tuple[list[str], str]:
    """The cells up to the last filled one, by the separator that scores best, and that one."""
    separators = [separator for separator in SEPARATORS if separator in line] or [" "]
    ways = [(split(without_comment(line), separator), separator) for separator in separators]
    if " # " in line:  # it may be part of a cell, where cells can hold spaces
        ways += [(split(line, separator), separator) for separator in separators[:-1]]
    cells, separator = max(ways, key=lambda way: score(way[0])) if ways[1:] else ways[0]
    return trimmed(cells), separator


def cells_of(line: str) -> list[str]:
    return best_split(line)[0]


def trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells
