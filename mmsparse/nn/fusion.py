"""The one place that decides whether convolution, batch norm and ReLU run as one op.

They do where nobody could tell: each has the `forward` that we know, and no hook watches it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..graphs.obstacles import unwatched
from ..ops.rows.linear import linear
from ..ops.sparse.norm import Norm, batch_norm_act
from ..sparse.tensor import SparseTensor
from .layer import SparseModule
from .sync_norm import DenseSyncBatchNorm, SparseBatchNorm, SparseSyncBatchNorm

Forward = TypeVar("Forward", bound=Callable[..., Any])

_OTHER_NORMS = frozenset(
    {nn.SyncBatchNorm, DenseSyncBatchNorm, SparseBatchNorm, SparseSyncBatchNorm}
)


_CONVOLUTIONS: set[Callable[..., Any]] = set()
_APPLIED_CHILDREN: dict[Callable[..., Any], str] = {}


def fusable(forward: Forward) -> Forward:
    """Marks a convolution's `forward` as its `fused_forward` with nothing to fuse.

    A subclass with a `forward` of its own loses the mark, and so is called as usual.
    """
    _CONVOLUTIONS.add(forward)
    return forward


def applies_child(name: str) -> Callable[[Forward], Forward]:
    """Marks a `forward` that does nothing but apply the child `name` to its input's features."""

    def mark(forward: Forward) -> Forward:
        _APPLIED_CHILDREN[forward] = name
        return forward

    return mark


def _unwrapped(module: Any) -> Any:
    name = None if module is None else _APPLIED_CHILDREN.get(type(module).forward)
    return module._modules[name] if name is not None and unwatched(module) else module


def fusable_relu(module: Any) -> bool:
    """Whether a kernel's own ReLU may stand in for a call of `module`."""
    if type(module) is not nn.ReLU:
        module = _unwrapped(module)
    return type(module) is nn.ReLU and unwatched(module)


def fusable_norm(module: Any) -> Norm | None:
    """The state with which our batch norm may stand in for one call of `module`, or None."""
    if type(module) is not nn.BatchNorm1d:
        module = _unwrapped(module)
        if type(module) is not nn.BatchNorm1d:
            return Norm.of(module) if type(module) in _OTHER_NORMS and unwatched(module) else None
    if not unwatched(module):
        return None
    training, momentum = module.training, module.momentum
    if training and (momentum is None or not module.track_running_stats):
        return None
    # Read directly: Module.__getattr__ would cost more than the kernel's launch.
    parameters, buffers = module._parameters, module._buffers
    if "weight" not in parameters or "bias" not in parameters or buffers["running_var"] is None:
        return None
    return Norm(
        parameters["weight"],
        parameters["bias"],
        buffers["running_mean"],
        buffers["running_var"],
        module.eps,
        training,
        momentum or 0.0,
        buffers["num_batches_tracked"],
    )


def fuse(first: nn.Module, second: Any, third: Any) -> tuple[bool, Norm | None, bool]:
    """As many of three modules in a row, from the first on, as make one op.

    That is a convolution, a batch norm or both, and a ReLU if one follows. `second` and `third`
    may be None.

    Returns:
        Whether the op starts with the `fused_forward` of `first`, the state of its norm if it
        has one, and whether it ends with a ReLU.
    """
    if type(first).forward in _CONVOLUTIONS and unwatched(first):
        norm = fusable_norm(second)
        return True, norm, fusable_relu(second if norm is None else third)
    norm = fusable_norm(first)
    return False, norm, norm is not None and fusable_relu(second)


def apply_to_features(module: nn.Module, x: SparseTensor) -> SparseTensor:
    """Calls a module that takes (N, C). Spare rows add nothing to its weights' gradients."""
    if x.sites.count is None or not any(one.requires_grad for one in module.parameters()):
        return x.replace_features(module(x.features))
    return x.with_features(x.sites.apply_to_rows(module, x.features))


def apply_linear(layer: Any, x: Tensor, count: Tensor | None) -> Tensor:
    """`layer(x)`, to whose gradients the spare rows after the first `count` add nothing."""
    if type(layer) is nn.Linear and unwatched(layer):
        return linear(x, layer.weight, layer.bias, count)
    if count is None or not torch.is_grad_enabled():
        return layer(x)
    in_use = torch.arange(len(x), device=x.device)[:, None] < count
    return layer(x.where(in_use, 0)).where(in_use, 0)


def shielded_children(parent: nn.Module) -> list[str]:
    """The children of `parent` that spare rows cannot harm, if it runs them through this file."""
    return [
        name
        for name, child in parent.named_children()
        if not isinstance(child, nn.BatchNorm1d | nn.SyncBatchNorm) or fusable_norm(child)
    ]


def conv_norm_act(
    x: SparseTensor,
    conv: Any,
    norm: nn.Module,
    activation: nn.Module,
    residual: Tensor | None = None,
) -> SparseTensor:
    """`activation(norm(conv(x)) + residual)`, with as much fused as the modules allow."""
    fused, state, relu = fuse(conv, norm, activation)
    if fused and state is not None:
        x = conv.fused_forward(x, state, residual, relu)
    else:
        x, (_, state, relu) = conv(x), fuse(norm, activation, None)
        if state is not None:
            x = x.with_features(batch_norm_act(x.features, state, residual, relu, x.sites.count))
        else:
            x = norm(x) if isinstance(norm, SparseModule) else apply_to_features(norm, x)
            x = x if residual is None else x.with_features(x.features + residual)
    return x if relu else apply_to_features(activation, x)


def normalize(
    x: Tensor,
    norm: nn.Module,
    residual: Tensor | None = None,
    relu: bool = True,
    count: Tensor | None = None,
) -> Tensor:
    """`relu(norm(x) + residual)` on (N, C), in one op unless `norm` is watched or unusual.

    Only that op can leave out the spare rows, which follow the first `count`.
    """
    state = fusable_norm(norm)
    if state is not None:
        return batch_norm_act(x, state, residual, relu, count)
    x = norm(x) if residual is None else norm(x) + residual
    return x.relu() if relu else x
