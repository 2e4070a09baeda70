"""The vector attention of Point Transformer."""

from torch import Tensor, nn

from .. import ops
from ..sparse.point_set import PointSet
from ..utils.checks import check_count
from .fusion import normalize
from .point_parts import RowMLP, check_features


class PointTransformerAttention(nn.Module):
    """Attention over the nearest points, in which `share` channels have one weight between them.

    Args:
        channels: The width of the input and the output.
        neighbors: How many nearest points each point attends to.
        share: It must divide `channels`.
    """

    ignores_spare_rows = "in inference"

    def __init__(self, channels: int, neighbors: int = 16, share: int = 8) -> None:
        super().__init__()
        self.channels = check_count("channels", channels, 1)
        self.neighbors = check_count("neighbors", neighbors, 1)
        if channels % check_count("share", share, 1):
            raise ValueError(f"share ({share}) must divide channels ({channels})")
        groups = channels // share
        self.query, self.key, self.value = (nn.Linear(channels, channels) for _ in range(3))
        self.position_net = nn.Sequential(RowMLP(3, 3), nn.Linear(3, channels))
        self.norm = nn.BatchNorm1d(channels)
        # A bias would be the same for all neighbours, and vanish in the softmax.
        last = nn.Linear(groups, groups, bias=False)
        self.weight_net = nn.Sequential(RowMLP(channels, groups), last)

    def forward(self, features: Tensor, points: PointSet) -> Tensor:
        """Returns (N, channels), of `features` (N, channels) on `points`."""
        check_features(features, points, self.channels)
        rows, offsets = points.neighbors(self.neighbors)
        position = self.position_net(offsets.flatten(0, 1).to(features.dtype))
        difference = ops.vector_subtract(self.query(features), self.key(features), rows)
        weights = self.weight_net(normalize(position - difference.flatten(0, 1), self.norm))
        position, weights = position.unflatten(0, rows.shape), weights.unflatten(0, rows.shape)
        return ops.vector_aggregate(self.value(features), position, weights, rows, softmax=True)
