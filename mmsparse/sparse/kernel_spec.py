"""The geometry of a kernel, which is also the key that its maps are cached under."""

import functools
import itertools
import math
import operator
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.runtime.tracing import constant, tracing
from ..ops.sparse.coords import PlainRule, rule_on

MAX_AXES = 7
MAX_VOLUME = 1 << 15
_MAX_INT = 2**31 - 1

PerAxis = int | Sequence[int]
Offsets = Tensor | Sequence[Sequence[int]]  # (K, D) integers
Region = str | Offsets


def per_axis(name: str, value: PerAxis, axes: int, least: int) -> tuple[int, ...]:
    try:
        values = tuple(
            map(operator.index, value if isinstance(value, Iterable) else [value] * axes)
        )
    except TypeError:
        raise TypeError(f"{name} must be an integer or {axes} integers, got {value!r}") from None
    if len(values) != axes or not all(least <= one <= _MAX_INT for one in values):
        raise ValueError(f"{name} must be {axes} int32 values of {least} or more, got {value!r}")
    return values


def _read_offsets(offsets: Offsets) -> list[tuple[int, ...]]:
    try:
        rows = offsets.tolist() if isinstance(offsets, Tensor) else offsets
        if not 1 <= len(rows) <= MAX_VOLUME:
            raise ValueError(f"there must be 1 to {MAX_VOLUME} offsets, got {len(rows)}")
        found = [tuple(map(operator.index, row)) for row in rows]
    except TypeError:
        raise TypeError(f"offsets must be (K, D) integers, got {offsets!r}") from None
    for row in found:
        if len(row) != len(found[0]) or any(abs(one) > _MAX_INT for one in row):
            raise ValueError(f"every offset must be {len(found[0])} int32 values, got {row}")
    return found


def _packed(positions: Iterable[Iterable[int]]) -> bytes:
    values = [one for position in positions for one in position]
    return struct.pack(f"<{len(values)}i", *values)


def _region_positions(region: Region, size: tuple[int, ...]) -> bytes:
    if not isinstance(region, str):
        offsets = _read_offsets(region)
    elif region == "cube":
        return b""
    elif region != "cross":
        raise ValueError(f"region must be 'cube', 'cross' or a list of offsets, got {region!r}")
    elif not all(k % 2 for k in size):
        raise ValueError(f"a cross needs an odd kernel_size, got {size}")
    else:
        offsets = sorted(
            {
                tuple(step * (axis == arm) for axis in range(len(size)))
                for arm, k in enumerate(size)
                for step in range(-(k // 2), k // 2 + 1)
            }
        )
    for offset in offsets:
        if len(offset) != len(size) or not all(
            0 <= o + k // 2 < k for o, k in zip(offset, size, strict=True)
        ):
            raise ValueError(f"the region's offset {offset} is not within kernel_size {size}")
    return _packed([o + k // 2 for o, k in zip(offset, size, strict=True)] for offset in offsets)


class KernelSpec(NamedTuple):
    """Through kernel position j, input x feeds output y where, along each axis:

    - submanifold: `x = y + (j - size // 2) * dilation`, and the outputs are the input's sites;
    - regular: `x = y * stride - padding + j * dilation`;
    - transposed: `y = x * stride - padding + j * dilation`.

    The positions are all of `size`, last axis fastest, unless `positions` lists others.

    Attributes:
        kind: One of those three.
        size, stride, padding, dilation, output_padding: One integer for each axis.
        volume, weight_shape: The number of positions, and the axes that a weight has for them.
    """

    kind: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    positions: bytes = b""  # (K, D) int32. Bytes keep their hash, and every layer call asks for it.

    @classmethod
    def make(
        cls,
        kind: str,
        axes: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        region: Region = "cube",
    ) -> "KernelSpec":
        """Returns a checked spec, with its sizes in the one form that maps are cached under.

        Args:
            kind: "submanifold", "regular" or "transposed".
            axes: The number of spatial axes, D.
            kernel_size, stride, padding, dilation: As in torch: one integer, or one for each axis.
            output_padding: Cells to add at the far end of each axis of the output's grid.
            region: "cube", "cross", or (K, D) offsets from position `kernel_size // 2`.
        """
        if kind not in ("submanifold", "regular", "transposed"):
            raise ValueError(f"kind must be submanifold, regular or transposed, got {kind!r}")
        if not 1 <= axes <= MAX_AXES:
            raise ValueError(f"there may be 1 to {MAX_AXES} spatial axes, got {axes}")
        size = per_axis("kernel_size", kernel_size, axes, 1)
        steps = per_axis("dilation", dilation, axes, 1)
        crossed = isinstance(region, str) and region == "cross"
        volume = sum(size) - axes + 1 if crossed else math.prod(size)
        if isinstance(region, str) and volume > MAX_VOLUME:
            raise ValueError(f"kernel_size {size} has more than the limit of {MAX_VOLUME} offsets")
        per_axis("kernel_size * dilation", list(map(operator.mul, size, steps)), axes, 1)
        if kind == "submanifold":
            stride, padding = 1, [k // 2 * d for k, d in zip(size, steps, strict=True)]
        return cls(
            kind,
            size,
            per_axis("stride", stride, axes, 1),
            per_axis("padding", padding, axes, 0),
            steps,
            per_axis("output_padding", output_padding, axes, -_MAX_INT),
            _region_positions(region, size),
        )

    @classmethod
    def of_offsets(cls, kind: str, offsets: Offsets, stride: PerAxis = 1) -> "KernelSpec":
        """Returns a spec of any offsets, in this order: `x = y * stride + offset`.

        x and y swap if it is transposed. On a bounded grid the stride alone sets the output's
        shape.

        Args:
            kind, stride: As in `make`.
            offsets: (K, D) integers.
        """
        rows = _read_offsets(offsets)
        spec = cls.make(kind, len(rows[0]), 1)
        steps = per_axis("stride", stride, len(rows[0]), 1)
        extra = tuple((s - 1) * (kind == "transposed") for s in steps)
        return spec._replace(stride=steps, output_padding=extra, positions=_packed(rows))

    @property
    def volume(self) -> int:
        """The number of positions, K."""
        return len(self.positions) // (4 * len(self.size)) or math.prod(self.size)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The axes that a weight has for the kernel's positions."""
        return (self.volume,) if self.positions else self.size


def _extents(spec: KernelSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(
        (n - 1) * s - 2 * p + d * (k - 1) + 1 + extra
        if spec.kind == "transposed"
        else (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, s, p, d, extra in zip(shape, *spec[1:6], strict=True)
    )


@functools.lru_cache(maxsize=1024)
def _checked_extents(spec: KernelSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    result = _extents(spec, shape)
    if not all(0 < extent <= _MAX_INT for extent in result):
        raise ValueError(
            f"a kernel of size {spec.size}, stride {spec.stride} and padding {spec.padding} turns"
            f" the spatial shape {shape} into {result}"
        )
    return result


def output_shape(spec: KernelSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As for torch's dense layers. Traced extents are checked by the kernel that takes them."""
    return (_extents if tracing() else _checked_extents)(spec, shape)


def output_extents(spec: KernelSpec, extents: Tensor) -> Tensor:
    """`output_shape` for each row of (B, D) int32 `extents`, on their device."""
    shift, stride = _extent_terms(spec, extents.device)
    if spec.kind == "transposed":
        return extents * stride + shift
    return (extents + shift).div_(stride, rounding_mode="floor")


@functools.cache  # never emptied: a CUDA graph may hold the address
def _extent_terms(spec: KernelSpec, device: torch.device) -> Tensor:
    axes = len(spec.size)
    unstrided = spec if spec.kind == "transposed" else spec._replace(stride=(1,) * axes)
    shift = torch.tensor(_extents(unstrided, (0,) * axes))
    stride = torch.tensor(spec.stride)
    shift = shift if spec.kind == "transposed" else shift + stride - 1
    return torch.stack([shift, stride]).to(device, torch.int32)


class Rules(NamedTuple):
    to_inputs: Any  # a Rule, or a PlainRule while tracing
    to_outputs: Any
    fan_out: int  # the most outputs that one input can feed
    symmetric: bool  # from a set onto itself, half the offsets give the other half


@constant
def _geometry(*fields: Any) -> tuple[tuple[int, ...], int, bool]:
    """The flat offsets, fan-out and symmetry of the spec with these fields."""
    spec = KernelSpec(*fields)
    positions: Iterable[tuple[int, ...]] = (
        struct.iter_unpack(f"<{len(spec.size)}i", spec.positions)
        if spec.positions
        else itertools.product(*map(range, spec.size))
    )
    offsets = [
        tuple(j * d - p for j, d, p in zip(position, spec.dilation, spec.padding, strict=True))
        for position in positions
    ]
    # An input reaches outputs only through offsets that leave its own remainder by the stride.
    remainders = Counter(tuple(map(operator.mod, offset, spec.stride)) for offset in offsets)
    mirrored = [tuple(map(operator.neg, offset)) for offset in reversed(offsets)]
    return (
        tuple(itertools.chain(*offsets)),
        len(offsets) if spec.kind == "transposed" else max(remainders.values()),
        max(spec.stride) == 1 and len(offsets) % 2 == 1 and offsets == mirrored,
    )


def _plain_rules(spec: KernelSpec) -> Rules:
    sizes = [tuple(map(operator.index, one)) for one in spec[1:6]]  # so that none is symbolic
    offsets, fan_out, symmetric = _geometry(spec.kind, *sizes, spec.positions)
    transposed = spec.kind == "transposed"
    ways = (PlainRule(offsets, spec.stride, divide) for divide in (transposed, not transposed))
    to_inputs, to_outputs = ways
    return Rules(to_inputs, to_outputs, fan_out, symmetric)


@functools.cache
def _device_rules(spec: KernelSpec, device: torch.device) -> Rules:
    plain = _plain_rules(spec)
    return Rules(rule_on(plain.to_inputs, device), rule_on(plain.to_outputs, device), *plain[2:])


def rules(spec: KernelSpec, device: torch.device) -> Rules:
    return _plain_rules(spec) if tracing() else _device_rules(spec, device)
