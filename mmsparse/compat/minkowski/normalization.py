"""Batch norm and instance norm."""

from typing import Any

import torch
from torch import Tensor, nn

from ...nn.fusion import applies_child, fusable_norm, shielded_children
from ...nn.sync_norm import SparseSyncBatchNorm
from ...ops.sparse.norm import Norm, batch_norm_act
from ...ops.sparse.segment import instance_norm
from .base import MinkowskiModuleBase
from .enums import PoolingMode
from .functions import Function
from .global_pooling import batch_items
from .key import CoordinateMapKey, dictated, report
from .manager import CoordinateManager, required
from .rows import Rows, Self, not_rows


class MinkowskiBatchNorm(nn.Module):
    ignores_spare_rows = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: Any = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    @property
    def shields_from_spare_rows(self) -> list[str]:
        return shielded_children(self)

    @applies_child("bn")
    def forward(self, input: Self) -> Self:
        if not isinstance(input, Rows):
            raise not_rows(self, input)
        norm = fusable_norm(self._modules["bn"])
        if norm is None:
            return input._with(input._row_by_row(self.bn))
        return input._with(batch_norm_act(input._F, norm, None, False, input._count))


class FeatureSyncBatchNorm(SparseSyncBatchNorm):
    """Takes (N, C) features, as torch's SyncBatchNorm does, but runs on the CPU too."""

    def forward(self, x: Any) -> Any:
        return batch_norm_act(x, Norm.of(self))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        settings = eps, momentum, affine, track_running_stats, process_group
        self.bn = FeatureSyncBatchNorm(num_features, *settings)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces each MinkowskiBatchNorm in `module` by one of these, with the same tensors."""
        if not isinstance(module, MinkowskiBatchNorm):
            for name, child in module.named_children():
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        old = module.bn
        settings = old.eps, old.momentum, old.affine, old.track_running_stats, process_group
        new = cls(old.num_features, *settings).train(old.training)
        new.bn._parameters.update(old._parameters)
        new.bn._buffers.update(old._buffers)
        return new


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    ignores_spare_rows = True
    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Self) -> Self:
        if not isinstance(input, Rows):
            raise not_rows(self, input)
        items = batch_items(input._manager, input._key, input._is_field, input._manager._origin())
        weight, bias = self.weight.view(-1), self.bias.view(-1)
        return input._with(instance_norm(input._F, items, weight, bias, self.eps))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    ignores_spare_rows = True
    eps = 1e-6


class MinkowskiInstanceNormFunction(Function):
    @staticmethod
    def compute(
        in_feat: Tensor,  # (N, C)
        in_coords_key: CoordinateMapKey,
        glob_coords_key: CoordinateMapKey | None = None,
        coords_manager: CoordinateManager | None = None,
        gpooling_mode: PoolingMode = PoolingMode.GLOBAL_AVG_POOLING_KERNEL,
    ) -> Tensor:
        manager = required(coords_manager)
        origin = dictated(glob_coords_key) or manager._origin()
        items = batch_items(manager, in_coords_key, False, origin)
        report(glob_coords_key, origin)
        return instance_norm(in_feat, items, eps=MinkowskiInstanceNorm.eps)
