"""Batch norm within one process or across several."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..ops.sparse.norm import Norm, batch_norm_act
from ..sparse.tensor import SparseTensor
from .layer import SparseModule, not_sparse


class SparseBatchNorm(nn.BatchNorm1d, SparseModule):
    """`BatchNorm1d` over the sites of a sparse tensor, with the same arguments and state."""

    ignores_spare_rows = True

    def forward(self, x: Any) -> Any:
        """Returns (N, C) features on the sites of `x` (N, C)."""
        if not isinstance(x, SparseTensor):
            raise not_sparse(self, x)
        return x.with_features(batch_norm_act(x.features, Norm.of(self), count=x.sites.count))


class SparseSyncBatchNorm(SparseBatchNorm):
    """Trains on the statistics of all the sites in a process group, on CPU or CUDA.

    It has the arguments and state of torch's `SyncBatchNorm`. It is no subclass of that, which
    `DistributedDataParallel` refuses on the CPU.

    Args:
        num_features, eps, momentum, affine, track_running_stats, device, dtype: As in torch.
        process_group: By default, all processes.
    """

    ignores_spare_rows = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Returns `module` with each batch norm replaced by one that spans `process_group`.

        As torch's, except that a norm of sparse tensors remains one. Tensors are shared.
        """
        if isinstance(module, SparseBatchNorm):
            return synced(cls, module, process_group)
        if isinstance(module, _BatchNorm):
            return nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for name, child in list(module.named_children()):
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class DenseSyncBatchNorm(_BatchNorm):
    """torch's `SyncBatchNorm` of (N, C, ...) tensors, on the CPU as well."""

    process_group: Any = None

    def forward(self, x: Any) -> Any:
        if isinstance(x, SparseTensor):  # it stands in for a norm that took both kinds
            return x.with_features(batch_norm_act(x.features, Norm.of(self), count=x.sites.count))
        last = x.movedim(1, -1)
        rows = batch_norm_act(last.reshape(-1, self.num_features), Norm.of(self))
        return rows.view(last.shape).movedim(-1, 1)


def synced(kind: type[_BatchNorm], module: _BatchNorm, process_group: Any) -> _BatchNorm:
    """A synchronised norm of this `kind` that shares the tensors and options of `module`."""
    options = module.eps, module.momentum, module.affine, module.track_running_stats
    norm = kind(module.num_features, *options).train(module.training)
    norm.process_group = process_group
    norm._parameters.update(module._parameters)
    norm._buffers.update(module._buffers)
    return norm
