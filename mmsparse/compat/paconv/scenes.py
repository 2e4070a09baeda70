"""`paconv_lib.functional`, whose function mmcv took over."""

from ...ops import assign_score_withk

__all__ = ["assign_score_withk"]
