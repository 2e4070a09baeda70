"""One model, trained by several processes."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, autograd, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from mmsparse.models import Model
from mmsparse.nn.sync_norm import DenseSyncBatchNorm, SparseBatchNorm, SparseSyncBatchNorm, synced


class _Reach(autograd.Function):
    """Puts parameters into a term's graph at no cost. The ranks would wait for an unused one."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, *parameters: Tensor) -> Tensor:
        return term.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class _Loss(nn.Module):
    """DistributedDataParallel only watches `forward`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        losses = self.model.loss(inputs)
        first = next(iter(losses))
        return {**losses, first: _Reach.apply(losses[first], *self.parameters())}


def parallel_loss(model: Model) -> Callable[[Any], dict[str, Tensor]]:
    """`model.loss`, with gradients averaged over the processes and norms that span them."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, _BatchNorm):
                sparse = isinstance(child, SparseBatchNorm)
                kind = SparseSyncBatchNorm if sparse else DenseSyncBatchNorm
                parent.add_module(name, synced(kind, child, getattr(child, "process_group", None)))
    # Synchronised norms keep their buffers equal. Newer torch has renamed the option.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: Any = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(_Loss(model), **options)
