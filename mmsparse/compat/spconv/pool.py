"""spconv's pooling layers."""

from typing import Any

from ...ops.pool import sparse_max_pool
from ...sparse import KernelSpec, SparseTensor
from ...sparse.kernel_spec import PerAxis
from .core import KeyedLayer


class SparseMaxPool(KeyedLayer):
    """Every input that equals the maximum gets the whole gradient, as in spconv."""

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        *,
        algo: Any = None,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        spec = KernelSpec.make("regular", ndim, kernel_size, stride, padding, dilation)
        super().__init__(spec, False, indice_key)
        self.ndim, self.algo, self.name = ndim, algo, name
        self.kernel_size, self.stride, self.padding, self.dilation = map(list, spec[1:5])

    def forward(self, x: SparseTensor) -> SparseTensor:
        kernel_map, out = self._enter(x)
        out.features = sparse_max_pool(x.features, kernel_map, ties="all")
        return out


class SparseMaxPool3d(SparseMaxPool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        algo: Any = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(
            3, kernel_size, stride, padding, dilation, indice_key, algo=algo, name=name
        )
