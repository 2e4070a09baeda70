"""Recording a CUDA graph safely."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch

from ..utils.collector import collector_paused

_ONE_CAPTURE = threading.Lock()


@contextlib.contextmanager
def capture(beside: torch.cuda.CUDAGraph | None = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Records the block's work on the current device. Other threads may go on using CUDA.

    It shares its memory with the graph `beside`, so a replay of one spoils the other's results.
    """
    pool = None if beside is None else beside.pool()
    graph, stream = torch.cuda.CUDAGraph(), _stream(torch.cuda.current_device())
    with (
        _ONE_CAPTURE,
        collector_paused(),  # freeing any other graph meanwhile would ruin this one
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
    ):
        yield graph


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)
