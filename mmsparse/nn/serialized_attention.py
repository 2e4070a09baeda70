"""The patch attention of Point Transformer V3."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import ops
from ..ops.attention.gathered_patches import gathered_patch_attention
from ..ops.runtime.arguments import check_rows, int32s, integers
from ..sparse.point_set import check_cloud_sizes, upload
from ..utils.checks import check_count
from .fusion import apply_linear


class SerializedPatches:
    """Each cloud in the order of `ops.serialize`, cut into runs of `patch_size` points. No sync.

    A cloud's last patch reaches back to be full. A cloud with fewer points is one short patch.

    Args:
        coords: (N, 3) integers, from 0 to below 2^depth.
        sizes: The rows in each cloud. By default there is one cloud. As (B,) integers on the device
            of `coords` they are not checked, and the rows beyond their sum are spare.
        patch_size: The points in a patch.
        order, depth: As in `ops.serialize`.

    Attributes:
        rows: (N,) integers, the rows along the curve, cloud after cloud.
        starts: (B + 1,) int32, where each cloud begins in `rows`, and where the last one ends.
        count: (1,) int32, the rows in use. None if all are.
    """

    count: Tensor | None

    def __init__(
        self,
        coords: Tensor,
        sizes: Sequence[int] | Tensor | None = None,
        patch_size: int = 1024,
        order: str = "z",
        depth: int = 16,
    ) -> None:
        coords = integers("coords", coords, ("N", 3))
        counts = None
        if isinstance(sizes, Tensor) and sizes.device == coords.device:
            starts = F.pad(integers("sizes", sizes, ("B",)).cumsum(0, dtype=torch.int32), (1, 0))
        else:
            listed = sizes.tolist() if isinstance(sizes, Tensor) else sizes
            counts = check_cloud_sizes(listed, len(coords))
            starts = upload(np.cumsum([0, *counts], dtype=np.int32), coords.device)
        self._hold(_sorted_rows(coords, starts, order, depth), starts, patch_size, coords)
        if counts is not None:
            self.count, self._longest = None, min(patch_size, max([1, *counts]))

    @classmethod
    def from_order(
        cls, rows: Tensor, starts: Tensor, patch_size: int = 1024, coords: Tensor | None = None
    ) -> "SerializedPatches":
        """Makes patches along an order that is already known. Its values are not checked.

        Args:
            rows: (N,) integers. The first `starts[-1]` list the rows below that number, cloud after
                cloud. The other rows are spare, and the other entries are not read.
            starts: (B + 1,) integers that rise from 0: where each cloud begins in `rows`, and
                where the last one ends.
            patch_size: The points in a patch.
            coords: (N, 3) integers, which only a layer with `position_bias` needs.

        Returns:
            The patches, which share these tensors.
        """
        patches = cls.__new__(cls)
        patches._hold(rows, starts, patch_size, coords)
        return patches

    def _hold(self, rows: Tensor, starts: Tensor, patch_size: int, coords: Tensor | None) -> None:
        self.rows = integers("rows", rows, ("N",))
        self.starts = int32s("starts", starts, ("B + 1",))
        self.coords = coords
        self.patch_size = self._longest = check_count("patch_size", patch_size, 1)
        self.count = self.starts[-1:]


def _sorted_rows(coords: Tensor, starts: Tensor, order: str, depth: int) -> Tensor:
    codes = ops.serialize(coords, order, depth)
    rows = torch.arange(len(coords), dtype=torch.int32, device=coords.device)
    clouds = torch.searchsorted(starts[1:], rows, right=True)  # spare rows are one more
    if len(starts) << 3 * depth < 2**63:
        return codes.add_(clouds, alpha=1 << 3 * depth).argsort(stable=True)
    by_code = codes.argsort(stable=True)
    return by_code[clouds[by_code].argsort(stable=True)]


class SerializedAttention(nn.Module):
    """Multi-head attention within each of `SerializedPatches`, and a projection.

    `position_bias` adds, for each head and axis, a learned bias of the grid offset. It stores
    `num_heads * patch_size` values a point, so it suits small patches.

    Args:
        channels: The width of the input and the output.
        num_heads: It must divide `channels`.
        patch_size: That of the patches.
        qkv_bias: Whether the projection to queries, keys and values has a bias.
    """

    ignores_spare_rows = True
    shields_from_spare_rows = ("qkv", "proj")

    def __init__(
        self,
        channels: int,
        num_heads: int,
        patch_size: int = 1024,
        qkv_bias: bool = True,
        position_bias: bool = False,
    ) -> None:
        super().__init__()
        self.channels = check_count("channels", channels, 1)
        self.num_heads = check_count("num_heads", num_heads, 1)
        self.patch_size = check_count("patch_size", patch_size, 1)
        if channels % num_heads:
            raise ValueError(f"num_heads ({num_heads}) must divide channels ({channels})")
        self.qkv = nn.Linear(channels, 3 * channels, bias=qkv_bias)
        self.proj = nn.Linear(channels, channels)
        self.bias_table = None  # (3, 2 * reach + 1, num_heads)
        if position_bias:
            reach = math.floor(2 * (4 * patch_size) ** (1 / 3))
            table = torch.empty(3, 2 * reach + 1, num_heads)
            self.bias_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    def forward(self, features: Tensor, patches: SerializedPatches) -> Tensor:
        """Returns (N, channels), of `features` (N, channels) on the points of `patches`."""
        if not isinstance(patches, SerializedPatches):
            raise TypeError(f"patches must be SerializedPatches, got {type(patches).__name__}")
        if patches.patch_size != self.patch_size:
            raise ValueError(
                f"patch_size is {patches.patch_size} in the patches, in the layer {self.patch_size}"
            )
        if check_rows("features", features, patches.rows.shape[0]).shape[1] != self.channels:
            raise ValueError(f"the layer takes {self.channels} channels, got {features.shape[1]}")
        qkv = apply_linear(self.qkv, features, patches.count)
        qkv = qkv.unflatten(1, (3, self.num_heads, -1))
        layout = patches.rows, patches.starts, patches._longest
        if self.bias_table is None:
            out = ops.patch_attention(qkv, *layout)
        elif patches.coords is None:
            raise ValueError("position_bias needs patches that were given coords")
        else:
            coords = integers("coords", patches.coords, (features.shape[0], 3))
            bias = partial(_position_bias, self.bias_table, coords)
            out = gathered_patch_attention(qkv, *layout, bias)
        return apply_linear(self.proj, out.flatten(1), patches.count)

    def extra_repr(self) -> str:
        return f"{self.channels}, num_heads={self.num_heads}, patch_size={self.patch_size}"


def _position_bias(table: Tensor, coords: Tensor, rows: Tensor) -> Tensor:  # -> (T, heads, K, K)
    reach, cells = table.shape[1] // 2, coords[rows]
    x, y, z = (
        F.embedding((axis[:, :, None] - axis[:, None]).clamp_(-reach, reach).add_(reach), entries)
        for axis, entries in zip(cells.unbind(2), table, strict=True)
    )
    return (x + y + z).permute(0, 3, 1, 2).contiguous()
