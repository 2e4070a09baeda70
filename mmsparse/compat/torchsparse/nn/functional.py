"""torchsparse's functions."""

import itertools

import torch
from torch import Tensor

from .... import ops
from ....ops.sparse.conv import offsets_first_conv
from ....sparse import CoordSet, KernelSpec
from ....sparse.kernel_spec import PerAxis, per_axis
from ..tensor import SparseTensor, beside
from .utils import get_kernel_offsets

_FNV_START, _FNV_PRIME = 0xCBF29CE484222325 - 2**64, 0x100000001B3
_ANY_BATCH = 2**31 - 1


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Int64 keys (N,) of (N, 4) `coords`, or (K, N) of them plus each of (K, 3) `offsets`.

    Callers sort by these, so they are torchsparse's own: FNV-1a, folded into 60 bits.
    """
    if offsets is not None:
        coords = coords + torch.nn.functional.pad(offsets, (0, 1))[:, None]
    keys = torch.full(coords.shape[:-1], _FNV_START, device=coords.device)
    for column in (coords.long() & 0xFFFFFFFF).unbind(-1):
        keys = keys.bitwise_xor_(column).mul_(_FNV_PRIME)
    return (keys >> 60 & 0xF) ^ (keys & 2**60 - 1)


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """For each of the keys `queries`, its first place in `references` (N,), or -1."""
    if not len(references):
        return torch.full_like(queries, -1)
    ordered, rows = references.sort(stable=True)
    places = torch.searchsorted(ordered, queries.contiguous()).clamp_max_(len(ordered) - 1)
    return rows[places].where(ordered[places] == queries, -1)


def spcount(coords: Tensor, num: int) -> Tensor:
    """(num,) int32: how often each row occurs in `coords` (N,). -1 is none."""
    ones = torch.ones_like(coords, dtype=torch.int32)
    return ones.new_zeros(int(num) + 1).index_add_(0, coords.clamp_min(-1) + 1, ones)[1:]


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """(V, C): the sums of `feats` (N, C) by their voxel `coords` (N,), over `counts` (V,)."""
    wide = feats.to(torch.promote_types(feats.dtype, torch.float32))  # a sum may pass 65,504
    sums = ops.segment_reduce(wide, ops.Segments(coords, len(counts)))
    return (sums / counts.clamp_min(1)[:, None]).to(feats.dtype)


@torch.no_grad()
def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """(8, N) trilinear weights of the corners that exist in `idx_query` (8, N), z fastest."""
    xyz = coords[:, :3]
    upper = (xyz / scale - (xyz / scale).floor()).float().T
    sides = torch.stack([1 - upper, upper], 1)
    weights = torch.stack([x * y * z for x, y, z in itertools.product(*sides)])
    weights = weights.where(idx_query != -1, 0)
    return weights / (weights.sum(0) + 1e-8)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """(N, C): for each point, its eight rows `coords` (N, 8) of `feats` under `weights` (N, 8)."""
    return ops.weighted_gather(feats, coords, weights)


def spdownsample(
    coords: Tensor, stride: PerAxis = 2, kernel_size: PerAxis = 2, tensor_stride: PerAxis = 1
) -> Tensor:
    """(M, 4): the sites of a strided convolution, sorted by batch, x, y and z."""
    strides, sizes = per_axis("stride", stride, 3, 1), per_axis("kernel_size", kernel_size, 3, 1)
    steps = per_axis("tensor_stride", tensor_stride, 3, 1)
    cell = coords.new_tensor([s * t for s, t in zip(strides, steps, strict=True)] + [1])
    if all(s in (1, k) for s, k in zip(strides, sizes, strict=True)):
        coords = coords // cell * cell
    elif len(coords):
        offsets = get_kernel_offsets(sizes, steps, device=coords.device)
        near = (coords[:, None] + torch.nn.functional.pad(offsets, (0, 1))).flatten(0, 1)
        coords = near[((near % cell == 0) & (near >= coords.amin(0))).all(1)]
    coords = ops.unique_coords(coords)[0]
    for column in (2, 1, 0, 3):
        coords = coords[coords[:, column].argsort(stable=True)]
    return coords


def _sites(coords: Tensor) -> CoordSet:
    return CoordSet(coords.roll(1, 1), None, _ANY_BATCH)


def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: PerAxis,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    transposed: bool = False,
) -> SparseTensor:
    """A transposed one goes back along an earlier map. As in 1.4, `dilation` has no effect."""
    sizes, strides = per_axis("kernel_size", kernel_size, 3, 1), per_axis("stride", stride, 3, 1)
    out = beside(input, input.feats)
    if max(*sizes, *strides) == 1:
        out.feats = torch.nn.functional.linear(input.feats, weight.T, bias)
    elif transposed:
        out.stride = tuple(t // s for t, s in zip(input.stride, strides, strict=True))
        if (key := (out.stride, sizes, strides)) not in input.kmaps:
            raise ValueError(
                f"no convolution of size {sizes} and stride {strides} came from stride {out.stride}"
            )
        kernel_map, out.coords, _ = input.kmaps[key]
        out.feats = offsets_first_conv(input.feats, weight, kernel_map.transposed(), bias)
    else:
        if (key := (input.stride, sizes, strides)) not in input.kmaps:
            spec = KernelSpec.of_offsets("regular", get_kernel_offsets(sizes, input.stride))
            sites = outputs = _sites(input.coords)
            if max(strides) > 1:
                out.coords = spdownsample(input.coords, strides, sizes, input.stride)
                outputs = _sites(out.coords)
            input.kmaps[key] = sites.map_onto(outputs, spec), input.coords, out.coords
        kernel_map, _, reached = input.kmaps[key]
        out.coords = reached if max(strides) > 1 else input.coords
        out.stride = tuple(t * s for t, s in zip(input.stride, strides, strict=True))
        out.feats = offsets_first_conv(input.feats, weight, kernel_map, bias)
    out.cmaps.setdefault(out.stride, out.coords)
    return out


def _by_sample(input: SparseTensor, reduction: str) -> Tensor:
    batch = input.coords[:, 3]
    return ops.segment_reduce(input.feats, ops.Segments(batch, int(batch.max()) + 1), reduction)


def global_avg_pool(inputs: SparseTensor) -> Tensor:
    """(B, C): each sample's mean."""
    return _by_sample(inputs, "mean")


def global_max_pool(inputs: SparseTensor) -> Tensor:
    """(B, C): each sample's maximum."""
    return _by_sample(inputs, "max")
