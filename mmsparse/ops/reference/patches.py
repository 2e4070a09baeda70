"""Attention within patches, in plain torch."""

from itertools import pairwise

from torch import Tensor


def patch_attention(qkv: Tensor, order: Tensor, starts: Tensor, patch_size: int) -> Tensor:
    q, k, v = qkv.transpose(0, 2).unbind(1)  # each (heads, rows, width)
    out = v.new_zeros(v.shape)
    for begin, end in pairwise(starts.tolist()):
        cloud = order[begin:end].long()
        for first in range(0, len(cloud), patch_size):
            own, seen = cloud[first : first + patch_size], cloud[: first + patch_size][-patch_size:]
            scores = q[:, own] @ k[:, seen].mT / q.shape[2] ** 0.5
            out[:, own] = scores.softmax(2) @ v[:, seen]
    return out.transpose(0, 1)
