"""Sparse convolution over a kernel map, with a fused bias, norm, residual and ReLU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ext_loader import ext
from ..runtime.arguments import packed
from ..runtime.autograd import direct_apply, first_order
from ..runtime.library import operator
from ..runtime.precision import accumulator, autocast_dtype, needs_widening, uses_tf32, widened
from ..runtime.tracing import tracing
from .kernel_map import KernelMap
from .norm import Norm, batch_norm_act, norm_backward, norm_forward

_PLAIN, _TRANSPOSED, _MIRRORED = range(3)  # WeightUse in conv.h
_NO_NORM = Norm()


def _convolve(
    features: Tensor,
    weight: Tensor,
    use: int,
    kernel_map: KernelMap,
    bias: Tensor | None = None,
    norm: Norm = _NO_NORM,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    shape, table = weight.shape, kernel_map.table
    order = kernel_map.row_order(shape[0] + shape[-1]) if features.is_cuda else None
    channels = shape[0] if use == _PLAIN else shape[-1]
    tiles = None if order is None else kernel_map.tile_lists(features, channels)
    out = features.new_empty(kernel_map.num_outputs, channels)
    ext.conv(
        features, weight, use, table, order, tiles, kernel_map.output_count, uses_tf32(features),
        out, bias, *norm[:5], residual, relu,
    )  # fmt: skip
    return out


def _cast_both_ways(
    weight: Tensor, dtype: torch.dtype, kernel_map: KernelMap
) -> tuple[Tensor, Tensor]:
    """The weight in `dtype`, and that of the convolution which gives the input gradient."""
    outputs, volume, inputs = weight.shape[0], kernel_map.volume, weight.shape[-1]
    plain = weight.new_empty(outputs, volume, inputs, dtype=dtype)
    back = plain.new_empty(inputs, volume, outputs)
    ext.cast_weight(weight, kernel_map.symmetric, plain, back)
    return plain, back


def conv_gradients(
    features: Tensor,  # (N, in)
    weight: Tensor,  # (out, *kernel, in)
    grad: Tensor,  # (M, out)
    kernel_map: KernelMap,
    needed: Sequence[bool] = (True, True),
    other_grad: Tensor | None = None,  # (N, in), to add to that of the features
    back_weight: Tensor | None = None,  # from _cast_both_ways
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the features and the weight. All tensors must be as kernels take them."""
    grad_features = grad_weight = None
    if needed[0]:
        symmetric = kernel_map.symmetric
        way_back = kernel_map if symmetric else kernel_map.transposed()
        use = _MIRRORED if symmetric else _TRANSPOSED
        operand = (weight, use) if back_weight is None else (back_weight, _PLAIN)
        grad_features = _convolve(grad, *operand, way_back, residual=other_grad)
    if needed[1]:
        grad_weight = torch.empty_like(weight)
        pairs, starts = kernel_map.pair_lists()
        ext.conv_weight_grad(
            features, grad, pairs, starts, kernel_map.flipped, uses_tf32(grad), grad_weight
        )
    return grad_features, grad_weight


def bias_gradient(grad: Tensor, count: Tensor | None) -> Tensor:
    """(C,): the sum of `grad` (M, C) over the `count` rows in use, or over all of them."""
    if grad.is_cuda:
        sums = grad.new_empty(grad.shape[1], dtype=accumulator(grad.dtype))
        ext.column_sums(grad.contiguous(), count, sums)
        return sums
    if count is not None:
        grad = grad.where(torch.arange(len(grad), device=grad.device)[:, None] < count, 0)
    return grad.sum(0, dtype=accumulator(grad.dtype))


class _SparseConv(torch.autograd.Function):
    """One node for the convolution and its norm, since a node costs as much as a small kernel."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        residual: Tensor | None,
        settings: tuple[KernelMap, Norm | None, bool],
    ) -> Tensor:
        kernel_map, norm, relu = settings
        ctx.settings = settings
        cast, back, shape = weight, None, weight.shape
        if (
            features.dtype is not weight.dtype
            and weight.is_cuda
            and ctx.needs_input_grad[0]
            and not (shape[0] % 8 or shape[-1] % 8)
            and weight.numel() == shape[0] * kernel_map.volume * shape[-1]
        ):
            cast, back = _cast_both_ways(weight, features.dtype, kernel_map)
        if norm is None:
            out = _convolve(features, cast, _PLAIN, kernel_map, bias, _NO_NORM, residual, relu)
            ctx.save_for_backward(features, weight, back, out if relu else None)
            return out
        sums = _convolve(features, cast, _PLAIN, kernel_map, bias)
        out, statistics = norm_forward(sums, norm, residual, relu, kernel_map.output_count)
        kept = out if relu and residual is not None else None
        ctx.save_for_backward(
            features, weight, back, kept, sums, statistics, norm_weight, norm_bias
        )
        return out

    @staticmethod
    @first_order
    def backward(
        ctx: Any, grad: Tensor, other_grad: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        kernel_map, norm, relu = ctx.settings
        features, weight, back, out, *for_norm = ctx.saved_tensors
        needed, count = ctx.needs_input_grad, kernel_map.output_count
        grad_bias = grad_scale = grad_shift = None
        if norm is not None:
            sums, statistics, scale, shift = for_norm
            grad, grad_scale, grad_shift, grad_residual = norm_backward(
                sums, grad, out, statistics, scale, shift, norm, relu, count
            )
        else:
            grad = grad.contiguous()
            grad = grad_residual = grad.masked_fill(out <= 0, 0) if relu else grad
        grad_features, grad_weight = conv_gradients(
            features, weight, grad, kernel_map, needed, packed(other_grad), back
        )
        if needed[2]:
            grad_bias = bias_gradient(grad, count)
        grads = grad_features, grad_weight, grad_bias, grad_scale, grad_shift
        return *grads, grad_residual if needed[5] else None, None


class _ForkedConv(_SparseConv):
    """Also hands its features on, so that its kernel can add the gradient that comes back."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, *others: Any) -> Any:
        return _SparseConv.forward(ctx, features, *others), features


_record_conv, _record_forked_conv = direct_apply(_SparseConv), direct_apply(_ForkedConv)


def _output(features: Tensor, weight: Tensor, kernel_map: KernelMap, **_: Any) -> Tensor:
    return features.new_empty(kernel_map.num_outputs, weight.shape[0])


@operator(lambda features, **_: features.new_empty(features.shape), name="_conv_feature_grad")
def _feature_grad_op(features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap) -> Any:
    tensors = features, weight.contiguous(), grad.contiguous()
    return conv_gradients(*tensors, kernel_map, (True, False))[0]


@operator(lambda weight, **_: weight.new_empty(weight.shape), name="_conv_weight_grad")
def _weight_grad_op(features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap) -> Any:
    tensors = features.contiguous(), weight.contiguous(), grad.contiguous()
    return conv_gradients(*tensors, kernel_map, (False, True))[1]


def _traced_backward(
    grad: Tensor,
    needed: Sequence[bool],
    features: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    bias: Tensor | None,
) -> tuple[Tensor | None, ...]:
    arguments = features, weight, grad, *kernel_map._parts()
    return (
        torch.ops.mmsparse._conv_feature_grad(*arguments) if needed[0] else None,
        torch.ops.mmsparse._conv_weight_grad(*arguments) if needed[1] else None,
        grad.sum(0, dtype=accumulator(grad.dtype)) if needed[2] else None,
    )


@operator(_output, ("features", "weight", "bias"), name="sparse_conv", backward=_traced_backward)
def _plain_op(
    features: Tensor, weight: Tensor, kernel_map: KernelMap, bias: Tensor | None = None
) -> Tensor:
    return _convolve(features.contiguous(), weight.contiguous(), _PLAIN, kernel_map, packed(bias))


@operator(
    _output, ("features", "weight", "bias", "scale", "shift", "residual"), name="fused_sparse_conv"
)
def _fused_op(
    features: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """A convolution with a frozen norm, if there is a `variance`, in its epilogue."""
    features, weight, residual = features.contiguous(), weight.contiguous(), packed(residual)
    norm = Norm(packed(scale), packed(shift), packed(mean), packed(variance), eps)
    if torch.is_grad_enabled():
        settings = kernel_map, None if variance is None else norm, relu
        return _record_conv(features, weight, packed(bias), *norm[:2], residual, settings)
    return _convolve(features, weight, _PLAIN, kernel_map, packed(bias), norm, residual, relu)


def _refuse(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> ValueError:
    if weight.dim() < 3:
        return ValueError(f"weight must have shape (out, *kernel, in), got {tuple(weight.shape)}")
    return ValueError(
        f"features must have shape {(kernel_map.num_inputs, weight.shape[-1])}, one row for each"
        f" site and in_channels columns, got {tuple(features.shape)}"
    )


def sparse_conv(
    features: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Convolves sparse features, with an optional batch norm, residual and ReLU in the same call.

    It follows autocast. The layers of `mmsparse.nn` build the kernel map and call this.

    Args:
        features: (N, in) features of the input sites.
        weight: Weights `(out, *kernel_size, in)`. The kernel's positions, last axis fastest, are
            the map's K offsets.
        kernel_map: Which of the N inputs feed which of the M outputs.
        bias: (out,) values to add before the norm.
        norm: The state of a batch norm over the outputs.
        residual: (M, out) features to add after the norm.
        relu: Whether to end with a ReLU.

    Returns:
        (M, out) features, `relu(norm(convolution + bias) + residual)`.
    """
    if weight.dim() < 3 or features.shape != (kernel_map.num_inputs, weight.shape[-1]):
        raise _refuse(features, weight, kernel_map)
    weight = weight.contiguous()
    dtype = autocast_dtype(features)
    if dtype is None:
        if features.dtype is not weight.dtype:
            raise TypeError(f"features are {features.dtype}, but the weight is {weight.dtype}")
    elif dtype is not features.dtype:
        features = features.to(dtype)  # the kernel casts the weight as it stages it
    if needs_widening(features):
        with torch.autocast("cpu", enabled=False):
            out = sparse_conv(features.float(), weight.float(), kernel_map, widened(bias))
        return _finish(out.to(features.dtype), norm, residual, relu, kernel_map.output_count)

    features = features.contiguous()
    bias = None if bias is None else bias.contiguous()
    if residual is not None:
        residual = residual if residual.dtype is features.dtype else residual.to(features.dtype)
        residual = residual.contiguous()
    if norm is not None and not norm.training and norm.running_var is None:
        raise ValueError("a norm needs running statistics outside training")
    state = norm or _NO_NORM
    inputs = features, weight, bias, state.weight, state.bias, residual
    learns = state.training or (
        torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    )
    if tracing():
        if not learns:
            return _fused_op(features, weight, kernel_map, bias, *state[:5], residual, relu)
        return _finish(_plain_op(features, weight, kernel_map, bias), norm, residual, relu, None)
    if learns:
        return _record_conv(*inputs, (kernel_map, norm, relu))
    return _convolve(features, weight, _PLAIN, kernel_map, bias, state, residual, relu)


def forked_conv(
    features: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    bias: Tensor | None,
    norm: Norm,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """`sparse_conv`, and the features for a shortcut around it, which must not change them.

    The two gradients of the features are then added without a pass of their own.
    """
    if not (
        features.is_cuda
        and features.requires_grad
        and norm.training
        and torch.is_grad_enabled()
        and not tracing()
        and features.dtype is (autocast_dtype(features) or weight.dtype)
        and features.shape == (kernel_map.num_inputs, weight.shape[-1])
    ):
        return sparse_conv(features, weight, kernel_map, bias, norm=norm, relu=relu), features
    tensors = features.contiguous(), weight.contiguous(), packed(bias), norm.weight, norm.bias
    return _record_forked_conv(*tensors, None, (kernel_map, norm, relu))


def offsets_first_conv(
    features: Tensor,  # (N, in)
    kernel: Tensor,  # (K, in, out), or (in, out) where K is 1
    kernel_map: KernelMap,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`sparse_conv` for the order of axes that MinkowskiEngine and torchsparse have."""
    if kernel.dim() not in (2, 3):
        raise ValueError(f"kernel must have shape (K, in, out), got {tuple(kernel.shape)}")
    weight = (kernel[None] if kernel.dim() == 2 else kernel).permute(2, 0, 1)
    return sparse_conv(features, weight, kernel_map, bias, norm=norm, residual=residual, relu=relu)


def _finish(
    out: Tensor, norm: Norm | None, residual: Tensor | None, relu: bool, count: Tensor | None
) -> Tensor:
    """The epilogue, as a step of its own."""
    if norm is not None:
        return batch_norm_act(out, norm, residual, relu, count)
    out = out if residual is None else out + residual.to(out.dtype)
    return out.relu() if relu else out
