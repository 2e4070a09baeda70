"""What `predict` is given, as a table with a column for each of the model's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmsparse.datasets.encoding import PER_CLOUD, Encoding, field_of, scaled
from mmsparse.datasets.sweeps import AGE
from mmsparse.io import PointCloud
from mmsparse.io.cloud_message import driver_columns
from mmsparse.io.fields import AXES
from mmsparse.io.las import HIGH_NOISE, LOW_NOISE
from mmsparse.utils.columns import take_rows

NOISE = "marked as noise"  # the field in which a streamed cloud carries `noise_of`


class Cloud:
    """Points, of which any part can be measured from any origin.

    Attributes:
        table: (N, C), x, y, z and the model's other inputs.
        xyz: (N, 3), which may be more precise than the table's.
        kept: (M,) bool, which of the caller's M rows these are. None is all.
        rounding: The step between the values that float32 coordinates could have.
        height_unit: The length of the model's unit in the caller's z.
        shape: How the caller's points were arranged: (H, W), or (-1,).
        noise: (N,) bool, the points that the ground filter leaves out, or None.
    """

    rounding, height_unit = 0.0, 1.0
    shape: tuple[int, ...] = (-1,)
    noise: np.ndarray | None = None

    def __init__(
        self,
        name: str,
        table: np.ndarray,
        xyz: np.ndarray | None = None,
        kept: np.ndarray | None = None,
    ) -> None:
        self.name, self.table, self.kept = name, table, kept
        self.xyz = table[:, :3] if xyz is None else xyz

    def sample(self, rows: np.ndarray | slice, origin: np.ndarray) -> dict[str, Any]:
        """Those `rows`, measured from `origin` while they are still float64."""
        points = take_rows(self.table, rows)
        if origin.any():
            points = points.astype(np.float32)
            points[:, :3] = take_rows(self.xyz, rows) - origin
        return {"id": self.name, "points": points}


def finite_rows(points: np.ndarray) -> np.ndarray | None:
    """(N,) bool, whether each row's x, y and z are finite. None if all are."""
    if np.isfinite(points).all():
        return None
    x, y, z = np.isfinite(points[:, :3]).T
    finite = x & y & z
    return None if finite.all() else finite


def with_gaps(values: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
    """The `values` of the `kept` rows in their places, with -1 or NaN in the others."""
    if kept is None:
        return values
    gap = np.nan if values.dtype.kind == "f" else -1
    spread = np.full((len(kept), *values.shape[1:]), gap, values.dtype)
    spread[kept] = values
    return spread


def fixed_divisors(encoding: Encoding, width: int) -> list[float]:
    """For each of a model's `width` inputs, the divisor that `as_cloud` leaves to the device."""
    scales = [1 if isinstance(scale, str) else scale for scale in encoding.fields.values()]
    return [1, 1, 1, *scales, *[1] * (width - 3 - len(scales))]


def noise_of(cloud: PointCloud, encoding: Encoding) -> np.ndarray | None:
    """(N,) bool, the points that `predict` finds the ground without, or None."""
    if NOISE in cloud.fields:
        return cloud.fields[NOISE] != 0
    withheld = encoding.withheld(cloud)
    if withheld is None or "classification" not in cloud.fields:
        return withheld
    return withheld | np.isin(cloud.fields["classification"], noise_classes(encoding))


def noise_classes(encoding: Encoding) -> list[int]:
    """LAS's classes of noise, but for those that the model predicts: a label is no input."""
    labels = {*(encoding.values or ()), *(value for value, _ in encoding.merged)}
    return sorted({LOW_NOISE, HIGH_NOISE} - labels)


def as_cloud(
    points: Any, name: str, encoding: Encoding, width: int, divisors: Mapping[str, float]
) -> Cloud:
    """A `PointCloud` or an array, encoded as far as that depends on the whole cloud.

    An (N, `width`) array that needs none of that is not even read. Any array that needs
    none keeps the rows that are not finite.
    """
    height_unit = divisors.get("xyz", 1)
    if isinstance(points, PointCloud):
        if "xyz" not in divisors:
            height_unit, points = 1 / encoding.factors(points.units)[2], encoding.in_unit(points)
        cloud = Cloud(name, _table(points, name, encoding, width), points.xyz)
        cloud.noise = noise_of(points, encoding)
    else:
        table, shape = _array(points, name, encoding, width)
        cloud = Cloud(name, table)
        cloud.shape = shape
    per_cloud = PER_CLOUD in encoding.fields.values()
    if not (divisors or per_cloud or encoding.recentre or encoding.block_size or encoding.room):
        return cloud

    kept = finite_rows(cloud.xyz)
    rows = slice(None) if kept is None else kept
    xyz = np.asfortranarray(cloud.xyz[rows], np.float64)
    xyz = xyz / divisors["xyz"] if "xyz" in divisors else xyz
    table = cloud.table[rows].astype(np.float32)
    table[:, :3] = xyz
    for column, (key, scale) in enumerate(encoding.fields.items(), 3):
        table[:, column] /= divisors.get(key.lower(), 1)
        if isinstance(scale, str):
            table[:, column] = scaled(table[:, column], scale)
    if encoding.room:
        inside = xyz - encoding.origin(xyz)
        table = np.concatenate([table, inside / inside.max(0, initial=1e-6)], 1, dtype=np.float32)
    encoded = Cloud(name, table, xyz, kept)
    encoded.height_unit, encoded.shape = height_unit, cloud.shape
    encoded.noise = None if cloud.noise is None else cloud.noise[rows]
    if cloud.xyz.dtype.name == "float32" and len(xyz):
        unit = divisors.get("xyz", 1)
        typical = np.float32(np.median(np.abs(xyz[:: len(xyz) // 99 + 1]).max(1)) * unit)
        encoded.rounding = float(np.spacing(typical)) / unit
    return encoded


def _check_width(name: str, encoding: Encoding, width: int) -> None:
    if 3 + len(encoding.fields) + encoding.zeros != width:
        raise ValueError(
            f"the model takes {width} values a point, and its dataset does not say which "
            f"fields of {name} they are; give it an array"
        )


def _table(cloud: PointCloud, name: str, encoding: Encoding, width: int) -> np.ndarray:
    _check_width(name, encoding, width)
    table = np.zeros((len(cloud), width), np.float32)
    table[:, :3] = cloud.xyz
    for column, key in enumerate(encoding.fields if len(cloud) else (), 3):
        table[:, column] = field_of(cloud.fields, key, name)
    if encoding.zeros and AGE in cloud.fields:
        table[:, 3 + len(encoding.fields)] = cloud.fields[AGE]
    return table


def _array(
    points: Any, name: str, encoding: Encoding, width: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    """(N, `width`), and the `shape` of a `Cloud`."""
    if torch.is_tensor(points):
        points = points.detach().cpu()
        points = points.float() if points.dtype is torch.bfloat16 else points
    given, names = np.asarray(points), list(encoding.fields)
    array = _from_records(given, name, encoding, width) if given.dtype.names else given
    if array.ndim not in (2, 3) or array.shape[-1] != width or array.dtype.kind not in "fiu":
        columns = ", ".join(["x, y, z", *names, *["..."] * (width > 3 + len(names))])
        raise ValueError(
            f"the model takes (N, {width}) numbers ({columns}), not {array.dtype} {array.shape}"
        )
    if array is given and array.ndim == 2:
        return array, (-1,)
    # Such arrays come from drivers, which put a beam that met nothing at (0, 0, 0).
    table = array.reshape(-1, width).astype(np.promote_types(array.dtype, np.float32))
    table[~table[:, :3].any(1), :3] = np.nan
    return table, array.shape[:-1]


def _from_records(records: np.ndarray, name: str, encoding: Encoding, width: int) -> np.ndarray:
    """With a last axis for the model's inputs, which are taken by name."""
    _check_width(name, encoding, width)
    columns = driver_columns((key, records[key]) for key in records.dtype.names or ())
    if missing := [key for key in (*AXES, *encoding.fields) if key.lower() not in columns]:
        raise ValueError(f"{name} has no field {missing[0]}, only {', '.join(columns)}")
    inputs = [columns[key.lower()] for key in (*AXES, *encoding.fields)]
    inputs += [columns[AGE]] if encoding.zeros and AGE in columns else []
    table = np.zeros((*records.shape, width), np.result_type(np.float32, *inputs[:3]))
    for column, values in enumerate(inputs):
        table[..., column] = values
    return table
