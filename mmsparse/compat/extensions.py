"""What the stand-ins for other projects' compiled modules share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


def lacking(module: str) -> Callable[[str], Callable[..., NoReturn]]:
    """A module's `__getattr__`. Projects import every name, and call few: those others raise."""

    def find(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(
                f"mmsparse stands in for {module}, and has no {name}: build the real module for it"
            )

        return refuse

    return find


def input_gradient(op: Callable[[Tensor], Tensor], shape: Sequence[int], grad: Tensor) -> Tensor:
    """The gradient of the input, of this `shape`, of a linear `op` whose output has `grad`."""
    with torch.enable_grad():
        zeros = grad.new_zeros(tuple(shape), requires_grad=True)
        out = op(zeros)
        return torch.autograd.grad(out, zeros, grad.reshape(out.shape))[0]
