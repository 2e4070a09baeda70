"""Detectors, segmentors and their parts. Configs name them through `registry.MODELS`."""

from mmsparse.models.anchor_head import AnchorHead
from mmsparse.models.base import Model
from mmsparse.models.batch import Batch
from mmsparse.models.bev import BEVBackbone, BEVNeck
from mmsparse.models.minkunet import MinkUNet
from mmsparse.models.sparse_encoder import SparseEncoder
from mmsparse.models.voxel_detector import VoxelDetector
from mmsparse.models.voxel_segmentor import VoxelSegmentor

__all__ = [
    "AnchorHead",
    "BEVBackbone",
    "BEVNeck",
    "Batch",
    "MinkUNet",
    "Model",
    "SparseEncoder",
    "VoxelDetector",
    "VoxelSegmentor",
]

# isort: off
from ._exports_pointmodels import *  # noqa: F403
from ._exports_pointmodels import __all__ as _pointmodels
from ._exports_zoo import *  # noqa: F403
from ._exports_zoo import __all__ as _zoo

__all__ += _pointmodels + _zoo
