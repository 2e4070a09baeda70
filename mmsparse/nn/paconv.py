"""Position-adaptive convolution."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import ops
from ..sparse.point_set import Neighbors, PointSet
from ..utils.checks import check_count
from .fusion import normalize
from .point_parts import RowMLP, check_features


class AssignScoreWithK(nn.Module):
    """`ops.assign_score_withk` as a layer.

    Args:
        aggregate: "sum", "avg" or "max", over the M kernels.
    """

    def __init__(self, aggregate: str = "sum") -> None:
        super().__init__()
        if aggregate not in ("sum", "avg", "max"):
            raise ValueError(f"aggregate must be 'sum', 'avg' or 'max', not {aggregate!r}")
        self.aggregate = aggregate

    def forward(
        self,
        scores: Tensor,
        point_features: Tensor,
        center_features: Tensor,
        knn_idx: Tensor,
    ) -> Tensor:
        """Mixes M kernels for each of the K neighbours of P points.

        Args:
            scores: (B, P, K, M).
            point_features, center_features: (B, N, M, O).
            knn_idx: (B, P, K) rows.

        Returns:
            (B, O, P, K).
        """
        return ops.assign_score_withk(
            scores, point_features, center_features, knn_idx, self.aggregate
        )


class PAConv(nn.Module):
    """`max_j relu(norm(sum_m s_ijm ((f_j - f_i) U_m + f_j V_m)))` over the nearest points j of i.

    Args:
        in_channels, out_channels: The widths of the input and the output.
        stride: One in so many points is kept, by furthest point sampling.
        neighbors: How many nearest points each of those sees.
        num_kernels: How many pairs of U and V there are.
        score_channels: The hidden widths of the MLP behind the scores s.
        score_position: Whose position that MLP sees before the offset and its length: "center",
            "neighbor" or None.
        use_xyz: Put each neighbour's offset before its features.

    Attributes:
        bank: (num_kernels, out_channels, 2, C): U and V, transposed.
    """

    ignores_spare_rows = "in inference"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        neighbors: int = 32,
        num_kernels: int = 16,
        score_channels: Sequence[int] = (8, 16, 16),
        score_position: str | None = "center",
        use_xyz: bool = False,
    ) -> None:
        super().__init__()
        if score_position not in ("center", "neighbor", None):
            raise ValueError(
                f"score_position must be 'center', 'neighbor' or None, not {score_position!r}"
            )
        self.in_channels = check_count("in_channels", in_channels, 0 if use_xyz else 1)
        self.stride = check_count("stride", stride, 1)
        self.neighbors = check_count("neighbors", neighbors, 1)
        self.score_position, self.use_xyz = score_position, use_xyz
        check_count("out_channels", out_channels, 1)
        check_count("num_kernels", num_kernels, 1)
        widths = [7 if score_position else 4, *score_channels]
        self.score_net = nn.Sequential(RowMLP(*widths), nn.Linear(widths[-1], num_kernels))
        width = in_channels + 3 * use_xyz
        self.bank = nn.Parameter(torch.empty(num_kernels, out_channels, 2, width))
        nn.init.normal_(self.bank, std=1 / math.sqrt(width))
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, features: Tensor, points: PointSet) -> Tensor:
        """Returns (P, out_channels) on `points.sample(stride)`, of `features` (N, in_channels)."""
        check_features(features, points, self.in_channels)
        near = points.neighbors(self.neighbors, self.stride)
        scores = self._scores(near, points.sample(self.stride).xyz)
        u, v = self.bank.flatten(0, 1).unbind(1)
        if self.use_xyz:
            # Offsets arise as differences of transformed positions, which 16 bits would lose.
            with torch.autocast(features.device.type, enabled=False):
                features = torch.cat([points.xyz.to(u.dtype), features.to(u.dtype)], 1)
                of_centre = torch.cat([u[:, :3] + v[:, :3], u[:, 3:]], 1)
                edges = self._mix(features, u + v, of_centre, scores, near.rows)
        else:
            edges = self._mix(features, u + v, u, scores, near.rows)
        edges = normalize(edges.flatten(2).squeeze(0).T, self.norm)
        return edges.unflatten(0, near.rows.shape).max(1).values

    def _mix(
        self, features: Tensor, of_point: Tensor, of_centre: Tensor, scores: Tensor, rows: Tensor
    ) -> Tensor:  # -> (1, out_channels, P, K)
        shape = 1, features.shape[0], *self.bank.shape[:2]
        point, centre = (F.linear(features, weight).view(shape) for weight in (of_point, of_centre))
        return ops.assign_score_withk(scores[None].to(point.dtype), point, centre, rows[None])

    def _scores(self, near: Neighbors, centres: Tensor) -> Tensor:  # -> (P, K, num_kernels)
        offsets = near.offsets
        parts = [offsets, torch.linalg.vector_norm(offsets, dim=2, keepdim=True)]
        if self.score_position == "center":
            parts.insert(0, centres[:, None].expand_as(offsets))
        elif self.score_position == "neighbor":
            parts.insert(0, centres[:, None] + offsets)
        logits = self.score_net(torch.cat(parts, 2).flatten(0, 1).to(self.bank.dtype))
        return logits.softmax(1, dtype=logits.dtype).unflatten(0, near.rows.shape)


def kernel_similarity(layers: Sequence[PAConv]) -> Tensor:
    """The summed squared cosines between the kernels of each of `layers`, which have as many."""
    banks = [layer.bank.flatten(1) for layer in layers]
    with torch.autocast(banks[0].device.type, enabled=False):
        products = torch.stack([bank @ bank.T for bank in banks])
        squares = products.diagonal(dim1=1, dim2=2).clamp_min(1e-12)
        return (products.square() / (squares[:, None] * squares[:, :, None])).triu(1).sum()
