"""What tells one job of `predict` from another, and each process's share of it."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path


def job_of(settings: str, inputs: Iterable[Path]) -> str:
    """A digest that changes with the settings, and with any change to one of the files."""
    stamps = [(os.path.realpath(path), _stamp(path)) for path in inputs]
    return hashlib.sha256(json.dumps([settings, stamps]).encode()).hexdigest()


def share_out(clouds: Sequence[Path], processes: int) -> list[list[Path]]:
    """For each process a run of the clouds, with about as many bytes as each other run."""
    sizes = [_stamp(cloud)[0] + 1 for cloud in clouds]
    shares: list[list[Path]] = [[] for _ in range(processes)]
    total = sum(sizes)
    for cloud, size, end in zip(clouds, sizes, accumulate(sizes), strict=True):
        shares[int((end - size / 2) / total * processes)].append(cloud)
    return shares


def _stamp(path: Path) -> tuple[int, int, int]:
    """The last is there because tools that copy or unpack files set the second."""
    if not path.exists():  # reading it reports that
        return 0, 0, 0
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
