"""The fields of KITTI's text files, in which one line may mix separators."""

import re
from collections.abc import Iterator, Sequence
from math import isfinite

from mmsparse.io.text import read_text
from mmsparse.utils.files import StrPath

_DECIMAL_COMMA = re.compile(r"[^,]*|[-+]?\d+,\d+([eE][-+]?\d+)?")
_COMMENT = re.compile(r"(^|[ \t])#.*", re.MULTILINE)
_EMPTY_CELL = re.compile(r"(?<=[^\s,;][,;]) *(?=[,;] *[^\s,;])")
_PLAIN = str.maketrans(";|\"'\N{MINUS SIGN}", "    -")


def read_rows(path: StrPath) -> Iterator[tuple[int, list[str]]]:
    """Yields (line number, fields) for each line that holds more than a `#` comment."""
    text = read_text(path)
    if "#" in text:
        text = _COMMENT.sub("", text)
    if "," in text or ";" in text:
        text = _EMPTY_CELL.sub("(empty)", text)  # or the columns after it would shift
    for number, line in enumerate(text.translate(_PLAIN).split("\n"), 1):
        if fields := _split(line):
            yield number, fields


def _split(line: str) -> list[str]:
    fields = line.split()
    if "," not in line:
        return fields
    if len(fields) > 2 and all(map(_DECIMAL_COMMA.fullmatch, fields)):
        return line.replace(",", ".").split()
    return line.replace(",", " ").split()


def is_number(field: str) -> bool:
    try:
        return isfinite(float(field))
    except ValueError:
        return False


def parse_numbers(fields: Sequence[str], path: StrPath, line: int) -> list[float]:
    try:
        numbers = list(map(float, fields))
        if all(map(isfinite, numbers)):
            return numbers
    except ValueError:
        pass
    culprit = next(field for field in fields if not is_number(field))
    raise ValueError(f"{path}, line {line}: {culprit[:40]!r} is not a finite number")
