"""Detectors, segmentors and their parts. Configs name them through `registry.MODELS`."""

from mmsparse.models.backbones.bev_backbone import BEVBackbone
from mmsparse.models.backbones.minkunet import MinkUNet
from mmsparse.models.backbones.paconv_net import PAConvNet
from mmsparse.models.backbones.point_transformer import PointTransformer
from mmsparse.models.backbones.point_transformer_v3 import PointTransformerV3
from mmsparse.models.backbones.stratified_transformer import StratifiedTransformer
from mmsparse.models.base import Model, build_model
from mmsparse.models.dense_heads.anchor_head import AnchorHead
from mmsparse.models.dense_heads.base import BoxHead
from mmsparse.models.dense_heads.center_head import CenterHead
from mmsparse.models.dense_heads.sparse_center_head import SparseCenterHead
from mmsparse.models.dense_heads.transfusion_head import QueryOutputs, TransFusionHead
from mmsparse.models.detectors.voxel_detector import VoxelDetector
from mmsparse.models.encoders.base import Encoder, Pillars
from mmsparse.models.encoders.pillar_encoder import PillarEncoder
from mmsparse.models.encoders.sparse_encoder import SparseEncoder
from mmsparse.models.encoders.voxelnext_encoder import VoxelNeXtEncoder
from mmsparse.models.losses.detection import (
    BoxLoss,
    DirectionLoss,
    FocalLoss,
    GaussianFocalLoss,
    L1Loss,
    ScoreLoss,
    SmoothL1Loss,
)
from mmsparse.models.losses.segmentation import (
    CrossEntropyLoss,
    DiceLoss,
    LovaszLoss,
    SegmentationLoss,
    SoftmaxFocalLoss,
)
from mmsparse.models.necks.bev_neck import BEVNeck
from mmsparse.models.parts import FeatureLayout, Features, Scale
from mmsparse.models.roi_heads.base import FirstStage, RawPoints, RoIHead, TrueBoxes
from mmsparse.models.roi_heads.grid_head import GridRoIHead
from mmsparse.models.roi_heads.keypoint_pooling import KeypointPooling
from mmsparse.models.roi_heads.pooling import RoIPooling
from mmsparse.models.roi_heads.voxel_pooling import VoxelPooling
from mmsparse.models.segmentors.heads import LinearHead, SegmentationHead
from mmsparse.models.segmentors.point_branch import PointBranch
from mmsparse.models.segmentors.voxel_segmentor import VoxelSegmentor
from mmsparse.models.task_modules.anchor_assigner import Matches, MaxIoUAssigner
from mmsparse.models.task_modules.box_coding import DeltaBoxCoder
from mmsparse.models.task_modules.center_coding import CenterBoxCoder
from mmsparse.models.task_modules.peak_assigner import PeakAssigner
from mmsparse.models.task_modules.query_assigner import HungarianAssigner
from mmsparse.models.task_modules.samplers import ProposalSampler, RandomSampler, TakeAllSampler
from mmsparse.models.task_modules.site_assigner import NearestSiteAssigner
from mmsparse.models.task_modules.suppression import (
    Candidates,
    Detections,
    Suppression,
    checked_scores,
    suppress,
)
from mmsparse.structures.batch import Batch

__all__ = [
    "AnchorHead",
    "BEVBackbone",
    "BEVNeck",
    "Batch",
    "BoxHead",
    "BoxLoss",
    "Candidates",
    "CenterBoxCoder",
    "CenterHead",
    "CrossEntropyLoss",
    "DeltaBoxCoder",
    "Detections",
    "DiceLoss",
    "DirectionLoss",
    "Encoder",
    "FeatureLayout",
    "Features",
    "FirstStage",
    "FocalLoss",
    "GaussianFocalLoss",
    "GridRoIHead",
    "HungarianAssigner",
    "KeypointPooling",
    "L1Loss",
    "LinearHead",
    "LovaszLoss",
    "Matches",
    "MaxIoUAssigner",
    "MinkUNet",
    "Model",
    "NearestSiteAssigner",
    "PAConvNet",
    "PeakAssigner",
    "PillarEncoder",
    "Pillars",
    "PointBranch",
    "PointTransformer",
    "PointTransformerV3",
    "ProposalSampler",
    "QueryOutputs",
    "RandomSampler",
    "RawPoints",
    "RoIHead",
    "RoIPooling",
    "Scale",
    "ScoreLoss",
    "SegmentationHead",
    "SegmentationLoss",
    "SmoothL1Loss",
    "SoftmaxFocalLoss",
    "SparseCenterHead",
    "SparseEncoder",
    "StratifiedTransformer",
    "Suppression",
    "TakeAllSampler",
    "TransFusionHead",
    "TrueBoxes",
    "VoxelDetector",
    "VoxelNeXtEncoder",
    "VoxelPooling",
    "VoxelSegmentor",
    "build_model",
    "checked_scores",
    "suppress",
]
