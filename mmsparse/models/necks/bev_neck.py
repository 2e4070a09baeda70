"""The dense neck that works on the bird's-eye-view map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmsparse.models.checks import check_stages, norm_arguments
from mmsparse.models.conv_stack import ConvStack, product_dtype, single_layers
from mmsparse.registry import MODELS


@MODELS.register_module()
class BEVNeck(nn.Module):
    """Brings every stage of the backbone to the first one's size, and joins their channels.

    Args:
        in_channels, in_strides: The backbone's, which the detector supplies.
        channels: What each stage adds to `out_channels`.
        norm_eps, norm_momentum: Of the batch norms.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        in_channels: Sequence[int],
        in_strides: Sequence[int],
        channels: Sequence[int] = (256, 256),
        norm_eps: float = 1e-3,
        norm_momentum: float = 0.01,
    ) -> None:
        super().__init__()
        self.out_channels = sum(check_stages("channels", channels, len(in_channels)))
        self.stride = in_strides[0]  # of the output, in cells of the backbone's input
        norm = norm_arguments(norm_eps, norm_momentum)
        self.deblocks = nn.ModuleList()
        factor = 1
        for before, after, stride in zip(in_channels, channels, (1, *in_strides[1:]), strict=True):
            factor *= stride
            conv = nn.ConvTranspose2d(before, after, factor, factor, bias=False)
            self.deblocks.append(ConvStack([conv], **norm))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Returns one map (B, out_channels, H, W) from the stages' `maps`, the first H x W."""
        height, width = maps[0].shape[2:]
        layers = single_layers(self.deblocks, product_dtype(maps[0])) if maps[0].is_cuda else None
        if layers and all(
            _fills(x, conv, height, width) for x, (conv, *_) in zip(maps, layers, strict=True)
        ):
            return _joined_by_products(maps, layers)
        outputs = [block(x) for block, x in zip(self.deblocks, maps, strict=True)]
        # A side that the strides do not divide comes back too long.
        outputs = [
            x if x.shape[2:] == (height, width) else x[..., :height, :width] for x in outputs
        ]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _fills(x: Tensor, conv: Any, height: int, width: int) -> bool:
    """Whether `conv` makes each cell of `x` a tile of its own, and those make such a map."""
    rows, columns = conv.stride
    tiles = conv.transposed and conv.kernel_size == conv.stride and conv.padding == (0, 0)
    fits = (x.shape[2] * rows, x.shape[3] * columns) == (height, width)
    return tiles and fits and conv.out_channels % 8 == 0


def _joined_by_products(
    maps: Sequence[Tensor], layers: Sequence[tuple[Any, Tensor, Tensor]]
) -> Tensor:
    """A product with its bias and ReLU, and one copy, take a third of cuDNN's time."""
    widths = [conv.out_channels for conv, *_ in layers]
    out = layers[0][1].new_empty(len(maps[0]), *maps[0].shape[2:], sum(widths))
    for x, (conv, weight, bias), part in zip(maps, layers, out.split(widths, 3), strict=True):
        (batch, channels, height, width), (rows, columns) = x.shape, conv.stride
        cells = x.to(weight.dtype).permute(0, 2, 3, 1).reshape(-1, channels)
        matrix = weight.permute(0, 2, 3, 1).reshape(channels, -1)
        tiles = torch._addmm_activation(bias.repeat(rows * columns), cells, matrix)
        tiles = tiles.view(batch, height, width, rows, columns, -1).transpose(2, 3)
        # torch copies by the element, so those are made 16 bytes wide.
        part.view(tiles.shape).view(torch.complex128).copy_(tiles.view(torch.complex128))
    return out.permute(0, 3, 1, 2)
