"""Changes to a converted graph of our domain, which a traced program could not express."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from mmsparse.export.onnx_ops import DOMAIN, attributes_of
from mmsparse.models import Suppression
from mmsparse.models.checks import NOT_FINITE
from mmsparse.ops.sparse.coords import MIRROR

HALF, FLOAT, INT32 = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.INT32

# For each op that runs in float16, as under autocast, the inputs that must then be so.
_PRODUCTS = {
    "SparseConv": (0, 1, 5),
    "Conv": (0, 1, 2),
    "ConvTranspose": (0, 1, 2),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1),
}
# These stay in float16 if all that they are given is, but for constants.
_FOLLOWERS = {"Add", "Concat", "Relu", "Reshape", "Slice", "Transpose"}
_FOLLOWERS |= {"GatherRows", "ReduceSegments", "SparseSumPool", "ToDense"}


def _value(name: str, dtype: ir.DataType, shape: Sequence[Any] | None) -> ir.Value:
    shape = None if shape is None else ir.Shape(shape)
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=shape)


def name_outputs(graph: Any, names: Sequence[str]) -> None:
    for node in graph:
        for value in node.outputs:
            if value.name in names:
                value.name += "_inside"
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name


def add_suppression(graph: Any, rule: Suppression, threshold: float) -> None:
    """Makes final boxes of the outputs of `GroupedCandidates`."""
    found = list(graph.outputs)
    kept = [_value(f"{one.name}_kept", one.dtype, ["K", *one.shape[2:]]) for one in found]
    attributes = attributes_of(
        score_threshold=float(threshold),
        iou=[] if rule.iou is None or rule.radii is not None else [float(rule.iou)],
        radii=[float(radius) for radius in rule.radii or ()],
        max_in_group=rule.max_in_group,
        max_boxes=rule.max_boxes,
        not_finite=NOT_FINITE,
    )
    graph.append(ir.Node(DOMAIN, "Suppress", found, attributes, outputs=kept, name="suppress"))
    graph.outputs[:] = kept


def order_rows(graph: Any) -> None:
    """Has the convolutions of each table share an order of its rows, as those of a `KernelMap`."""
    users = defaultdict(list)
    for node in graph:
        if node.op_type == "SparseConv":
            users[node.inputs[2]].append(node)
    for table, convs in users.items():
        weights = [conv.inputs[1] for conv in convs]
        mode = table.producer().attributes.get("mode")
        attributes = attributes_of(
            symmetric=mode is not None and mode.value == MIRROR,
            channels=max(weight.shape[0] + weight.shape[-1] for weight in weights),
            outputs=max(weight.shape[0] for weight in weights),
            half=False,
        )
        results = [_value(f"{table.name}_{x}", INT32, None) for x in ("order", "tiles")]
        node = ir.Node(DOMAIN, "OrderRows", [table], attributes, outputs=results)
        graph.insert_before(convs[0], node)
        for conv in convs:
            conv.resize_inputs(8)
            for place, result in enumerate(results, 6):
                conv.replace_input_with(place, result)


def to_float16(graph: Any) -> None:
    """Runs the products in float16. Coordinates, decoding and the outputs stay in float32."""
    made: dict[ir.Value, ir.Value] = {}  # each value in the other type

    def as_type(value: Any, dtype: ir.DataType, user: ir.Node) -> ir.Value:
        if value.dtype != dtype and value not in made:
            other = made[value] = _value(f"{value.name}_{dtype.name.lower()}", dtype, value.shape)
            if value.const_value is None:
                cast = ir.Node("", "Cast", [value], [ir.AttrInt64("to", dtype)], outputs=[other])
                graph.insert_before(user, cast)
            else:
                with np.errstate(over="ignore"):  # the check of the file reports it
                    other.const_value = ir.tensor(value.const_value.numpy().astype(np.float16))
                graph.register_initializer(other)
        return value if value.dtype == dtype else made[value]

    for node in list(graph):
        reals = {
            place: value
            for place, value in enumerate(node.inputs)
            if value is not None and value.dtype in (FLOAT, HALF)
        }
        varying = {value.dtype for value in reals.values() if value.const_value is None}
        follows = node.op_type in _FOLLOWERS and varying == {HALF}
        halves = reals if follows else _PRODUCTS.get(node.op_type, ())
        if not reals or any(result.is_graph_output() for result in node.outputs):
            halves = ()
        if node.op_type != "Shape":
            for place, value in reals.items():
                dtype = HALF if place in halves else FLOAT
                node.replace_input_with(place, as_type(value, dtype, node))
        if halves:
            node.outputs[0].type = ir.TensorType(HALF)
        if node.op_type == "OrderRows":
            node.attributes["half"] = ir.AttrInt64("half", 1)
    for name, value in list(graph.initializers.items()):
        if not value.uses():
            del graph.initializers[name]
