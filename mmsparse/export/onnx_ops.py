"""Traced operators as nodes of our ONNX domain, whose kernels are in `ops/csrc/ort`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx.defs import OpSchema
from onnxscript import ir, opset18, values

from mmsparse.ops.points.voxel_grid import voxel_grid
from mmsparse.ops.sparse.coords import GATHER

DOMAIN, VERSION = "mmsparse", 1  # as in ops.h

Value = Any  # of the graph
Size = Any  # an int, or a Value if it depends on the data
op: Any = opset18  # its annotations know nothing of the values and lists that tracing passes


def attributes_of(**settings: Any) -> list[ir.Attr]:
    """Every node names the domain's version, which ONNX Runtime does not tell a custom op."""
    return [
        ir.AttrFloat32s(name, [])
        if value == []
        else ir.convenience.convert_attribute(name, int(value) if type(value) is bool else value)
        for name, value in {**settings, "version": VERSION}.items()
    ]


def _node(name: str, *inputs: Value | None, outputs: int = 1, **settings: Any) -> Value:
    """The library checks its nodes, so the exporter gets a schema that merely fits this one."""

    def ports(side: str, count: int) -> list[Any]:
        optional = OpSchema.FormalParameterOption.Optional
        names = [f"{side}{number}" for number in range(count)]
        return [OpSchema.FormalParameter(one, one, param_option=optional) for one in names]

    ins, outs = ports("in", len(inputs)), ports("out", outputs)
    kinds = [f"tensor({kind})" for kind in ("float", "int32", "int64", "bool")]
    constraints = [(port.name, kinds, "") for port in (*ins, *outs)]
    schema = OpSchema(name, DOMAIN, VERSION, inputs=ins, outputs=outs, type_constraints=constraints)
    results = values.Op(values.Opset(DOMAIN, VERSION), name, schema)(*inputs)
    node = (results if outputs == 1 else results[0]).producer()
    node.attributes.update({one.name: one for one in attributes_of(**settings)})
    return results


def _constant(numbers: Any, dtype: Any) -> Value:
    return op.Constant(value=ir.tensor(np.array(numbers, dtype)))


def _count(size: Size) -> Value:
    """One int64. Taken straight from its `Shape`, it stays on the host of a GPU."""
    if isinstance(size, int):
        return _constant(size, np.int64)
    return size.producer().inputs[0] if size.producer().op_type == "Squeeze" else size


def _offsets(offsets: Sequence[int], stride: Sequence[int]) -> Value:
    return _constant(np.reshape(offsets, (-1, len(stride))), np.int32)


def _int32(integers: Value) -> Value:
    return op.Cast(integers, to=ir.DataType.INT32)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"our ONNX domain has no {what}")


def _voxelize(
    points: Value,
    batch_index: Value | None,
    voxel_size: Sequence[float],
    point_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    batch_size: int,
    reduce: str | None = None,
) -> Value:
    _require(batch_index is None, "batches")
    grid = voxel_grid(voxel_size, point_range)._asdict()
    return _node("Voxelize", points, outputs=3, **grid, max_points=max_points, pad=reduce is None)


def _build_index(coords: Value, bounds: Sequence[Size] = (), count: None = None) -> Value:
    return _node("IndexSites", coords)


def _reach_sites(
    coords: Value,
    offsets: Sequence[int],
    stride: Sequence[int],
    divide: bool,
    bounds: Sequence[Size],
    fan_out: int,
) -> Value:
    extents = None
    if bounds:
        _require(bounds[0] == 1, "batches")
        sizes = [op.Reshape(_count(size), [1, 1]) for size in bounds[1:]]
        extents = _int32(op.Concat(*sizes, axis=1))
    rule: dict[str, Any] = dict(stride=list(stride), divide=divide, fan_out=fan_out)
    return _node("ReachSites", coords, _offsets(offsets, stride), extents, **rule)


def _neighbor_table(
    queries: Value,
    sites: Value,
    index: Value,
    offsets: Sequence[int],
    stride: Sequence[int],
    divide: bool,
    mode: int,
) -> Value:
    inputs = queries, sites, index, _offsets(offsets, stride)
    return _node("NeighbourTable", *inputs, stride=list(stride), divide=divide, mode=mode)


def _unique_coords(coords: Value) -> Value:
    axes = coords.shape[1] - 1
    offsets, stride = [0] * axes, [1] * axes
    rule = dict(stride=stride, divide=False, fan_out=1)
    sites, first = _node("ReachSites", coords, _offsets(offsets, stride), outputs=2, **rule)
    table = _neighbor_table(coords, sites, _build_index(sites), offsets, stride, False, GATHER)
    return sites, first, op.Cast(op.Squeeze(table, [1]), to=ir.DataType.INT64)


def _table(table: Value, sources: Size, flipped: bool) -> Value:
    return _node("TransposeTable", table, _count(sources)) if flipped else table


def _fused_sparse_conv(
    features: Value,
    weight: Value,
    table: Value,
    sources: Size,
    symmetric: bool,
    fan_out: int,
    flipped: bool,
    bias: Value | None,
    scale: Value | None,
    shift: Value | None,
    mean: Value | None,
    variance: Value | None,
    eps: float,
    residual: Value | None,
    relu: bool,
) -> Value:
    """The bias and norm become a scale and a shift, which the optimiser makes constants."""
    if variance is not None:
        deviation = op.Sqrt(op.Add(variance, _constant(eps, np.float32)))
        scale = op.Reciprocal(deviation) if scale is None else op.Div(scale, deviation)
        bias = op.Mul(op.Neg(mean) if bias is None else op.Sub(bias, mean), scale)
        bias = bias if shift is None else op.Add(bias, shift)
    table = _table(table, sources, flipped)
    return _node("SparseConv", features, weight, table, scale, bias, residual, relu=relu)


def _sparse_sum_pool(
    features: Value,
    table: Value,
    sources: Size,
    symmetric: bool,
    fan_out: int,
    flipped: bool,
    average: bool = False,
) -> Value:
    return _node("SparseSumPool", features, _table(table, sources, flipped), average=average)


def _to_dense(
    features: Value, coords: Value, count: None, bounds: Sequence[Size], order: Sequence[int]
) -> Value:
    _require(all(isinstance(size, int) for size in bounds), "dense grid whose size varies")
    return _node("ToDense", features, coords, bounds=list(bounds), order=list(order))


def _gather_rows(input: Value, idx: Value) -> Value:
    return _node("GatherRows", input, _int32(idx))


def _segment_broadcast(
    rows: Value, ids: Value, count: Size, features: Value | None = None, kind: str = "copy"
) -> Value:
    _require(kind == "copy", f"segment_broadcast with op={kind!r}")
    return _gather_rows(rows, ids)


def _segment_reduce(features: Value, ids: Value, count: Size, reduction: str = "sum") -> Value:
    return _node("ReduceSegments", features, ids, _count(count), reduction=reduction)


def _packed_knn(k: int, xyz: Value, offset: Value, *others: None, **named: None) -> Value:
    alone = offset.shape[0] == 1 and all(one is None for one in (*others, *named.values()))
    _require(alone, "packed_knn but within one cloud")
    return _node("NearestPoints", xyz, outputs=2, k=k)


def _asserted(checked: Value, conditions: Value, message: str) -> Value:
    if checked.dtype == ir.DataType.INT64:
        return _node("Assert", checked, conditions, message=message)
    zero = _node("Assert", _constant(0, np.int64), conditions, message=message)
    return op.Add(checked, op.Cast(zero, to=checked.dtype))


def _along_rows(reals: Value, dim: int) -> bool:
    return reals.dtype == ir.DataType.FLOAT and dim in (-1, len(reals.shape) - 1)


def _topk(self: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Value:
    """ONNX Runtime's own takes a single block of a GPU for each row, however long."""
    if not largest or not _along_rows(self, dim):
        return op.TopK(self, op.Reshape(_count(k), [1]), axis=dim, largest=int(largest))
    places = _node("Largest", self, _count(k))
    return op.GatherElements(self, places, axis=-1), places


def _max(self: Value, dim: int, keepdim: bool = False) -> Value:
    """ONNX Runtime's reductions may pass over a NaN, which would hide an overflow."""
    if not _along_rows(self, dim):
        return _amax(self, [dim], keepdim), op.ArgMax(self, axis=dim, keepdims=int(keepdim))
    found = _topk(self, 1, dim)
    return found if keepdim else [op.Squeeze(part, [dim]) for part in found]


def _of_columns(reals: Value, dims: Sequence[int]) -> bool:
    return reals.dtype == ir.DataType.FLOAT and len(reals.shape) == 2 and list(dims) == [0]


def _column_extremes(reals: Value, keepdim: bool, lowest: bool) -> Value:
    """ONNX Runtime takes 6 ms of a GPU for those of a scan's x, y and z."""
    rows = op.Transpose(reals)
    places = _node("Largest", op.Neg(rows) if lowest else rows, _count(1))
    return op.Reshape(op.GatherElements(rows, places, axis=1), [1, -1] if keepdim else [-1])


def _amax(self: Value, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    if len(dim) == 1 and _along_rows(self, dim[0]):
        return _max(self, dim[0], keepdim)[0]
    if _of_columns(self, dim):
        return _column_extremes(self, keepdim, lowest=False)
    return op.ReduceMax(self, list(dim) or None, keepdims=int(keepdim))


def _amin(self: Value, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    if _of_columns(self, dim):
        return _column_extremes(self, keepdim, lowest=True)
    return op.ReduceMin(self, list(dim) or None, keepdims=int(keepdim))


def _atan2(self: Value, other: Value) -> Value:
    """ONNX Runtime has no Atan for CUDA."""
    return _node("Atan2", self, op.Expand(other, op.Shape(self)))


def translations() -> dict[Any, Callable[..., Value]]:
    ours, aten = torch.ops.mmsparse, torch.ops.aten
    return {
        ours.asserted.default: _asserted,
        ours.build_index.default: _build_index,
        ours.fused_sparse_conv.default: _fused_sparse_conv,
        ours.gather_rows.default: _gather_rows,
        ours.neighbor_table.default: _neighbor_table,
        ours.packed_knn.default: _packed_knn,
        ours.reach_sites.default: _reach_sites,
        ours.segment_broadcast.default: _segment_broadcast,
        ours.segment_reduce.default: _segment_reduce,
        ours.sparse_sum_pool.default: _sparse_sum_pool,
        ours.to_dense.default: _to_dense,
        ours.unique_coords.default: _unique_coords,
        ours.voxelize.default: _voxelize,
        aten.amax.default: _amax,
        aten.amin.default: _amin,
        aten.max.dim: _max,
        aten.atan2.default: _atan2,
        aten.topk.default: _topk,
    }
