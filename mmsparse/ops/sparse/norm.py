"""Batch norm over rows, fused with a residual and a ReLU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn.modules.batchnorm import _BatchNorm

from ..ext_loader import ext
from ..runtime.arguments import packed
from ..runtime.autograd import direct_apply, first_order
from ..runtime.library import operator, or_empty, shaped_like
from ..runtime.precision import accumulator, needs_widening, widened
from ..runtime.tracing import tracing

_SUMS, _APPLY = 1, 2  # Stage in norm.h


class Norm(NamedTuple):
    """The state of a batch norm, for `batch_norm_act` and `sparse_conv`.

    The fields mean what they do in torch. `Norm.of(module)` takes them from a module.

    Attributes:
        weight: (C,) scales, of any floating type.
        bias: (C,) shifts.
        running_mean: (C,) means, which training updates in place.
        running_var: (C,) variances, which training updates in place.
        eps: What is added to the variance.
        training: Whether to use the batch's statistics, and update the running ones.
        momentum: The batch's share in that update.
        num_batches_tracked: An int64 scalar that counts the updates.
        group: The processes whose rows form one batch in training. None for this one alone.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    eps: float = 1e-5
    training: bool = False
    momentum: float = 0.1
    num_batches_tracked: Tensor | None = None
    group: "distributed.ProcessGroup | None" = None

    @classmethod
    def of(cls, module: _BatchNorm) -> "Norm":
        """Takes the state of a torch batch norm, for one call.

        Args:
            module: A batch norm, synchronised or not, in training or in evaluation mode.

        Returns:
            Its state, which shares the module's tensors.
        """
        training, momentum = module.training, module.momentum
        mean, variance = module.running_mean, module.running_var
        batches = module.num_batches_tracked
        if training and not module.track_running_stats:
            mean = variance = batches = None
        if momentum is None:  # a cumulative average
            momentum = 1 / (int(batches) + 1) if training and batches is not None else 0.0
        group = None
        if training and hasattr(module, "process_group"):
            group = _shared(module.process_group)
        training = training or variance is None
        tensors = module.weight, module.bias, mean, variance
        return cls(*tensors, module.eps, training, momentum, batches, group)


def _shared(group: Any) -> "distributed.ProcessGroup | None":
    """`group` or the default one, if it holds other processes."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    group = group or distributed.group.WORLD
    return group if distributed.get_world_size(group) > 1 else None


def _across(group: Any, stage: Callable[..., None], x: Tensor, *arguments: Any) -> None:
    """Runs a kernel on sums over the whole group. Processes with no rows take part too."""
    totals = x.new_empty(2 * x.shape[1] + 1, dtype=torch.float64)
    stage(_SUMS, totals, x, *arguments)
    distributed.all_reduce(totals, group=group)
    stage(_APPLY, totals, x, *arguments)


def norm_forward(
    x: Tensor, norm: Norm, residual: Tensor | None, relu: bool, count: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the (4, C) statistics that `norm_backward` takes."""
    rows, channels = x.shape
    out = torch.empty_like(x)
    wide = accumulator(x.dtype)
    statistics = x.new_empty(4, channels, dtype=wide)
    weight, bias, mean, variance, eps, training, momentum, batches, group = norm
    if group is not None and training:
        _across(
            group, ext.batch_norm_stage, x, count, weight, bias, mean, variance, batches, training,
            momentum, eps, residual, relu, out, statistics,
        )  # fmt: skip
    elif rows:
        ext.batch_norm(
            x, count, weight, bias, mean, variance, batches, training, momentum, eps, residual,
            relu, out, statistics,
        )  # fmt: skip
    return out, statistics


def norm_backward(
    x: Tensor,
    grad: Tensor,
    out: Tensor | None,  # only where a residual came before a ReLU
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    relu: bool,
    count: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """The gradients of x, weight, bias and residual."""
    if not (grad.is_cuda and grad.stride(1) == 1):  # CUDA kernels take a range of columns too
        grad = grad.contiguous()
    allocate = torch.empty_like if x.shape[0] else torch.zeros_like
    grad_x = allocate(x)
    grad_weight = None if weight is None else allocate(weight)
    grad_bias = None if bias is None else allocate(bias)
    masked = None if out is None else allocate(x)
    training = norm.training
    if norm.group is not None and training:
        _across(
            norm.group, ext.batch_norm_backward_stage, x, count, grad, out, statistics, training,
            relu, grad_x, masked, grad_weight, grad_bias,
        )  # fmt: skip
    elif x.shape[0]:
        ext.batch_norm_backward(
            x, count, grad, out, statistics, training, relu, grad_x, masked, grad_weight, grad_bias
        )
    return grad_x, grad_weight, grad_bias, grad if masked is None else masked


class _BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        norm: Norm,
        relu: bool,
        count: Tensor | None,
    ) -> Tensor:
        out, statistics = norm_forward(x, norm, residual, relu, count)
        kept = out if relu and residual is not None else None
        ctx.save_for_backward(x, kept, statistics, weight, bias)
        ctx.mode = norm, relu, count
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, out, statistics, weight, bias = ctx.saved_tensors
        *grads, masked = norm_backward(x, grad, out, statistics, weight, bias, *ctx.mode)
        return *grads, masked if ctx.needs_input_grad[3] else None, None, None, None


_record_norm = direct_apply(_BatchNormAct)


def _copies(tensors: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.clone() for tensor in tensors]


def _gradient_shapes(
    x: Tensor, out: Tensor | None, weight: Tensor | None, bias: Tensor | None, **_: Any
) -> tuple[Tensor, ...]:
    return shaped_like(x, x, weight, bias, out)


@operator(_gradient_shapes, name="_batch_norm_grads")
def _gradients_op(
    x: Tensor,
    grad: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = x.contiguous(), grad.contiguous(), packed(out), statistics.contiguous(), weight, bias
    *grads, masked = norm_backward(*tensors, Norm(training=training), relu, None)
    return or_empty(x, *grads, None if out is None else masked)


def _traced_backward(
    grad: Tensor, needed: list[bool], out: Tensor, statistics: Tensor, **given: Any
) -> tuple[Tensor, ...]:
    kept = out if given["relu"] and given["residual"] is not None else None
    options = (given[name] for name in ("weight", "bias", "training", "relu"))
    *grads, masked = torch.ops.mmsparse._batch_norm_grads(
        given["x"], grad, kept, statistics, *options
    )
    return *grads, grad if kept is None else masked


def _result_shapes(
    x: Tensor, mean: Tensor | None, variance: Tensor | None, batches: Tensor | None, **_: Any
) -> tuple[Tensor, ...]:
    statistics = x.new_empty(4, x.shape[1], dtype=accumulator(x.dtype))
    return x.new_empty(x.shape), statistics, *shaped_like(x, mean, variance, batches)


@operator(
    _result_shapes,
    ("x", "weight", "bias", "residual"),
    name="batch_norm_act",
    backward=_traced_backward,
    keeps=(0, 1),
)
def _norm_op(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    training: bool,
    momentum: float,
    batches: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, its statistics, and what `mean`, `variance` and `batches` are to become."""
    state = mean, variance, batches = _copies((mean, variance, batches))
    norm = Norm(packed(weight), packed(bias), mean, variance, eps, training, momentum, batches)
    results = norm_forward(x.contiguous(), norm, packed(residual), relu, None)
    return or_empty(x, *results, *state)


def _traced(x: Tensor, norm: Norm, residual: Tensor | None, relu: bool) -> Tensor:
    if not norm.training:
        return _norm_op(x, *norm[:8], residual, relu)[0]
    stored = norm.running_mean, norm.running_var, norm.num_batches_tracked
    mean, variance, batches = _copies(stored)  # autograd keeps the inputs, and these will change
    copied = norm._replace(running_mean=mean, running_var=variance, num_batches_tracked=batches)
    out, _, *updated = _norm_op(x, *copied[:8], residual, relu)
    for old, new in zip(stored, updated, strict=True):
        if old is not None:
            old.copy_(new)
    return out


def batch_norm_act(
    x: Tensor,
    norm: Norm,
    residual: Tensor | None = None,
    relu: bool = False,
    count: Tensor | None = None,
) -> Tensor:
    """Applies a batch norm over rows, with an optional residual and ReLU in the same call.

    A batch of a single row leaves the running statistics alone.

    Args:
        x: (N, C) features.
        norm: The batch norm's state, such as `Norm.of(module)`.
        residual: (N, C) features to add after the norm.
        relu: Whether to end with a ReLU.
        count: (1,) int32: how many leading rows are in use, if the rest are padding.

    Returns:
        (N, C) features of the type of `x`, `relu(norm(x) + residual)`.
    """
    if x.dim() != 2:
        raise ValueError(f"x must have shape (N, C), got {tuple(x.shape)}")
    if needs_widening(x):
        wide = Norm._make([*map(widened, norm[:4]), *norm[4:]])
        out = batch_norm_act(x.float(), wide, residual, relu, count)
        for stored, updated in zip(norm[2:4], wide[2:4], strict=True):
            if norm.training and stored is not None and updated is not None:
                stored.copy_(updated)
        return out.to(x.dtype)
    if residual is not None:
        residual = residual.to(x.dtype).contiguous()
    if tracing():
        if count is None and (norm.group is None or not norm.training):
            return _traced(x, norm, residual, relu)
        return torch.compiler.disable(batch_norm_act)(x, norm, residual, relu, count)
    if not torch.is_grad_enabled():
        return norm_forward(x.contiguous(), norm, residual, relu, count)[0]
    return _record_norm(x.contiguous(), norm.weight, norm.bias, residual, norm, relu, count)
