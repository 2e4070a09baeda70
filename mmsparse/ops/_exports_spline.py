from .frustum import FrustumCells, bev_pool
from .spline import grid_count, grid_grad, grid_pull, grid_push, identity_grid
from .spline_prefilter import spline_coeff_nd

__all__ = [
    "FrustumCells",
    "bev_pool",
    "grid_count",
    "grid_grad",
    "grid_pull",
    "grid_push",
    "identity_grid",
    "spline_coeff_nd",
]
