"""Scores for detection and segmentation, all in percent. Importing this registers the metrics."""

from mmsparse.evaluation.box_ap import BoxAPMetric
from mmsparse.evaluation.kitti import KittiMetric, evaluate_kitti
from mmsparse.evaluation.segmentation import SegmentationMetric

__all__ = ["BoxAPMetric", "KittiMetric", "SegmentationMetric", "evaluate_kitti"]

# isort: off
from ._exports_zoo import *  # noqa: F403
from ._exports_zoo import __all__ as _zoo
from ._exports_owndata import *  # noqa: F403
from ._exports_owndata import __all__ as _owndata

__all__ += _zoo + _owndata
