"""Scores for detection and segmentation, all in percent. Importing this registers the metrics."""

from mmsparse.evaluation.box_ap import BoxAPMetric
from mmsparse.evaluation.kitti import KittiMetric, evaluate_kitti
from mmsparse.evaluation.segmentation import SegmentationMetric

__all__ = ["BoxAPMetric", "KittiMetric", "SegmentationMetric", "evaluate_kitti"]
