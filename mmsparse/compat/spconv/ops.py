"""spconv's functions on pair tensors, without autograd.

1.x has filters (*kernel, in, out) and pairs (K, 2, N); 2.x has (out, *kernel, in) and (2, K, N).
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.ext_loader import ext
from ...ops.runtime.precision import needs_widening
from ...ops.sparse.conv import conv_gradients, sparse_conv
from ...ops.sparse.kernel_map import KernelMap
from ...ops.sparse.pool import sparse_max_pool
from ...sparse import CoordSet
from ...sparse.kernel_spec import PerAxis
from .core import ConvAlgo
from .keys import kernel_spec
from .order import sorted_kernel_map
from .pairs import Route, find_offset_axis, find_route, pair_tensors

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "indice_conv",
    "indice_conv_backward",
    "indice_maxpool",
    "indice_maxpool_backward",
]

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [1 if k == -1 else (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,  # which spconv leaves out of the result
    output_padding: Sizes,
) -> list[int]:
    if -1 in kernel_size:
        raise ValueError(f"a transposed kernel_size cannot be -1, got {kernel_size}")
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]


def _map_sites(
    sites: CoordSet,
    ksize: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    out_padding: PerAxis = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Any = None,
    use_hash: bool = False,
) -> tuple[KernelMap, CoordSet]:
    geometry = ksize, stride, padding, dilation, out_padding
    spec = kernel_spec(sites.coords.shape[1] - 1, *geometry, subm, transpose)
    return sorted_kernel_map(sites, spec)


def get_indice_pairs(
    indices: Tensor,  # (N, 1 + D) int32
    batch_size: int,
    spatial_shape: Sizes,
    *geometry: Any,
    algo: ConvAlgo | None = None,
    **named: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output's indices, the pairs, and how many pairs each offset has.

    After `spatial_shape` come a `ConvAlgo` for the 2.x form, then `ksize=3, stride=1, padding=0,
    dilation=1, out_padding=0, subm=False, transpose=False, grid=None`.
    """
    if geometry and isinstance(geometry[0], ConvAlgo):
        algo, geometry = geometry[0], geometry[1:]
    sites = CoordSet(indices, [int(extent) for extent in spatial_shape], batch_size)
    kernel_map, outputs = _map_sites(sites, *geometry, **named)
    return outputs.coords, *pair_tensors(kernel_map, int(algo is not None))


def _route(
    features: Tensor, pairs: Tensor, counts: Tensor, axis: int, rows: int, *kind: bool
) -> Route:
    if features.dim() != 2:
        raise ValueError(f"features must have shape (N, C), got {tuple(features.shape)}")
    if pairs.device != features.device:
        raise ValueError(f"indice_pairs is on {pairs.device}, features on {features.device}")
    return find_route(pairs, counts, axis, len(features), operator.index(rows), *kind)


def _weight(filters: Tensor, channels: int, counts: Tensor, axis: int, route: Route) -> Tensor:
    """(out, the map's columns, in)."""
    weight = filters if axis or filters.dim() < 3 else filters.movedim(-1, 0)
    shape = weight.shape
    if len(shape) < 3 or (math.prod(shape[1:-1]), shape[-1]) != (len(counts), channels):
        layout = "(out, *kernel, in)" if axis else "(*kernel, in, out)"
        raise ValueError(
            f"filters must have shape {layout} with {len(counts)} kernel offsets and in ="
            f" {channels}, got {tuple(filters.shape)}"
        )
    weight = weight.flatten(1, -2)
    return weight if route.offsets is None else weight[:, route.offsets]


def _for_kernels(like: Tensor, *tensors: Tensor) -> list[Tensor]:
    dtype = torch.float32 if needs_widening(like) else like.dtype
    return [tensor.to(dtype).contiguous() for tensor in tensors]


@torch.no_grad()
def indice_conv(
    features: Tensor,  # (N, in)
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,  # (K,)
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo | None = None,
    timer: Any = None,
) -> Tensor:
    """(num_activate_out, out): the sum of `features[input] @ filter[offset]` over the pairs."""
    axis = find_offset_axis(indice_pairs, indice_pair_num, algo is not None)
    route = _route(features, indice_pairs, indice_pair_num, axis, num_activate_out, inverse, subm)
    weight = _weight(filters, features.shape[1], indice_pair_num, axis, route)
    return sparse_conv(features, weight, route.kernel_map)


@torch.no_grad()
def indice_conv_backward(
    features: Tensor,  # (N, in)
    filters: Tensor,
    out_bp: Tensor,  # (M, out)
    indice_pairs: Tensor,
    indice_pair_num: Tensor,  # (K,)
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo | None = None,
    timer: Any = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `features` and `filters`."""
    axis = find_offset_axis(indice_pairs, indice_pair_num, algo is not None)
    route = _route(features, indice_pairs, indice_pair_num, axis, len(out_bp), inverse, subm)
    weight = _weight(filters, features.shape[1], indice_pair_num, axis, route)
    if out_bp.shape[1:] != weight.shape[:1]:
        raise ValueError(f"out_bp must have shape (M, {len(weight)}), got {tuple(out_bp.shape)}")
    inputs, weight, grad = _for_kernels(out_bp, features, weight, out_bp)
    d_features, d_weight = conv_gradients(inputs, weight, grad, route.kernel_map)
    assert d_features is not None and d_weight is not None
    if route.offsets is not None:
        sizes = route.offsets.bincount(minlength=len(indice_pair_num)).tolist()
        d_weight = torch.stack([part.sum(1) for part in d_weight.split(sizes, 1)], 1)
    d_filters = (d_weight if axis else d_weight.movedim(0, -1)).reshape(filters.shape)
    return d_features.to(features.dtype), d_filters.to(filters.dtype).contiguous()


@torch.no_grad()
def indice_maxpool(
    features: Tensor,  # (N, C)
    indice_pairs: Tensor,
    indice_pair_num: Tensor,  # (K,)
    num_activate_out: int,
) -> Tensor:
    """(num_activate_out, C): the largest of each output's inputs, or 0 where it has none."""
    axis = find_offset_axis(indice_pairs, indice_pair_num)
    route = _route(features, indice_pairs, indice_pair_num, axis, num_activate_out)
    return sparse_max_pool(features, route.kernel_map, ties="all")


@torch.no_grad()
def indice_maxpool_backward(
    features: Tensor,  # (N, C)
    out_features: Tensor,  # (M, C)
    out_bp: Tensor,  # (M, C)
    indice_pairs: Tensor,
    indice_pair_num: Tensor,  # (K,)
) -> Tensor:
    """(N, C): every input that equals its output gets that output's whole gradient."""
    axis = find_offset_axis(indice_pairs, indice_pair_num)
    route = _route(features, indice_pairs, indice_pair_num, axis, len(out_features))
    inputs, outputs, grad = _for_kernels(features, features, out_features, out_bp)
    d_features = torch.empty_like(inputs)
    table = route.kernel_map.table_back()
    ext.max_pool_backward(inputs, outputs, None, grad, table, d_features)
    return d_features.to(features.dtype)
