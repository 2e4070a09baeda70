"""Scores for detection and segmentation, all in percent. Importing this registers the metrics."""

from mmsparse.evaluation.box_ap import BoxAPMetric
from mmsparse.evaluation.kitti import KittiMetric, evaluate_kitti
from mmsparse.evaluation.segmentation import SegmentationMetric

__all__ = ["BoxAPMetric", "KittiMetric", "SegmentationMetric", "evaluate_kitti"]

# isort: off
from ._exports_zoo import *  # noqa: E402, F403
from ._exports_zoo import __all__ as _zoo  # noqa: E402
from ._exports_owndata import *  # noqa: E402, F403
from ._exports_owndata import __all__ as _owndata  # noqa: E402

__all__ += _zoo + _owndata
