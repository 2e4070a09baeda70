"""The transformer layer in which queries attend to each other, and then to a map's cells."""

from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    """Multi-head attention whose keys and values come from the same rows."""

    ignores_spare_rows = True  # its shapes are fixed

    def __init__(self, channels: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(channels, 3 * channels)
        self.output = nn.Linear(channels, channels)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.output.bias)

    def forward(self, queries: Tensor, sources: Tensor) -> Tensor:
        """(B, Q, C) from `queries` (B, Q, C) and `sources` (B, S, C)."""
        weight, bias, width = self.qkv.weight, self.qkv.bias, queries.shape[2]
        keys, values = F.linear(sources, weight[width:], bias[width:]).chunk(2, 2)
        parts = F.linear(queries, weight[:width], bias[:width]), keys, values
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training)
        return self.output(mixed.transpose(1, 2).flatten(2))


class QueryDecoder(nn.Module):
    """Self-attention, cross-attention and an MLP, each with a shortcut and then a layer norm."""

    ignores_spare_rows = True  # its shapes are fixed

    def __init__(
        self, channels: int, heads: int, mlp_channels: int, dropout: float, norm: dict
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.query_position = row_mlp(2, channels, channels, norm)
        self.cell_position = row_mlp(2, channels, channels, norm)
        self.self_attention = Attention(channels, heads, dropout)
        self.cross_attention = Attention(channels, heads, dropout)
        self.linear1 = nn.Linear(channels, mlp_channels)
        self.linear2 = nn.Linear(mlp_channels, channels)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(channels) for _ in range(3))
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)

    def forward(
        self, queries: Tensor, query_places: Tensor, cells: Tensor, cell_places: Tensor
    ) -> Tensor:
        """The new `queries` (B, Q, C) at (B, Q, 2), given `cells` (B, S, C) at (S, 2)."""
        position = self.query_position(query_places.flatten(0, 1)).view_as(queries)
        placed = queries + position
        queries = self.norm1(queries + self._drop(self.self_attention(placed, placed)))
        seen = self.cross_attention(queries + position, cells + self.cell_position(cell_places))
        queries = self.norm2(queries + self._drop(seen))
        hidden = self._drop(self.linear1(queries).relu())
        return self.norm3(queries + self._drop(self.linear2(hidden)))

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout, self.training)


def row_mlp(before: int, hidden: int, after: int, norm: dict) -> nn.Sequential:
    """Two linear layers on (N, C) rows, with a batch norm and a ReLU between them."""
    first, between = nn.Linear(before, hidden, bias=False), nn.BatchNorm1d(hidden, **norm)
    return nn.Sequential(first, between, nn.ReLU(inplace=True), nn.Linear(hidden, after))
