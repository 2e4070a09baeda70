"""Twins of the ops that treat each row by itself."""

import torch
from torch import Tensor
from torch.nn import functional

from ..rows.layer_norm import RowNorm


def _in_use(x: Tensor, count: Tensor | None) -> Tensor:
    """`x` with zeros in its spare rows."""
    return x if count is None else x.where(torch.arange(len(x)).to(count)[:, None] < count, 0)


def _layer_norm(x: Tensor, norm: RowNorm | None) -> Tensor:
    return x if norm is None else functional.layer_norm(x, x.shape[1:], *norm)


def _drop_scales(x: Tensor, rate: float) -> Tensor:
    """(N, 1), from a hash of each row's number and one random seed."""
    seed = torch.randint(2**31, (1,), dtype=torch.int32, device=x.device)
    bits = (torch.arange(len(x), device=x.device) * 0x9E3779B9 + seed) % 2**32
    bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
    return (bits ^ bits >> 16 >= int(rate * 2**32)).to(x.dtype)[:, None] / (1 - rate)


def add_layer_norm(
    x: Tensor,
    branch: Tensor | None = None,
    norm: RowNorm | None = None,
    branch_norm: RowNorm | None = None,
    drop_rate: float = 0.0,
    count: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if branch is not None:
        branch = _layer_norm(_in_use(branch, count), branch_norm)
        x = x + (branch * _drop_scales(x, drop_rate) if drop_rate else branch)
    total = _in_use(x, count)
    return total, _in_use(_layer_norm(total, norm), count)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, count: Tensor | None = None
) -> Tensor:
    return _in_use(functional.linear(_in_use(x, count), weight, bias), count)


def gelu_mlp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    next_weight: Tensor,
    next_bias: Tensor | None,
    count: Tensor | None = None,
) -> Tensor:
    return linear(functional.gelu(linear(x, weight, bias, count)), next_weight, next_bias, count)
