from .paconv import AssignScoreWithK, PAConv
from .pointnet import FeaturePropagation, SetAbstraction
from .serialized_attention import SerializedAttention, SerializedPatches
from .vector_attention import PointTransformerAttention

__all__ = [
    "AssignScoreWithK",
    "FeaturePropagation",
    "PAConv",
    "PointTransformerAttention",
    "SerializedAttention",
    "SerializedPatches",
    "SetAbstraction",
]
