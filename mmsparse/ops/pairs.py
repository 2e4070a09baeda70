"""The list of (query, key) pairs that attention runs over."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from .operands import int32s
from .segment import Segments

MAX_PAIRS = 2**30 - 1


class Walk(NamedTuple):
    """The pairs grouped by one of their ends: PairWalk in attention.h."""

    starts: Tensor
    order: Tensor | None
    partners: Tensor
    rel_idx: Tensor | None
    num_partners: int


def _rows(name: str, count: int) -> int:
    if operator.index(count) < 0:
        raise ValueError(f"{name} must be 0 or more, got {count}")
    return operator.index(count)


class PairList:
    """Pair `e` joins row `queries[e]` of q to row `keys[e]` of k and v. Any order; repeats count.

    A pair with an end out of range is skipped, so -1 serves as padding. `rel_idx` (M, 3) gives its
    bin on each axis of the position tables, clamped to their length. The pairs are sorted once,
    when an op first needs that, so keep the object and do not change its tensors.
    """

    def __init__(
        self,
        queries: Tensor,  # (M,)
        keys: Tensor,  # (M,)
        num_queries: int,
        num_keys: int | None = None,  # by default, num_queries
        rel_idx: Tensor | None = None,
    ) -> None:
        self._hold(keys, num_queries, num_keys, rel_idx)
        self._queries: Tensor | None = int32s("queries", queries, (len(self),))

    @classmethod
    def from_offsets(
        cls,
        offsets: Tensor,  # (num_queries + 1,)
        keys: Tensor,  # (M,)
        num_keys: int | None = None,
        rel_idx: Tensor | None = None,
    ) -> "PairList":
        """Pairs that are sorted by query: `i` owns those from `offsets[i]` to `offsets[i + 1]`."""
        offsets = int32s("offsets", offsets, ("N + 1",))
        if not offsets.shape[0]:
            raise ValueError("offsets needs one entry more than there are queries, got none")
        pairs = cls.__new__(cls)
        pairs._hold(keys, offsets.shape[0] - 1, num_keys, rel_idx)
        pairs._queries = None
        pairs._by_query = Walk(offsets, None, pairs.keys, pairs.rel_idx, pairs.num_keys)
        return pairs

    def _hold(
        self, keys: Tensor, num_queries: int, num_keys: int | None, rel_idx: Tensor | None
    ) -> None:
        self.keys = int32s("keys", keys, ("M",))
        self.rel_idx = None if rel_idx is None else int32s("rel_idx", rel_idx, (len(self), 3))
        self.num_queries = _rows("num_queries", num_queries)
        self.num_keys = self.num_queries if num_keys is None else _rows("num_keys", num_keys)
        self._by_query: Walk | None = None
        self._by_key: Walk | None = None
        # The window and the step of a stratified list, which its layer must share.
        self._sizes: tuple[float, float] | None = None

    @property
    def queries(self) -> Tensor:
        """(M,) int32."""
        if self._queries is None:
            numbers = torch.arange(len(self), dtype=torch.int32, device=self.keys.device)
            offsets = self._query_walk().starts
            self._queries = torch.searchsorted(offsets, numbers, right=True, out_int32=True).sub_(1)
        return self._queries

    def _walk(self, rows: Tensor, count: int, partners: Tensor, num_partners: int) -> Walk:
        _, order, starts = Segments(rows, count)._grouped()
        return Walk(starts[:-1], order, partners, self.rel_idx, num_partners)

    def _query_walk(self) -> Walk:
        if self._by_query is None:
            self._by_query = self._walk(self.queries, self.num_queries, self.keys, self.num_keys)
        return self._by_query

    def _key_walk(self) -> Walk:
        if self._by_key is None:
            self._by_key = self._walk(self.keys, self.num_keys, self.queries, self.num_queries)
        return self._by_key

    def __len__(self) -> int:
        return self.keys.shape[0]

    def __repr__(self) -> str:
        return f"PairList({len(self)} pairs of {self.num_queries} queries and {self.num_keys} keys)"
