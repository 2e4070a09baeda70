"""spconv's `Identity`."""

from typing import Any

from .modules import SparseModule


class Identity(SparseModule):
    def forward(self, input: Any) -> Any:
        return input
