"""Which input row feeds which output row through each kernel offset."""

import torch
from torch import Tensor

from ..ext_loader import ext
from ..runtime.tracing import Composite, kept_with

# Rows are sorted in segments, so that the features which a run of tiles gathers stay in L2.
_SEGMENT_ROWS = 1 << 18
# Below this many table cells times channels, sorting costs more than it saves.
_LEAST_WORK_TO_SORT = 60_000_000
# From this many rows, a symmetric map is worth the last byte of its keys.
_LEAST_ROWS_TO_SORT_FULLY = 1 << 17
# Below this many output values, listing a sorted table in tiles costs more than it saves.
_LEAST_OUTPUT_TO_LIST = 3_500_000


class _Tensors:
    """What a map shares with its transpose. Lists hold the forward side, then the other."""

    __slots__ = ("counts", "orders", "pair_lists", "rows", "tables", "tile_lists")

    def __init__(self, table: Tensor, sources: int, counts: tuple[Tensor | None, ...]) -> None:
        self.tables: list[Tensor | None] = [table, None]
        self.orders: list[Tensor | None] = [None, None]
        self.tile_lists: list[Tensor | None] = [None, None]
        self.rows = (table.shape[0], sources)
        self.counts = counts
        self.pair_lists: tuple[Tensor, Tensor] | None = None


class KernelMap(Composite):
    """Which input row feeds which output row through each of a kernel's K offsets.

    `CoordSet.kernel_map` builds one for a set of sites. Make one yourself to run the convolution
    and pooling ops on any other neighbours. What kernels derive from it is kept, so reuse it.

    Args:
        table: (num_outputs, K) int32: the input row behind each offset, or -1. An input row may
            appear at most once in each column.
        num_inputs: How many rows the input has.
        symmetric: Whether the transposed table is this one with its columns reversed, as for a
            submanifold layer of odd size. It spares building that table.
        fan_out: The most outputs that one input feeds. By default K.
        input_count: (1,) int32: how many leading input rows are in use, if the rest are padding.
        output_count: (1,) int32: the same for the output rows.

    Args:
        table: (outputs, K) int32: an input row, or -1.
        num_inputs: The rows of the input.
        symmetric: Whether the transposed table is this one with its columns reversed.
        fan_out: The most outputs that one input feeds; K if not known.
        input_count, output_count: (1,) int32: the rows in use, if not all are.

    Attributes:
        volume: K.
        flipped: Whether it is the transpose of the map that was built.
    """

    __slots__ = ("_side", "_tensors", "fan_out", "flipped", "symmetric", "volume")
    _PARTS = (
        ("Tensor", "table"),
        ("SymInt", "sources"),
        ("bool", "symmetric"),
        ("int", "fan_out"),
        ("bool", "flipped"),
    )

    def __init__(
        self,
        table: Tensor,
        num_inputs: int,
        *,
        symmetric: bool = False,
        fan_out: int | None = None,
        input_count: Tensor | None = None,
        output_count: Tensor | None = None,
    ) -> None:
        if table.dim() != 2 or table.dtype != torch.int32:
            raise ValueError(f"table must be int32 (N, K), got {table.dtype} {tuple(table.shape)}")
        self.volume: int = table.shape[1]
        self.symmetric, self.fan_out = symmetric, fan_out or self.volume
        self.flipped, self._side = False, 0  # older compilers cannot index by a bool
        counts = (output_count, input_count)
        self._tensors = _Tensors(table.contiguous(), num_inputs, counts)

    def _parts(self) -> tuple[Tensor | None, int, bool, int, bool]:
        tensors = self._tensors
        if tensors.counts[0] is not None or tensors.counts[1] is not None:
            raise RuntimeError("the padded maps of a CUDA graph cannot be compiled or exported")
        return tensors.tables[0], tensors.rows[1], self.symmetric, self.fan_out, self.flipped

    @classmethod
    def _of_parts(
        cls, table: Tensor, sources: int, symmetric: bool, fan_out: int, flipped: bool
    ) -> "KernelMap":
        found = kept_with(
            table,
            (sources, symmetric, fan_out),
            lambda alias: cls(alias, sources, symmetric=symmetric, fan_out=fan_out),
        )
        return found.transposed() if flipped else found

    @classmethod
    def from_pairs(
        cls, inputs: Tensor, outputs: Tensor, counts: Tensor, num_inputs: int, num_outputs: int
    ) -> "KernelMap":
        """Returns the map of pair lists made elsewhere. Checking them waits for the device.

        Args:
            inputs, outputs: (K, P) rows.
            counts: (K,): how many of each offset's P columns are pairs.
            num_inputs, num_outputs: The rows on either side.
        """
        if inputs.dim() != 2 or inputs.shape != outputs.shape or counts.shape != inputs.shape[:1]:
            shapes = [tuple(tensor.shape) for tensor in (inputs, outputs, counts)]
            raise ValueError(f"pair lists must have shapes (K, P), (K, P) and (K,), got {shapes}")
        volume, length = inputs.shape
        counts = counts.to(inputs.device)
        if ((counts < 0) | (counts > length)).any():
            raise ValueError(f"pair counts must be 0 to {length}, got {counts.tolist()}")
        used = torch.arange(length, device=inputs.device) < counts[:, None]
        offset = used.nonzero()[:, 0]
        sources, rows = inputs[used].long(), outputs[used].long()
        for name, side, limit in (("input", sources, num_inputs), ("output", rows, num_outputs)):
            if len(outside := side[(side < 0) | (side >= limit)]):
                raise ValueError(f"a pair names {name} row {int(outside[0])}, of {limit} rows")
            if len((side * volume + offset).unique()) != len(side):
                raise ValueError(f"an {name} row appears twice in the pairs of one kernel offset")
        table = torch.full((num_outputs, volume), -1, dtype=torch.int32, device=inputs.device)
        table[rows, offset] = sources.int()
        return cls(table, num_inputs)

    @property
    def num_outputs(self) -> int:
        """The rows of the output."""
        return self._tensors.rows[self._side]

    @property
    def num_inputs(self) -> int:
        """The rows of the input."""
        return self._tensors.rows[1 - self._side]

    @property
    def output_count(self) -> Tensor | None:
        """(1,) int32: the output's rows in use, or None if all are."""
        return self._tensors.counts[self._side]

    def transposed(self) -> "KernelMap":
        """Returns the same pairs, from outputs to inputs."""
        other = object.__new__(KernelMap)
        other._tensors, other.volume, other.symmetric = self._tensors, self.volume, self.symmetric
        other.flipped, other.fan_out = not self.flipped, self.fan_out
        other._side = 1 - self._side
        return other

    def table_back(self) -> Tensor:
        """Returns (inputs, K) int32: the transposed table, columns reversed if `symmetric`."""
        return self.table if self.symmetric else self.transposed().table

    @property
    def table(self) -> Tensor:
        """(outputs, K) int32: the input row behind each offset, or -1."""
        tables = self._tensors.tables
        table = tables[self._side]
        if table is None:
            forward = tables[0]
            assert forward is not None
            table = forward.new_empty(self.num_outputs, self.volume)
            ext.transpose_table(forward, self._tensors.counts[0], table)
            tables[1] = table
        return table

    def row_order(self, channels: int) -> Tensor | None:
        """Returns (outputs,) int32: the rows, with those that have like neighbours side by side.

        It is None where that would not pay, for a CUDA layer whose input and output widths add up
        to `channels`.
        """
        work = self.num_outputs * self.volume * channels
        if work < _LEAST_WORK_TO_SORT or self.volume == 1:
            return None
        order = self._tensors.orders[self._side]
        if order is None:
            order = self.table.new_empty(self.num_outputs)
            # The first byte of a 3x3x3 kernel's key does most of the good. The others pay only on
            # a map that several layers share.
            thorough = self.symmetric and self.num_outputs >= _LEAST_ROWS_TO_SORT_FULLY
            passes = 3 if thorough or self.volume != 27 else 1 + self.symmetric
            ext.row_order(self.table, self.output_count, _SEGMENT_ROWS, passes, order)
            self._tensors.orders[self._side] = order
        return order

    def tile_lists(self, features: Tensor, channels: int) -> Tensor | None:
        """Returns the table in tiles of its `row_order`, each with only the offsets that it uses.

        It is None where that would not pay, for a layer from `features` to `channels` outputs.
        It pays only on a symmetric map, which several layers and both directions share.
        """
        order = self._tensors.orders[self._side]
        if (
            order is None
            or not self.symmetric
            or self.num_outputs * channels < _LEAST_OUTPUT_TO_LIST
        ):
            return None
        lists = self._tensors.tile_lists[self._side]
        if lists is None and (words := ext.tile_list_words(features, self.table)):
            lists = order.new_empty(words)
            ext.tile_lists(self.table, self.output_count, order, lists)
            self._tensors.tile_lists[self._side] = lists
        return lists

    def pair_lists(self) -> tuple[Tensor, Tensor]:
        """Returns `pairs` (P, 2) and `starts` (K + 1,), the place of each offset's first pair.

        A pair is (input row, output row), or the reverse if this map is `flipped`.
        """
        tensors = self._tensors
        if tensors.pair_lists is None:
            table = tensors.tables[0]
            assert table is not None
            most = min(table.numel(), tensors.rows[1] * self.fan_out)
            lists = table.new_empty(most, 2), table.new_empty(self.volume + 1)
            ext.pair_lists(table, tensors.counts[0], *lists)
            tensors.pair_lists = lists
        return tensors.pair_lists
