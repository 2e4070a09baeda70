from .bev import BEVBoxSampler, BEVPool, BEVWarp
from .spline import GridPull, GridPush

__all__ = ["BEVBoxSampler", "BEVPool", "BEVWarp", "GridPull", "GridPush"]
