"""The processes that `torchrun` starts. All must call these functions in the same order."""

import atexit
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeGuard, TypeVar

import torch
from mmengine import dist
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from mmsparse.config.run_config import choose_device
from mmsparse.nn.sync_norm import DenseSyncBatchNorm, SparseBatchNorm, SparseSyncBatchNorm, synced
from mmsparse.utils.network import choose_gloo_interface

T = TypeVar("T")
_SHARED_ERRORS = (FloatingPointError, ImportError, OSError, ValueError)


def join(device: str | None) -> None:
    """Joins the process group, if `torchrun` asks for one, and takes this process's GPU."""
    asked = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    if not asked or dist.is_distributed():
        return
    if on_gpu := choose_device(device).type == "cuda":
        here, numbered = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), ":" in str(device)
        if here > (1 if numbered else torch.cuda.device_count()):
            raise ValueError(
                f"{here} processes need a GPU each: lower --nproc-per-node, or set device to cuda "
                "(with no number) or cpu"
            )
        torch.cuda.set_device(device if numbered else int(os.environ.get("LOCAL_RANK", 0)))
    store, rank, size = next(distributed.rendezvous("env://"))
    choose_gloo_interface(store, rank, size)
    backend = "nccl" if on_gpu else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


@functools.cache
def _host_group(world: Any) -> Any:
    """Agreeing on it never waits for a GPU. Ranks may wait long for one that still has work."""
    return distributed.new_group(backend="gloo", timeout=timedelta(days=7))


def gather(value: T) -> list[T]:
    """Each rank's value."""
    if dist.get_world_size() == 1:
        return [value]
    return dist.all_gather_object(value, _host_group(distributed.group.WORLD))


@contextmanager
def together() -> Iterator[None]:
    """Raises one rank's error on all of them, so that none is left waiting."""
    try:
        yield
    except _SHARED_ERRORS as error:
        gather((next(kind for kind in _SHARED_ERRORS if isinstance(error, kind)), str(error)))
        raise
    for rank, report in enumerate(gather(None)):
        if report:
            raise report[0](f"rank {rank}: {report[1]}")


def check(dataset: Any) -> None:
    """One rank on each machine goes first, and the others find its caches."""
    first = int(os.environ.get("LOCAL_RANK", 0)) == 0
    for turn in (first, not first):
        with together():
            if turn:
                dataset.check()


def synchronise_norms(model: nn.Module, every: bool) -> None:
    """Makes `every` batch norm span the ranks, or else torch's `SyncBatchNorm`s, on the CPU too."""
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if type(norm) is nn.SyncBatchNorm or (every and isinstance(norm, _BatchNorm)):
                kind = (
                    SparseSyncBatchNorm if isinstance(norm, SparseBatchNorm) else DenseSyncBatchNorm
                )
                parent.add_module(name, synced(kind, norm, getattr(norm, "process_group", None)))


def average(gradients: list[Tensor], model: nn.Module) -> None:
    """Averages `gradients` and the norms' running statistics over the ranks, in one exchange.

    So all ranks hold the same model after every step, and any of them can score or save it. With
    NCCL the exchange is only queued.
    """
    if not dist.is_distributed():
        return
    norms = [module for module in model.modules() if _learns_statistics(module)]
    tensors = gradients + [one for norm in norms for one in (norm.running_mean, norm.running_var)]
    flat = torch._utils._flatten_dense_tensors(tensors)
    distributed.all_reduce(flat.div_(dist.get_world_size()))
    torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))
    for norm in norms:
        if norm.momentum is None:  # its rate follows this count, which an empty batch leaves alone
            distributed.all_reduce(norm.num_batches_tracked, distributed.ReduceOp.MAX)


def _learns_statistics(module: nn.Module) -> TypeGuard[Any]:
    return (
        isinstance(module, _NormBase)
        and module.training
        and module.track_running_stats
        and module.running_mean is not None
    )
