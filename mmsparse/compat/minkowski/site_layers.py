"""Layers that drop sites, unite them, or read between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.sparse.interpolate import weighted_gather
from ...ops.sparse.sites import select_rows, union_sum
from .base import MinkowskiModuleBase
from .functions import Function
from .key import CoordinateMapKey, dictated, report
from .manager import CoordinateManager, corner_pairs, required
from .rows import not_sparse
from .sites import find, sites_at
from .tensors import SparseTensor


def _require_rows(features: Tensor, key: CoordinateMapKey, manager: CoordinateManager) -> None:
    rows = required(manager).size(key)
    if features.dim() != 2 or len(features) != rows:
        raise ValueError(f"features must have shape ({rows}, C), got {tuple(features.shape)}")


class MinkowskiPruningFunction(Function):
    @staticmethod
    def compute(
        in_feat: Tensor,  # (N, C)
        mask: Tensor,  # (N,) bool
        in_coords_key: CoordinateMapKey,
        out_coords_key: CoordinateMapKey | None = None,
        coords_manager: CoordinateManager | None = None,
    ) -> Tensor:
        manager, name = required(coords_manager), in_coords_key._value
        _require_rows(in_feat, in_coords_key, manager)
        manager._require_exact_rows("pruning")
        if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.uint8):
            raise TypeError(f"mask must be a bool tensor, got {getattr(mask, 'dtype', type(mask))}")
        if mask.numel() != len(in_feat):
            raise ValueError(f"mask must have shape ({len(in_feat)},), got {tuple(mask.shape)}")
        rows = mask.reshape(-1).nonzero()[:, 0].to(in_feat.device)
        kept = sites_at(manager._at(name).coords.index_select(0, rows))
        features, out = in_feat.index_select(0, rows), dictated(out_coords_key)
        if out is not None:
            return select_rows(features, find(kept, manager._at(out).coords))
        report(out_coords_key, manager._add(kept, manager._fresh(name[0], "pruned")))
        return features


class MinkowskiPruning(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        if not isinstance(input, SparseTensor):
            raise not_sparse(self, input)
        key, manager = CoordinateMapKey(1 + input.D), input._manager
        features = MinkowskiPruningFunction.compute(input._F, mask, input._key, key, manager)
        return SparseTensor._of(features, key, manager)


class MinkowskiUnionFunction(Function):
    @staticmethod
    def compute(
        in_coords_keys: Sequence[CoordinateMapKey],
        out_coords_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager,
        *in_feats: Tensor,  # (N_i, C) each
    ) -> Tensor:
        if len(in_feats) != len(in_coords_keys) or len(in_feats) < 2:
            raise ValueError(
                f"a union needs two or more inputs, each with a key; got {len(in_feats)} and"
                f" {len(in_coords_keys)} keys"
            )
        for features, key in zip(in_feats, in_coords_keys, strict=True):
            _require_rows(features, key, coordinate_manager)
        name, rows = coordinate_manager._united(in_coords_keys, out_coords_key)
        return union_sum(in_feats, rows, len(coordinate_manager._at(name)))


class MinkowskiUnion(MinkowskiModuleBase):
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if len(inputs) < 2:
            raise ValueError(f"a union needs two or more inputs, got {len(inputs)}")
        for one in inputs:
            if not isinstance(one, SparseTensor):
                raise not_sparse(self, one)
            inputs[0]._is_beside(one)
        key, manager = CoordinateMapKey(1 + inputs[0].D), inputs[0]._manager
        keys, parts = [one._key for one in inputs], [one._F for one in inputs]
        features = MinkowskiUnionFunction.compute(keys, key, manager, *parts)
        return SparseTensor._of(features, key, manager)


class MinkowskiInterpolationFunction(Function):
    @staticmethod
    def compute(
        input_features: Tensor,  # (N, C)
        tfield: Tensor,  # (Q, 1 + D)
        in_coordinate_map_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The (Q, C) result, and the tensor row, point and weight of each corner that exists."""
        _require_rows(input_features, in_coordinate_map_key, coordinate_manager)
        corners = coordinate_manager._corners(in_coordinate_map_key._value, tfield)
        return weighted_gather(input_features, *corners), *corner_pairs(*corners)


class MinkowskiInterpolation(MinkowskiModuleBase):
    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        if not isinstance(input, SparseTensor):
            raise not_sparse(self, input)
        if not self.return_kernel_map and not self.return_weights:
            return input.features_at_coordinates(tfield)
        out, rows, points, weights = MinkowskiInterpolationFunction.compute(
            input._F, tfield, input._key, input._manager
        )
        return (out, *[(rows, points)] * self.return_kernel_map, *[weights] * self.return_weights)
