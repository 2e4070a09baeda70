"""Reading LAS and LAZ files."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from mmsparse.io import laz
from mmsparse.io.cloud import Columns
from mmsparse.io.fields import AXES
from mmsparse.io.las_fields import read_fields
from mmsparse.io.las_layout import KIND, Layout, read_layout
from mmsparse.io.limits import blaming

CHUNK_BYTES = 4 << 20  # memory follows the points that are there, not the header's count


def is_las(path: Path) -> bool:
    return path.suffix.lower() in (".las", ".laz")


def read(path: Path) -> Columns:
    layout = read_layout(path)
    fields = read_fields(layout)
    points = np.concatenate([np.zeros((0, layout.point_bytes), np.uint8), *point_chunks(layout)])
    standard = fields.standard_view(points)
    columns = {name: np.asarray(standard[stored]) for name, stored in fields.standard.items()}
    for axis, scale, offset in zip(AXES, layout.scales, layout.offsets, strict=True):
        columns[axis] = columns[axis] * scale + offset
    with np.errstate(invalid="ignore", over="ignore"):
        return columns | {name: field.values(points) for name, field in fields.extra.items()}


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
