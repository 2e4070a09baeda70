"""Convolutions. A kernel is (K, in, out), with offsets numbered first axis fastest."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.fusion import fusable
from ...ops.sparse.channelwise import sparse_channelwise_conv
from ...ops.sparse.conv import offsets_first_conv
from ...ops.sparse.norm import Norm, batch_norm_act
from ...sparse.kernel_spec import PerAxis
from .base import KernelLayer, Target
from .enums import ConvolutionMode
from .functions import Function
from .kernel_generator import KernelGenerator
from .key import CoordinateMapKey, dictated, report
from .manager import CoordinateManager, required
from .rows import not_sparse
from .tensors import SparseTensor


class MinkowskiConvolutionFunction(Function):
    _transposed = False

    @classmethod
    def compute(
        cls,
        input_features: Tensor,  # (N, in)
        kernel_weights: Tensor,  # (K, in, out)
        kernel_generator: KernelGenerator,
        convolution_mode: ConvolutionMode,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> Tensor:
        window, out = kernel_generator._window, dictated(out_coordinate_map_key)
        manager = required(coordinate_manager)
        kernel_map, key = manager._route(in_coordinate_map_key, window, cls._transposed, out)
        report(out_coordinate_map_key, key._value)
        return offsets_first_conv(input_features, kernel_weights, kernel_map)


class MinkowskiConvolutionTransposeFunction(MinkowskiConvolutionFunction):
    _transposed = True


def _product(rows: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    return rows.mm(kernel) if bias is None else bias.addmm(rows, kernel)


class MinkowskiConvolutionBase(KernelLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        geometry = kernel_size, stride, dilation, kernel_generator, expand_coordinates
        super().__init__(*geometry, dimension)
        self.in_channels, self.out_channels = map(operator.index, (in_channels, out_channels))
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"channel counts must be positive, got {in_channels}, {out_channels}")
        self.convolution_mode = convolution_mode
        window = self.kernel_generator._window
        if window.region.volume == 1 and max(window.stride) == 1:
            kernel = torch.empty(in_channels, out_channels)
        else:
            window.region.check_volume()
            kernel = torch.empty(window.region.volume, in_channels, out_channels)
        self.use_mm = kernel.dim() == 2 and not any(window.region.offsets()[0])
        self.kernel = nn.Parameter(kernel)
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(1, out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self, is_transpose: bool | None = None) -> None:
        transposed = self.is_transpose if is_transpose is None else is_transpose
        channels = self.out_channels if transposed else self.in_channels
        bound = 1 / math.sqrt(self.kernel_generator.kernel_volume * channels)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    @fusable
    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        return self.fused_forward(input, None, None, False, coordinates)

    def fused_forward(
        self,
        input: SparseTensor,
        norm: Norm | None,
        residual: Tensor | None,
        relu: bool,
        coordinates: Target = None,
    ) -> SparseTensor:
        """`relu(norm(convolution) + residual)`. A `residual` needs a `norm`."""
        if not isinstance(input, SparseTensor):
            raise not_sparse(self, input)
        kernel: Any
        bias: Any
        try:  # Module.__getattr__ is slow, but pruning and parametrisation need it
            kernel, bias = self._parameters["kernel"], self._parameters["bias"]
        except KeyError:
            kernel, bias = self.kernel, self.bias
        if self.use_mm and coordinates is None:
            features = input._row_by_row(_product, kernel, bias)
            if norm is not None:
                return input._with(batch_norm_act(features, norm, residual, relu, input._count))
            return input._with(features.relu() if relu else features)
        out = None if coordinates is None else self._target(input, coordinates)
        manager, window = input._manager, self.kernel_generator._window
        kernel_map, key = manager._route(input._key, window, self.is_transpose, out)
        bias = None if bias is None else bias.view(-1)
        features = offsets_first_conv(input._F, kernel, kernel_map, bias, norm, residual, relu)
        return SparseTensor._of(features, key, manager)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolution(MinkowskiConvolutionBase):
    ignores_spare_rows = True
    conv = MinkowskiConvolutionFunction


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """Goes back to the manager's sites at the finer stride, or makes them if there are none."""

    ignores_spare_rows = True
    conv = MinkowskiConvolutionTransposeFunction
    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Makes every site that its input reaches."""

    ignores_spare_rows = True
    conv = MinkowskiConvolutionTransposeFunction
    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator, True,
            convolution_mode, dimension,
        )  # fmt: skip


class MinkowskiChannelwiseConvolution(KernelLayer):
    ignores_spare_rows = True

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, dimension)
        self.in_channels = in_channels
        self.kernel_volume = self.kernel_generator.kernel_volume
        self.kernel = nn.Parameter(torch.empty(self.kernel_volume, in_channels))
        self.bias = nn.Parameter(torch.empty(1, in_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.kernel_volume * self.in_channels)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: SparseTensor, coords: Target = None) -> SparseTensor:
        out, manager = self._target(input, coords), input._manager
        kernel_map, key = manager._route(input._key, self.kernel_generator._window, False, out)
        bias = None if self.bias is None else self.bias.view(-1)
        features = sparse_channelwise_conv(input._F, self.kernel, kernel_map, bias)
        return SparseTensor._of(features, key, manager)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, {super().extra_repr()}"
