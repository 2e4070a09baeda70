"""A residual step, with drop path, fused with the layer norms around it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ext_loader import ext
from ..runtime.arguments import check_rows, floats, packed
from ..runtime.autograd import direct_apply, empty_gradients, first_order
from ..runtime.library import operator
from ..runtime.precision import as_type, in_one_type, widened
from ..runtime.tracing import tracing

_NO_NORM = -1.0  # the eps that tells the kernels to leave a norm out


class RowNorm(NamedTuple):
    """The state of a layer norm, for `add_layer_norm`.

    Attributes:
        weight: (C,) scales, of any floating type.
        bias: (C,) shifts.
        eps: What is added to each row's variance.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        branch_weight: Tensor | None,
        branch_bias: Tensor | None,
        eps: float,
        branch_eps: float,
        drop_rate: float,
        seed: Tensor | None,
        count: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        total = torch.empty_like(x)
        normed = None if eps == _NO_NORM else torch.empty_like(x)
        ext.add_layer_norm(
            x, branch, count, drop_rate, seed, eps, weight, bias, branch_eps, branch_weight,
            branch_bias, total, normed,
        )  # fmt: skip
        normalized = None if normed is None else total, None if branch_eps == _NO_NORM else branch
        ctx.save_for_backward(*normalized, seed, count, weight, bias, branch_weight, branch_bias)
        ctx.numbers = eps, branch_eps, drop_rate
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    @first_order
    def backward(
        ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        total, branch, seed, count, *parameters = ctx.saved_tensors
        eps, branch_eps, drop_rate = ctx.numbers
        given = grad_normed if grad_total is None else grad_total
        if given is None:
            return (None,) * 11
        grad_x = given.new_empty(given.shape)
        differs = branch is not None or (drop_rate and ctx.needs_input_grad[1])
        grad_branch = torch.empty_like(grad_x) if differs else None
        grads = empty_gradients(parameters, ctx.needs_input_grad[2:])
        ext.add_layer_norm_backward(
            grad_x, branch, count, drop_rate, seed, _NO_NORM if grad_normed is None else eps,
            parameters[0], branch_eps, parameters[2], total, packed(grad_total),
            packed(grad_normed), grad_branch, *grads,
        )  # fmt: skip
        if not differs and ctx.needs_input_grad[1]:
            grad_branch = grad_x
        return grad_x, grad_branch, *grads, None, None, None, None, None


_record = direct_apply(_AddLayerNorm)


@operator(
    lambda x, **_: x.new_empty(x.shape),
    ("x", "branch", "weight", "bias", "branch_weight", "branch_bias"),
    name="add_layer_norm",
)
def _last_result(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    branch_weight: Tensor | None,
    branch_bias: Tensor | None,
    eps: float,
    branch_eps: float,
    drop_rate: float,
    seed: Tensor | None,
    count: Tensor | None,
) -> Tensor:
    """An operator has one result with a gradient, so a trace takes the two in two calls."""
    tensors = map(packed, (x, branch, weight, bias, branch_weight, branch_bias))
    total, normed = _record(*tensors, eps, branch_eps, drop_rate, seed, count)
    return total if normed is None else normed


def _state(
    name: str, norm: RowNorm | None, on_cuda: bool
) -> tuple[Tensor | None, Tensor | None, float]:
    if norm is None:
        return None, None, _NO_NORM
    if not isinstance(norm, RowNorm):
        raise TypeError(f"{name} must be a RowNorm or None, got {type(norm).__name__}")
    weight, bias, eps = norm
    if not eps >= 0:
        raise ValueError(f"the eps of {name} must be at least 0, got {eps}")
    if not on_cuda:
        weight, bias = widened(weight), widened(bias)
    return packed(weight), packed(bias), float(eps)


def add_layer_norm(
    x: Tensor,
    branch: Tensor | None = None,
    norm: RowNorm | None = None,
    branch_norm: RowNorm | None = None,
    drop_rate: float = 0.0,
    count: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds a branch to `x` and takes the layer norm of the total, in one pass.

    The results have the promoted type of `x` and `branch`, also under autocast. 16-bit types are
    computed in float32. Spare rows may hold NaN, and are zero in the results and the gradients.

    Args:
        x: (N, C) features, with C up to 4,096.
        branch: (N, C) features to add.
        norm: The layer norm of the total.
        branch_norm: A layer norm that the branch goes through first.
        drop_rate: The chance that a row skips the branch. The others' is scaled up to make up for
            that. A call takes one number from torch's generator, whatever N is.
        count: (1,) int32: how many leading rows are in use, if the rest are padding.

    Returns:
        The (N, C) total, `x + drop(branch_norm(branch))`, and its norm. Without `norm`, the total
        twice.
    """
    check_rows("x", x)
    if branch is not None:
        (x, branch), dtype = in_one_type(x, floats("branch", branch, tuple(x.shape)))
    elif branch_norm is None and not drop_rate:
        (x,), dtype = in_one_type(x)
    else:
        raise ValueError("branch_norm and drop_rate apply to a branch, and there is none")
    weight, bias, eps = _state("norm", norm, x.is_cuda)
    branch_weight, branch_bias, branch_eps = _state("branch_norm", branch_norm, x.is_cuda)
    seed = torch.randint(2**31, (1,), dtype=torch.int32, device=x.device) if drop_rate else None
    if tracing():
        total = normed = _last_result(
            x, branch, None, None, branch_weight, branch_bias, _NO_NORM, branch_eps,
            float(drop_rate), seed, count,
        )  # fmt: skip
        if norm is not None:
            normed = _last_result(
                total, None, weight, bias, None, None, eps, _NO_NORM, 0.0, None, count
            )
    else:
        parameters = weight, bias, branch_weight, branch_bias
        total, normed = _record(x, branch, *parameters, eps, branch_eps, drop_rate, seed, count)
    total = as_type(total, dtype)
    return total, total if norm is None else as_type(normed, dtype)
