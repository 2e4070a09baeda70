"""torchsparse's layers."""

import math

import torch
from torch import Tensor, nn

from ....sparse.kernel_spec import PerAxis, per_axis
from ..tensor import SparseTensor, beside
from . import functional, utils
from .utils import fapply

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "LeakyReLU",
    "ReLU",
    "functional",
    "utils",
]


class Conv3d(nn.Module):
    """`kernel` is (K, in, out), in the order of `get_kernel_offsets`, or (in, out) if K is 1."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        dilation: int = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis("kernel_size", kernel_size, 3, 1)
        self.stride = per_axis("stride", stride, 3, 1)
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = math.prod(self.kernel_size)
        self.kernel = nn.Parameter(
            torch.empty(self.kernel_volume, in_channels, out_channels).squeeze(0)
        )
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        channels = self.out_channels if self.transposed else self.in_channels
        bound = (channels * self.kernel_volume) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: SparseTensor) -> SparseTensor:
        geometry = self.stride, self.dilation, self.transposed
        return functional.conv3d(input, self.kernel, self.kernel_size, self.bias, *geometry)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        sizes = f"kernel_size={self.kernel_size}, stride={self.stride}"
        return f"{self.in_channels}, {self.out_channels}, {sizes}, transposed={self.transposed}"


class BatchNorm(nn.BatchNorm1d):
    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return fapply(input, super().forward)


class GroupNorm(nn.GroupNorm):
    """Within each sample."""

    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        out, batch = torch.empty_like(input.feats), input.coords[:, 3]
        for sample in batch.unique():
            rows = batch == sample
            out[rows] = super().forward(input.feats[rows].T[None])[0].T.to(out.dtype)
        return beside(input, out)


class ReLU(nn.ReLU):
    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return fapply(input, super().forward)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return fapply(input, super().forward)


class GlobalAvgPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return functional.global_max_pool(input)
