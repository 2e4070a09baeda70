"""Linear layers and MLPs on many rows, of which the last may be spare.

torch multiplies, except in 16-bit types on a GPU, where two kernels of ours take part.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..ext_loader import ext
from ..runtime.arguments import check_rows, floats, integers, packed
from ..runtime.autograd import direct_apply, first_order
from ..runtime.precision import as_type, autocast_dtype
from ..runtime.tracing import tracing

_MOST_FEATURES = 1 << 15  # as in linear.cpp


def _aligned(matrix: Tensor) -> Tensor:
    if matrix.is_contiguous() and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def _for_kernels(x: Tensor, weight: Tensor) -> Tensor | None:
    """`x` in the type of the product, if the kernels take that and the weight's shape."""
    if (
        not x.is_cuda
        or tracing()
        or any(n % 8 or not 0 < n <= _MOST_FEATURES for n in weight.shape)
    ):
        return None
    dtype = autocast_dtype(x)
    if dtype is None and weight.dtype is not x.dtype:
        return None
    x = as_type(x, dtype or x.dtype)
    return _aligned(x) if ext.has_linear_kernels(x) else None


def _parameter_grads(
    x: Tensor, grad: Tensor, count: Tensor | None, types: tuple[Any, Any], needed: tuple[bool, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of a layer's weight and bias, which have `types`."""
    if not any(needed):
        return None, None
    grad_weight = x.new_empty(grad.shape[1], x.shape[1], dtype=types[0])
    grad_bias = x.new_empty(grad.shape[1], dtype=types[1]) if needed[1] else None
    ext.linear_grads(x, grad, count, grad_weight, grad_bias)
    return grad_weight, grad_bias


def _types(weight: Tensor, bias: Tensor | None) -> tuple[Any, Any]:
    return weight.dtype, None if bias is None else bias.dtype


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, None if bias is None else as_type(bias, x.dtype))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, count: Tensor | None
    ) -> Tensor:
        ctx.types = _types(weight, bias)
        weight = as_type(weight, x.dtype)
        ctx.save_for_backward(x, weight, count)
        return _product(x, weight, bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count = ctx.saved_tensors
        grad, needed = _aligned(grad), ctx.needs_input_grad
        grads = _parameter_grads(x, grad, count, ctx.types, needed[1:3])
        return grad @ weight if needed[0] else None, *grads, None


class _GeluMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        next_weight: Tensor,
        next_bias: Tensor | None,
        count: Tensor | None,
    ) -> Tensor:
        ctx.types = _types(weight, bias), _types(next_weight, next_bias)
        weight, next_weight = _aligned(as_type(weight, x.dtype)), as_type(next_weight, x.dtype)
        ctx.save_for_backward(x, weight, bias, next_weight, count)
        hidden = x.new_empty(len(x), len(weight))
        ext.gelu_hidden(x, weight, bias, count, hidden, None, None, None)
        return _product(hidden, next_weight, next_bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, next_weight, count = ctx.saved_tensors
        grad, needed = _aligned(grad), ctx.needs_input_grad
        hidden, grad_before = (x.new_empty(len(x), len(weight)) for _ in range(2))
        ext.gelu_hidden(x, weight, bias, count, hidden, grad, _aligned(next_weight.T), grad_before)
        next_grads = _parameter_grads(hidden, grad, count, ctx.types[1], needed[3:5])
        del hidden
        grads = _parameter_grads(x, grad_before, count, ctx.types[0], needed[1:3])
        return grad_before @ weight if needed[0] else None, *grads, *next_grads, None


_record_linear, _record_mlp = direct_apply(_Linear), direct_apply(_GeluMLP)


def _check_layer(prefix: str, weight: Tensor, bias: Tensor | None, *shape: int | str) -> None:
    floats(f"{prefix}weight", weight, shape)
    if bias is not None:
        floats(f"{prefix}bias", bias, (weight.shape[0],))


def _shielded(rows: Tensor, count: Tensor | None) -> Tensor:
    if count is None or not torch.is_grad_enabled():
        return rows
    numbers = torch.arange(rows.shape[0], device=rows.device)
    return rows.where(numbers[:, None] < integers("count", count, (1,)), 0)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, count: Tensor | None = None
) -> Tensor:
    """torch's `linear`, with gradients that suit many narrow rows. It follows autocast.

    Spare rows may hold anything, in the results too, and reach no parameter's gradient.

    Args:
        x: (N, C) features.
        weight: (D, C) weights.
        bias: (D,) shifts.
        count: (1,) int32: how many leading rows are in use, if the rest are padding.

    Returns:
        (N, D) features, `x @ weight.T + bias`.
    """
    _check_layer("", weight, bias, "D", check_rows("x", x).shape[1])
    if torch.is_grad_enabled() and (narrow := _for_kernels(x, weight)) is not None:
        return _record_linear(narrow, weight, bias, count)
    return _shielded(functional.linear(_shielded(x, count), weight, bias), count)


def gelu_mlp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    next_weight: Tensor,
    next_bias: Tensor | None,
    count: Tensor | None = None,
) -> Tensor:
    """Two linear layers with a GELU between them. It follows autocast.

    In 16-bit types on a GPU, with widths that are multiples of 8, the backward pass computes the
    hidden layer again, so that only `x` is kept. Spare rows are treated as by `linear`.

    Args:
        x: (N, C) features.
        weight: (H, C) weights of the first layer.
        bias: (H,) shifts.
        next_weight: (C, H) weights of the second.
        next_bias: (C,) shifts.
        count: (1,) int32: how many leading rows are in use, if the rest are padding.

    Returns:
        (N, C) features.
    """
    _check_layer("", weight, bias, "H", check_rows("x", x).shape[1])
    _check_layer("next_", next_weight, next_bias, x.shape[1], weight.shape[0])
    if (narrow := _for_kernels(x, weight)) is not None:
        return _record_mlp(narrow, weight, packed(bias), next_weight, next_bias, count)
    hidden = functional.gelu(functional.linear(_shielded(x, count), weight, bias))
    return _shielded(functional.linear(hidden, next_weight, next_bias), count)
