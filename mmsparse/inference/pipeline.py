"""Predicting many clouds, while other threads read the next and write the last."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from mmsparse.inference.passes import CLOUDS_A_PASS, POINTS_A_PASS
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.sources import Source
from mmsparse.io import PointCloud

T = TypeVar("T")
Predict = Callable[[list[PointCloud], list[str]], Any]  # gives a list of predictions
Write = Callable[[Source, PointCloud, Prediction], str]

FAULTS = (FloatingPointError, OSError, ValueError)  # of one cloud, which leave the others alone
MOST_THREADS = 12
# Of the files that are being read, and again of those being written. As LAZ, that is about
# ten million points, or 1 GB once read. A larger file goes alone.
BYTES_UNDER_WAY = 64 << 20


def predict_sources(
    sources: Iterable[Source], predict: Predict, write: Write, in_groups: bool, in_order: bool
) -> Generator[str | Exception, None, None]:
    """For each of `sources` in order, what `write` gave, or the cloud's fault.

    `predict` is called in this thread, and with `in_groups` on several small clouds at a time.
    With `in_order`, one thread does all the writing.
    """
    threads = max(2, min(MOST_THREADS, os.cpu_count() or 1))

    def read(source: Source) -> tuple[Source, PointCloud | Exception]:
        return source, attempt(source.read_with_sweeps)

    def written(source: Source, cloud: Any, found: Prediction | Exception) -> str | Exception:
        return found if isinstance(found, Exception) else attempt(write, source, cloud, found)

    pool = ThreadPoolExecutor(threads)
    writers = ThreadPoolExecutor(1) if in_order else pool
    try:
        reads = _in_order(pool, read, zip(sources), threads, prompt=False)
        groups = _groups(reads, CLOUDS_A_PASS if in_groups else 1)
        found = (one for group in groups for one in _predicted(group, predict))
        yield from _in_order(writers, written, found, threads, prompt=True)
    finally:
        pool.shutdown(cancel_futures=True)
        writers.shutdown(cancel_futures=True)


def _in_order(
    pool: ThreadPoolExecutor,
    work: Callable[..., T],
    jobs: Iterable[tuple[Any, ...]],
    most: int,
    prompt: bool,
) -> Iterator[T]:
    """`work(*job)` for jobs that begin with a source. `prompt` holds no finished one back."""
    pending: deque[tuple[Future[T], int]] = deque()
    for job in jobs:
        size = job[0].size
        while pending and (
            len(pending) >= most
            or size + sum(other for _, other in pending) > BYTES_UNDER_WAY
            or (prompt and pending[0][0].done())
        ):
            yield pending.popleft()[0].result()
        pending.append((pool.submit(work, *job), size))
    while pending:
        yield pending.popleft()[0].result()


def attempt(work: Callable[..., T], *arguments: Any) -> T | Exception:
    """What `work` gives, or the fault of its cloud."""
    try:
        return work(*arguments)
    except FAULTS as fault:
        return fault


def _groups(clouds: Iterable[tuple[Source, Any]], most: int) -> Iterator[list[tuple[Source, Any]]]:
    group: list[tuple[Source, Any]] = []
    for pair in clouds:
        group.append(pair)
        points = sum(len(cloud) for _, cloud in group if isinstance(cloud, PointCloud))
        if len(group) == most or 2 * points > POINTS_A_PASS:
            yield group
            group = []
    if group:
        yield group


def _predicted(
    group: list[tuple[Source, Any]], predict: Predict
) -> list[tuple[Source, Any, Prediction | Exception]]:
    """A group with a fault in it is taken apart."""
    clouds, names = [cloud for _, cloud in group], [str(source.path) for source, _ in group]
    unread = (cloud for cloud in clouds if isinstance(cloud, Exception))
    found: Any = next(unread, None)
    found = found or attempt(predict, clouds, names)
    if not isinstance(found, Exception):
        return [(*pair, one) for pair, one in zip(group, found, strict=True)]
    if len(group) == 1:
        return [(*group[0], found)]
    return [one for pair in group for one in _predicted([pair], predict)]
