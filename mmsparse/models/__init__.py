"""Detectors, segmentors and their parts. Configs name them through `registry.MODELS`."""

from mmsparse.models.anchor_head import AnchorHead
from mmsparse.models.base import Model
from mmsparse.models.batch import Batch
from mmsparse.models.bev import BEVBackbone, BEVNeck
from mmsparse.models.center_head import CenterHead
from mmsparse.models.minkunet import MinkUNet
from mmsparse.models.paconv_net import PAConvNet
from mmsparse.models.pillar_encoder import PillarEncoder
from mmsparse.models.point_transformer import PointTransformer
from mmsparse.models.point_transformer_v3 import PointTransformerV3
from mmsparse.models.sparse_encoder import SparseEncoder
from mmsparse.models.stratified_transformer import StratifiedTransformer
from mmsparse.models.voxel_detector import VoxelDetector
from mmsparse.models.voxel_segmentor import VoxelSegmentor

__all__ = [
    "AnchorHead",
    "BEVBackbone",
    "BEVNeck",
    "Batch",
    "CenterHead",
    "MinkUNet",
    "Model",
    "PAConvNet",
    "PillarEncoder",
    "PointTransformer",
    "PointTransformerV3",
    "SparseEncoder",
    "StratifiedTransformer",
    "VoxelDetector",
    "VoxelSegmentor",
]
