"""Joining samples into a batch."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..sites import as_int32
from .quantization import as_tensor


def batched_coordinates(
    coords: Sequence[Any],  # (N_i, D) each
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> Tensor:
    """(N, 1 + D), with each item's number in front. int32 floors, and float32 does not."""
    if dtype not in (torch.int32, torch.float32):
        raise ValueError(f"dtype must be torch.int32 or torch.float32, got {dtype}")
    items = [as_tensor("each item's coordinates", item) for item in coords]
    shapes = [tuple(item.shape) for item in items]
    if len({shape[1:] for shape in shapes}) != 1 or len(shapes[0]) != 2:
        raise ValueError(f"coords must be a list of (N, D) arrays with one D, got shapes {shapes}")
    parts = [as_int32(item) if dtype is torch.int32 else item.float() for item in items]
    joined = torch.cat([torch.nn.functional.pad(x, (1, 0), value=i) for i, x in enumerate(parts)])
    return joined if device is None else joined.to(device)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """The batched coordinates, the joined features and, if given, the joined labels."""
    rows = [[len(item) for item in items] for items in (coords, feats)]
    if rows[0] != rows[1]:
        raise ValueError(f"the items have {rows[0]} coordinates, but {rows[1]} features")
    batch = batched_coordinates(coords, dtype, device)
    features = torch.cat([as_tensor("each item's features", item) for item in feats])
    if labels is None:
        return batch, features
    if not all(isinstance(item, Tensor | np.ndarray) for item in labels):
        return batch, features, list(labels)
    return batch, features, torch.cat([torch.atleast_1d(as_tensor("labels", x)) for x in labels])


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """`sparse_collate` of a list of (coordinates, features[, labels])."""
    if {len(item) for item in data} not in ({2}, {3}):
        raise ValueError("data must be a list of (coordinates, features[, labels]), and not empty")
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """A `collate_fn` that stops before the item that would pass `limit_numpoints`, if positive."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        limit = self.limit_numpoints
        totals = list(itertools.accumulate(len(item[0]) for item in list_data))
        fitting = sum(limit <= 0 or total <= limit for total in totals)
        if totals and not fitting:
            raise ValueError(f"the first item has {totals[0]} points; limit_numpoints is {limit}")
        if fitting < len(totals):
            warnings.warn(f"limit_numpoints={limit} cut a batch short", stacklevel=2)
        return batch_sparse_collate(list_data[:fitting], self.dtype, self.device)
