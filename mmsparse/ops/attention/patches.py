"""Attention within patches: runs of points along an order, as in Point Transformer V3."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..ext_loader import ext
from ..runtime.arguments import floats, int32s, integers, whole_number
from ..runtime.autograd import first_order
from ..runtime.library import operator
from ..runtime.precision import accumulator, as_type, in_one_type
from .gathered_patches import gathered_patch_attention

_KERNEL_WIDTHS = 16, 32


def _attend(qkv: Tensor, setting: tuple[Any, ...], log_sums: Tensor | None) -> Tensor:
    out = qkv.new_empty(qkv.shape[0], *qkv.shape[2:])
    ext.patch_attention(qkv, *setting, out, log_sums)
    return out


class _PatchAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, order: Tensor, starts: Tensor, patch_size: int, scale: float
    ) -> Tensor:
        log_sums = qkv.new_empty(qkv.shape[2], qkv.shape[0], dtype=accumulator(qkv.dtype))
        out = _attend(qkv, (order, starts, patch_size, scale), log_sums)
        ctx.numbers = patch_size, scale
        ctx.save_for_backward(qkv, order, starts, out, log_sums)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, order, starts, out, log_sums = ctx.saved_tensors
        grad_qkv = torch.empty_like(qkv)
        ext.patch_attention_backward(
            qkv, order, starts, *ctx.numbers, out, log_sums, grad.contiguous(), grad_qkv
        )
        return grad_qkv, None, None, None, None


@operator(
    lambda qkv, **_: qkv.new_empty(qkv.shape[0], *qkv.shape[2:]), ("qkv",), name="patch_attention"
)
def _patch_attention(
    qkv: Tensor, order: Tensor, starts: Tensor, patch_size: int, scale: float
) -> Tensor:
    setting = order.contiguous(), starts.contiguous(), patch_size, scale
    if qkv.requires_grad and torch.is_grad_enabled():
        return _PatchAttention.apply(qkv.contiguous(), *setting)
    return _attend(qkv.contiguous(), setting, None)


def patch_attention(qkv: Tensor, order: Tensor, starts: Tensor, patch_size: int = 1024) -> Tensor:
    """Computes multi-head attention within runs of `patch_size` points along an order. No sync.

    Each cloud is cut into patches. Its last patch reaches back to be full: its points also see
    those just before them. A cloud with fewer points is one short patch. Rows from `starts[-1]` on
    are spare: they may hold anything, and get zeros as their result and their gradient.

    Args:
        qkv: (N, 3, h, d) queries, keys and values, for h heads of d channels.
        order: (N,) integers. The first `starts[-1]` list each row in use once, cloud after cloud.
            That is not checked. The others are not read.
        starts: (B + 1,) integers that rise from 0: where each cloud begins in `order`, and where
            the last one ends.
        patch_size: The points in a patch.

    Returns:
        (N, h, d) sums of the values in each point's patch, weighted by the softmax of
        `<q, k> / sqrt(d)`. Rows are those of `qkv`.
    """
    rows, _, _, width = floats("qkv", qkv, ("N", 3, "h", "d")).shape
    order, starts = integers("order", order, (rows,)), int32s("starts", starts, ("B + 1",))
    whole_number("the length of starts", starts.shape[0], 1)
    whole_number("the width of a head", width, 1)
    patch_size = whole_number("patch_size", patch_size, 1)
    (qkv,), dtype = in_one_type(qkv, autocast=True)
    if width in _KERNEL_WIDTHS:
        out = _patch_attention(qkv, order, starts, patch_size, width**-0.5)
    elif width < max(_KERNEL_WIDTHS):
        padded = F.pad(qkv, (0, -width % 16))
        out = _patch_attention(padded, order, starts, patch_size, width**-0.5)[..., :width]
    else:
        out = gathered_patch_attention(qkv, order, starts, patch_size)
    return as_type(out, dtype)
