"""How the ops that gather through a table of neighbours take their arguments."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .arguments import Shape, _check_shape, integers
from .precision import SIXTEEN_BIT, autocast_dtype


def floats(name: str, tensor: Tensor, *shapes: Shape) -> Tensor:
    """`tensor` itself, which must be floating point."""
    _check_shape(name, tensor, shapes)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {tensor.dtype}")
    return tensor


def int32s(name: str, tensor: Tensor, *shapes: Shape) -> Tensor:
    """`tensor` as contiguous int32. An index that is out of range stays so."""
    tensor = integers(name, tensor, *shapes)
    return tensor if tensor.dtype is torch.int32 else tensor.clamp(-1, 2**31 - 1).int()


def in_one_type(*tensors: Tensor, autocast: bool = False) -> tuple[list[Tensor], torch.dtype]:
    """The tensors, contiguous and in a type that their device has kernels for; the result's type.

    Types are promoted as in torch. Under autocast, products run in its type and copies do not.
    """
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if autocast and dtype is not torch.float64:
        dtype = autocast_dtype(tensors[0]) or dtype
    working = torch.float32 if dtype in SIXTEEN_BIT and not tensors[0].is_cuda else dtype
    return [as_type(tensor, working).contiguous() for tensor in tensors], dtype


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # `to` costs more than the test


def empty_gradients(inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        tensor.new_empty(tensor.shape) if needed else None
        for tensor, needed in zip(inputs, wanted, strict=False)
    ]
