"""A point cloud, the names of its fields, and the limits that every reader keeps."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsparse.io.scans import MAX_POINTS

MAX_FILE_BYTES = 8 << 30
MAX_COLUMNS = 4096
MAX_COORDINATE = 1e12
AXES = ("x", "y", "z")
COLOURS = ("red", "green", "blue")
LABEL_FIELDS = ("label", "labels", "classification", "class", "semantic", "segment", "category")

# Every row of a file, by field name. x, y and z are among them.
Columns = dict[str, np.ndarray]

_ALIASES = {
    "x": ("easting", "east", "lon", "longitude"),
    "y": ("northing", "north", "lat", "latitude"),
    "z": ("elevation", "altitude", "alt", "height"),
    "intensity": ("reflectance", "reflectivity", "remission", "i"),
    **{colour: (f"diffuse_{colour}",) for colour in COLOURS},
}
_DECORATION = re.compile(r"^[\s#/%]*(scalar_)?|[(\[][^()\[\]]*[)\]]$")


@dataclass(frozen=True, eq=False)
class PointCloud:
    """The points of a file whose coordinates are finite, in the file's order."""

    xyz: np.ndarray  # (N, 3) float64
    fields: dict[str, np.ndarray]  # (N,) each, by lower-case name
    kept: np.ndarray  # (rows of the file,) bool, true N times

    def __len__(self) -> int:
        return len(self.xyz)


def make_cloud(path: Path, columns: Columns) -> PointCloud:
    if missing := [axis for axis in AXES if axis not in columns]:
        found = ", ".join(list(columns)[:20]) or "none"
        raise ValueError(f"{path}: has no field {', '.join(missing)}; its fields are {found}")
    if any(columns[axis].dtype.kind not in "iuf" for axis in AXES):
        raise ValueError(f"{path}: x, y and z must be numbers")
    xyz = np.empty((len(columns["x"]), 3))
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs
        for index, axis in enumerate(AXES):
            xyz[:, index] = columns[axis]
    kept = np.asarray(np.isfinite(xyz).all(1))
    if not kept.all():
        xyz = xyz[kept]
    if (largest := max(xyz.max(initial=0), -xyz.min(initial=0))) > MAX_COORDINATE:
        raise ValueError(
            f"{path}: damaged: a coordinate is {largest:.3g}, and the limit is {MAX_COORDINATE:g}"
        )
    fields = {
        name: values[kept].astype(values.dtype.newbyteorder("="), copy=False)
        for name, values in columns.items()
        if name not in AXES
    }
    return PointCloud(xyz, fields, kept)


def plain_name(name: str) -> str:
    """In lower case, without a unit in brackets or CloudCompare's `//` and `scalar_`."""
    return "_".join(_DECORATION.sub("", name.strip().lower()).split())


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


def unnamed_fields(columns: Sequence[np.ndarray], intensity_first: bool = False) -> list[str]:
    """Names for columns that have none. The first three that hold numbers are x, y and z."""
    numeric = [index for index, values in enumerate(columns) if values.dtype.kind in "iuf"]
    extra = [columns[index] for index in numeric[3:]]
    known: tuple[str, ...]
    if _are_colours(extra[:3]) and not (intensity_first and len(extra) > 3):
        known = COLOURS
    elif _are_colours(extra[1:4]):
        known = ("intensity", *COLOURS)
    else:
        known = () if _are_normals(extra[:3]) else ("intensity",)
    names = dict(zip(numeric, (*AXES, *known), strict=False))
    return [names.get(index, f"column_{index + 1}") for index in range(len(columns))]


def _are_colours(columns: Sequence[np.ndarray]) -> bool:
    samples = [values[np.isfinite(values)] for values in columns]
    return len(columns) == 3 and all(((v >= 0) & (v < 256) & is_whole(v)).all() for v in samples)


def _are_normals(columns: Sequence[np.ndarray]) -> bool:
    return len(columns) == 3 and not any((np.abs(values) > 1.001).any() for values in columns)


def is_whole(values: np.ndarray) -> np.ndarray:
    """Which of the numbers an int64 holds exactly, even by way of a float64."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = values.astype(np.float64, copy=False)
        return (np.abs(values) < 2**53) & (values == np.floor(values))


def check_file(path: Path, limit: int = MAX_FILE_BYTES) -> int:
    """The size of a file that may be read."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path}: not a file")
    if status.st_size > limit:
        raise ValueError(f"{path}: {status.st_size:,} bytes; the limit is {limit >> 20:,} MiB")
    return status.st_size


def check_claim(path: Path, points: int, point_bytes: int, available: int | None = None) -> None:
    """Refuses the count in a header before any memory is set aside for it."""
    if not 0 <= points <= MAX_POINTS:
        raise ValueError(f"{path}: claims {points:,} points; the limit is {MAX_POINTS:,}")
    needed = points * point_bytes
    if needed > MAX_FILE_BYTES:
        raise ValueError(
            f"{path}: claims {needed:,} bytes; the limit is {MAX_FILE_BYTES >> 30} GiB"
        )
    if available is not None and needed > available:
        raise ValueError(
            f"{path}: truncated: its {points:,} points need {needed:,} bytes, and it has "
            f"{max(available, 0):,}"
        )


def check_labels_fit(path: Path, field: str, labels: np.ndarray, low: int, high: int) -> None:
    if (outside := labels[(labels < low) | (labels > high)]).size:
        raise ValueError(
            f"{path}: label {outside[0]} does not fit {field}, which holds {low} to {high}"
        )


def whole_range(dtype: np.dtype) -> tuple[int, int]:
    """The run of whole numbers that a numeric dtype holds exactly."""
    if dtype.kind == "f":
        high = 2 ** min(np.finfo(dtype).nmant + 1, 53)
        return -high, high
    if dtype.kind == "b":
        return 0, 1
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)


@contextmanager
def blaming(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a library raises over a bad file into a ValueError that names the file."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, ImportError, PermissionError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        if isinstance(error, ValueError) and str(error).startswith(str(path)):
            raise
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise ValueError(f"{path}: truncated, damaged or not {kind} ({cause})") from error
