"""Stands in for `spconv.pytorch`: its tensor, convolutions, max pooling and containers."""

from ...nn import SparseModule
from .conv import (
    SparseConv3d,
    SparseConvolution,
    SparseConvTranspose3d,
    SparseInverseConv3d,
    SubMConv3d,
)
from .core import SparseConvTensor
from .modules import SparseSequential, ToDense
from .pool import SparseMaxPool, SparseMaxPool3d

__all__ = [
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseInverseConv3d",
    "SparseMaxPool",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
    "ToDense",
]
