"""Layers that act on each row of features by itself."""

from typing import Any

import torch
from torch import nn

from ...nn.fusion import applies_child, fusable_relu
from .base import MinkowskiModuleBase
from .rows import Rows, Self, not_rows


class MinkowskiLinear(nn.Module):
    ignores_spare_rows = True
    shields_from_spare_rows = ("linear",)

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Self) -> Self:
        if not isinstance(input, Rows):
            raise not_rows(self, input)
        return input._with(input._row_by_row(self.linear))


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Wraps torch's `MODULE`, and takes its arguments."""

    MODULE: type[nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    @applies_child("module")
    def forward(self, input: Self) -> Self:
        if not isinstance(input, Rows):
            raise not_rows(self, input)
        module: Any = self._modules["module"]  # Module.__getattr__ is slow
        if fusable_relu(module):  # and so is a second Module.__call__
            return input._with(input._F.relu_() if module.inplace else input._F.relu())
        return input._with(module(input._F))


class MinkowskiAlphaDropout(MinkowskiNonlinearityBase):
    MODULE = nn.AlphaDropout


class MinkowskiCELU(MinkowskiNonlinearityBase):
    MODULE = nn.CELU


class MinkowskiDropout(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.Dropout


class MinkowskiELU(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.ELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.GELU


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.Hardsigmoid


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    MODULE = nn.Hardswish


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    MODULE = nn.Hardtanh


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.LeakyReLU


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    MODULE = nn.LogSigmoid


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.LogSoftmax


class MinkowskiMish(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.Mish


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.PReLU


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    MODULE = nn.RReLU


class MinkowskiReLU(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.ReLU


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.ReLU6


class MinkowskiSELU(MinkowskiNonlinearityBase):
    MODULE = nn.SELU


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.SiLU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.Sigmoid


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.Softmax


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    MODULE = nn.Softmin


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    MODULE = nn.Softsign


class MinkowskiTanh(MinkowskiNonlinearityBase):
    ignores_spare_rows = True
    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    MODULE = nn.Tanhshrink


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    MODULE = nn.Threshold


class MinkowskiAdaptiveLogSoftmaxWithLoss(MinkowskiNonlinearityBase):
    MODULE = nn.AdaptiveLogSoftmaxWithLoss


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """`coef * sin(features @ kernel + bias)`."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Self) -> Self:
        if not isinstance(input, Rows):
            raise not_rows(self, input)
        return input._with(self.bias.addmm(input._F, self.kernel).sin() * self.coef)
