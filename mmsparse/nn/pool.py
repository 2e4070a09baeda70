"""Pooling layers."""

from ..ops.pool import sparse_max_pool
from ..sparse.kernel_spec import KernelSpec, PerAxis
from ..sparse.tensor import SparseTensor
from .layer import KernelLayer


class SparseMaxPool3d(KernelLayer):
    """The maximum over the active sites of each window. `stride` defaults to `kernel_size`."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        spec = KernelSpec.make("regular", 3, kernel_size, stride, padding, dilation)
        super().__init__(spec, False, indice_key)

    def forward(self, x: SparseTensor) -> SparseTensor:
        kernel_map, out = self._enter(x)
        out.features = sparse_max_pool(x.features, kernel_map)
        return out


SparseMaxPool = SparseMaxPool3d
