"""The geometry of a layer's kernel."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...sparse.kernel_spec import MAX_AXES, MAX_VOLUME, PerAxis, per_axis
from .enums import RegionType

Offsets = tuple[tuple[int, ...], ...]


class Region(NamedTuple):
    """A kernel's offsets, before dilation, in a form that is quick to hash."""

    kind: str  # "cube", "cross", "custom", or "cell": a cube that is never centred
    size: tuple[int, ...]
    custom: Offsets = ()

    @property
    def volume(self) -> int:
        if self.kind == "cross":
            return 1 + sum(k - 1 for k in self.size)
        return len(self.custom) or math.prod(self.size)

    def check_volume(self) -> None:
        if self.kind != "custom" and self.volume > MAX_VOLUME:
            raise ValueError(f"kernel_size {self.size} has more than {MAX_VOLUME} offsets")

    def offsets(self) -> Offsets:
        if self.kind == "custom":
            return self.custom
        self.check_volume()
        if self.kind == "cross":
            centre = (0,) * len(self.size)
            arms = [
                (*centre[:axis], reach, *centre[axis + 1 :])
                for axis, k in enumerate(self.size)
                for reach in (*range(1, k // 2 + 1), *range(-(k // 2), 0))
            ]
            return centre, *arms
        centred = self.kind == "cube"
        spans = [range(-(k // 2), k // 2 + 1) if centred and k % 2 else range(k) for k in self.size]
        return tuple(row[::-1] for row in itertools.product(*spans[::-1]))  # first axis fastest


class Window(NamedTuple):
    """All that decides a layer's output sites and its map, but for its direction."""

    region: Region
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    expand: bool


class KernelGenerator:
    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,  # (K, D) integers, for RegionType.CUSTOM
        expand_coordinates: bool = False,
        axis_types: Sequence[RegionType] | None = None,
        dimension: int | None = -1,
    ) -> None:
        if dimension is None or not 1 <= dimension <= MAX_AXES:
            raise ValueError(f"dimension must be 1 to {MAX_AXES}, got {dimension}")
        self.region_type = RegionType(region_type)
        if axis_types is not None and any(kind != region_type for kind in axis_types):
            raise ValueError("for mixed axis_types, give region_offsets with RegionType.CUSTOM")
        least = -1 if region_type == RegionType.CUSTOM else 1
        self.kernel_size = list(per_axis("kernel_size", kernel_size, dimension, least))
        self.kernel_stride = list(per_axis("stride", stride, dimension, 1))
        self.kernel_dilation = list(per_axis("dilation", dilation, dimension, 1))
        self.region_offsets = torch.IntTensor() if region_offsets is None else region_offsets
        self.dimension, self.axis_types, self.is_transpose = dimension, axis_types, is_transpose
        self.expand_coordinates = expand_coordinates
        self._window  # noqa: B018, checks the region

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop("_window", None)
        self.__dict__.pop("_pooling_window", None)
        super().__setattr__(name, value)

    def _region(self) -> Region:
        size, rows = tuple(self.kernel_size), torch.as_tensor(self.region_offsets)
        if self.region_type == RegionType.CUSTOM:
            if rows.is_floating_point() or rows.shape[1:] != (self.dimension,) or not len(rows):
                raise ValueError(
                    f"region_offsets must be (K, {self.dimension}) integers, got {rows.dtype}"
                    f" {tuple(rows.shape)}"
                )
            return Region("custom", size, tuple(map(tuple, rows.tolist())))
        if rows.numel():
            raise ValueError(f"region_offsets need RegionType.CUSTOM, got {self.region_type.name}")
        if self.region_type == RegionType.HYPER_CUBE:
            return Region("cube", size)
        if not all(k % 2 for k in size):
            raise ValueError(f"HYPER_CROSS needs an odd kernel_size, got {self.kernel_size}")
        return Region("cross", size)

    @functools.cached_property
    def _window(self) -> Window:
        steps = tuple(self.kernel_stride), tuple(self.kernel_dilation)
        return Window(self._region(), *steps, self.expand_coordinates)

    @functools.cached_property
    def _pooling_window(self) -> Window:
        """Pooling whose size is its stride takes the stride's cell, whatever else is asked."""
        window = self._window
        if window.region.size != window.stride or window.region.custom:
            return window
        return window._replace(region=Region("cell", window.stride), dilation=(1,) * self.dimension)

    @property
    def kernel_volume(self) -> int:
        return self._window.region.volume

    @property
    def requires_strided_coordinates(self) -> bool:
        """Whether all strides are 1, as in MinkowskiEngine, despite the name."""
        return max(self.kernel_stride) == 1

    def __repr__(self) -> str:
        return f"KernelGenerator({describe(self)})"


def describe(generator: KernelGenerator) -> str:
    text = (
        f"kernel_size={generator.kernel_size}, stride={generator.kernel_stride},"
        f" dilation={generator.kernel_dilation}"
    )
    if generator.region_type != RegionType.HYPER_CUBE:
        text += f", region_type={generator.region_type.name}"
    return text


class KernelRegion(NamedTuple):
    kernel_size: Any
    kernel_stride: Any
    kernel_dilation: Any
    region_type: RegionType
    offset: Any
    D: int


def convert_to_int_tensor(arg: Any, dimension: int) -> Tensor:
    """(dimension,) int32, of one integer or so many."""
    return torch.IntTensor(per_axis("arg", arg, dimension, -(2**31)))


def get_kernel_volume(
    region_type: RegionType,
    kernel_size: PerAxis,
    region_offset: Tensor | None,
    axis_types: Any,
    dimension: int,
) -> int:
    """The number of offsets of such a kernel."""
    return KernelGenerator(
        kernel_size, 1, 1, False, region_type, region_offset, False, axis_types, dimension
    ).kernel_volume


def convert_region_type(
    region_type: RegionType,
    tensor_stride: Any,
    kernel_size: PerAxis,
    up_stride: Any,
    dilation: Any,
    region_offset: Tensor | None,
    axis_types: Any,
    dimension: int,
    center: bool = True,
) -> tuple[RegionType, Tensor, int]:
    """The type, the offsets that were given, and their number."""
    volume = get_kernel_volume(region_type, kernel_size, region_offset, axis_types, dimension)
    return region_type, torch.IntTensor() if region_offset is None else region_offset, volume
