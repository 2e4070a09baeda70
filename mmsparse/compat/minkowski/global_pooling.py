"""From the rows of each batch item to one row, and back."""

from torch import Tensor

from ...ops.sparse.segment import Segments, segment_broadcast, segment_reduce
from .base import MinkowskiModuleBase
from .enums import BroadcastMode, PoolingMode
from .functions import Function
from .key import CoordinateMapKey, Name, dictated, report
from .manager import CoordinateManager, required
from .rows import Rows, Self, not_rows, not_sparse
from .tensors import SparseTensor

_REDUCTIONS = {
    mode: {"SUM": "sum", "AVG": "mean", "MAX": "max"}[mode.name.split("_")[1]]
    for mode in PoolingMode
    if mode.name.startswith("GLOBAL")
}
_OPS = {
    BroadcastMode.ELEMENTWISE_ADDITON: "add",
    BroadcastMode.ELEMENTWISE_MULTIPLICATION: "multiply",
}


def batch_items(
    manager: CoordinateManager, key: CoordinateMapKey, field: bool, origin: Name
) -> Segments:
    if any(origin[0]):
        raise ValueError(
            f"global features lie on the manager's origin(), of stride 0, not {list(origin[0])}"
        )
    return manager._grouped(key._value, field, origin)


def _reduction(mode: PoolingMode) -> str:
    if mode not in _REDUCTIONS:
        raise ValueError(f"global pooling needs a GLOBAL pooling mode, got {mode!r}")
    return _REDUCTIONS[mode]


class MinkowskiGlobalPoolingFunction(Function):
    @staticmethod
    def compute(
        input_features: Tensor,  # (N, C)
        pooling_mode: PoolingMode,
        in_coordinate_map_key: CoordinateMapKey,
        out_coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
    ) -> Tensor:
        manager, name = required(coordinate_manager), in_coordinate_map_key._value
        # A field and its voxels may have equal keys. With as many rows, they have the same items.
        field = name in manager._fields and (
            name not in manager._sites or len(manager._sites[name]) != len(input_features)
        )
        origin = dictated(out_coordinate_map_key) or manager._origin()
        items = batch_items(manager, in_coordinate_map_key, field, origin)
        report(out_coordinate_map_key, origin)
        return segment_reduce(input_features, items, _reduction(pooling_mode))


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    ignores_spare_rows = True
    _default_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self._default_mode if mode is None else mode
        _reduction(self.pooling_mode)

    def forward(self, input: Rows) -> SparseTensor:
        if not isinstance(input, Rows):
            raise not_rows(self, input)
        manager = input._manager
        origin = manager.origin()
        items = batch_items(manager, input._key, input._is_field, origin._value)
        features = segment_reduce(input._F, items, _reduction(self.pooling_mode))
        return SparseTensor._of(features, origin, manager)


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    ignores_spare_rows = True
    _default_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    ignores_spare_rows = True


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    ignores_spare_rows = True
    _default_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcastFunction(Function):
    @staticmethod
    def compute(
        input_features: Tensor,  # (N, C)
        input_features_global: Tensor,  # (B, C)
        operation_type: BroadcastMode,
        in_coords_key: CoordinateMapKey,
        glob_coords_key: CoordinateMapKey,
        coords_manager: CoordinateManager,
    ) -> Tensor:
        items = batch_items(required(coords_manager), in_coords_key, False, glob_coords_key._value)
        op = _OPS[BroadcastMode(operation_type)]
        return segment_broadcast(input_features_global, items, input_features, op)


class _Broadcast(MinkowskiModuleBase):
    _op: str

    def forward(self, input: Self, input_glob: SparseTensor) -> Self:
        if not isinstance(input, Rows):
            raise not_rows(self, input)
        if not isinstance(input_glob, SparseTensor):
            raise not_sparse(self, input_glob)
        if input_glob._manager is not input._manager:
            raise ValueError(f"{type(self).__name__} needs tensors with one coordinate_manager")
        items = batch_items(input._manager, input._key, input._is_field, input_glob._key._value)
        features = None if self._op == "copy" else input._F
        return input._with(segment_broadcast(input_glob._F, items, features, self._op))


class MinkowskiBroadcast(_Broadcast):
    ignores_spare_rows = True
    _op = "copy"


class MinkowskiBroadcastAddition(_Broadcast):
    ignores_spare_rows = True
    _op = "add"


class MinkowskiBroadcastMultiplication(_Broadcast):
    ignores_spare_rows = True
    _op = "multiply"


class MinkowskiBroadcastConcatenation(_Broadcast):
    ignores_spare_rows = True
    _op = "concatenate"
