"""What the layers on a `PointSet` share."""

from itertools import pairwise

from torch import Tensor, nn

from ..ops.runtime.arguments import check_rows
from ..sparse.point_set import PointSet
from ..utils.checks import check_count
from .fusion import normalize


def check_features(features: Tensor, points: PointSet, channels: int) -> None:
    if not isinstance(points, PointSet):
        raise TypeError(f"points must be a PointSet, got {type(points).__name__}")
    if check_rows("features", features, points.xyz.shape[0]).shape[1] != channels:
        raise ValueError(f"the layer takes {channels} channels, got {features.shape[1]}")


class RowMLP(nn.Module):
    """Linear, batch norm and ReLU from each of `widths` to the next, on (N, C)."""

    ignores_spare_rows = "in inference"

    def __init__(self, *widths: int) -> None:
        super().__init__()
        for width in widths:
            check_count("each count of channels", width, 1)
        self.linears = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])

    def forward(self, x: Tensor) -> Tensor:
        for linear, norm in zip(self.linears, self.norms, strict=True):
            x = normalize(linear(x), norm)
        return x
