"""Space-filling curves, a bit at a time."""

import torch
from torch import Tensor


def serialize(coords: Tensor, order: str = "z", depth: int = 16) -> Tensor:
    axes = [1, 0, 2] if order.endswith("-trans") else [0, 1, 2]
    levels = torch.arange(depth - 1, -1, -1, device=coords.device)
    bits = coords.long()[:, None, axes] >> levels[:, None] & 1  # (N, depth, 3), coarsest first
    if order.startswith("hilbert"):
        # Each bit mirrors the finer levels along x if it is set, or else swaps its axis with x.
        for level in range(depth):
            finer = bits[:, level + 1 :]
            for axis in range(3):
                is_set = bits[:, level, axis, None] == 1
                x, other = finer[..., 0].clone(), finer[..., axis].clone()
                finer[..., axis] = torch.where(is_set, other, x)
                finer[..., 0] = torch.where(is_set, 1 - x, other)
        bits = bits.flatten(1).cumsum(1) % 2  # undoes a Gray code
    return (bits.flatten(1) << torch.arange(3 * depth - 1, -1, -1, device=coords.device)).sum(1)
