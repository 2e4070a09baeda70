"""spconv's sparse tensor."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.runtime.tracing import tracing
from ...ops.sparse.kernel_map import KernelMap
from ...sparse import CoordSet, KernelSpec, SparseTensor
from .pairs import pair_tensors
from .repeats import repeats_of

# An attribute of sites whose coordinates a caller holds: the version that they had then.
LENT_VERSION = "_lent_version"


class ConvAlgo(enum.Enum):
    """All run the same kernels. In the functional API, passing one selects the 2.x layouts."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


def _lend(sites: CoordSet) -> Tensor:
    """The coordinates, for a caller who may write to them as spconv allows."""
    coords = sites.coords
    if not (tracing() or coords.is_inference()):  # those do not count their changes
        sites.__dict__.setdefault(LENT_VERSION, coords._version)
    return coords


def was_edited(sites: CoordSet) -> bool:
    """Whether the coordinates were changed in place, which makes the set's maps stale."""
    version = sites.__dict__.get(LENT_VERSION)
    if version is None or tracing():
        return False
    return not (sites.coords.is_inference() or version == sites.coords._version)


class IndiceData(NamedTuple):
    """What a layer with an `indice_key` leaves in `indice_dict`."""

    inputs: CoordSet
    outputs: CoordSet
    kernel_map: KernelMap
    spec: KernelSpec

    @property
    def indices(self) -> Tensor:
        return _lend(self.inputs)

    @property
    def out_indices(self) -> Tensor:
        return _lend(self.outputs)

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.inputs.spatial_shape or ())

    @property
    def out_spatial_shape(self) -> list[int]:
        return list(self.outputs.spatial_shape or ())

    @property
    def is_subm(self) -> bool:
        return self.spec.kind == "submanifold"

    @property
    def ksize(self) -> list[int]:
        return list(self.spec.size)

    @property
    def indice_pairs(self) -> Tensor:
        """(2, K, N), as in spconv 2."""
        return pair_tensors(self.kernel_map, offset_axis=1)[0]

    @property
    def indice_pair_num(self) -> Tensor:
        return (self.kernel_map.table >= 0).sum(0, dtype=torch.int32)


class SparseConvTensor(SparseTensor):
    """Arguments other than the first four and `indice_dict` tune spconv, and have no effect."""

    # On the class, so that the copy which every layer makes stays small.
    grid: Tensor | None = None
    voxel_num: Tensor | None = None
    benchmark = False
    benchmark_record = thrust_allocator = force_algo = _timer = None

    def __init__(
        self,
        features: Tensor,  # (N, C)
        indices: Tensor,  # (N, 1 + D) int32
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[str, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self._place(indices, spatial_shape, batch_size)
        super().__init__(features, self.sites)
        self.indice_dict = {} if indice_dict is None else indice_dict
        if grid is not None or voxel_num is not None or benchmark or force_algo is not None:
            self.grid, self.voxel_num = grid, voxel_num
            self.benchmark, self.force_algo = benchmark, force_algo

    def _place(self, indices: Tensor, spatial_shape: Sequence[int], batch_size: int) -> None:
        self.sites = CoordSet(indices, [int(extent) for extent in spatial_shape], batch_size)
        _lend(self.sites)

    def _current_sites(self) -> CoordSet:
        if was_edited(self.sites):
            self.indices = self.sites.coords
        return self.sites

    def site_sets(self) -> tuple[None, list[CoordSet]]:
        return None, [self._current_sites()]

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The sites of `x` (B, *spatial_shape, C) that have a channel other than zero."""
        if x.dim() < 3:
            raise ValueError(f"x must have shape (B, *spatial_shape, C), got {tuple(x.shape)}")
        indices = (x != 0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.int(), x.shape[1:-1], len(x))

    @property
    def indices(self) -> Tensor:
        return _lend(self.sites)

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._place(indices, self.spatial_shape, self.batch_size)

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.sites.spatial_shape or ())

    @spatial_shape.setter
    def spatial_shape(self, spatial_shape: Sequence[int]) -> None:
        self._place(self.sites.coords, spatial_shape, self.batch_size)

    @property
    def batch_size(self) -> int:
        return self.sites.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._place(self.sites.coords, self.spatial_shape, batch_size)

    @property
    def _features(self) -> Tensor:
        """Programs write to this to get round 2.x's read-only `features`."""
        return self.features

    @_features.setter
    def _features(self, features: Tensor) -> None:
        self.features = features

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def sparity(self) -> float:
        return len(self.sites) / self.spatial_size / self.batch_size

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        # Unchecked, since callers may set `indices` to match next. Layers check.
        return self.with_features(feature)

    def shadow_copy(self) -> "SparseConvTensor":
        return self.with_features(self.features)

    def minus(self) -> "SparseConvTensor":
        return self.with_features(-self.features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """The given rows, with an empty `indice_dict`."""
        require_exact_rows(self, "select_by_index")
        sites = CoordSet(self.sites.coords[valid_indices], self.spatial_shape, self.batch_size)
        return self.on_sites(self.features[valid_indices], sites)

    def find_indice_pair(self, key: str | None) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        repeats = repeats_of(self._current_sites())
        if repeats is not None:
            return SparseTensor(self.features[repeats.first], repeats.distinct).dense(
                channels_first
            )
        return super().dense(channels_first)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.with_features(
            self.features + (other if isinstance(other, Tensor) else other.features)
        )

    __radd__ = __add__

    def __iadd__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        # Not in the features' memory, which a fused layer may have saved for its backward pass.
        self.features = (self + other).features
        return self

    def on_sites(self, features: Tensor, sites: CoordSet) -> "SparseConvTensor":
        other = super().on_sites(features, sites)
        other.indice_dict = {}
        return other


def require_exact_rows(x: SparseTensor, who: str) -> None:
    if x.sites.count is not None:
        raise RuntimeError(f"{who} cannot run on the padded rows of a CUDA graph")


def scatter_nd(
    indices: Tensor,  # (..., D) distinct positions along the first D axes of `shape`
    updates: Tensor,  # (..., *shape[D:])
    shape: Sequence[int],
) -> Tensor:
    """Zeros of `shape`, with `updates` written in."""
    axes = indices.shape[-1]
    positions = indices.reshape(-1, axes).long()
    out = updates.new_zeros(tuple(shape))
    out[positions.unbind(1)] = updates.reshape(len(positions), *out.shape[axes:])
    return out
