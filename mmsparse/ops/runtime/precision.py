"""Which type an op computes in."""

import functools

import torch
from torch import Tensor

SIXTEEN_BIT = (torch.float16, torch.bfloat16)


def autocast_dtype(features: Tensor) -> torch.dtype | None:
    """The type that autocast wants products of `features` in, if it applies."""
    kind = "cuda" if features.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and features.dtype in (torch.float32, *SIXTEEN_BIT):
        return torch.get_autocast_dtype(kind)
    return None


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type that kernels keep sums of `dtype` in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def needs_widening(features: Tensor) -> bool:
    """CPU kernels take 16-bit types as float32."""
    return not features.is_cuda and features.dtype in SIXTEEN_BIT


def widened(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.dtype in SIXTEEN_BIT else tensor


def uses_tf32(features: Tensor) -> bool:
    return features.dtype is torch.float32 and features.is_cuda and allows_tf32()


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Reading the older flag raises once the newer one has been set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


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
