"""How a cloud becomes a model's input. Training and prediction share it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mmsparse.datasets.floors import floor_origin, origin_above_pits
from mmsparse.datasets.sweeps import AGE
from mmsparse.datasets.terrain import measure
from mmsparse.io import PointCloud
from mmsparse.io.scans import KITTI_WIDTH
from mmsparse.utils.columns import take_rows

PER_CLOUD, LOCAL = "cloud", "local"
WITHHELD = "withheld"  # a flag that every LAS point has
MAX_COORDINATE = 1e5  # of a cloud that is not recentred; float32 keeps centimetres up to here
NORMALS = [[f"{stem}{axis}" for axis in "xyz"] for stem in ("n", "normal", "normal_")]
NORMALS += [[f"{stem}_{index}" for index in range(3)] for stem in ("normal", "normals")]


@dataclass(frozen=True)
class Encoding:
    """
    Attributes:
        fields: Those that follow x, y, z, each with what it is divided by: a number, "cloud"
            for the cloud's own 99th percentile, or with `terrain` "local", which gives how high a
            value is among those nearby, from 0 to 1.
        recentre: Measure from the middle of the cloud's floor. Blocks always are.
        block_size: Cut clouds into columns at most this wide.
        values: What files have for each class. By default its index.
        label_field: The field of a cloud that holds those.
        zeros: Inputs after the fields that are 0 for a single cloud. The first is a sweep's age.
        room: Measure from the lowest corner, and end with x, y, z as shares of the cloud's extent.
        bin_width: How many values a point has in the training data's `.bin` scans.
        skip_pits: Leave pits and ditches out of the floor of a cloud or block.
        block_overlap: A segmentor's blocks then lie on a grid that is fixed in the cloud's
            coordinates. They reach this far past their sides, and their scores are blended.
        unit: The metres in a unit of the model's lengths. A cloud that states its own is converted.
        terrain: z is the height above the ground. It needs `unit` and `block_overlap`.
        sweeps: How many earlier clouds are joined to each.
        merged: Further values that files have for a class, each with the class's index.
        skip_noise: With `terrain`, the ground is found without the points that a LAS file marks as
            withheld. `predict` also leaves out those that it classes as noise.
    """

    fields: Mapping[str, float | str] = field(default_factory=dict)
    recentre: bool = False
    block_size: float | None = None
    values: tuple[int | str, ...] | None = None
    label_field: str | None = None
    zeros: int = 0
    room: bool = False
    bin_width: int = KITTI_WIDTH
    skip_pits: bool = False
    block_overlap: float | None = None
    unit: float | None = None
    terrain: bool = False
    sweeps: int = 0
    merged: tuple[tuple[int | str, int], ...] = ()
    skip_noise: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.fields, Mapping):
            raise ValueError(f"fields must be like dict(intensity=255), not {self.fields!r}")
        for name, scale in self.fields.items():
            if scale not in (PER_CLOUD, LOCAL) and not _is_positive(scale):
                raise ValueError(
                    f"fields.{name} must be positive or {PER_CLOUD!r} or {LOCAL!r}, not {scale!r}"
                )
            if scale == LOCAL and not self.terrain:
                raise ValueError(f"fields.{name} is {LOCAL!r}, which needs terrain=True")
            if name.lower() == str(self.label_field).lower():
                raise ValueError(f"{name} holds the labels, so it cannot be one of fields too")
        for name in ("block_size", "block_overlap", "unit"):
            if (value := getattr(self, name)) is not None and not _is_positive(value):
                raise ValueError(f"{name} must be positive or None, not {value!r}")
        if self.block_overlap and self.block_overlap > (self.block_size or 0):
            raise ValueError("block_overlap needs a block_size that is at least as large")
        if self.terrain and not (self.unit and self.block_overlap):
            raise ValueError("terrain needs a unit, a block_size and a block_overlap")
        if self.skip_noise and not self.terrain:
            raise ValueError("skip_noise is for the ground filter, so it needs terrain=True")

    def factors(self, units: tuple[float, float] | None) -> np.ndarray:
        """(3,) what brings x, y and z to the model's unit, from a `PointCloud`'s `units`."""
        if self.unit is None or units is None:
            return np.ones(3)
        return np.array([units[0], *units]) / self.unit

    def in_unit(self, cloud: PointCloud) -> PointCloud:
        """`cloud` with its lengths in the model's unit."""
        factors = self.factors(cloud.units)
        return (
            cloud if (factors == 1).all() else replace(cloud, xyz=cloud.xyz * factors, units=None)
        )

    def withheld(self, cloud: PointCloud) -> np.ndarray | None:
        """(N,) bool, the points that the ground filter leaves out whatever their class, or None."""
        return cloud.fields[WITHHELD] != 0 if self.skip_noise and WITHHELD in cloud.fields else None

    def above_terrain(
        self,
        xyz: np.ndarray,
        features: np.ndarray,
        rows: np.ndarray | None = None,
        noise: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those `rows` of (N, 3) points and (N, fields) features, with all that needs `terrain`."""
        if not (self.terrain and self.unit):
            return (xyz, features) if rows is None else (take_rows(xyz, rows), features[rows])
        rows = np.arange(len(xyz)) if rows is None else rows
        local = [at for at, scale in enumerate(self.fields.values()) if scale == LOCAL]
        heights, ranks = measure(xyz * self.unit, features[:, local], rows, noise)
        xyz, features = take_rows(xyz, rows), features[rows]
        xyz[:, 2], features[:, local] = heights / self.unit, ranks
        return xyz, features

    def features(self, fields: Mapping[str, np.ndarray], count: int, name: str) -> np.ndarray:
        """(N, fields + zeros) float32. Values that are not finite become 0."""
        features = np.zeros((count, len(self.fields) + self.zeros), np.float32)
        if self.zeros and AGE in fields:
            features[:, len(self.fields)] = fields[AGE]
        for column, (key, scale) in enumerate(self.fields.items() if count else ()):
            features[:, column] = scaled(field_of(fields, key, name), scale)
        return features

    def magnitudes(self, features: np.ndarray) -> dict[int, tuple[str, np.ndarray]]:
        """By column, the names and values of those `features` whose size tells their unit.

        A normal's parts do not: on flat ground two of them are next to zero. A "local"
        field has no unit, so it is given as 1 wherever it has a value.
        """
        normals = {name for triple in NORMALS for name in triple}
        return {
            column: (name.lower(), np.sign(values) if scale == LOCAL else values)
            for column, ((name, scale), values) in enumerate(
                zip(self.fields.items(), features.T, strict=False)
            )
            if name.lower() not in normals
        }

    def floor(self, xyz: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """(3,) the place on the floor of (N, 3) points whose x and y are `centre`."""
        if self.terrain:
            return np.append(centre, 0)
        return (origin_above_pits if self.skip_pits else floor_origin)(xyz, centre)

    def origin(self, xyz: np.ndarray) -> np.ndarray:
        """(3,) where the model's frame lies in a cloud that is not cut up."""
        if len(xyz) and self.room:
            return xyz.min(0)
        if len(xyz) and self.recentre:
            return self.floor(xyz, np.percentile(xyz[:, :2], [1, 99], axis=0).mean(0))
        return np.zeros(3)

    def check_frame(self, xyz: np.ndarray, name: str) -> None:
        """Raises if (N, 3) points stay in their frame, and float32 cannot hold them there."""
        if not len(xyz) or self.room or self.recentre or self.block_size:
            return
        if all(float(np.abs(part).max(1).min()) > MAX_COORDINATE for part in (xyz[:1], xyz)):
            raise ValueError(
                f"{name} lies more than {MAX_COORDINATE:.0f} from the origin, as projected "
                "coordinates do, but the model is for clouds around their sensor (recentre=False)"
            )


def direction_columns(
    fields: Mapping[str, float | str], vectors: Sequence[Sequence[str]]
) -> dict[tuple[int, ...], str]:
    """The columns of `points` that hold each direction, as `Field` takes them."""
    names, divisors = [name.lower() for name in fields], list(fields.values())
    normals = [triple for triple in NORMALS if set(triple[:2]) & set(names)]
    columns = set()
    for triple in (*normals, *vectors):
        wanted = [str(name).lower() for name in triple]
        at = names.index(wanted[0]) if wanted and wanted[0] in names else len(names)
        alike = len(set(divisors[at : at + 3])) == 1 and not isinstance(divisors[at], str)
        if len(wanted) != 3 or names[at : at + 3] != wanted or not alike:
            raise ValueError(
                f"{', '.join(wanted)} are a direction, which turns with its point: fields must "
                "have its x, y and z one after another, with one number as their divisor"
            )
        columns.add(3 + at)
    return {(first, first + 1, first + 2): "direction" for first in sorted(columns)}


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and value > 0


def field_of(fields: Mapping[str, np.ndarray], key: str, name: str) -> np.ndarray:
    """A part of a normal may have any of its usual names."""
    others = next((names for names in zip(*NORMALS, strict=True) if key.lower() in names), ())
    for own in (key.lower(), *others):
        if own in fields:
            return fields[own]
    raise ValueError(f"{name} has no field {key}, only {', '.join(['x, y, z', *fields])}")


def scaled(values: np.ndarray, scale: float | str) -> np.ndarray:
    """A field's (N,) values as the model gets them. Those that are not finite become 0."""
    values = values.astype(np.float32)
    values[~np.isfinite(values)] = 0
    if scale == LOCAL:  # left to `Encoding.above_terrain`
        return values
    if isinstance(scale, str):
        return (values / (typical_top(values) or 1)).clip(-2, 2)
    return values / scale


def typical_top(values: np.ndarray) -> float:
    return float(np.percentile(np.abs(values), 99)) if len(values) else 0.0


def localise(xyz: np.ndarray, features: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """(N, 3 + fields) float32. The origin goes first, while the coordinates are still float64."""
    return np.concatenate([(xyz - origin).astype(np.float32), features], 1)
