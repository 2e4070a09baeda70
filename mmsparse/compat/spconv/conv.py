"""spconv's convolution layers. Their tuning arguments are accepted and change nothing."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...nn.conv import Convolution
from ...ops.norm import Norm, batch_norm_act
from ...sparse import SparseTensor
from ...sparse.kernel_spec import PerAxis, per_axis
from ..layouts import SPCONV2_VERSION, convert_weight, recorded_layout, weight_shape
from .core import ConvAlgo
from .keys import KeyedLayer, kernel_spec
from .modules import SparseModule


class SparseConvolution(Convolution, KeyedLayer):
    _version = SPCONV2_VERSION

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        fused_bn: bool = False,
        use_hash: bool = False,
    ) -> None:
        if groups != 1:
            raise ValueError(f"groups must be 1, got {groups}")
        geometry = kernel_size, stride, padding, dilation, output_padding
        spec = kernel_spec(ndim, *geometry, subm, transposed)
        super().__init__(in_channels, out_channels, spec, bias, indice_key, inverse)
        self._describe(stride, padding, record_voxel_count)
        self.output_padding = list(per_axis("output_padding", output_padding, ndim, 0))
        self.groups, self.transposed, self.name = groups, transposed, name
        self.algo = ConvAlgo.Native if algo is None else algo
        self.fp32_accum, self.large_kernel_fast_algo = fp32_accum, large_kernel_fast_algo
        self.conv1x1 = spec.volume == 1 and max(spec.stride) == 1
        if device is not None or dtype is not None:
            self.to(device=device, dtype=dtype)

    def _fused(
        self,
        x: SparseTensor,
        norm: Norm | None,
        residual: Tensor | None,
        relu: bool,
        sites: Any = None,
    ) -> SparseTensor:
        if sites is not None:  # to spconv, a second argument is `add_input`, added to the result
            residual = sites.features
        if not self.conv1x1:
            return super()._fused(x, norm, residual, relu)
        # spconv reads this weight's memory as (in, out), and its checkpoints were trained so.
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        features = torch.nn.functional.linear(x.features, matrix.T, self.bias)
        if norm is not None:
            return x._with(batch_norm_act(features, norm, residual, relu, x.sites._count))
        features = features if residual is None else features + residual
        return x._with(features.relu() if relu else features)

    def _stored_layout(self, key: str, weight: Tensor, metadata: Mapping[str, Any]) -> str:
        sizes = self.in_channels, self.out_channels, self.spec.size, self.conv1x1
        recorded = recorded_layout(metadata)
        if weight.shape != weight_shape("spconv1", *sizes):
            fits = weight.shape == weight_shape("mmsparse", *sizes)
            return "mmsparse" if fits and recorded == "mmsparse" else "spconv2"
        if weight.shape != weight_shape("spconv2", *sizes) or weight.numel() == 1:
            return "spconv1"
        if recorded is not None:
            return recorded
        if SparseModule._version == SPCONV2_VERSION:  # set by mmdetection3d, which marks all 2.x
            return "spconv1"
        warnings.warn(
            f"{key} has shape {tuple(weight.shape)}, which fits spconv 1 and spconv 2, and is read"
            " as spconv 2; to choose, use mmsparse.compat.weights.convert_state_dict",
            stacklevel=2,
        )
        return "spconv2"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        metadata, *rest = args
        key = f"{prefix}weight"
        if isinstance(weight := state_dict.get(key), Tensor):
            layout = self._stored_layout(key, weight, metadata)
            if layout != "spconv2":
                state_dict[key] = convert_weight(weight, layout, "spconv2", stride=self.spec.stride)
        # The version keeps mmdetection3d's loader from converting the weight a second time.
        metadata = {**metadata, "version": SPCONV2_VERSION}
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


class _Regular(SparseConvolution):
    _ndim: int
    _transposed = False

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups,
            bias, transposed=self._transposed, indice_key=indice_key, algo=algo,
            fp32_accum=fp32_accum, record_voxel_count=record_voxel_count,
            large_kernel_fast_algo=large_kernel_fast_algo, name=name, **options,
        )  # fmt: skip


class _Submanifold(SparseConvolution):
    _ndim: int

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
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups,
            bias, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum,
            large_kernel_fast_algo=large_kernel_fast_algo, name=name, **options,
        )  # fmt: skip


class _Inverse(SparseConvolution):
    _ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str | None = None,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, bias=bias, inverse=True,
            indice_key=indice_key, algo=algo, fp32_accum=fp32_accum,
            large_kernel_fast_algo=large_kernel_fast_algo, name=name, **options,
        )  # fmt: skip


class SubMConv1d(_Submanifold):
    _ndim = 1


class SubMConv2d(_Submanifold):
    _ndim = 2


class SubMConv3d(_Submanifold):
    _ndim = 3


class SubMConv4d(_Submanifold):
    _ndim = 4


class SparseConv1d(_Regular):
    _ndim = 1


class SparseConv2d(_Regular):
    _ndim = 2


class SparseConv3d(_Regular):
    _ndim = 3


class SparseConv4d(_Regular):
    _ndim = 4


class SparseConvTranspose1d(_Regular):
    _ndim, _transposed = 1, True


class SparseConvTranspose2d(_Regular):
    _ndim, _transposed = 2, True


class SparseConvTranspose3d(_Regular):
    _ndim, _transposed = 3, True


class SparseConvTranspose4d(_Regular):
    _ndim, _transposed = 4, True


class SparseInverseConv1d(_Inverse):
    _ndim = 1


class SparseInverseConv2d(_Inverse):
    _ndim = 2


class SparseInverseConv3d(_Inverse):
    _ndim = 3


class SparseInverseConv4d(_Inverse):
    _ndim = 4
