"""Pictures of scans and boxes."""

from mmsparse.visualization.bev import save_bev

__all__ = ["save_bev"]
