"""Taking values from JSON whose keys may be in any letter case. Faults are ValueErrors."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmsparse.io.fields import AXES


def lowered(item: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in item.items()}


def get(item: Any, key: str) -> Any:
    if not isinstance(item, dict) or key not in (item := lowered(item)):
        raise ValueError(f"it has no {key!r}")
    return item[key]


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(f"{value!r:.40} is not a number")
    return float(value)


def numbers(values: Any, count: int) -> list[float]:
    if not isinstance(values, list) or len(values) != count:
        raise ValueError(f"{values!r:.60} is not {count} numbers")
    return list(map(number, values))


def pick(item: Any, key: str, parts: Iterable[str] = AXES) -> list[float]:
    return [number(get(get(item, key), part)) for part in parts]


def turns(item: Any, key: str) -> list[float]:
    """Yaw, roll and pitch."""
    (yaw,), angles = pick(item, key, "z"), lowered(get(item, key))
    return [yaw, *(number(angles.get(axis, 0)) for axis in "xy")]


def from_centre(centre: Sequence[float], size: Sequence[float], angles: list[float]) -> list[float]:
    return [centre[0], centre[1], centre[2] - size[2] / 2, *size, *angles]
