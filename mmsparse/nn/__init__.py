"""Sparse layers. `mmsparse.registry.MODELS` builds each of them by name."""

from .blocks import SparseBasicBlock, SparseConvModule
from .conv import SparseConv3d, SparseConvTranspose3d, SparseInverseConv3d, SubMConv3d
from .graphed import GraphedInference
from .layer import SparseModule, prefetch_maps
from .pool import SparseMaxPool, SparseMaxPool3d
from .sequential import SparseSequential

__all__ = [
    "GraphedInference",
    "SparseBasicBlock",
    "SparseConv3d",
    "SparseConvModule",
    "SparseConvTranspose3d",
    "SparseInverseConv3d",
    "SparseMaxPool",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
    "prefetch_maps",
]
