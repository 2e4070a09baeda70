"""The spconv 1.x inside mmcv, with its pairs (K, 2, N) and filters (*kernel, in, out)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..spconv import ops as pair_ops

indice_maxpool_forward = pair_ops.indice_maxpool
indice_maxpool_backward = pair_ops.indice_maxpool_backward


def get_indice_pairs_3d_forward(
    indices: Tensor, batch_size: int, out_shape: Sequence[int], shape: Sequence[int], *kernel: Any
) -> list[Tensor]:
    *geometry, subm, transposed = kernel
    kind: Any = {"subm": bool(subm), "transpose": bool(transposed)}
    return list(pair_ops.get_indice_pairs(indices, int(batch_size), shape, *geometry, **kind))


def get_indice_pairs_3d_backward(indices: Tensor, grid: Tensor, *rest: Any) -> list[Tensor]:
    """In spite of its name, the same with a buffer that the caller keeps."""
    return get_indice_pairs_3d_forward(indices, *rest)


get_indice_pairs_2d_forward = get_indice_pairs_4d_forward = get_indice_pairs_3d_forward
get_indice_pairs_2d_backward = get_indice_pairs_3d_backward


def _used_slices(filters: Tensor, pairs: Tensor) -> Tensor:
    """A kernel that borrows a smaller one's pairs uses only its first slices, as in Cylinder3D."""
    return filters.flatten(0, -3)[: len(pairs)]


def indice_conv_forward(
    features: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, rows: int, *kind: int
) -> Tensor:
    used = _used_slices(filters, pairs)
    return pair_ops.indice_conv(features, used, pairs, counts, rows, bool(kind[0]), bool(kind[1]))


def fused_indice_conv_forward(
    features: Tensor, filters: Tensor, bias: Tensor, *rest: Any
) -> Tensor:
    return indice_conv_forward(features, filters, *rest).add_(bias)


def indice_conv_backward(
    features: Tensor, filters: Tensor, grad: Tensor, pairs: Tensor, counts: Tensor, *kind: int
) -> list[Tensor]:
    d_features, d_used = pair_ops.indice_conv_backward(
        features, _used_slices(filters, pairs), grad, pairs, counts, bool(kind[0]), bool(kind[1])
    )
    d_filters = torch.zeros_like(filters, memory_format=torch.contiguous_format)
    _used_slices(d_filters, pairs).copy_(d_used)
    return [d_features, d_filters]
