"""MinkowskiEngine's autograd Functions, each made of one differentiable method."""

from typing import Any

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    """A subclass writes `compute`. Users may call or override `forward` and `backward`."""

    @classmethod
    def compute(cls, *arguments: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def forward(cls, ctx: Any, *arguments: Any) -> Any:  # type: ignore[override]
        ctx.tracked = [isinstance(one, Tensor) and one.requires_grad for one in arguments]
        pairs = zip(arguments, ctx.tracked, strict=True)
        arguments = tuple(one.detach().requires_grad_() if used else one for one, used in pairs)
        with torch.enable_grad():
            result = cls.compute(*arguments)
        features, *others = result if isinstance(result, tuple) else [result]
        ctx.graph = (
            features,
            [one for one, used in zip(arguments, ctx.tracked, strict=True) if used],
        )
        ctx.mark_non_differentiable(*others)
        return (features.detach(), *others) if others else features.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        out, leaves = ctx.graph
        grads = iter(torch.autograd.grad(out, leaves, grad, retain_graph=True, allow_unused=True))
        return tuple(next(grads) if used else None for used in ctx.tracked)
