"""spconv's pooling layers."""

from torch import Tensor

from ...nn.batchwise import batch_segments
from ...ops.sparse.pool import sparse_max_pool, sparse_sum_pool
from ...ops.sparse.segment import segment_reduce
from ...sparse import SparseTensor
from ...sparse.kernel_spec import PerAxis
from .core import ConvAlgo, SparseConvTensor
from .keys import KeyedLayer, kernel_spec
from .modules import SparseModule
from .repeats import repeats_of


class _Pool(KeyedLayer):
    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        if isinstance(indice_key, bool):  # 1.x has `subm` in this place
            subm, indice_key = indice_key, None
        stride = kernel_size if stride is None else stride
        spec = kernel_spec(ndim, kernel_size, stride, padding, dilation, subm=subm)
        super().__init__(spec, False, indice_key)
        self._describe(stride, padding, record_voxel_count)
        self.algo, self.name = ConvAlgo.Native if algo is None else algo, name


class SparseMaxPool(_Pool):
    """Every input that equals the maximum gets the whole gradient, as in spconv."""

    ignores_spare_rows = True

    def forward(self, input: SparseTensor) -> SparseTensor:
        kernel_map, out = self.enter(input)
        out.sites.check()  # a submanifold pool has no rule for repeated sites
        out.features = sparse_max_pool(input.features, kernel_map, ties="all")
        return out


class SparseAvgPool(_Pool):
    """The mean over the active sites of each window."""

    ignores_spare_rows = True

    def forward(self, input: SparseTensor) -> SparseTensor:
        kernel_map, out = self.enter(input)
        out.sites.check()  # a submanifold pool has no rule for repeated sites
        out.features = sparse_sum_pool(input.features, kernel_map, average=True)
        return out


class _FixedAxes(_Pool):
    _ndim: int

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(self._ndim, *geometry, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool1d(_FixedAxes, SparseMaxPool):
    ignores_spare_rows = True
    _ndim = 1


class SparseMaxPool2d(_FixedAxes, SparseMaxPool):
    ignores_spare_rows = True
    _ndim = 2


class SparseMaxPool3d(_FixedAxes, SparseMaxPool):
    ignores_spare_rows = True
    _ndim = 3


class SparseMaxPool4d(_FixedAxes, SparseMaxPool):
    ignores_spare_rows = True
    _ndim = 4


class SparseAvgPool1d(_FixedAxes, SparseAvgPool):
    ignores_spare_rows = True
    _ndim = 1


class SparseAvgPool2d(_FixedAxes, SparseAvgPool):
    ignores_spare_rows = True
    _ndim = 2


class SparseAvgPool3d(_FixedAxes, SparseAvgPool):
    ignores_spare_rows = True
    _ndim = 3


class _GlobalPool(SparseModule):
    _reduction: str

    def forward(self, input: SparseConvTensor) -> Tensor:
        """(B, C), with zeros for an empty batch item."""
        sites = input._current_sites()
        repeats_of(sites)  # checks them. Every row counts, also of a shared site
        return segment_reduce(input.features, batch_segments(sites), self._reduction)


class SparseGlobalMaxPool(_GlobalPool):
    ignores_spare_rows = True
    _reduction = "max"


class SparseGlobalAvgPool(_GlobalPool):
    ignores_spare_rows = True
    _reduction = "mean"
