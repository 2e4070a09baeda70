"""Convolution layers. Each equals its dense torch counterpart at the output's sites."""

import math
import operator

import torch
from torch import Tensor, nn

from ..ops.conv import sparse_conv
from ..ops.norm import Norm
from ..sparse.kernel_spec import KernelSpec, PerAxis, per_axis
from ..sparse.tensor import SparseTensor
from .layer import KernelLayer


class Convolution(KernelLayer):
    """The weight is (out_channels, *kernel_size, in_channels), with no kernel flip."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        spec: KernelSpec,
        bias: bool,
        indice_key: str | None,
        inverse: bool = False,
    ) -> None:
        super().__init__(spec, inverse, indice_key)
        self.in_channels = operator.index(in_channels)
        self.out_channels = operator.index(out_channels)
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"channel counts must be positive, got {in_channels}, {out_channels}")
        self.weight = nn.Parameter(torch.empty(out_channels, *spec.size, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.spec.volume * self.in_channels)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._fused(x, None, None, False)

    def _fused(
        self, x: SparseTensor, norm: Norm | None, residual: Tensor | None, relu: bool
    ) -> SparseTensor:
        kernel_map, out = self._enter(x)
        out.features = sparse_conv(
            x.features, self.weight, kernel_map, self.bias, norm=norm, residual=residual, relu=relu
        )
        return out

    def extra_repr(self) -> str:
        text = f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"
        return text + (", bias=False" if self.bias is None else "")


class SubMConv3d(Convolution):
    """Submanifold convolution: outputs at the input's sites. It pads by itself."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        indice_key: str | None = None,
    ) -> None:
        if per_axis("stride", stride, 3, 1) != (1, 1, 1):
            raise ValueError(f"SubMConv3d keeps its sites; for stride {stride} use SparseConv3d")
        spec = KernelSpec.make("submanifold", 3, kernel_size, dilation=dilation)
        super().__init__(in_channels, out_channels, spec, bias, indice_key)


class SparseConv3d(Convolution):
    """Convolution with an output wherever its window holds an input."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        indice_key: str | None = None,
    ) -> None:
        spec = KernelSpec.make("regular", 3, kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, spec, bias, indice_key)


class SparseConvTranspose3d(Convolution):
    """Transposed convolution, with an output at every site that an input reaches."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
        indice_key: str | None = None,
        output_padding: PerAxis = 0,
    ) -> None:
        extra = per_axis("output_padding", output_padding, 3, 0)
        spec = KernelSpec.make("transposed", 3, kernel_size, stride, padding, dilation, extra)
        super().__init__(in_channels, out_channels, spec, bias, indice_key)


class SparseInverseConv3d(Convolution):
    """Goes back to the sites before the latest layer that changed them, along the same pairs.

    No `indice_key` is needed. If one is given, that layer must have had the same.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str | None = None,
        bias: bool = True,
    ) -> None:
        spec = KernelSpec.make("regular", 3, kernel_size)
        super().__init__(in_channels, out_channels, spec, bias, indice_key, inverse=True)
