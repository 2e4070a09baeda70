"""What Pointcept asks of flash-attn."""

import torch
from torch import Tensor

from .. import ops


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,  # (N, 3, heads, d)
    cu_seqlens: Tensor,  # (sequences + 1,)
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
) -> Tensor:
    """(N, heads, d): attention within each sequence."""
    if dropout_p:
        raise NotImplementedError(
            "mmsparse stands in for flash_attn, and has no dropout: set attn_drop=0"
        )
    factor = 1 if softmax_scale is None else softmax_scale * qkv.shape[3] ** 0.5
    if abs(factor - 1) > 1e-6:
        qkv = torch.cat([qkv[:, :1] * factor, qkv[:, 1:]], 1)
    with torch.autocast(qkv.device.type, enabled=False):  # the caller has chosen the type
        rows = torch.arange(len(qkv), device=qkv.device)
        return ops.patch_attention(qkv, rows, cu_seqlens, max_seqlen)
