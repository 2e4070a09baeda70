"""spconv's convolution layers. Their tuning arguments are accepted and change nothing."""

from typing import Any

import torch
from torch import Tensor

from ...nn.conv import Convolution
from ...ops.norm import Norm, batch_norm_act
from ...sparse import KernelSpec, SparseTensor
from ...sparse.kernel_spec import PerAxis, per_axis
from .core import KeyedLayer


class SparseConvolution(KeyedLayer, Convolution):
    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        *,
        algo: Any = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        if groups != 1:
            raise ValueError(f"groups must be 1, got {groups}")
        kind = "submanifold" if subm else "transposed" if transposed else "regular"
        spec = KernelSpec.make(kind, ndim, kernel_size, stride, padding, dilation, output_padding)
        self.ndim, self.groups, self.subm, self.transposed = ndim, groups, subm, transposed
        self.kernel_size, self.dilation = list(spec.size), list(spec.dilation)
        self.stride = list(per_axis("stride", stride, ndim, 1))
        self.padding = list(per_axis("padding", padding, ndim, 0))
        self.output_padding = list(spec.output_padding)
        self.algo, self.name = algo, name
        self.conv1x1 = spec.volume == 1 and max(spec.stride) == 1 and not inverse
        if transposed:  # spconv's output shape leaves dilation out
            sizes = zip(spec.output_padding, spec.size, spec.dilation, strict=True)
            spec = spec._replace(output_padding=tuple(p - (k - 1) * (d - 1) for p, k, d in sizes))
        Convolution.__init__(self, in_channels, out_channels, spec, bias, indice_key, inverse)

    def _fused(
        self, x: SparseTensor, norm: Norm | None, residual: Tensor | None, relu: bool
    ) -> SparseTensor:
        if not self.conv1x1:
            return super()._fused(x, norm, residual, relu)
        # spconv reads this weight's memory as (in, out), and its checkpoints were trained so.
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        features = torch.nn.functional.linear(x.features, matrix.T, self.bias)
        if norm is not None:
            return x._with(batch_norm_act(features, norm, residual, relu, x.sites._count))
        features = features if residual is None else features + residual
        return x._with(features.relu() if relu else features)


class _Sliding(SparseConvolution):
    """The signature that submanifold, regular and transposed layers share."""

    _ndim: int
    _subm = _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: Any = None,
        **tuning: Any,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(
            self._ndim, in_channels, out_channels, *geometry, groups, bias, self._subm,
            transposed=self._transposed, indice_key=indice_key, algo=algo, **tuning,
        )  # fmt: skip


class SubMConv3d(_Sliding):
    _ndim, _subm = 3, True


class SparseConv3d(_Sliding):
    _ndim = 3


class SparseConvTranspose3d(_Sliding):
    _ndim, _transposed = 3, True


class SparseInverseConv3d(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str | None = None,
        bias: bool = True,
        algo: Any = None,
        **tuning: Any,
    ) -> None:
        super().__init__(
            3, in_channels, out_channels, kernel_size, bias=bias, inverse=True,
            indice_key=indice_key, algo=algo, **tuning,
        )  # fmt: skip
