"""The names of the numbers that label points, from a file or by the LAS standard."""

import re
from pathlib import Path

from mmsparse.io.box_json import read_class_names
from mmsparse.io.text import read_text

# The standard classes of LAS 1.4.
ASPRS = {
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road surface",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
}
_VALUE, _NAME = r'"?(?P<value>-?\d+)(\.0+)?"?', r"""(?P<name>"[^"]+"|[^\t,;|"]+?)"""
_MORE = r"\s*([\t,;|].*)?"  # columns such as a colour
_NUMBER_FIRST = re.compile(rf"{_VALUE}[\s,;:=|]+{_NAME}{_MORE}")
_NUMBER_LAST = re.compile(rf"{_NAME}\s*[\t,;:=|]\s*{_VALUE}{_MORE}")


def read_class_list(path: Path) -> dict[int, str]:
    """labelCloud's _classes.json, or lines of a number and a name, or of names counted from 0."""
    if path.suffix.lower() == ".json":
        return read_class_names(path)
    text = read_text(path)
    lines = [line.strip(" \t,;") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [pattern.fullmatch(line[:300]) for line in lines]
        numbered = [match for match in matches if match]
        if numbered and 2 * len(numbered) >= len(lines):
            first = matches.index(numbered[0])  # below any title
            if None in matches[first:]:
                line = lines[matches.index(None, first)]
                raise ValueError(f"{path}: {line[:40]!r} is not a number and a name, as others are")
            return {int(match["value"]): match["name"].strip('"') for match in numbered}
    return {value: line.strip('"') for value, line in enumerate(lines)}
