"""Patch attention by torch's kernels, on gathered copies: for wide heads, and for biases."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which compiles a kernel for each new count of patches.
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def gathered_patch_attention(
    qkv: Tensor,
    order: Tensor,
    starts: Tensor,
    patch_size: int,
    bias: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`patch_attention`, without a sync.

    `bias` takes the (T, K) rows of the patches, and gives (T, heads, K, K) to add to the scores.
    """
    count = qkv.shape[0]
    places = torch.arange(count, device=qkv.device)
    in_use = places < starts[-1]
    # The spare rows become one more cloud, of zeros.
    qkv, order = qkv.where(in_use[:, None, None, None], 0), order.where(in_use, places)
    bounds = places.new_full((len(starts) + 1,), count)
    bounds[:-1] = starts
    # torch.export does not know the count, so its patches are as wide as any cloud needs.
    widest = patch_size if isinstance(count, torch.SymInt) else min(patch_size, count)
    width = max(widest, 1)

    # These numbers leave each cloud enough patches, and their total does not depend on the sizes.
    first_patches = bounds[:-1] // width + torch.arange(len(starts), device=qkv.device)
    patches = torch.arange(count // width + len(starts) if widest else 0, device=qkv.device)
    clouds = torch.searchsorted(first_patches, patches, right=True) - 1
    begin, end = bounds[clouds], bounds[clouds + 1]
    own = begin + (patches - first_patches[clouds]) * width
    first_keys = own.minimum(end - width).maximum(begin)
    keys = first_keys[:, None] + torch.arange(width, device=qkv.device)
    last_keys = (end - 1).maximum(begin).clamp(max=count - 1)[:, None]
    rows = order[keys.minimum(last_keys)]

    q, k, v = qkv.index_select(0, rows.flatten()).unflatten(0, rows.shape).permute(2, 0, 3, 1, 4)
    mask = ((keys <= last_keys) | (keys == first_keys[:, None]))[:, None, None]
    if bias is not None:
        mask = bias(rows).to(q.dtype).where(mask, -math.inf)
    with sdpa_kernel(_BACKENDS if widest else [SDPBackend.MATH]):
        out = F.scaled_dot_product_attention(q, k, v, mask)

    cloud = torch.searchsorted(bounds, places, right=True) - 1
    patch = first_patches[cloud] + (places - bounds[cloud]) // width
    slots = torch.empty_like(places).scatter_(0, order, patch * width + places - first_keys[patch])
    return out.transpose(1, 2).flatten(0, 1).index_select(0, slots)
