"""A run of dense convolutions, each followed by batch norm and ReLU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse.graphs.obstacles import unwatched


class ConvStack(nn.Sequential):
    """Channels-last throughout. In inference each norm is folded into its convolution.

    Args:
        convs: The convolutions, without biases.
        **norm: The arguments of each `nn.BatchNorm2d`.
    """

    ignores_spare_rows = True

    def __init__(self, convs: Iterable[nn.Conv2d | nn.ConvTranspose2d], **norm: Any) -> None:
        layers: list[nn.Module] = []
        for conv in convs:
            nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
            conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
            layers += [conv, nn.BatchNorm2d(conv.out_channels, **norm), nn.ReLU(inplace=True)]
        super().__init__(*layers)
        self._folded: dict[int, tuple[object, Tensor, Tensor]] = {}

    def train(self, mode: bool = True) -> "ConvStack":
        """Sets the `mode`, as any module does, and forgets the folded weights."""
        self._folded.clear()  # fused optimizers change weights without counting a new version
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        """The map (B, C', H', W') that the layers make of `x` (B, C, H, W)."""
        dtype = product_dtype(x)
        layers = self.folded(dtype)
        if layers is None:
            return super().forward(x)
        x = x.to(dtype)
        for conv, weight, bias in layers:
            x = conv_relu(x, conv, weight, bias)
        return x

    def folded(self, dtype: torch.dtype) -> list[tuple[Any, Tensor, Tensor]] | None:
        """Each convolution, with a weight and bias that include its norm.

        None unless those may stand in for a call of the layers, which is in plain inference.
        """
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        layers: list[Any] = list(self)
        if any(m.training or not unwatched(m) for m in layers):
            return None
        return [
            (layers[index], *self._fold(index, layers[index], layers[index + 1], dtype))
            for index in range(0, len(layers), 3)
        ]

    def _fold(self, index: int, conv: Any, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        sources = (conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var)
        # Tensors made in inference mode have no version, so nothing shows when they change.
        state = (
            dtype,
            [object() if t.is_inference() else (t.data_ptr(), t._version) for t in sources],
        )
        if index not in self._folded or self._folded[index][0] != state:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight = conv.weight * scale.view((-1, 1, 1) if conv.transposed else (-1, 1, 1, 1))
            weight = weight.to(dtype, memory_format=torch.channels_last)
            self._folded[index] = state, weight, (norm.bias - norm.running_mean * scale).to(dtype)
        return self._folded[index][1:]


def product_dtype(x: Tensor) -> torch.dtype:
    """The type that a convolution of `x` computes in."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def conv_relu(x: Tensor, conv: Any, weight: Tensor, bias: Tensor) -> Tensor:
    """A convolution with the geometry of `conv` and another `weight` and `bias`, and a ReLU."""
    if conv.transposed:
        return F.conv_transpose2d(x, weight, bias, conv.stride, conv.padding).relu_()
    if x.dtype == torch.float16 and torch.backends.cudnn.is_acceptable(x):
        return torch.cudnn_convolution_relu(
            x, weight, bias, conv.stride, conv.padding, conv.dilation, 1
        )
    return F.conv2d(x, weight, bias, conv.stride, conv.padding).relu_()


def single_layers(
    stacks: Iterable[nn.Module], dtype: torch.dtype
) -> list[tuple[Any, Tensor, Tensor]] | None:
    """What `folded` gives for `stacks` of one layer each, if none of them needs to be called."""
    layers = []
    for stack in stacks:
        folded = stack.folded(dtype) if type(stack) is ConvStack and unwatched(stack) else None
        if folded is None or len(folded) != 1:
            return None
        layers += folded
    return layers
