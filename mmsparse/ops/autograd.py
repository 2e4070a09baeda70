"""What the autograd Functions of the ops share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, without its cost in the usual case that no graph is being made."""
    guarded = once_differentiable(backward)

    @functools.wraps(backward)
    def choose(ctx: Any, *grads: Any) -> Any:
        return (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)

    return choose
