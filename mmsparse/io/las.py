"""Reading LAS and LAZ files."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np

from mmsparse.io import laz
from mmsparse.io.cloud import Columns, PointCloud, make_cloud
from mmsparse.io.fields import AXES
from mmsparse.io.las_crs import read_crs
from mmsparse.io.las_fields import PointFields, read_fields
from mmsparse.io.las_layout import KIND, Layout, read_layout
from mmsparse.io.limits import blaming

CHUNK_BYTES = 4 << 20  # memory follows the points that are there, not the header's count
LOW_NOISE, HIGH_NOISE = 7, 18  # classes; the second is defined from point format 6 on


def is_las(path: Path) -> bool:
    return path.suffix.lower() in (".las", ".laz")


def read(path: Path) -> Columns:
    layout = read_layout(path, in_memory=True)
    fields = read_fields(layout)
    points = np.concatenate([np.zeros((0, layout.point_bytes), np.uint8), *point_chunks(layout)])
    return columns_of(layout, fields, points, fields.standard | fields.extra)


def read_parts(layout: Layout, names: Collection[str], size: int) -> Iterator[PointCloud]:
    """A file of any length as clouds of about `size` points, with only the fields `names`."""
    fields, units = read_fields(layout), read_crs(layout).units
    if missing := [name for name in names if name not in fields.standard | fields.extra]:
        found = ", ".join(fields.standard | fields.extra)
        raise ValueError(f"{layout.path} has no field {missing[0]}, only {found}")
    chunks = (
        # Copies, since a view would keep all the other fields in memory.
        {name: np.array(v) for name, v in columns_of(layout, fields, one, [*AXES, *names]).items()}
        for one in point_chunks(layout)
    )
    while part := list(islice(chunks, max(size * layout.point_bytes // CHUNK_BYTES, 1))):
        columns = {name: np.concatenate([chunk[name] for chunk in part]) for name in part[0]}
        yield make_cloud(layout.path, columns, units)


def columns_of(
    layout: Layout, fields: PointFields, points: np.ndarray, names: Collection[str]
) -> Columns:
    """Those of the fields `names` that points, given as (N, bytes), have."""
    standard = fields.standard_view(points)
    columns = {
        name: np.asarray(standard[stored])
        for name, stored in fields.standard.items()
        if name in names
    }
    for axis, scale, offset in zip(AXES, layout.scales, layout.offsets, strict=True):
        if axis in names:
            columns[axis] = columns[axis] * scale + offset
    with np.errstate(invalid="ignore", over="ignore"):
        extra = {name: one.values(points) for name, one in fields.extra.items() if name in names}
    return columns | extra


def point_chunks(layout: Layout) -> Iterator[np.ndarray]:
    """The points as uncompressed bytes, in read-only arrays of (some points, bytes of one)."""
    if not layout.count:
        return
    total = layout.count * layout.point_bytes
    step = CHUNK_BYTES // layout.point_bytes * layout.point_bytes
    with open(layout.path, "rb") as file, blaming(layout.path, KIND):
        file.seek(layout.points_start)
        source = laz.unpacking(layout, file, step) if layout.compressed else nullcontext(file.read)
        with source as read_bytes:
            for done in range(0, total, step):
                size = min(step, total - done)
                points = np.frombuffer(read_bytes(size), np.uint8)
                yield points.reshape(size // layout.point_bytes, layout.point_bytes)
