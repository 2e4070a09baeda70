"""Feeding samples to the model: their order, their seeds and the worker processes."""

import gc
import math
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from mmsparse.datasets.pipeline import EPOCHS_LEFT
from mmsparse.structures import Batch
from mmsparse.utils.collector import collector_paused

Draw = tuple[int, tuple[int, ...]]  # a sample's index, and the seed of its augmentation
Group = tuple[list[Draw], float]  # a batch's draws, and the epochs that are left at its step

# Python 3.14 would use a fork server, whose workers each unpickle a copy of the dataset, run the
# user's script again, and ignore the request to end at exit, as it is not their parent's.
START_METHOD = "fork" if sys.platform == "linux" else None
MAX_WORKERS = 12
MIN_SHARED_MEMORY = 2**30  # bytes; Docker gives 64 MiB unless asked


def training_draws(length: int, seed: int, position: int) -> Iterator[Draw]:
    """Shuffled epochs without end, from `position` samples into the first.

    Batches are cut from this one stream, so workers never drain at the end of an epoch, and
    `position` is the sampler's whole state.
    """
    first, skip = divmod(position, length)
    for epoch in count(first):
        order = np.random.default_rng((seed, epoch)).permutation(length).tolist()
        # The last number sets these apart from the order's seed: numpy pads seeds with zeros.
        yield from ((index, (seed, epoch, index, 1)) for index in order[skip:])
        skip = 0


def choose_workers(chosen: int | None, device: torch.device) -> int:
    """By default none on the CPU, whose cores the model needs, and else its cores but two."""
    if chosen is not None or device.type == "cpu":
        return chosen or 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(share - 2, 1), MAX_WORKERS)


def training_batches(
    dataset: Any,
    draws: Iterator[Draw],
    batch_size: int,
    workers: int,
    pin: bool,
    epochs_left: Iterable[float] = repeat(math.inf),
) -> Iterator[Batch]:
    """`epochs_left` has a number for each batch, which travels with it, as workers run ahead."""
    groups = zip(iter(lambda: list(islice(draws, batch_size)), []), epochs_left, strict=False)
    small = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < MIN_SHARED_MEMORY
    return _load(
        _Jobs(_pack_for_pipe if workers and small else _pack, dataset), groups, workers, pin
    )


def evaluation_samples(dataset: Any, indices: range, workers: int) -> Iterator[dict[str, Any]]:
    return _load(_Jobs(_sample, dataset), indices, workers, pin=False)


def _sample(dataset: Any, index: int) -> dict[str, Any]:
    return dataset.sample(index, index)


def _pack(dataset: Any, group: Group) -> Batch:
    draws, epochs_left = group
    before = EPOCHS_LEFT.set(epochs_left)
    try:
        return Batch.pack([dataset.sample(index, seed) for index, seed in draws])
    finally:
        EPOCHS_LEFT.reset(before)


def _pack_for_pipe(dataset: Any, group: Group) -> "_Piped":
    return _Piped(_pack(dataset, group))


class _Piped:
    """Unpickles as its batch, having travelled as an array: a tensor needs shared memory."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpipe, (replace(self.batch, buffer=None), self.batch.buffer.numpy())  # type: ignore[arg-type]


def _unpipe(batch: Batch, buffer: np.ndarray) -> Batch:
    return replace(batch, buffer=torch.from_numpy(buffer))


class _Jobs(Dataset):
    def __init__(self, job: Callable[[Any, Any], Any], dataset: Any) -> None:
        self.job, self.dataset = job, dataset

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.job(self.dataset, key)
        except (OSError, ValueError) as error:
            return error  # were it raised, DataLoader would bury its message in a traceback


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(worker: int) -> None:
    # A signal to the whole job must leave the trainer time to end its step and save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()
    gc.freeze()  # collecting the parent's garbage could free a CUDA object, which a fork cannot
    gc.enable()


def _exit_when_parent_asks() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


def _load(jobs: _Jobs, keys: Iterable[Any], workers: int, pin: bool) -> Iterator[Any]:
    loader = DataLoader(
        jobs,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin,
        worker_init_fn=_start_worker,
        multiprocessing_context=START_METHOD if workers else None,
        generator=torch.Generator(),  # or it draws from the model's, and a resumed run differs
    )
    with collector_paused():  # a worker runs much code before `_start_worker`
        items = iter(loader)
    for item in items:
        if isinstance(item, Exception):
            raise item
        yield item
