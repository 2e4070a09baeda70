"""Convolution with its norm and activation, and the residual block."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import nn

from ..ops.sparse.conv import forked_conv
from ..sparse.kernel_spec import PerAxis, Region, per_axis
from ..sparse.tensor import SparseTensor
from .conv import SparseConv, SparseConvTranspose, SparseInverseConv, SubMConv
from .fusion import conv_norm_act, fuse, shielded_children
from .layer import SparseModule
from .sequential import SparseSequential

Config = Mapping[str, Any]

_BATCH_NORM: Config = MappingProxyType({"type": "BN1d"})
_RELU: Config = MappingProxyType({"type": "ReLU"})
_CONVS = {
    conv.__name__ + suffix: conv
    for conv in (SubMConv, SparseConv, SparseConvTranspose, SparseInverseConv)
    for suffix in ("", "3d")
}
_NORMS = {
    "BN1d": nn.BatchNorm1d,
    "BN": nn.BatchNorm1d,
    "BatchNorm1d": nn.BatchNorm1d,
    "SyncBN": nn.SyncBatchNorm,
    "LN": nn.LayerNorm,
}
_ACTIVATIONS = {
    name: getattr(nn, name)
    for name in ("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh")
}


def _choose(what: str, choices: Mapping[str, Any], name: object) -> Any:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}, got {name!r}")
    return choices[name]


def _build(what: str, choices: Mapping[str, Any], config: Config, *args: int) -> nn.Module:
    options = dict(config)
    trainable = options.pop("requires_grad", True)
    module = _choose(f"{what}'s type", choices, options.pop("type", None))(*args, **options)
    return module.requires_grad_(trainable)


class SparseConvModule(SparseSequential):
    """A convolution, a norm and an activation. None leaves either out. A norm replaces the bias.

    Args:
        in_channels, out_channels: The widths of the input and the output.
        kernel_size, stride, padding, dilation: As in torch: one integer, or one for each axis.
        conv_type: "SubMConv3d", "SparseConv3d", "SparseConvTranspose3d" or "SparseInverseConv3d",
            with or without the "3d".
        norm_cfg: `type` is "BN1d", "SyncBN" or "LN". Other keys go to torch's class.
        act_cfg: Likewise, with the name of a torch activation such as "ReLU" or "GELU".
        indice_key: A name that an inverse layer may ask for.
        ndim: The number of spatial axes.
        region: "cube", "cross", or a list of offsets from the kernel's centre.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        conv_type: str = "SubMConv3d",
        norm_cfg: Config | None = _BATCH_NORM,
        act_cfg: Config | None = _RELU,
        indice_key: str | None = None,
        *,
        ndim: int = 3,
        region: Region = "cube",
    ) -> None:
        conv = _choose("conv_type", _CONVS, conv_type)
        geometry: tuple[PerAxis, ...] = (stride, padding, dilation)
        if conv is SparseInverseConv:
            if [set(per_axis("geometry", one, ndim, 0)) for one in geometry] != [{1}, {0}, {1}]:
                raise ValueError("an inverse convolution takes no stride, padding or dilation")
            geometry = ()
        options = {
            "bias": norm_cfg is None,
            "indice_key": indice_key,
            "ndim": ndim,
            "region": region,
        }
        super().__init__(conv(in_channels, out_channels, kernel_size, *geometry, **options))
        if norm_cfg is not None:
            self.append(_build("norm_cfg", _NORMS, norm_cfg, out_channels))
        if act_cfg is not None:
            self.append(_build("act_cfg", _ACTIVATIONS, act_cfg))

    def __getitem__(self, index: Any) -> Any:
        chosen = list(self)[index]
        return SparseSequential(*chosen) if isinstance(index, slice) else chosen


class SparseBasicBlock(SparseModule):
    """Two submanifold convolutions of size 3, and a shortcut, of size 1 where widths differ.

    Args:
        in_channels, out_channels: The widths of the input and the output.
        norm_cfg: `type` is "BN1d", "SyncBN" or "LN". Other keys go to torch's class.
        act_cfg: Likewise, with the name of a torch activation such as "ReLU" or "GELU".
        ndim: The number of spatial axes.
        region: "cube", "cross", or a list of offsets from the kernel's centre.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        norm_cfg: Config = _BATCH_NORM,
        act_cfg: Config = _RELU,
        *,
        ndim: int = 3,
        region: Region = "cube",
    ) -> None:
        super().__init__()
        self.conv1 = SubMConv(in_channels, out_channels, 3, bias=False, ndim=ndim, region=region)
        self.bn1 = _build("norm_cfg", _NORMS, norm_cfg, out_channels)
        self.conv2 = SubMConv(out_channels, out_channels, 3, bias=False, ndim=ndim, region=region)
        self.bn2 = _build("norm_cfg", _NORMS, norm_cfg, out_channels)
        self.relu = _build("act_cfg", _ACTIVATIONS, act_cfg)
        self.downsample = None
        if in_channels != out_channels:
            self.downsample = SparseConvModule(
                in_channels, out_channels, 1, norm_cfg=norm_cfg, act_cfg=None, ndim=ndim
            )

    @property
    def shields_from_spare_rows(self) -> list[str]:
        """The children whose statistics and gradients it keeps the spare rows of a graph out of."""
        return shielded_children(self)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Returns (N, out_channels) features on the sites of `x` (N, in_channels)."""
        downsample, activation = self.downsample, self.relu
        hidden, x = self._open(x)
        shortcut = x if downsample is None else downsample(x)
        return conv_norm_act(hidden, self.conv2, self.bn2, activation, shortcut.features)

    def _open(self, x: SparseTensor) -> tuple[SparseTensor, SparseTensor]:
        """The result of the first convolution, norm and activation, and the shortcut's input."""
        conv = self.conv1
        if self.training and type(conv) is SubMConv:
            fused, norm, relu = fuse(conv, self.bn1, self.relu)
            if fused and norm is not None and relu:
                kernel_map, hidden = conv.enter(x)
                hidden.features, handed_on = forked_conv(
                    x.features, conv.weight, kernel_map, conv.bias, norm, relu
                )
                return hidden, x.with_features(handed_on)
        return conv_norm_act(x, conv, self.bn1, self.relu), x
