"""Which type an op computes in."""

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
    if features.dtype is not torch.float32 or not features.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    # Reading the older flag raises once the newer one has been set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"
