"""Initialising kernels."""

import math
from typing import Any

import torch
from torch import Tensor


def kaiming_normal_(
    tensor: Tensor,  # (K, in, out), or a matrix, whose fans are taken as a linear layer's
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: Any = "leaky_relu",
) -> Tensor:
    if tensor.dim() == 2:
        fans = {"fan_in": tensor.shape[1], "fan_out": tensor.shape[0]}
    elif tensor.dim() == 3:
        volume, inputs, outputs = tensor.shape
        fans = {"fan_in": volume * inputs, "fan_out": volume * outputs}
    else:
        raise ValueError(f"a kernel has 2 or 3 axes, got the shape {tuple(tensor.shape)}")
    if mode.lower() not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    deviation = torch.nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fans[mode.lower()])
    with torch.no_grad():  # drawn contiguously, which is faster and ignores the kernel's layout
        return tensor.copy_(tensor.new_empty(tensor.shape).normal_(0, deviation))
