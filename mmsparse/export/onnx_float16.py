"""Turns a float32 graph into one for a GPU's tensor cores."""

from typing import Any

import numpy as np
from onnxscript import ir
from scipy.linalg import block_diag

from mmsparse.export.onnx_passes import cast, new_value

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT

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


def _constant(graph: Any, name: str, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(array)
    value = new_value(name, tensor.dtype, array.shape)
    value.const_value = tensor
    graph.register_initializer(value)
    return value


def to_float16(graph: Any) -> None:
    """Runs the products in float16. Coordinates, decoding and the outputs stay in float32."""
    made: dict[ir.Value, ir.Value] = {}  # each value in the other type

    def as_type(value: Any, dtype: ir.DataType, user: ir.Node) -> ir.Value:
        if value.dtype != dtype and value not in made:
            name = f"{value.name}_{dtype.name.lower()}"
            if value.const_value is None:
                graph.insert_before(user, node := cast(value, dtype, name))
                made[value] = node.outputs[0]
            else:
                with np.errstate(over="ignore"):  # the check of the file reports it
                    made[value] = _constant(graph, name, value.const_value.numpy().astype("f2"))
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


_BRANCH = ("Transpose", "Conv", "Relu", "Conv")  # from its end


def join_branches(graph: Any) -> None:
    """Makes two wide convolutions of a head's many narrow branches, as `run_branches` does."""
    for concat in [node for node in graph if node.op_type == "Concat"]:
        branches = [_branch_to(value) for value in concat.inputs]
        if concat.attributes["axis"].value == 3 and all(branches) and _are_alike(branches):
            _join(graph, concat, branches)


def _branch_to(value: Any) -> list[Any]:
    """The nodes of `_BRANCH` that lead to `value`, in their order, or none."""
    nodes: list[Any] = []
    for kind in _BRANCH:
        node = value.producer()
        if node is None or node.op_type != kind or len(value.uses()) != 1:
            return []
        nodes.insert(0, node)
        value = node.inputs[0]
    convs, channels_last = nodes[::2], list(nodes[3].attributes["perm"].value) == [0, 2, 3, 1]
    plain = all(conv.attributes["group"].value == 1 for conv in convs)
    fixed = all(one.const_value is not None for conv in convs for one in conv.inputs[1:])
    return nodes if channels_last and plain and fixed else []


def _are_alike(branches: list[list[Any]]) -> bool:
    def geometry(conv: Any) -> Any:
        settings = {name: one.value for name, one in conv.attributes.items()}
        return settings, conv.inputs[1].shape[1:]

    kinds = [(first.inputs[0], geometry(first), geometry(last)) for first, _, last, _ in branches]
    return all(kind == kinds[0] for kind in kinds)


def _weight_and_bias(conv: Any) -> tuple[np.ndarray, np.ndarray]:
    """The optimiser drops a bias of zeros."""
    weight, *bias = (one.const_value.numpy() for one in conv.inputs[1:])
    return weight, bias[0] if bias else np.zeros(len(weight), weight.dtype)


def _join(graph: Any, concat: Any, branches: list[list[Any]]) -> None:
    (result,) = concat.outputs

    def constant(name: str, array: np.ndarray) -> ir.Value:
        return _constant(graph, f"{result.name}_{name}", array)

    def add(name: str, kind: str, inputs: list[ir.Value], like: Any = None) -> ir.Value:
        value = new_value(f"{result.name}_{name}", FLOAT, None)
        attributes = [] if like is None else list(like.attributes.values())
        graph.insert_before(concat, ir.Node("", kind, inputs, attributes, outputs=[value]))
        return value

    def arrays(step: int, place: int) -> list[np.ndarray]:
        return [_weight_and_bias(nodes[step])[place - 1] for nodes in branches]

    first, _, last, transpose = branches[0]
    weight, bias = (constant(f"first_{i}", np.concatenate(arrays(0, i))) for i in (1, 2))
    x = add("hidden", "Relu", [add("sums", "Conv", [first.inputs[0], weight, bias], first)])

    # Each output's weights, with zeros for the other branches' channels. cuDNN wants eights.
    weights, values = arrays(2, 1), result.shape[3]
    matrix = block_diag(*(one.reshape(len(one), -1) for one in weights))
    matrix = np.pad(matrix, ((0, -values % 8), (0, 0)))
    weight = constant("last_1", matrix.reshape(len(matrix), -1, *weights[0].shape[2:]))
    bias = constant("last_2", np.pad(np.concatenate(arrays(2, 2)), (0, -values % 8)))
    x = add("padded", "Transpose", [add("values", "Conv", [x, weight, bias], last)], transpose)
    limits = {"start": 0, "end": values, "axis": 3}
    x = add("joined", "Slice", [x, *(constant(k, np.array([v])) for k, v in limits.items())])
    result.replace_all_uses_with(x)
