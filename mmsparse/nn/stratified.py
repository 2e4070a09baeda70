"""The window attention of Stratified Transformer."""

import torch
from torch import Tensor, nn

from ..ops.attention.fused import pair_attention
from ..ops.attention.pairs import PairList
from ..ops.attention.stratified import table_length
from ..ops.runtime.arguments import floats
from ..utils.checks import check_count


class StratifiedAttention(nn.Module):
    """Multi-head attention over `ops.stratified_pairs` of the same `window_size` and `quant_size`.

    `rel_query`, `rel_key` and `rel_value` say which learned position tables there are. `scale`
    multiplies the queries; by default it is `(channels / num_heads) ** -0.5`.

    Args:
        channels: The width of the input and the output.
        num_heads: It must divide `channels`.
        qkv_bias: Whether the projection to queries, keys and values has a bias.
    """

    ignores_spare_rows = "in inference"

    def __init__(
        self,
        channels: int,
        num_heads: int,
        window_size: float,
        quant_size: float,
        rel_query: bool = True,
        rel_key: bool = True,
        rel_value: bool = True,
        qkv_bias: bool = True,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.channels = check_count("channels", channels, 1)
        self.num_heads = check_count("num_heads", num_heads, 1)
        if channels % num_heads:
            raise ValueError(f"num_heads ({num_heads}) must divide channels ({channels})")
        self.window_size, self.quant_size, self.scale = window_size, quant_size, scale
        shape = table_length(window_size, quant_size), num_heads, channels // num_heads, 3

        def table(wanted: bool) -> nn.Parameter | None:
            if not wanted:
                return None
            return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02))

        self.qkv = nn.Linear(channels, 3 * channels, bias=qkv_bias)
        self.table_q, self.table_k, self.table_v = map(table, (rel_query, rel_key, rel_value))
        self.proj = nn.Linear(channels, channels)

    def forward(self, features: Tensor, pairs: PairList) -> Tensor:
        """Returns (N, channels), of `features` (N, channels) on the points of `pairs`."""
        if not isinstance(pairs, PairList):
            raise TypeError(f"pairs must be a PairList, got {type(pairs).__name__}")
        sizes, theirs = (self.window_size, self.quant_size), pairs.stratified_sizes
        if theirs and any(abs(a - b) > 1e-9 * b for a, b in zip(theirs, sizes, strict=True)):
            raise ValueError(
                f"the pairs have a window_size and quant_size of {theirs}, the layer {sizes}"
            )
        floats("features", features, (pairs.num_queries, self.channels))
        q, k, v = self.qkv(features).unflatten(1, (3, self.num_heads, -1)).unbind(1)
        out = pair_attention(q, k, v, pairs, self.table_q, self.table_k, self.table_v, self.scale)
        return self.proj(out.flatten(1))

    def extra_repr(self) -> str:
        return (
            f"{self.channels}, num_heads={self.num_heads}, window_size={self.window_size},"
            f" quant_size={self.quant_size}"
        )
