"""The plain layers of a second stage, on rows (N, C)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from mmsparse.nn.fusion import apply_linear, normalize


class LinearNorm(nn.Module):
    """A linear layer, a batch norm and, with `relu`, a ReLU."""

    ignores_spare_rows = True
    shields_from_spare_rows = ("linear", "norm")

    def __init__(self, in_channels: int, out_channels: int, relu: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm, self.relu = nn.BatchNorm1d(out_channels), relu
        nn.init.xavier_normal_(self.linear.weight)

    def forward(self, x: Tensor, count: Tensor | None = None) -> Tensor:
        """`count` (1,) says how many rows are in use, if some are spare."""
        x = self.linear(x) if count is None else apply_linear(self.linear, x, count)
        return normalize(x, self.norm, relu=self.relu, count=count)


class DenseStack(nn.Module):
    """A `LinearNorm` from each of `widths` to the next, with dropout between them.

    Its rows are proposals or keypoints, whose number is fixed, so none is spare. With `outputs`,
    it ends in a linear layer whose weights start with the deviation `std`, by default Xavier's.
    """

    ignores_spare_rows = True
    shields_from_spare_rows = ("output",)

    def __init__(
        self, widths: Sequence[int], dropout: float = 0.0, outputs: int = 0, std: float = 0.0
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(LinearNorm(*pair) for pair in pairwise(widths))
        self.dropout = dropout
        self.output = nn.Linear(widths[-1], outputs) if outputs else None
        if self.output is not None:
            nn.init.normal_(self.output.weight, std=std or (2 / (widths[-1] + outputs)) ** 0.5)
            nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(nn.functional.dropout(x, self.dropout, self.training) if depth else x)
        return x if self.output is None else self.output(x)
