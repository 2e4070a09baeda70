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
from .bev import BEVBoxSampler, BEVPool, BEVWarp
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
from .paconv import AssignScoreWithK, PAConv
from .pointnet import FeaturePropagation, SetAbstraction
from .points import SparseInterpolate, SparseQuantize, SparseSlice
from .pool import SparseAvgPool, SparseMaxPool, SparseMaxPool3d, SparsePoolTranspose, SparseSumPool
from .sequential import SparseSequential
from .serialized_attention import SerializedAttention, SerializedPatches
from .sites import SparsePrune, SparseUnion
from .spline import GridPull, GridPush
from .stratified import StratifiedAttention
from .sync_norm import SparseBatchNorm, SparseSyncBatchNorm
from .vector_attention import PointTransformerAttention

__all__ = [
    "AssignScoreWithK",
    "BEVBoxSampler",
    "BEVPool",
    "BEVWarp",
    "FeaturePropagation",
    "GraphedInference",
    "GridPull",
    "GridPush",
    "PAConv",
    "PointTransformerAttention",
    "SerializedAttention",
    "SerializedPatches",
    "SetAbstraction",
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
    "StratifiedAttention",
    "SubMConv",
    "SubMConv3d",
    "prefetch_maps",
]
