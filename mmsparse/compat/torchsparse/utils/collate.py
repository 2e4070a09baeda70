"""From samples to a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..tensor import SparseTensor


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Joins tensors with (N, 3) coordinates, and adds their batch index as the last column."""
    if len({x.stride for x in inputs}) != 1:
        raise ValueError(f"a batch needs one stride, got {[x.stride for x in inputs]}")
    coords = [
        torch.nn.functional.pad(torch.as_tensor(x.coords), (0, 1), value=i)
        for i, x in enumerate(inputs)
    ]
    feats = [torch.as_tensor(x.feats) for x in inputs]
    return SparseTensor(torch.cat(feats), torch.cat(coords), inputs[0].stride)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """Joins each entry of dicts. Arrays are stacked, and what is no tensor stays a list."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {name: _joined([sample[name] for sample in inputs]) for name in inputs[0]}


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], SparseTensor):
        return sparse_collate(values)
    if isinstance(values[0], np.ndarray | torch.Tensor):
        return torch.stack([torch.as_tensor(value) for value in values])
    return sparse_collate_fn(values)
