"""The pair list of stratified window attention."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..ext_loader import ext
from ..runtime.arguments import int32s, reals
from ..runtime.library import operator
from ..runtime.tracing import own, unknown_size
from ..sparse.coords import build_index, identity_rule, neighbor_table
from ..sparse.segment import Segments
from .pairs import MAX_PAIRS, PairList

_MAX_BINS = 2**20


def table_length(window_size: float, quant_size: float) -> int:
    """The bins of a position table that covers offsets of up to two windows, either way."""
    for name, size in (("window_size", window_size), ("quant_size", quant_size)):
        if not isinstance(size, Real) or not 0 < size < math.inf:
            raise ValueError(f"{name} must be a positive, finite number, got {size!r}")
    steps = (2 * window_size + 1e-4) / quant_size
    if not 1 <= steps <= _MAX_BINS / 2:
        raise ValueError(
            f"window_size {window_size} and quant_size {quant_size} must give 2 to {_MAX_BINS}"
            " bins, which is 4 * window_size / quant_size"
        )
    return 2 * math.floor(steps)


def _refuse(xyz: Tensor, offset: Tensor, sampled: Tensor, window_size: float) -> NoReturn:
    """Names the input that the kernel found fault with."""
    count, ends = len(xyz), [0, *offset.tolist()]
    if ends != sorted(ends) or ends[-1] != count:
        raise ValueError(f"offset must rise to the {count} rows of xyz, got {ends[1:]}")
    if len(strays := sampled[(sampled < 0) | (sampled >= count)]):
        raise ValueError(f"sampled must hold rows in [0, {count}), got {int(strays[0])}")
    row = int(xyz.abs().nan_to_num(math.inf).amax(1).argmax())
    raise ValueError(
        f"point {row}, {xyz[row].tolist()}, is not within 2^31 windows of {window_size} from 0"
    )


def stratified_pairs(
    xyz: Tensor,
    offset: Tensor,
    sampled: Tensor,
    window_size: float,
    quant_size: float,
    shifted: bool = False,
) -> PairList:
    """Lists the pairs of Stratified Transformer's window attention.

    A point's keys are all points in its cubic window, and the other sampled points in a window of
    twice the side. No window joins two clouds. This waits for the device once.

    Args:
        xyz: (N, 3) finite positions of all clouds, one cloud after another.
        offset: (B,) integers: the row at which each cloud ends.
        sampled: (S,) rows of `xyz` that serve as distant keys.
        window_size: The side of a small window, in the units of `xyz`.
        quant_size: The width of a bin of the position tables, in the same units.
        shifted: Whether windows have their centre at the origin, rather than a corner.

    Returns:
        Pairs of N queries and N keys. Their `rel_idx` is the query's offset from the key, plus two
        windows, in steps of `quant_size`.
    """
    offsets, queries, keys, rel_idx = _list_pairs(
        xyz, offset, sampled, window_size, quant_size, bool(shifted)
    )
    pairs = PairList.from_offsets(offsets, keys, None, rel_idx)
    pairs._queries, pairs.stratified_sizes = queries, (window_size, quant_size)
    return pairs


def _list_shapes(xyz: Tensor, **_: Any) -> tuple[Tensor, ...]:
    total = unknown_size(xyz)
    shapes = (xyz.shape[0] + 1,), (total,), (total,), (total, 3)
    return tuple(xyz.new_empty(shape, dtype=torch.int32) for shape in shapes)


@operator(_list_shapes, name="stratified_pairs")
def _list_pairs(
    xyz: Tensor,
    offset: Tensor,
    sampled: Tensor,
    window_size: float,
    quant_size: float,
    shifted: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The offsets, queries, keys and rel_idx."""
    table_length(window_size, quant_size)
    xyz = reals("xyz", xyz, ("N", 3))
    windows, members, words = _count_pairs(xyz, offset, sampled, window_size, shifted)
    offsets = words[:-1].int()
    total, fault = words[-2:].tolist()
    if fault:
        _refuse(xyz, offset, sampled, window_size)
    if total > MAX_PAIRS:
        raise ValueError(
            f"windows of {window_size} make more than {MAX_PAIRS} pairs of these {len(xyz)} points;"
            " use a smaller window_size, or thin the cloud"
        )
    sizes = window_size, quant_size
    queries, keys, rel_idx = _write_pairs(xyz, windows, members, offsets, *sizes, total)
    return offsets, queries, own(keys), rel_idx


def padded_stratified_pairs(
    xyz: Tensor,
    offset: Tensor,
    sampled: Tensor,
    window_size: float,
    quant_size: float,
    shifted: bool,
    reserve: Callable[[Tensor], int],
) -> tuple[PairList, Tensor]:
    """`stratified_pairs` with no sync, for a forward pass in a CUDA graph.

    The last cloud of `offset` is the spare rows. `reserve` is given the (1,) int32 number of pairs,
    and says how many to make room for.

    Returns:
        The pairs, and a bool: true where `stratified_pairs` would raise. Then none is listed.
    """
    rows = torch.arange(len(xyz), device=xyz.device)[:, None]
    xyz = xyz.where(rows < offset[-2], rows * (2 * window_size))  # each in a window of its own
    windows, members, words = _count_pairs(xyz, offset, sampled, window_size, shifted)
    refused = (words[-2] > MAX_PAIRS).logical_or(words[-1])
    offsets = words[:-1].int().masked_fill_(refused, 0)
    listing = windows.masked_fill_(refused, -1), members, offsets, window_size, quant_size
    _, keys, rel_idx = _write_pairs(xyz, *listing, min(reserve(offsets[-1:]), MAX_PAIRS))
    pairs = PairList.from_offsets(offsets, keys, None, rel_idx)
    pairs.stratified_sizes = window_size, quant_size
    return pairs, refused


def _count_pairs(
    xyz: Tensor, offset: Tensor, sampled: Tensor, window_size: float, shifted: bool
) -> tuple[Tensor, tuple[Tensor, ...], Tensor]:
    """Each point's two windows, the windows' members, and (N + 2,) int64 words.

    Those are the offsets of the queries' pairs, then a flag for faulty input: one read serves both.
    """
    ends, rows = int32s("offset", offset, ("B",)), int32s("sampled", sampled, ("S",))
    count = xyz.shape[0]
    words = ends.new_zeros(count + 2, dtype=torch.int64)
    cells, listed = ends.new_empty(2 * count, 4), ends.new_zeros(2 * count, dtype=torch.uint8)
    ext.stratified_cells(xyz, ends, rows, window_size, shifted, cells, listed, words[-1:])
    # A window is named by the one of its entries that the index keeps.
    rule = identity_rule(3, xyz.device)
    windows = neighbor_table(cells, rule, cells, build_index(cells)).view(-1)
    members = Segments(torch.where(listed.view(torch.bool), windows, -1), 2 * count)._grouped()[1:]
    ext.count_stratified_pairs(windows, *members, words[1:-1])
    words[:-1].cumsum_(0)
    return windows, members, words


def _write_pairs(
    xyz: Tensor,
    windows: Tensor,
    members: tuple[Tensor, ...],
    offsets: Tensor,
    window_size: float,
    quant_size: float,
    room: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and rel_idx of the first `room` pairs."""
    results = offsets.new_empty(room), offsets.new_empty(room), offsets.new_empty(room, 3)
    sizes = window_size, quant_size, table_length(window_size, quant_size)
    ext.list_stratified_pairs(windows, *members, offsets, xyz, *sizes, *results)
    return results
