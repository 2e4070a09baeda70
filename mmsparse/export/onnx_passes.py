"""Changes to a converted graph of our domain, which a traced program could not express."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from onnxscript import ir

from mmsparse.export.onnx_ops import DOMAIN, attributes_of
from mmsparse.models import Suppression
from mmsparse.models.checks import NOT_FINITE
from mmsparse.ops.sparse.coords import MIRROR


def new_value(name: str, dtype: ir.DataType, shape: Sequence[Any] | None) -> ir.Value:
    known = None if shape is None else ir.Shape(shape)
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=known)


def cast(value: Any, dtype: ir.DataType, name: str) -> ir.Node:
    result = new_value(name, dtype, value.shape)
    return ir.Node("", "Cast", [value], [ir.AttrInt64("to", dtype)], outputs=[result])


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
    kept = [new_value(f"{one.name}_kept", one.dtype, ["K", *one.shape[2:]]) for one in found]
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
        results = [
            new_value(f"{table.name}_{x}", ir.DataType.INT32, None) for x in ("order", "tiles")
        ]
        node = ir.Node(DOMAIN, "OrderRows", [table], attributes, outputs=results)
        graph.insert_before(convs[0], node)
        for conv in convs:
            conv.resize_inputs(8)
            for place, result in enumerate(results, 6):
                conv.replace_input_with(place, result)


def widen_integers(graph: Any) -> None:
    """Keeps on a GPU the ops that ONNX Runtime has there only for wider types than int32."""
    wider = {"Pad": (ir.DataType.DOUBLE, (0, 2)), "GatherND": (ir.DataType.INT64, (0,))}
    for node in [node for node in graph if node.op_type in wider]:
        (dtype, places), (result,) = wider[node.op_type], node.outputs
        if result.dtype != ir.DataType.INT32:
            continue
        for place, value in enumerate(node.inputs):
            if place in places and value is not None:
                widened = cast(value, dtype, f"{result.name}_from_{place}")
                graph.insert_before(node, widened)
                node.replace_input_with(place, widened.outputs[0])
        users, narrowed = result.uses(), cast(result, result.dtype, f"{result.name}_int32")
        graph.insert_after(node, narrowed)
        result.type = ir.TensorType(dtype)
        for user, place in users:
            user.replace_input_with(place, narrowed.outputs[0])
