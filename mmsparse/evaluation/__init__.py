"""Scores for detection and segmentation, all in percent. Importing this registers the metrics."""

from mmsparse.evaluation.base import Metric
from mmsparse.evaluation.box_ap import BoxAPMetric
from mmsparse.evaluation.kitti import KittiMetric, evaluate_kitti
from mmsparse.evaluation.nuscenes import NuScenesMetric
from mmsparse.evaluation.segmentation import SegmentationMetric
from mmsparse.evaluation.tracking import evaluate_tracks

__all__ = [
    "BoxAPMetric",
    "KittiMetric",
    "Metric",
    "NuScenesMetric",
    "SegmentationMetric",
    "evaluate_kitti",
    "evaluate_tracks",
]
