"""Between kernel maps and spconv's pair tensors.

Pairs are (K, 2, N) in 1.x and (2, K, N) in 2.x; `offset_axis` says where K is.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...ops.runtime.arguments import integers
from ...ops.sparse.kernel_map import KernelMap
from ...sparse.kernel_spec import MAX_VOLUME

_MOST_TABLE_CELLS = 1 << 30


class Route(NamedTuple):
    kernel_map: KernelMap
    offsets: Tensor | None  # the kernel offset of each column, if they are not one to one


class _Known(NamedTuple):
    counts: Tensor
    state: tuple[int, ...]
    route: Route


# By pair tensor, since reading one waits for the device, and layers that share a key share one.
_known = WeakIdKeyDictionary()


def _state(pairs: Tensor, counts: Tensor, *sizes: int) -> tuple[int, ...]:
    """Empty for inference tensors, which do not count their changes."""
    if pairs.is_inference() or counts.is_inference():
        return ()
    return pairs._version, counts._version, *sizes


def pair_tensors(kernel_map: KernelMap, offset_axis: int) -> tuple[Tensor, Tensor]:
    """int32 pairs, padded with -1, and how many each offset has (K,)."""
    targets = kernel_map.transposed().table.T
    with torch.inference_mode(False):
        absent, inputs = (targets < 0).to(torch.uint8).sort(dim=1, stable=True)
        sides = inputs.int().masked_fill(absent.bool(), -1), targets.gather(1, inputs)
        pairs = torch.stack(sides, 1 - offset_axis).contiguous()
        counts = (targets >= 0).sum(1, dtype=torch.int32)
    state = _state(pairs, counts, offset_axis, kernel_map.num_inputs, kernel_map.num_outputs)
    _known[pairs] = _Known(counts, state, Route(kernel_map, None))
    return pairs, counts


def find_offset_axis(pairs: Tensor, counts: Tensor, second_generation: bool = False) -> int:
    """Goes by the shapes. With two offsets, both fit, and it takes 1.x unless told."""
    volume = len(integers("indice_pair_num", counts, ("K",)))
    shapes = [(2, volume, "N")] if second_generation else [(volume, 2, "N"), (2, volume, "N")]
    integers("indice_pairs", pairs, *shapes)
    return int(second_generation or len(pairs) != volume)


def earlier_equals(keys: Tensor) -> Tensor:
    """For each key, how many before it are equal to it."""
    ordered, order = keys.sort(stable=True)
    ranks = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


def _complete_submanifold(sides: Tensor, counts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """spconv 2 counts only the offsets before the centre, and implies the rest."""
    centre = len(counts) // 2
    if len(counts) % 2 == 0 or sides.shape[2] < rows or counts[centre:].any():
        return sides, counts
    sides = sides.clone()
    sides[:, centre, :rows] = torch.arange(rows, device=sides.device)
    return sides, torch.cat([counts[:centre], counts.new_tensor([rows]), counts[:centre].flip(0)])


def _read(sides: Tensor, counts: Tensor, num_inputs: int, num_outputs: int) -> Route:
    _, volume, length = sides.shape
    if ((counts < 0) | (counts > length)).any():
        raise ValueError(f"indice_pair_num must be 0 to {length}, got {counts.tolist()}")
    used = torch.arange(length, device=sides.device) < counts[:, None]
    columns, (inputs, outputs) = used.nonzero()[:, 0], sides[:, used].long()
    for name, side, limit in (("input", inputs, num_inputs), ("output", outputs, num_outputs)):
        if len(outside := side[(side < 0) | (side >= limit)]):
            raise ValueError(f"indice_pairs names {name} row {int(outside[0])}, of {limit} rows")
    # A column of a map holds a row once, so an offset that repeats rows gets several columns.
    repeats = torch.stack([earlier_equals(side * volume + columns) for side in (inputs, outputs)])
    offsets = None
    if repeats.any():
        distinct, columns = torch.cat([columns[None], repeats]).unique(dim=1, return_inverse=True)
        offsets, volume = distinct[0], distinct.shape[1]
        if volume > MAX_VOLUME or volume * max(num_inputs, num_outputs) > _MOST_TABLE_CELLS:
            raise ValueError(
                f"indice_pairs repeats a row {int(repeats.max()) + 1} times within one kernel"
                " offset, which is too often for a kernel map"
            )
    table = torch.full((num_outputs, volume), -1, dtype=torch.int32, device=sides.device)
    table[outputs, columns] = inputs.int()
    return Route(KernelMap(table, num_inputs), offsets)


def find_route(
    pairs: Tensor,
    counts: Tensor,  # (K,)
    offset_axis: int,
    num_inputs: int,
    num_outputs: int,
    inverse: bool = False,
    subm: bool = False,
) -> Route:
    """The map that pair tensors describe, whoever built them."""
    if num_outputs < 0:
        raise ValueError(f"num_activate_out must not be negative, got {num_outputs}")
    rows = (num_outputs, num_inputs) if inverse else (num_inputs, num_outputs)
    state, known = _state(pairs, counts, offset_axis, *rows), _known.get(pairs)
    if known is not None and known.counts is counts and known.state == state:
        route = known.route
    else:
        given = pairs.movedim(offset_axis, 1), counts.to(pairs.device)
        lists = _complete_submanifold(*given, num_inputs) if subm and offset_axis else given
        route = _read(*lists, *rows)
        if state and lists[0] is given[0]:
            _known[pairs] = _Known(counts, state, route)
    return Route(route.kernel_map.transposed(), route.offsets) if inverse else route
