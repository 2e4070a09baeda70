"""What every benchmark is given."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .scans import Scans


class Setting(NamedTuple):
    scans: Scans
    data: Path | None
    peer: Any  # spconv.pytorch, or None
    repeats: int
    cores: int

    @staticmethod
    @contextlib.contextmanager
    def threads(count: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)
