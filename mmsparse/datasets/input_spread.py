"""How large a model's inputs were in training, by which input in other units is known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmsparse.datasets.encoding import typical_top

FACTOR = 20  # input that is off by this much is refused
_FEWEST_POINTS = 100  # fewer say too little
_FEWEST_ZEROS = 5000  # a crop of a dark object may have no intensity at all
_SLIMMEST = 200  # height over width; no pole is slimmer
_SAMPLED, _QUERIES = 2048, 64
_GLANCE = 4  # a first look at the spacing takes this many times fewer of both, and trusts as little
WAY_OUT = "or go on regardless with --no-check (check=False)"


class Remedies(NamedTuple):
    """How the user of a command converts lengths, and rescales a field. Both are templates."""

    length: str
    field: str


DIVIDE = Remedies(
    "as with --divide xyz={divisor} (divide=dict(xyz={divisor})) for {unit}",
    "with --divide {field}=N (divide=dict({field}=N))",
)


@dataclass(frozen=True)
class InputSpread:
    """Each entry is (low, typical, high) over the training samples.

    Attributes:
        spacing: The distance between neighbouring points, if samples had enough of them.
        tops: For each value after x, y and z, its 99th percentile after the model's scaling.
    """

    spacing: Sequence[float] | None
    tops: Sequence[Sequence[float]]

    @classmethod
    def measure(cls, clouds: Iterable[np.ndarray]) -> "InputSpread | None":
        """From (P, C) points as the model gets them. None if all clouds are too small."""
        spacings, tops = [], []
        for points in clouds:
            if len(points) >= _FEWEST_POINTS:
                spacings.append(point_spacing(points[:, :3]))
                tops.append([typical_top(column) for column in points[:, 3:].T])
        if not tops:
            return None
        known = [spacing for spacing in spacings if spacing]
        columns = zip(*tops, strict=True)
        return cls(_range(known) if known else None, [_range(column) for column in columns])

    @classmethod
    def stored_in(cls, checkpoint: Mapping[str, Any]) -> "InputSpread | None":
        stored = checkpoint.get("input_spread")
        return cls(stored["spacing"], stored["tops"]) if stored else None

    def check(
        self,
        xyz: np.ndarray,
        fields: Mapping[int, tuple[str, np.ndarray]],
        name: str,
        remedies: Remedies = DIVIDE,
    ) -> None:
        """Raises if a cloud is far from the training data.

        Args:
            xyz: (N, 3).
            fields: By its place after x, y and z, each field's name and its scaled (N,) values.
            name: The cloud's, for the message.
            remedies: Likewise.
        """
        if len(xyz) < _FEWEST_POINTS:
            return
        if _looks_like_degrees(xyz):
            raise ValueError(
                f"{name}: its x and y look like longitude and latitude. Project it to the training "
                f"data's unit of length, as to UTM with PDAL or pyproj, {WAY_OUT}"
            )
        if self.spacing:
            low, typical, high = self.spacing
            spacing = point_spacing(xyz, _GLANCE)
            if not low / _GLANCE < spacing < high * _GLANCE:
                spacing = point_spacing(xyz)
            if spacing and not low / FACTOR < spacing < high * FACTOR:
                divisor, unit = (
                    ("1000", "millimetres") if spacing > high else ("1/1000", "kilometres")
                )
                remedy = remedies.length.format(divisor=divisor, unit=unit)
                raise ValueError(
                    f"{name}: its points lie about {spacing:.2g} apart, and those of the training "
                    f"data {typical:.2g}. If its unit of length differs, convert it {remedy}, "
                    f"{WAY_OUT}"
                )
        for column, (field, values) in fields.items():
            ratio = _misfit(values, *self.tops[column])
            if ratio == 0:
                raise ValueError(
                    f"{name}: its {field} is 0 or not a number at every point, unlike in the "
                    f"training data. Give a cloud that has its {field}, train a model without "
                    f"that field, {WAY_OUT}"
                )
            if ratio:
                raise ValueError(
                    f"{name}: its {field} is about {ratio:.3g} times as large as in the training "
                    f"data. Rescale it {remedies.field.format(field=field)}, {WAY_OUT}"
                )


def _looks_like_degrees(xyz: np.ndarray) -> bool:
    """Within their limits, and far higher than wide, as heights are not in degrees."""
    low, high = _extremes(xyz)
    width, height = (high - low)[:2].max(), (high - low)[2]
    return bool(np.abs([low[:2], high[:2]]).max() <= 360 and 0 < width < height / _SLIMMEST)


def _extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """About the 1st and 99th percentiles along the first axis. `np.percentile` is slow."""
    ordered = np.sort(np.ascontiguousarray(values[:: len(values) // _SAMPLED + 1].T)).T
    stray = len(ordered) // 100
    return ordered[stray].astype(float), ordered[-1 - stray].astype(float)


def _range(values: Sequence[float]) -> list[float]:
    return np.percentile(values, [10, 50, 90]).tolist()


def _misfit(values: np.ndarray, low: float, typical: float, high: float) -> float | None:
    """How many times as large as in training `values` are, if that is too far off."""
    if not typical:
        return None
    top = float(_extremes(np.abs(values[:: len(values) // _SAMPLED + 1]))[1])
    if top >= FACTOR * typical and top > 2 * high:
        return top / typical
    if top * FACTOR > typical or top > low / 2 or not low:
        return None
    # A small crop may be dark all over, so its very highest value gets the benefit of the doubt.
    top = top if len(values) >= _FEWEST_ZEROS and top else float(np.abs(values).max())
    if not top:
        return 0 if len(values) >= _FEWEST_ZEROS else None
    return top / typical if top * FACTOR <= typical else None


def point_spacing(xyz: np.ndarray, thinning: int = 1) -> float:
    """Roughly the distance from a point of (N, 3) to the next, or 0 if all coincide.

    It is measured in a sample, whose points lie further apart by a known factor on surfaces.
    """
    count, queries = min(len(xyz), _SAMPLED // thinning), _QUERIES // thinning
    sample = xyz[np.random.default_rng(0).choice(len(xyz), count, replace=False)]
    axes = sample.T.astype(np.float64, "C")
    squares = sum(np.square(axis[:queries, None] - axis) for axis in axes)
    nearest = np.sort(np.where(squares, squares, np.inf).min(1))
    typical = float(nearest[len(nearest) // 2])
    return (typical * count / len(xyz)) ** 0.5 if typical < np.inf else 0.0
