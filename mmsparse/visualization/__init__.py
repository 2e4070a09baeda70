"""Pictures of clouds, boxes and labels."""

from mmsparse.visualization.bev import save_bev
from mmsparse.visualization.draw import draw_cloud

__all__ = ["draw_cloud", "save_bev"]
