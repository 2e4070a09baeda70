"""spconv's sparse tensor, and its rules for `indice_key`."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...nn.layer import KernelLayer
from ...ops.kernel_map import KernelMap
from ...sparse import CoordSet, KernelSpec, SparseTensor
from ...sparse.coord_set import require_same_sites


class IndiceData(NamedTuple):
    """What a layer with an `indice_key` leaves in `indice_dict`."""

    inputs: CoordSet
    outputs: CoordSet
    kernel_map: KernelMap
    spec: KernelSpec


class SparseConvTensor(SparseTensor):
    """Arguments other than the first four and `indice_dict` tune spconv, and are ignored."""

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
        super().__init__(features, indices, spatial_shape, batch_size)
        self.indice_dict = {} if indice_dict is None else indice_dict

    @property
    def indices(self) -> Tensor:
        return self.sites.coords

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self.sites = CoordSet(indices, self.sites.spatial_shape, self.batch_size)

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.sites.spatial_shape)

    @spatial_shape.setter
    def spatial_shape(self, spatial_shape: Sequence[int]) -> None:
        self.sites = CoordSet(self.indices, spatial_shape, self.batch_size)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        # Unchecked, since callers may set `indices` to match next. Layers check.
        return self._with(feature)

    def shadow_copy(self) -> "SparseConvTensor":
        return self._with(self.features)

    def find_indice_pair(self, key: str | None) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self._with(self.features + (other if isinstance(other, Tensor) else other.features))

    __radd__ = __add__

    def _moved(self, features: Tensor, sites: CoordSet) -> "SparseConvTensor":
        other = super()._moved(features, sites)
        other.indice_dict = {}
        return other


class KeyedLayer(KernelLayer):
    """Finds maps by geometry, as every layer does, so a stale key cannot give a wrong map.

    Keys only pair inverse layers with the layers that they undo.
    """

    def _enter(self, x: SparseTensor) -> tuple[KernelMap, SparseTensor]:
        if not isinstance(x, SparseConvTensor):
            raise TypeError(
                f"{type(self).__name__} takes a SparseConvTensor, got {type(x).__name__}"
            )
        key, out = self.indice_key, x._with(x.features)
        stored = x.find_indice_pair(key)
        if (
            stored is not None
            and stored.spec != self.spec
            and stored.spec.volume != self.spec.volume
        ):
            raise ValueError(
                f"indice_key {key!r} belongs to a kernel of size {stored.spec.size}, not"
                f" {self.spec.size}"
            )
        if self.inverse:
            if stored is None or stored.spec.kind == "submanifold":
                raise ValueError(
                    f"indice_key {key!r} names no strided layer before this inverse one"
                )
            require_same_sites(x.sites, stored.outputs, f"indice_key {key!r}")
            out.sites = stored.inputs
            return stored.kernel_map.transposed(), out
        if stored is not None and stored.inputs is x.sites and stored.spec != self.spec:
            return self._borrow(stored, out)
        kernel_map, out.sites = x.sites.kernel_map(self.spec)
        if key is not None and (stored is None or stored.kernel_map is not kernel_map):
            found = IndiceData(x.sites, out.sites, kernel_map, self.spec)
            out.indice_dict = {**x.indice_dict, key: found}
        return kernel_map, out

    def _borrow(self, stored: IndiceData, out: SparseConvTensor) -> tuple[KernelMap, SparseTensor]:
        """spconv 1 lends a key's map to any kernel of equal volume, and checkpoints rely on it."""
        mine, theirs = self.spec, stored.spec
        if mine.kind != theirs.kind or mine.size == theirs.size:
            raise ValueError(f"indice_key {self.indice_key!r} belongs to {theirs}, not {mine}")
        warnings.warn(
            f"indice_key {self.indice_key!r} was made for kernel_size {theirs.size}; as in spconv,"
            f" this layer of kernel_size {mine.size} uses those neighbours",
            stacklevel=2,
        )
        out.sites = stored.outputs
        return stored.kernel_map, out
