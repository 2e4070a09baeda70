"""Checks of the values that configs give. Each returns the value in a plain form."""

from numbers import Integral
from typing import Any

import numpy as np


def check_count(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    if not isinstance(value, Integral) or int(value) < least or (most and int(value) > most):
        bounds = f"from {least} to {most}" if most else f"of at least {least}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)


def check_numbers(name: str, value: Any, count: int) -> tuple[float, ...]:
    array = np.asarray(value)
    if array.shape != (count,) or array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError(f"{name} must be {count} finite numbers, not {value!r}")
    return tuple(array.astype(float).tolist())


def check_interval(name: str, value: Any) -> tuple[float, float]:
    low, high = check_numbers(name, value, 2)
    if low > high:
        raise ValueError(f"{name} must be (low, high), not {value!r}")
    return low, high


def check_sizes(name: str, value: Any, count: int = 3) -> list[float]:
    sizes = check_numbers(name, value, count)
    if min(sizes) <= 0:
        raise ValueError(f"{name} must be positive, not {value!r}")
    return list(sizes)


def check_spreads(name: str, value: Any) -> tuple[float, ...]:
    """Standard deviations in x, y and z."""
    spreads = check_numbers(name, value, 3)
    if min(spreads) < 0:
        raise ValueError(f"{name} must not be negative: {value!r}")
    return spreads


def check_block_size(name: str, value: Any) -> tuple[float, ...]:
    """A column's extent in x and y, from one number or two."""
    return tuple(check_sizes(name, [value, value] if np.ndim(value) == 0 else value, 2))


def check_point_range(value: Any) -> tuple[float, ...]:
    bounds = check_numbers("point_range", value, 6)
    if any(low >= high for low, high in zip(bounds[:3], bounds[3:], strict=True)):
        raise ValueError(f"point_range must be the lowest x, y, z, then the highest, not {value!r}")
    return bounds


def check_fraction(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)
