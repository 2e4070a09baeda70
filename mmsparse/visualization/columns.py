"""A value of each point, in the fewest bytes that lose nothing. viewer/data.js reads them."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_DECIMALS = 9
_INTEGERS = ("u1", "i1", "u2", "i2", "u4", "i4", "i8", "u8")
_PROBE = 100  # values, which rule out most numbers of decimals


@dataclass(frozen=True)
class Column:
    """Where `form` has `decimals`, a value is (`base` + what is stored) / 10 ** `decimals`."""

    name: str
    stored: np.ndarray | None  # None if all values are the same
    form: dict[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """Bytes a point."""
        return 0 if self.stored is None else self.stored.itemsize

    def describe(self, count: int) -> dict[str, Any]:
        """The first `count` values, for JSON."""
        described = {"name": self.name, "size": self.size, **self.form}
        if self.stored is None:
            return described
        kind = "text" if self.stored.dtype.kind == "S" else self.stored.dtype.str[1:]
        data = base64.b64encode(self.stored[:count].tobytes()).decode()
        return described | {"type": kind, "data": data}


def pack(name: str, values: np.ndarray) -> Column:
    """(N,) numbers or text."""
    if values.dtype.kind not in "biuf":
        is_bytes = values.dtype.kind == "S"
        encoded = values if is_bytes else np.char.encode(values.astype(str), "utf-8", "replace")
        return Column(name, encoded.astype(f"S{max(encoded.itemsize, 1)}"))
    with np.errstate(invalid="ignore", over="ignore"):
        numbers = values.astype(np.float64)
        singles = numbers.astype("<f4")
        is_single = values.dtype.kind == "f" and np.array_equal(singles, numbers, equal_nan=True)
        for decimals in range(1 if is_single else MAX_DECIMALS + 1):
            if _has_decimals(numbers[:_PROBE], decimals) and _has_decimals(numbers, decimals):
                return _in_steps(name, (numbers * 10**decimals).round().astype(np.int64), decimals)
    if values.dtype.kind != "f":  # such as times in nanoseconds
        return Column(name, _narrowest(values))
    return Column(name, singles if is_single else numbers.astype("<f8"))


def _has_decimals(numbers: np.ndarray, decimals: int) -> bool:
    """But for the rounding of a LAS file's scale and offset. Fourteen digits are far from that."""
    largest, scale = np.abs(numbers).max(initial=0), 10**decimals
    gaps = np.abs((numbers * scale).round() / scale - numbers)
    return bool(largest * scale < 1e14 and (gaps <= 4 * np.spacing(largest)).all())


def _in_steps(name: str, steps: np.ndarray, decimals: int) -> Column:
    base = int(steps.min()) if len(steps) else 0
    stored = _narrowest(steps - base) if (steps != base).any() else None
    return Column(name, stored, {"base": base, "decimals": decimals})


def _narrowest(values: np.ndarray) -> np.ndarray:
    low, high = int(values.min()), int(values.max())
    kind = next(k for k in _INTEGERS if np.iinfo(k).min <= low and high <= np.iinfo(k).max)
    return values.astype(f"<{kind}")
