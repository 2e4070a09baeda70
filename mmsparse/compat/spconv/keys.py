"""spconv's rules for `indice_key`, and for the geometry of a layer."""

import warnings
from typing import Any

import torch

from ...nn.layer import KernelLayer
from ...ops.runtime.tracing import tracing
from ...ops.sparse.kernel_map import KernelMap
from ...sparse import CoordSet, KernelSpec, SparseTensor
from ...sparse.coord_set import require_same_sites
from ...sparse.kernel_spec import PerAxis, per_axis
from .core import LENT_VERSION, IndiceData, SparseConvTensor, was_edited
from .modules import SparseModule
from .order import sorted_kernel_map
from .repeats import repeats_of

_VOXEL_COUNT = "max_num_voxels_during_training"


def kernel_spec(
    ndim: int,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis = 0,
    subm: bool = False,
    transposed: bool = False,
) -> KernelSpec:
    kind = "submanifold" if subm else "transposed" if transposed else "regular"
    spec = KernelSpec.make(kind, ndim, kernel_size, stride, padding, dilation)
    if kind != "transposed":
        return spec
    # spconv's output shape leaves dilation out.
    extras = per_axis("output_padding", output_padding, ndim, 0)
    sizes = zip(extras, spec.size, spec.dilation, strict=True)
    return spec._replace(output_padding=tuple(p - (k - 1) * (d - 1) for p, k, d in sizes))


def _is_rebuilt(sites: CoordSet, original: CoordSet) -> bool:
    """Whether `sites` were made anew from the very `indices` of `original`."""
    return (
        sites.coords is original.coords
        and (sites.spatial_shape, sites.batch_size) == (original.spatial_shape, original.batch_size)
        and not was_edited(original)
    )


class KeyedLayer(KernelLayer, SparseModule):
    """Finds maps by geometry, as every layer does, so a stale key cannot give a wrong map.

    Keys only pair inverse layers with the layers that they undo.
    """

    record_voxel_count = _counts_voxels = False

    def _describe(self, stride: PerAxis, padding: PerAxis, record_voxel_count: bool) -> None:
        """Sets the attributes that spconv's layers have."""
        spec = self.spec
        self.ndim, self.subm = len(spec.size), spec.kind == "submanifold"
        self.kernel_size, self.dilation = list(spec.size), list(spec.dilation)
        self.stride = list(per_axis("stride", stride, self.ndim, 1))
        self.padding = list(per_axis("padding", padding, self.ndim, 0))
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not self.subm and not self.inverse:
            self._counts_voxels = True
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> torch.Tensor | None:
        return self._buffers.get(_VOXEL_COUNT)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if self._counts_voxels:
            state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def map_from(self, sites: CoordSet) -> tuple[KernelMap, CoordSet]:
        if self.spec not in sites.maps and (repeats := repeats_of(sites)) is not None:
            return repeats.kernel_map(sites, self.spec)
        return sorted_kernel_map(sites, self.spec)

    def enter(self, x: SparseTensor, sites: Any = None) -> tuple[KernelMap, SparseTensor]:
        if not isinstance(x, SparseConvTensor):
            raise TypeError(
                f"{type(self).__name__} takes a SparseConvTensor, got {type(x).__name__}"
            )
        # No caller gives `sites`: to spconv, a second argument means something else.
        sites = x._current_sites() if LENT_VERSION in x.sites.__dict__ else x.sites
        key, spec = self.indice_key, self.spec
        out, stored = x.with_features(x.features), x.indice_dict.get(key)  # type: ignore[arg-type]
        if self.inverse:
            return self._undo(stored, out)
        if stored is not None:
            if stored.inputs is sites or _is_rebuilt(sites, stored.inputs):
                if stored.spec != spec:
                    self._borrow(stored)
                out.sites = stored.outputs
                return stored.kernel_map, out
            self._require_volume(stored)
            if not tracing() and len(stored.inputs) != len(sites):
                raise ValueError(
                    f"indice_key {key!r} belongs to a tensor of {len(stored.inputs)} rows, not"
                    f" {len(sites)}; layers on other sites need another key"
                )
        kernel_map, out.sites = self.map_from(sites)
        if was_edited(out.sites):  # by whoever had this layer's output before
            del sites.maps[spec]
            kernel_map, out.sites = self.map_from(sites)
        if key is not None:
            out.indice_dict = {**x.indice_dict, key: IndiceData(sites, out.sites, kernel_map, spec)}
        if self._counts_voxels:
            count = out.sites.count
            self.get_buffer(_VOXEL_COUNT).clamp_(min=len(out.sites) if count is None else count)
        return kernel_map, out

    def _require_volume(self, stored: IndiceData) -> None:
        if stored.spec.size != self.spec.size and stored.spec.volume != self.spec.volume:
            raise ValueError(
                f"indice_key {self.indice_key!r} belongs to a kernel of size {stored.spec.size},"
                f" not {self.spec.size}"
            )

    def _undo(
        self, stored: IndiceData | None, out: SparseConvTensor
    ) -> tuple[KernelMap, SparseTensor]:
        key = self.indice_key
        if stored is None or stored.spec.kind == "submanifold":
            raise ValueError(f"indice_key {key!r} names no strided layer before this inverse one")
        self._require_volume(stored)
        require_same_sites(out.sites, stored.outputs, f"indice_key {key!r}")
        out.sites = stored.inputs
        return stored.kernel_map.transposed(), out

    def _borrow(self, stored: IndiceData) -> None:
        """spconv 1 lends a key's map to any kernel of equal volume, and checkpoints rely on it."""
        self._require_volume(stored)
        mine, theirs = self.spec, stored.spec
        if mine.kind != theirs.kind or mine.size == theirs.size:
            raise ValueError(f"indice_key {self.indice_key!r} belongs to {theirs}, not {mine}")
        warnings.warn(
            f"indice_key {self.indice_key!r} was made for kernel_size {theirs.size}; as in spconv,"
            f" this layer of kernel_size {mine.size} uses those neighbours",
            stacklevel=2,
        )
