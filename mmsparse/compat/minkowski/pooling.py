"""Pooling over windows."""

from torch import Tensor

from ...ops.sparse.pool import sparse_max_pool, sparse_sum_pool
from ...ops.sparse.segment import segment_broadcast, segment_reduce
from ...sparse.kernel_spec import PerAxis
from .base import KernelLayer, Target
from .enums import PoolingMode
from .functions import Function
from .kernel_generator import KernelGenerator
from .key import CoordinateMapKey, Name, dictated, report
from .manager import CoordinateManager, required
from .store import output_stride
from .tensors import SparseTensor

_REDUCTIONS = {
    PoolingMode.LOCAL_SUM_POOLING: "sum",
    PoolingMode.LOCAL_AVG_POOLING: "mean",
    PoolingMode.LOCAL_MAX_POOLING: "max",
}
# Larger cells are pooled by grouping rows, since a table has a column for each offset.
_LARGEST_TABULATED_CELL = 64


def _pool(
    x: SparseTensor, mode: PoolingMode, kernel: KernelGenerator, transposed: bool, out: Name | None
) -> SparseTensor:
    if mode not in _REDUCTIONS:
        raise ValueError(f"local pooling needs a LOCAL pooling mode, got {mode!r}")
    reduction = "sum" if transposed else _REDUCTIONS[mode]
    manager, name, window = x._manager, x._key._value, kernel._pooling_window
    if window.region.kind == "cell" and window.region.volume > _LARGEST_TABULATED_CELL:
        out = out or manager._outputs(name, window, transposed)
        fine, coarse = (out, name) if transposed else (name, out)
        if coarse[0] == output_stride(fine[0], window, False):
            cells = manager._grouped(fine, False, coarse)
            if transposed:
                features = segment_broadcast(x._F, cells)
            else:
                features = segment_reduce(x._F, cells, reduction)
            return SparseTensor._of(features, CoordinateMapKey._of(out), manager)
    kernel_map, key = manager._route(x._key, window, transposed, out)
    if reduction == "max":
        return SparseTensor._of(sparse_max_pool(x._F, kernel_map), key, manager)
    return SparseTensor._of(sparse_sum_pool(x._F, kernel_map, reduction == "mean"), key, manager)


class MinkowskiLocalPoolingFunction(Function):
    _transposed = False

    @classmethod
    def compute(
        cls,
        input_features: Tensor,  # (N, C)
        pooling_mode: PoolingMode,
        kernel_generator: KernelGenerator,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> Tensor:
        x = SparseTensor._of(input_features, in_coordinate_map_key, required(coordinate_manager))
        sites = dictated(out_coordinate_map_key)
        out = _pool(x, pooling_mode, kernel_generator, cls._transposed, sites)
        report(out_coordinate_map_key, out._key._value)
        return out._F


class MinkowskiLocalPoolingTransposeFunction(MinkowskiLocalPoolingFunction):
    """Sums, whatever the mode."""

    _transposed = True


class MinkowskiPoolingBase(KernelLayer):
    pooling_mode: PoolingMode

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, dimension)

    @property
    def kernel_size(self) -> list[int]:
        return self.kernel_generator.kernel_size

    @property
    def stride(self) -> list[int]:
        return self.kernel_generator.kernel_stride

    @property
    def dilation(self) -> list[int]:
        return self.kernel_generator.kernel_dilation

    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        out = self._target(input, coordinates)
        return _pool(input, self.pooling_mode, self.kernel_generator, self.is_transpose, out)


class MinkowskiSumPooling(MinkowskiPoolingBase):
    ignores_spare_rows = True
    pooling_mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    ignores_spare_rows = True
    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    ignores_spare_rows = True
    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Gives each fine site the sum of the coarse ones whose windows hold it."""

    ignores_spare_rows = True
    pooling_mode = PoolingMode.LOCAL_AVG_POOLING
    is_transpose = True

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        geometry = kernel_size, stride, dilation, kernel_generator, expand_coordinates
        KernelLayer.__init__(self, *geometry, dimension)
