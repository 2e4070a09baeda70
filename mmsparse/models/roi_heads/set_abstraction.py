"""PointNet++'s pooling of a ball of neighbours, in bounded memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from mmsparse import ops
from mmsparse.models.checks import check_stages
from mmsparse.models.roi_heads.folded_norm import Sums, pair_sums, scale_and_shift
from mmsparse.models.roi_heads.neighbours import Neighbours, Places
from mmsparse.ops.runtime.precision import widened
from mmsparse.utils.checks import check_count, check_sizes

PIECE_VALUES = 2**24  # the most that a tensor of grouped features has


class BallPooling(nn.Module):
    """Two of linear, batch norm and ReLU on each neighbour's features and offset; then a maximum.

    The first layer meets the features before they are grouped. The rest runs on pieces of the
    centres, and the backward pass computes each piece again.
    """

    ignores_spare_rows = True
    shields_from_spare_rows = ("feature", "position", "norm", "second", "second_norm")

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.feature = nn.Linear(in_channels, channels, bias=False) if in_channels else None
        self.position = nn.Linear(3, channels, bias=False)
        self.norm = nn.BatchNorm1d(channels)
        self.second = nn.Linear(channels, channels, bias=False)
        self.second_norm = nn.BatchNorm1d(channels)
        for layer in filter(None, (self.feature, self.position)):  # they are parts of one matrix
            nn.init.normal_(layer.weight, std=(2 / (in_channels + 3)) ** 0.5)
        nn.init.kaiming_normal_(self.second.weight)

    def forward(self, features: Tensor, neighbours: Neighbours) -> Tensor:
        """(M, channels) from `features` (N, in_channels), whose spare rows must hold zeros."""
        projected = None if self.feature is None else self.feature(features)
        own, position = widened(projected), self.position.weight
        sums = pair_sums(neighbours, position, own) if self.norm.training else None
        scale, shift = scale_and_shift(self.norm, sums)
        if own is not None and projected is not None:
            own = (own * scale).to(projected.dtype)
        # With these signs the last norm keeps the order of values, so the maximum can come first.
        signs = torch.ones_like(shift).copysign(self.second_norm.weight.detach())
        weights = position * scale[:, None], shift, self.second.weight * signs[:, None]

        size = max(PIECE_VALUES // (neighbours.rows.shape[1] * len(shift)), 1)
        pieces = list(zip(*(field.split(size) for field in neighbours), strict=True))
        if len(pieces) > 1 and torch.is_grad_enabled():
            options: Any = dict(use_reentrant=False, preserve_rng_state=False)
            results = [checkpoint(self._pool, own, *piece, *weights, **options) for piece in pieces]
        else:
            results = [self._pool(own, rows, offsets, *weights) for rows, offsets in pieces]

        largest, sums = torch.cat([result[0] for result in results]), None
        if self.second_norm.training:
            values, squares = torch.stack([result[1] for result in results]).double().sum(0)
            sums = Sums(neighbours.rows.numel(), values * signs, squares)
        scale, shift = scale_and_shift(self.second_norm, sums)
        return torch.addcmul(shift, largest, scale * signs).relu().to(largest.dtype)

    def _pool(
        self,
        own: Tensor | None,
        rows: Tensor,
        offsets: Tensor,
        position: Tensor,
        shift: Tensor,
        second: Tensor,
    ) -> tuple[Tensor, Any]:
        """The second layer's maxima (M, C), and in training its sums and sums of squares (2, C)."""
        hidden = F.linear(offsets.to(position.dtype), position, shift)
        if own is not None:
            hidden = hidden + ops.gather_rows(own, rows)
        outputs = F.linear(hidden.relu_(), second)
        if not self.second_norm.training:
            return outputs.amax(1), None
        wide: Any = widened(outputs)
        largest = outputs.max(1).values  # its backward pass is cheaper than that of amax
        return largest, torch.stack([wide.sum((0, 1)), (wide * wide).sum((0, 1))])


class SetAbstraction(nn.Module):
    """A `BallPooling` for each of several radii, side by side.

    Args:
        name: The key of `settings`, for messages.
        in_channels: Of the features.
        settings: `radii`, as many counts of `neighbours`, and the `channels` of each ball.
    """

    ignores_spare_rows = True

    def __init__(self, name: str, in_channels: int, settings: Any) -> None:
        super().__init__()
        keys = {"radii", "neighbours", "channels"}
        if not isinstance(settings, Mapping) or set(settings) != keys:
            raise ValueError(
                f"{name} must be a dict of radii, neighbours and channels, not {settings!r}"
            )
        self.slots = check_stages(f"{name}.neighbours", settings["neighbours"])
        self.radii = check_sizes(f"{name}.radii", settings["radii"], len(self.slots))
        channels = check_count(f"{name}.channels", settings["channels"], 1)
        self.balls = nn.ModuleList(BallPooling(in_channels, channels) for _ in self.radii)
        self.out_channels = channels * len(self.radii)

    def search(self, places: Places, centres: Tensor) -> list[Neighbours]:
        """For each radius, the neighbours of `centres` (B, Q, 3) among `places`."""
        return [places.near(centres, *ball) for ball in zip(self.radii, self.slots, strict=True)]

    def forward(self, features: Tensor, found: Sequence[Neighbours]) -> Tensor:
        """(B * Q, out_channels) from `features` (N, in_channels) and what `search` has `found`."""
        return torch.cat(
            [ball(features, one) for ball, one in zip(self.balls, found, strict=True)], 1
        )
