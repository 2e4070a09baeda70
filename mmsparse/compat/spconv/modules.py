"""spconv's containers."""

from typing import Any

from torch import Tensor, nn

from ... import nn as sparse_nn
from .core import SparseConvTensor


class SparseSequential(sparse_nn.SparseSequential):
    def __init__(self, *modules: Any, **named: nn.Module) -> None:
        super().__init__(*modules)
        for name, module in named.items():
            self.add(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"there is a module named {name!r} already")
        self.add_module(name, module)


class ToDense(sparse_nn.SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()
