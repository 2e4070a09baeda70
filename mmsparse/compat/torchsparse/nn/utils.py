"""torchsparse's helpers for layers."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....sparse.kernel_spec import PerAxis, per_axis
from ..tensor import SparseTensor, beside


def fapply(
    input: SparseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> SparseTensor:
    """`fn` of the features, on the same sites."""
    return beside(input, fn(input.feats, *args, **kwargs))


def get_kernel_offsets(
    size: PerAxis, stride: PerAxis = 1, dilation: PerAxis = 1, device: Any = "cpu"
) -> Tensor:
    """(K, 3) int32. x runs fastest if K is odd, and z if it is even."""
    sizes = per_axis("size", size, 3, 1)
    steps = zip(
        sizes, per_axis("stride", stride, 3, 1), per_axis("dilation", dilation, 3, 1), strict=True
    )
    axes = [[(j - (k - 1) // 2) * s * d for j in range(k)] for k, s, d in steps]
    way = -1 if math.prod(sizes) % 2 else 1
    offsets = [offset[::way] for offset in itertools.product(*axes[::way])]
    return torch.tensor(offsets, dtype=torch.int32, device=device)
