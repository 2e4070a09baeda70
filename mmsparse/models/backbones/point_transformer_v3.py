"""Point Transformer V3, a U-Net of serialized attention and sparse convolution."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmsparse import ops
from mmsparse.graphs.obstacles import unwatched
from mmsparse.models.backbones.curve_orders import CURVE_DEPTH, curve_orders
from mmsparse.models.backbones.point_parts import TransformerBlock, drop_rates, norm_columns
from mmsparse.models.checks import check_stages
from mmsparse.nn import SerializedAttention, SerializedPatches, SubMConv, prefetch_maps
from mmsparse.nn.fusion import apply_linear, normalize, shielded_children
from mmsparse.ops.points.curves import ORDERS
from mmsparse.ops.runtime.precision import autocast_dtype
from mmsparse.ops.runtime.tracing import tracing
from mmsparse.registry import MODELS
from mmsparse.sparse import CoordSet, SparseTensor
from mmsparse.sparse.kernel_spec import KernelSpec
from mmsparse.utils.checks import check_count

_HALVING = KernelSpec.make("regular", 3, 2, 2)
_GRID = [2**CURVE_DEPTH] * 3  # the same for all inputs, so that one CUDA graph serves them
_BATCH_NORMS: dict[str, dict[str, Any]] = {
    "mmsparse": {},
    "pointcept": {"eps": 1e-3, "momentum": 0.01},
}


class _Level(NamedTuple):
    sites: CoordSet
    patches: list[SerializedPatches]  # which its blocks take in turn


class _Block(nn.Module):
    """Adds a convolution of the features to them, as their position, before a transformer block."""

    ignores_spare_rows = True
    shields_from_spare_rows = ("position.0", "position.1")

    def __init__(self, attention: SerializedAttention, mlp_ratio: int, drop_rate: float) -> None:
        super().__init__()
        width = attention.channels
        self.conv = SubMConv(width, width, 3)
        self.position = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.transformer = TransformerBlock(attention, width, mlp_ratio, drop_rate)
        self._folded: dict[torch.dtype, tuple[object, Tensor, Tensor]] = {}

    def train(self, mode: bool = True) -> "_Block":
        self._folded.clear()  # fused optimizers change weights without counting a new version
        return super().train(mode)

    def forward(
        self, x: Tensor, convolved: Tensor, sites: CoordSet, patches: SerializedPatches
    ) -> Tensor:
        position = self._convolve(convolved, sites), self.position[1]
        return self.transformer(x, patches, sites.count, position)

    def _convolve(self, x: Tensor, sites: CoordSet) -> Tensor:
        """The convolution and the linear layer after it, as one convolution where that pays."""
        conv, linear = self.conv, self.position[0]
        rows = x.shape[0]  # no int under torch.export
        plain = type(linear) is nn.Linear and unwatched(linear) and unwatched(conv)
        if plain and not (self.training or torch.is_grad_enabled() or tracing()):
            weight, bias = self._kept_fold(autocast_dtype(x) or x.dtype)
        elif plain and isinstance(rows, int) and rows > conv.spec.volume * conv.in_channels:
            weight, bias = _fold(conv, linear)
        else:
            return apply_linear(linear, conv(SparseTensor(x, sites)).features, sites.count)
        return ops.sparse_conv(x, weight, sites.kernel_map(conv.spec)[0], bias)

    def _kept_fold(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        conv, linear = self.conv, self.position[0]
        sources = *conv.parameters(), *linear.parameters()
        # Tensors made in inference mode have no version, so nothing shows when they change.
        state = [object() if t.is_inference() else (t.data_ptr(), t._version) for t in sources]
        if dtype not in self._folded or self._folded[dtype][0] != state:
            with torch.autocast(conv.weight.device.type, enabled=False):
                weight, bias = _fold(conv, linear)
            self._folded[dtype] = state, weight.to(dtype), bias
        return self._folded[dtype][1:]


def _fold(conv: Any, linear: Any) -> tuple[Tensor, Tensor]:
    """The weight and the bias of the one convolution that equals `linear` after `conv`."""
    weight = (linear.weight @ conv.weight.flatten(1)).view_as(conv.weight)
    return weight, (linear.weight * conv.bias).sum(1) + linear.bias


class _Projection(nn.Module):
    """Linear, an optional maximum over each 2 x 2 x 2 cells, batch norm and GELU."""

    ignores_spare_rows = True

    def __init__(self, in_channels: int, out_channels: int, norm: dict[str, Any]) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=False)
        self.norm = nn.BatchNorm1d(out_channels, **norm)

    @property
    def shields_from_spare_rows(self) -> list[str]:
        """The children whose statistics and gradients it keeps the spare rows of a graph out of."""
        return shielded_children(self)

    def forward(self, x: Tensor, sites: CoordSet, pool: bool = False) -> Tensor:
        x = apply_linear(self.linear, x, sites.count)
        if pool:
            halving, sites = sites.kernel_map(_HALVING)
            x = ops.sparse_max_pool(x, halving)
        return F.gelu(normalize(x, self.norm, relu=False, count=sites.count))


@MODELS.register_module()
class PointTransformerV3(nn.Module):
    """Each level halves the grid, which may be 65,536 voxels across.

    Args:
        in_channels: How many values a point has, x, y and z first.
        encoder_channels, encoder_blocks: For each level, finest first.
        decoder_channels, decoder_blocks: For each level but the coarsest, in order of use.
        head_channels: The width of an attention head.
        orders: The curves that the encoder's blocks take in turn. The decoder reuses its level's.
        mlp_ratio: How many times wider than its block an MLP is.
        drop_path: The highest rate of stochastic depth, which the coarsest blocks have.
        patch_size, position_bias: As in `SerializedAttention`.
        shuffle_orders: In training, each level takes `orders` in a new random order at each step.
        variant: "pointcept" computes what Pointcept's weights were trained for. Its inputs pass no
            batch norm, and its other batch norms have an eps of 0.001 and a momentum of 0.01. Each
            level starts with the first of `orders`, and a curve fills the smallest cube that holds
            the cloud. The first block of a decoder's level convolves the skip alone.
    """

    ignores_spare_rows = True
    max_extent = 2**CURVE_DEPTH

    def __init__(
        self,
        in_channels: int,
        encoder_channels: Sequence[int] = (32, 64, 128, 256, 512),
        encoder_blocks: Sequence[int] = (2, 2, 2, 6, 2),
        decoder_channels: Sequence[int] = (256, 128, 64, 64),
        decoder_blocks: Sequence[int] = (2, 2, 2, 2),
        head_channels: int = 16,
        patch_size: int = 1024,
        orders: Sequence[str] = ORDERS,
        position_bias: bool = False,
        mlp_ratio: int = 4,
        drop_path: float = 0.3,
        shuffle_orders: bool = False,
        variant: str = "mmsparse",
    ) -> None:
        super().__init__()
        count = len(check_stages("encoder_channels", encoder_channels))
        if count < 2:
            raise ValueError("encoder_channels needs at least two levels")
        check_stages("encoder_blocks", encoder_blocks, count)
        check_stages("decoder_channels", decoder_channels, count - 1)
        check_stages("decoder_blocks", decoder_blocks, count - 1)
        check_count("head_channels", head_channels, 1)
        if any(width % head_channels for width in (*encoder_channels, *decoder_channels)):
            raise ValueError(f"head_channels ({head_channels}) must divide every level's channels")
        if not orders or any(order not in ORDERS for order in orders):
            raise ValueError(f"orders must list some of {', '.join(ORDERS)}, not {orders!r}")
        if variant not in _BATCH_NORMS:
            raise ValueError(f"variant must be {' or '.join(_BATCH_NORMS)}, not {variant!r}")
        self.patch_size, self.head_channels, self.variant = patch_size, head_channels, variant
        self.orders, self.shuffle_orders = tuple(orders), shuffle_orders
        self._curves = []  # of each level
        for level, depth in enumerate(map(max, encoder_blocks, [*decoder_blocks[::-1], 0])):
            first = 0 if variant == "pointcept" else sum(encoder_blocks[:level]) % len(orders)
            self._curves.append([*orders[first:], *orders[:first]][:depth])

        def stages(widths: Sequence[int], depths: Sequence[int], way: int) -> nn.ModuleList:
            rates = iter(list(drop_rates(drop_path, sum(depths)))[::way])
            return nn.ModuleList(
                nn.ModuleList(block(width, next(rates)) for _ in range(depth))
                for width, depth in zip(widths, depths, strict=True)
            )

        def block(width: int, rate: float) -> _Block:
            heads = width // head_channels
            attention = SerializedAttention(width, heads, patch_size, position_bias=position_bias)
            return _Block(attention, mlp_ratio, rate)

        def projections(inputs: Sequence[int], outputs: Sequence[int]) -> nn.ModuleList:
            pairs = zip(inputs, outputs, strict=False)
            return nn.ModuleList(_Projection(*widths, _BATCH_NORMS[variant]) for widths in pairs)

        self.input_norm = None if variant == "pointcept" else nn.BatchNorm1d(in_channels)
        self.stem = SubMConv(in_channels, encoder_channels[0], 5, bias=False)
        self.stem_norm = nn.BatchNorm1d(encoder_channels[0], **_BATCH_NORMS[variant])
        self.down = projections(encoder_channels, encoder_channels[1:])
        self.encoder = stages(encoder_channels, encoder_blocks, 1)
        self.up = projections([encoder_channels[-1], *decoder_channels], decoder_channels)
        self.skip = projections(encoder_channels[-2::-1], decoder_channels)
        self.decoder = stages(decoder_channels, decoder_blocks, -1)
        self.out_channels = decoder_channels[-1]

    @property
    def shields_from_spare_rows(self) -> list[str]:
        """The children whose statistics and gradients it keeps the spare rows of a graph out of."""
        return shielded_children(self)

    def input_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each key that reads the inputs `names`, the names along its last axis."""
        return ({} if self.input_norm is None else norm_columns(names)) | {"stem.weight": names}

    def prepare(self, voxels: SparseTensor) -> list[CoordSet]:
        """Returns the sites of each level of `voxels`, finest first, with their kernel maps."""
        shape, given = voxels.spatial_shape, voxels.sites
        # Extents that only the device or an exported graph knows are for the caller to check.
        known = given.extents is None and not (shape and isinstance(shape[0], torch.SymInt))
        if known and (shape is None or max(shape) > self.max_extent):
            raise ValueError(
                f"the backbone takes grids up to {self.max_extent} voxels across, not {shape}; "
                "use larger voxels, or blocks"
            )
        given.check()
        sets = [CoordSet(given.coords, _GRID, given.batch_size, check=False, count=given.count)]
        for _ in self.down:
            sets.append(sets[-1].kernel_map(_HALVING)[1])
        prefetch_maps(self.stem, sets[0])
        for stage, sites in zip(self.encoder, sets, strict=True):
            prefetch_maps(stage, sites)
        return sets

    def forward(self, voxels: SparseTensor, sets: Sequence[CoordSet]) -> SparseTensor:
        """Returns (V, out_channels) on the sites of `voxels`. `sets` is from `prepare`."""
        levels, x, count = self._levels(sets), voxels.features, sets[0].count
        if self.input_norm is not None:
            x = normalize(x, self.input_norm, relu=False, count=count)
        x = self.stem(SparseTensor(x, sets[0])).features
        x = F.gelu(normalize(x, self.stem_norm, relu=False, count=count))
        x, skips = _run(self.encoder[0], x, x, levels[0]), []
        for index, down in enumerate(self.down):
            skips.append((x, levels[index]))
            x = down(x, sets[index], pool=True)
            x = _run(self.encoder[index + 1], x, x, levels[index + 1])
        for up, project, stage in zip(self.up, self.skip, self.decoder, strict=True):
            skip, level = skips.pop()
            halving, coarse = level.sites.kernel_map(_HALVING)
            skip = project(skip, level.sites)
            x = skip + ops.sparse_sum_pool(up(x, coarse), halving.transposed())
            x = _run(stage, x, skip if self.variant == "pointcept" else x, level)
        return voxels.replace_features(x)

    def _levels(self, sets: Sequence[CoordSet]) -> list[_Level]:
        drawn_from = self.orders if self.shuffle_orders and self.training else ()
        found = curve_orders(sets, self._curves, drawn_from, self.variant == "pointcept")
        levels = []
        for sites, (orders, starts) in zip(sets, found, strict=True):
            shared = starts, self.patch_size, sites.coords[:, 1:]
            patches = [SerializedPatches.from_order(rows, *shared) for rows in orders]
            levels.append(_Level(sites, patches))
        return levels


def _run(stage: nn.Module, x: Tensor, convolved: Tensor, level: _Level) -> Tensor:
    """The blocks of `stage` on `x`. The first finds its position from `convolved`."""
    for block, patches in zip(stage.children(), cycle(level.patches)):
        x = convolved = block(x, convolved, level.sites, patches)
    return x
