"""Checks of the values that configs give. Each returns the value in a plain form."""

from collections.abc import Iterable, Sequence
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


def check_block_size(name: str, value: Any) -> tuple[float, ...]:
    """A column's extent in x and y, from one number or two."""
    sizes = check_numbers(name, [value, value] if np.ndim(value) == 0 else value, 2)
    if min(sizes) <= 0:
        raise ValueError(f"{name} must be positive, not {value!r}")
    return sizes


def check_point_range(value: Any) -> tuple[float, ...]:
    bounds = check_numbers("point_range", value, 6)
    if any(low >= high for low, high in zip(bounds[:3], bounds[3:], strict=True)):
        raise ValueError(f"point_range must be the lowest x, y, z, then the highest, not {value!r}")
    return bounds


def check_fraction(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def check_classes(classes: Any) -> tuple[str, ...]:
    names = tuple(classes) if isinstance(classes, list | tuple) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"classes must be a list of names, not {classes!r}")
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"classes names a class twice: {classes!r}")
    return names


def class_indices(names: Iterable[str], classes: Sequence[str], owner: str) -> list[int]:
    """Where each of `names` stands in `classes`, in any letter case."""
    index = {name.casefold(): position for position, name in enumerate(classes)}
    names = list(names)
    for name in names:
        if str(name).casefold() not in index:
            raise ValueError(f"{owner}: unknown class {name!r}; there are {', '.join(classes)}")
    return [index[name.casefold()] for name in names]


def relabelling(source: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """For each name in `source`, its index in `classes` (in any letter case), or -1."""
    index = {name.casefold(): position for position, name in enumerate(classes)}
    return np.array([index.get(name.casefold(), -1) for name in source], np.int64)
