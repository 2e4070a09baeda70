"""The geometry of a kernel, which is also the key that its maps are cached under."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..ops.coords import Rule

MAX_AXES = 7
MAX_VOLUME = 1 << 15
_MAX_INT = 2**31 - 1

PerAxis = int | Sequence[int]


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


class KernelSpec(NamedTuple):
    """Through kernel position j, input x feeds output y where, along each axis:

    - submanifold: `x = y + (j - size // 2) * dilation`, and the outputs are the input's sites;
    - regular: `x = y * stride - padding + j * dilation`;
    - transposed: `y = x * stride - padding + j * dilation`.
    """

    kind: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]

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
    ) -> "KernelSpec":
        """Checks the sizes, each one integer or one for each axis, and puts them in one form."""
        if kind not in ("submanifold", "regular", "transposed"):
            raise ValueError(f"kind must be submanifold, regular or transposed, got {kind!r}")
        if not 1 <= axes <= MAX_AXES:
            raise ValueError(f"there may be 1 to {MAX_AXES} spatial axes, got {axes}")
        size = per_axis("kernel_size", kernel_size, axes, 1)
        steps = per_axis("dilation", dilation, axes, 1)
        if math.prod(size) > MAX_VOLUME:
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
        )

    @property
    def volume(self) -> int:
        return math.prod(self.size)


@functools.lru_cache(maxsize=1024)
def output_shape(spec: KernelSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As for torch's dense layers."""
    result = tuple(
        (n - 1) * s - 2 * p + d * (k - 1) + 1 + extra
        if spec.kind == "transposed"
        else (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, s, p, d, extra in zip(shape, *spec[1:], strict=True)
    )
    if not all(0 < extent <= _MAX_INT for extent in result):
        raise ValueError(
            f"a kernel of size {spec.size}, stride {spec.stride} and padding {spec.padding} turns"
            f" the spatial shape {shape} into {result}"
        )
    return result


class Rules(NamedTuple):
    to_inputs: Rule
    to_outputs: Rule
    fan_out: int  # the most outputs that one input can feed
    symmetric: bool


@functools.cache
def rules(spec: KernelSpec, device: torch.device) -> Rules:
    axes = list(zip(spec.size, spec.stride, spec.padding, spec.dilation, strict=True))
    steps = [torch.arange(k, device="cpu") * d - p for k, _, p, d in axes]
    offsets = torch.cartesian_prod(*steps).reshape(-1, len(axes)).int().to(device)
    transposed = spec.kind == "transposed"
    fan_out = math.prod(k if transposed else -(-k // (s // math.gcd(s, d))) for k, s, _, d in axes)
    return Rules(
        Rule(offsets, spec.stride, transposed),
        Rule(offsets, spec.stride, not transposed),
        fan_out,
        spec.kind == "submanifold" and all(k % 2 for k in spec.size),
    )
