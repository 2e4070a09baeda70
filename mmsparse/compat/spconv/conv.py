"""spconv's convolution layers. Their tuning arguments are accepted and change nothing."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...nn.conv import Convolution
from ...ops.rows.linear import linear
from ...ops.sparse.conv import sparse_conv
from ...ops.sparse.norm import Norm, batch_norm_act
from ...sparse import SparseTensor
from ...sparse.kernel_spec import PerAxis, per_axis
from ..layouts import LAYOUT_KEY, SPCONV2_VERSION, convert_weight, recorded_layout, weight_shape
from .core import ConvAlgo, SparseConvTensor
from .keys import KeyedLayer, kernel_spec
from .loading import Loading
from .modules import SparseModule
from .repeats import REPEATS

_LAYOUTS = ("spconv1", "spconv2")


def _finished(
    sums: Tensor, norm: Norm | None, residual: Tensor | None, relu: bool, count: Tensor | None
) -> Tensor:
    if norm is not None:
        return batch_norm_act(sums, norm, residual, relu, count)
    sums = sums if residual is None else sums + residual
    return sums.relu() if relu else sums


class SparseConvolution(Convolution, KeyedLayer):
    ignores_spare_rows = True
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
        self._moves_sites = not subm and any((*spec.padding, *spec.output_padding))
        if device is not None or dtype is not None:
            self.to(device=device, dtype=dtype)

    def fused_forward(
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
            return self._along_map(x, self.weight, norm, residual, relu)
        # spconv reads this weight's memory as (in, out), and its checkpoints were trained so.
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        if self._moves_sites or self._undoes_a_move(x):
            return self._along_map(x, matrix.T.reshape(self.weight.shape), norm, residual, relu)
        features = linear(x.features, matrix.T, self.bias, x.sites.count)
        return x.with_features(_finished(features, norm, residual, relu, x.sites.count))

    def _along_map(
        self,
        x: SparseTensor,
        weight: Tensor,
        norm: Norm | None,
        residual: Tensor | None,
        relu: bool,
    ) -> SparseTensor:
        kernel_map, out = self.enter(x)
        repeats = out.sites.__dict__.get(REPEATS)
        if repeats is None:
            out.features = sparse_conv(
                x.features, weight, kernel_map, self.bias, norm=norm, residual=residual, relu=relu
            )
            return out
        sums = repeats.convolve(x.features, weight, kernel_map, self.inverse)
        sums = sums if self.bias is None else sums + self.bias.to(sums.dtype)
        out.features = _finished(sums, norm, residual, relu, None)
        return out

    def _undoes_a_move(self, x: SparseTensor) -> bool:
        """A kernel of one that left its sites in place has stored no map under its key."""
        if not self.inverse or not isinstance(x, SparseConvTensor):
            return False
        stored = x.find_indice_pair(self.indice_key)
        return stored is not None and stored.spec.kind != "submanifold"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        metadata, strict, missing, unexpected, errors = args
        key = f"{prefix}weight"
        weight = state_dict.get(key)

        def load(layout: str, missing: list[str], unexpected: list[str], errors: list[str]) -> None:
            if layout != "spconv2":
                state_dict[key] = convert_weight(weight, layout, "spconv2", stride=self.spec.stride)
            elif weight is not None:
                state_dict[key] = weight
            # The version keeps mmdetection3d's loader from converting the weight a second time.
            marked = {**metadata, "version": SPCONV2_VERSION}
            super(SparseConvolution, self)._load_from_state_dict(
                state_dict, prefix, marked, strict, missing, unexpected, errors
            )

        layout = "spconv2"
        if isinstance(weight, Tensor) and weight.numel() > 1:
            loading = Loading.of(errors)
            layout = self._layout(key, weight, metadata, loading, lambda new: load(new, [], [], []))
        load(layout, missing, unexpected, errors)

    def _layout(
        self,
        key: str,
        weight: Tensor,
        metadata: Mapping[str, Any],
        loading: Loading,
        reload: Callable[[str], None],
    ) -> str:
        """The layout to read `weight` in. If a later layer shows another, `reload` gets that."""
        sizes = self.in_channels, self.out_channels, self.spec.size, self.conv1x1
        fitting = [one for one in _LAYOUTS if weight.shape == weight_shape(one, *sizes)]
        if not fitting:  # torch reports the shape
            return "spconv2"
        if metadata.get(LAYOUT_KEY) == "mmsparse" and "spconv2" in fitting:
            return "mmsparse"
        if metadata.get(LAYOUT_KEY) in fitting:
            fitting = [metadata[LAYOUT_KEY]]
        if len(fitting) == 1:
            loading.settle(fitting[0], key)
        if loading.layout is not None:
            return loading.layout
        # mmdetection3d sets this version, and with it marks every 2.x weight that it saves.
        unmarked = "spconv1" if SparseModule._version == SPCONV2_VERSION else None
        layout = "spconv2" if recorded_layout(metadata) == "spconv2" else unmarked
        doubt = (
            f"{key} has shape {tuple(weight.shape)}, which fits spconv 1 and spconv 2, and no other"
            " layer tells which; to choose, use mmsparse.compat.weights.convert_state_dict"
        )
        if layout is None and key == "weight":  # one layer by itself reads as it does in spconv 2
            warnings.warn(f"{doubt}. It is read as spconv 2", stacklevel=2)
        else:
            loading.wait(reload, None if layout else doubt)
        return layout or "spconv2"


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
    ignores_spare_rows = True
    _ndim = 1


class SubMConv2d(_Submanifold):
    ignores_spare_rows = True
    _ndim = 2


class SubMConv3d(_Submanifold):
    ignores_spare_rows = True
    _ndim = 3


class SubMConv4d(_Submanifold):
    ignores_spare_rows = True
    _ndim = 4


class SparseConv1d(_Regular):
    ignores_spare_rows = True
    _ndim = 1


class SparseConv2d(_Regular):
    ignores_spare_rows = True
    _ndim = 2


class SparseConv3d(_Regular):
    ignores_spare_rows = True
    _ndim = 3


class SparseConv4d(_Regular):
    ignores_spare_rows = True
    _ndim = 4


class SparseConvTranspose1d(_Regular):
    ignores_spare_rows = True
    _ndim, _transposed = 1, True


class SparseConvTranspose2d(_Regular):
    ignores_spare_rows = True
    _ndim, _transposed = 2, True


class SparseConvTranspose3d(_Regular):
    ignores_spare_rows = True
    _ndim, _transposed = 3, True


class SparseConvTranspose4d(_Regular):
    ignores_spare_rows = True
    _ndim, _transposed = 4, True


class SparseInverseConv1d(_Inverse):
    ignores_spare_rows = True
    _ndim = 1


class SparseInverseConv2d(_Inverse):
    ignores_spare_rows = True
    _ndim = 2


class SparseInverseConv3d(_Inverse):
    ignores_spare_rows = True
    _ndim = 3


class SparseInverseConv4d(_Inverse):
    ignores_spare_rows = True
    _ndim = 4
