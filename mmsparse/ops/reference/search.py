"""Neighbour search and sampling by comparing all pairs, in one cloud at a time."""

import torch
from torch import Tensor


def squared_distances(queries: Tensor, xyz: Tensor) -> Tensor:
    """(M, N), summed in the kernels' order. Whatever is not finite becomes infinity."""
    x, y, z = ((queries[:, None, axis] - xyz[:, axis]).square() for axis in range(3))
    return (x + y + z).nan_to_num(torch.inf, torch.inf)


def _smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = torch.nn.functional.pad(values, (0, k), value=torch.inf).sort(stable=True)
    return indices[:, :k].masked_fill(values[:, :k].isinf(), -1).int(), values[:, :k]


def nearest(k: int, xyz: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and distances (M, k). Spare slots hold -1 and infinity."""
    indices, squared = _smallest(squared_distances(queries, xyz), k)
    return indices, squared.sqrt()


def in_ball(min_radius: float, max_radius: float, k: int, xyz: Tensor, queries: Tensor) -> Tensor:
    """The first hits (M, k). Spare slots repeat the first, which is -1 if there is none."""
    squared = squared_distances(queries, xyz)
    inner, outer = xyz.new_tensor([min_radius, max_radius]).square()
    hits = (squared == 0) | ((squared >= inner) & (squared < outer))
    indices = _smallest(torch.where(hits, 0.0, torch.inf), k)[0]
    return torch.where(indices < 0, indices[:, :1], indices)


def furthest_points(xyz: Tensor, count: int) -> Tensor:
    picks = xyz.new_zeros(count, dtype=torch.int64)
    closest = torch.where(xyz.isfinite().all(1), torch.inf, 0.0).to(xyz.dtype)
    for i in range(1, count):
        closest = closest.minimum(squared_distances(xyz[picks[i - 1 : i]], xyz)[0])
        picks[i] = closest.argmax()
    return picks.int()
