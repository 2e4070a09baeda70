"""Our names for the columns of a file."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from mmsparse.io.whole_numbers import is_whole

AXES = ("x", "y", "z")
COLOURS = ("red", "green", "blue")
NORMAL = ("normal_x", "normal_y", "normal_z")
LABEL_FIELDS = ("label", "labels", "classification", "class", "semantic", "segment", "category")
"""The names of a cloud's fields that hold labels, in order of preference."""
_ALIASES = {
    "x": ("easting", "east", "lon", "longitude"),
    "y": ("northing", "north", "lat", "latitude"),
    "z": ("elevation", "altitude", "alt", "height"),
    "intensity": ("reflectance", "reflectivity", "remission", "i"),
    **{colour: (f"diffuse_{colour}",) for colour in COLOURS},
}
AXIS_NAMES = frozenset(name for axis in AXES for name in (axis, *_ALIASES[axis]))
_MOST_LABELS = 32  # a column with more values than this can be a colour
_DECORATION = re.compile(r"^[\s#/%]*(scalar_)?|[(\[][^()\[\]]*[)\]]$")
_METRES = re.compile(r"|(m|masl|met(re|er)s?)( .*)?")  # as in `m above sea level`


def plain_name(name: str) -> str:
    """In lower case, without a unit in brackets or CloudCompare's `//` and `scalar_`."""
    return "_".join(_DECORATION.sub("", name.strip().lower()).split())


def unit(name: str) -> str:
    """What a name has in brackets, in lower case."""
    return "".join(re.findall(r"[(\[]([^()\[\]]*)[)\]]", name)).strip().lower()


def one_unit(where: str, units: Iterable[str]) -> str:
    """The unit that lengths share, from what each has in brackets."""
    first, *others = sorted({"m" if _METRES.fullmatch(own) else own for own in units})
    if others:
        raise ValueError(
            f"{where}: mixes {first[:20]} and {others[0][:20]}; convert the lengths to one unit, "
            "and state it in brackets for each (none means m)"
        )
    return first


def field_names(names: Sequence[str]) -> list[str]:
    """Our names for a file's columns, all different."""
    result = [plain_name(name) or f"column_{index}" for index, name in enumerate(names, 1)]
    if {"r", "g", "b"} <= set(result) and not set(COLOURS) & set(result):
        result = [dict(zip("rgb", COLOURS, strict=True)).get(name, name) for name in result]
    for usual, others in _ALIASES.items():
        other = next((other for other in others if other in result), None)
        if other and usual not in result:
            result[result.index(other)] = usual
    seen = set()
    for index, name in enumerate(result):
        while name in seen:
            name = result[index] = f"{name}_{index + 1}"
        seen.add(name)
    return result


def unnamed_fields(
    where: str, columns: Sequence[np.ndarray], intensity_first: bool = False
) -> list[str]:
    """Names for columns that have none. The first three that hold numbers are x, y and z."""
    numeric = [index for index, values in enumerate(columns) if values.dtype.kind in "iuf"]
    if numeric[3:] and _counts_points(columns[numeric[0]], columns[numeric[1]]):
        raise ValueError(
            f"{where}: column {numeric[0] + 1} counts up, so it may number the points and not be "
            "x; remove it, or name the columns (in text, by a first line such as id,x,y,z)"
        )
    extra = [columns[index] for index in numeric[3:]]
    known: tuple[str, ...]
    if _are_colours(extra[:3]) and not (intensity_first and len(extra) > 3):
        # Intensity and colours look like colours and intensity, so neither is named.
        either = _are_colours(extra[1:4]) and len(np.unique(extra[3])) > _MOST_LABELS
        known = () if either else COLOURS
    elif _are_colours(extra[1:4]):
        known = ("intensity", *COLOURS)
    else:
        known = () if _are_normals(extra[:3]) else ("intensity",)
    names = dict(zip(numeric, (*AXES, *known), strict=False))
    return [names.get(index, f"column_{index + 1}") for index in range(len(columns))]


def _counts_points(first: np.ndarray, second: np.ndarray) -> bool:
    """A grid's x counts too, but it starts again in each row, and a lone row has one y."""
    if len(first) < 3 or np.mean(first[1:] == first[:-1] + 1) < 0.5 or not is_whole(first).all():
        return False
    return 2 * len(np.unique(first)) > len(first) and bool((second != second[0]).any())


def _are_colours(columns: Sequence[np.ndarray]) -> bool:
    samples = [values[np.isfinite(values)] for values in columns]
    return len(columns) == 3 and all(((v >= 0) & (v < 256) & is_whole(v)).all() for v in samples)


def _are_normals(columns: Sequence[np.ndarray]) -> bool:
    return len(columns) == 3 and not any((np.abs(values) > 1.001).any() for values in columns)
