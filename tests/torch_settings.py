"""Changes to torch's global settings, which are undone afterwards."""

import contextlib

import torch


@contextlib.contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_thread_counts(counts, work):
    """What `work()` gives on each number of threads."""
    results = []
    for count in counts:
        with thread_count(count):
            results.append(work())
    return results


@contextlib.contextmanager
def sync_debug_mode(mode):
    """With "error" or "warn", whatever waits for the GPU is reported."""
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
