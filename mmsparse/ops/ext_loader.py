"""Loads the compiled module on first use."""

import functools
import importlib
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch  # before _ext, so that both share one OpenMP runtime

from .source_digest import CSRC, source_digest

_HOW_TO_BUILD = "Build it from the mmsparse checkout with: pip install -e ."


def _allocate(size: int, device: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu" if device < 0 else device)


@functools.cache
def _import(name: str) -> ModuleType:
    try:
        module = importlib.import_module(f"mmsparse.{name}")
    except ImportError as error:
        raise ImportError(f"mmsparse.{name} cannot be loaded ({error}). {_HOW_TO_BUILD}") from error
    if (CSRC / "bind.cpp").exists() and module.source_digest() != source_digest():
        raise ImportError(f"mmsparse.{name} was built from other sources. {_HOW_TO_BUILD}")
    module.attach(
        torch.Tensor,
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        torch.utils.dlpack.to_dlpack,
        _allocate,
        getattr(torch._C, "_cuda_getCurrentRawStream", None),
        torch.get_num_threads,
    )
    module.select_kernels(
        os.environ.get("MMSPARSE_CPU_KERNELS") or "auto",
        os.environ.get("MMSPARSE_CUDA_KERNELS") or "auto",
    )
    return module


class _LazyExtension:
    def __init__(self, name: str, required: Sequence[str]) -> None:
        self._name, self._required = name, tuple(required)

    def __getattr__(self, function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(function)
        module = _import(self._name)
        if missing := [name for name in self._required if not hasattr(module, name)]:
            raise ImportError(f"mmsparse.{self._name} lacks {', '.join(missing)}. {_HOW_TO_BUILD}")
        found = getattr(module, function)
        setattr(self, function, found)  # later calls skip this method
        return found


def load_ext(name: str, funcs: Sequence[str] = ()) -> Any:
    """The compiled module `name`, imported when first used and checked to hold `funcs`."""
    return _LazyExtension(name, funcs)


ext = load_ext("_ext")
