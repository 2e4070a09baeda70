"""Many small branches on one map, as CenterPoint's head has them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse.graphs.obstacles import unwatched
from mmsparse.models.conv_stack import conv_relu, single_layers

HEAT_BIAS = -2.19  # a score of 0.1
_MOST_HIDDEN_VALUES = 2**29  # of all branches at once; a larger map keeps the GPU busy anyway


def box_branches(velocity: bool) -> dict[str, int]:
    """How many values each branch of a box gives, in the order of `CenterBoxCoder`."""
    return {"reg": 2, "height": 1, "dim": 3, "rot": 2} | ({"vel": 2} if velocity else {})


def run_branches(branches: Sequence[Any], x: Tensor) -> Tensor:
    """(B, H, W, values): the joined outputs of `branches` for the map `x` (B, C, H, W).

    Each is a `ConvStack` of one layer and then a convolution. In 16-bit inference on a GPU they
    all run as two wide convolutions, which tensor cores do sooner than many narrow ones.
    """
    wide = x.is_cuda and x.element_size() == 2 and x.numel() * len(branches) <= _MOST_HIDDEN_VALUES
    if wide and all(map(_is_plain, branches)):
        hidden = single_layers((branch[0] for branch in branches), x.dtype)
        if hidden is not None and len({_geometry(conv) for conv, *_ in hidden}) == 1:
            return _as_one(hidden, [branch[1] for branch in branches], x)
    return torch.cat([branch(x).permute(0, 2, 3, 1) for branch in branches], 3)


def _geometry(conv: Any) -> tuple[Any, ...]:
    return conv.weight.shape, conv.stride, conv.padding, conv.dilation, conv.groups


def _is_plain(branch: Any) -> bool:
    if type(branch) is not nn.Sequential or len(branch) != 2 or type(branch[1]) is not nn.Conv2d:
        return False
    last = branch[1]
    usual = last.kernel_size == (3, 3) and _geometry(last)[1:] == ((1, 1), (1, 1), (1, 1), 1)
    return usual and last.bias is not None and unwatched(branch) and unwatched(last)


def _as_one(hidden: Sequence[tuple[Any, Tensor, Tensor]], last: Sequence[Any], x: Tensor) -> Tensor:
    convs, weights, biases = zip(*hidden, strict=True)
    x = conv_relu(x, convs[0], torch.cat(weights), torch.cat(biases))

    # Each output's weights, with zeros for the other branches' channels. cuDNN's grouped
    # convolution is slower than that, and it wants outputs in eights.
    weight = torch.cat([conv.weight for conv in last]).to(x.dtype).permute(0, 2, 3, 1)
    identity = torch.eye(len(last), dtype=x.dtype, device=x.device)
    own = torch.cat(
        [row.expand(conv.out_channels, -1) for row, conv in zip(identity, last, strict=True)]
    )
    weight = (weight[:, :, :, None] * own[:, None, None, :, None]).flatten(3)
    values = len(weight)
    weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, -values % 8)).permute(0, 3, 1, 2)
    outputs = F.conv2d(x, weight, padding=1).permute(0, 2, 3, 1)[..., :values]
    return outputs + torch.cat([conv.bias for conv in last]).to(x.dtype)
