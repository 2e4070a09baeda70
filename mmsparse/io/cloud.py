"""A point cloud, made of the columns that a reader gives."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsparse.io.fields import AXES
from mmsparse.io.limits import MAX_COORDINATE

# Every row of a file, by field name. x, y and z are among them.
Columns = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class PointCloud:
    """The N points of a file whose coordinates are finite, in the file's order.

    Attributes:
        xyz: (N, 3) float64 positions, in the file's units.
        fields: The other values, (N,) each, by lower-case name. They are not rescaled.
        kept: A bool for each row of the file: whether it is among the N.
        units: The metres in a unit of x and y, and in a unit of z, from the coordinate system of a
            LAS or LAZ file. None where the file states none, or has degrees.
    """

    xyz: np.ndarray
    fields: dict[str, np.ndarray]
    kept: np.ndarray
    units: tuple[float, float] | None = None

    def __len__(self) -> int:
        return len(self.xyz)


def make_cloud(
    path: Path, columns: Columns, units: tuple[float, float] | None = None
) -> PointCloud:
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
    return PointCloud(xyz, fields, kept, units)
