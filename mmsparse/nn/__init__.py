"""Sparse layers. `mmsparse.registry.MODELS` builds each of them by name."""

from .batchwise import (
    SparseBroadcastAdd,
    SparseBroadcastConcat,
    SparseBroadcastMultiply,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseGlobalSumPool,
    SparseInstanceNorm,
)
from .blocks import SparseBasicBlock, SparseConvModule
from .conv import (
    SparseChannelwiseConv,
    SparseConv,
    SparseConv3d,
    SparseConvTranspose,
    SparseConvTranspose3d,
    SparseInverseConv,
    SparseInverseConv3d,
    SubMConv,
    SubMConv3d,
)
from .graphed import GraphedInference
from .layer import SparseModule, prefetch_maps
from .points import SparseInterpolate, SparseQuantize, SparseSlice
from .pool import SparseAvgPool, SparseMaxPool, SparseMaxPool3d, SparsePoolTranspose, SparseSumPool
from .sequential import SparseSequential
from .sites import SparsePrune, SparseUnion
from .sync_norm import SparseBatchNorm, SparseSyncBatchNorm

__all__ = [
    "GraphedInference",
    "SparseAvgPool",
    "SparseBasicBlock",
    "SparseBatchNorm",
    "SparseBroadcastAdd",
    "SparseBroadcastConcat",
    "SparseBroadcastMultiply",
    "SparseChannelwiseConv",
    "SparseConv",
    "SparseConv3d",
    "SparseConvModule",
    "SparseConvTranspose",
    "SparseConvTranspose3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseGlobalSumPool",
    "SparseInstanceNorm",
    "SparseInterpolate",
    "SparseInverseConv",
    "SparseInverseConv3d",
    "SparseMaxPool",
    "SparseMaxPool3d",
    "SparseModule",
    "SparsePoolTranspose",
    "SparsePrune",
    "SparseQuantize",
    "SparseSequential",
    "SparseSlice",
    "SparseSumPool",
    "SparseSyncBatchNorm",
    "SparseUnion",
    "SubMConv",
    "SubMConv3d",
    "prefetch_maps",
]

# isort: off
from ._exports_attention import *  # noqa: F403
from ._exports_attention import __all__ as _attention
from ._exports_pointmodels import *  # noqa: F403
from ._exports_pointmodels import __all__ as _pointmodels
from ._exports_spline import *  # noqa: F403
from ._exports_spline import __all__ as _spline

__all__ += _attention + _pointmodels + _spline
