"""Each op for ONNX Runtime as a graph of one node: mutated as mutated_calls.py says, and shared."""

import functools
import itertools
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
from mutated_calls import SCALE, SEED, Mutant, announcer, describe

from mmsparse.export import ort_library
from mmsparse.ops.source_digest import CSRC

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
try:
    LIBRARY = ort_library()
except ImportError as error:
    pytest.skip(str(error), allow_module_level=True)

CALLS = 60  # of each op
STATE = onnxruntime.capi.onnxruntime_pybind11_state
ERRORS = "Fail", "InvalidArgument", "InvalidGraph", "NotImplemented", "RuntimeException"
REFUSALS = tuple(getattr(STATE, name) for name in ERRORS)
OTHER_ATTRIBUTES = [1, 0.5, "sum", [1, 1, 1], [0.5], [], np.ones(3, np.float32)]
OPS = sorted(
    name
    for source in CSRC.glob("ort/*_ops.cpp")
    for name in re.findall(r'\{"([A-Z]\w+)",', source.read_text())
)


class Node(NamedTuple):
    op: str
    inputs: list
    outputs: int
    attributes: dict


def attribute_of(name, value):
    if isinstance(value, np.ndarray):
        return onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(value))
    if isinstance(value, list) and not value:
        return onnx.helper.make_attribute(name, value, attr_type=onnx.AttributeProto.FLOATS)
    return onnx.helper.make_attribute(name, value)


def feeds(node):
    return {f"in{i}": values for i, values in enumerate(node.inputs) if values is not None}


def session_of(node, device="cpu", threads=1, domain_version=1):
    """Its inputs may have any shape, so that it is the op that checks them."""
    make = onnx.helper
    names = ["" if values is None else f"in{i}" for i, values in enumerate(node.inputs)]
    proto = make.make_node(node.op, names, [f"out{i}" for i in range(node.outputs)])
    proto.domain = "mmsparse"
    proto.attribute.extend(
        attribute_of(name, value) for name, value in node.attributes.items() if value is not None
    )
    inputs = [
        make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(values.dtype), None)
        for name, values in feeds(node).items()
    ]
    outputs = [make.make_empty_tensor_value_info(name) for name in proto.output]
    opsets = [make.make_opsetid("", 18), make.make_opsetid("mmsparse", domain_version)]
    graph = make.make_graph([proto], "node", inputs, outputs)
    model = make.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = False  # it would hide stray writes from ASan
    options.register_custom_ops_library(LIBRARY)
    providers = [f"{device.upper()}ExecutionProvider"]
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


def run(node, device="cpu", **settings):
    return session_of(node, device, **settings).run(None, feeds(node))


@functools.cache
def valid_nodes(count=90):
    """A network's worth of calls on `count` points, each on the results of those before it."""
    nodes, generator = [], np.random.default_rng(count)

    def call(op, *inputs, results=1, **attributes):
        nodes.append(Node(op, list(inputs), results, attributes | {"version": 1}))
        outputs = run(nodes[-1])
        return outputs if results > 1 else outputs[0]

    def reals(*shape):
        return generator.random(shape, np.float32)

    points = 8 * reals(count, 5)
    grid = dict(low=[0.0] * 3, size=[0.5] * 3, extents=[16] * 3, max_points=3)
    call("Voxelize", points, results=3, **grid, pad=1)
    features, sites, _ = call("Voxelize", points, results=3, **grid, pad=0)
    call("NearestPoints", points[:, :3].copy(), results=2, k=6)

    offsets = np.int32(list(itertools.product((-1, 0, 1), repeat=3)))
    same, halve = dict(stride=[1] * 3, divide=0), dict(stride=[2] * 3, divide=1)
    call("ReachSites", sites, offsets[13:14], results=2, **same, fan_out=1)
    coarse = call("ReachSites", sites, offsets, np.int32([[8] * 3]), **halve, fan_out=8)
    index, coarse_index = call("IndexSites", sites), call("IndexSites", coarse)
    call("NeighbourTable", sites, sites, index, offsets, **same, mode=0)
    own = call("NeighbourTable", sites, sites, index, offsets, **same, mode=1)
    down = call("NeighbourTable", sites, coarse, coarse_index, offsets, **halve, mode=2)
    call("TransposeTable", down, np.array(len(sites)))
    order, tiles = call("OrderRows", own, results=2, symmetric=1, half=0, channels=14, outputs=9)

    norm, residual = (reals(9), reals(9)), reals(len(sites), 9)
    call("SparseConv", features, reals(9, 27, 5), own, *norm, residual, order, tiles, relu=1)
    call("SparseConv", features, reals(9, 3, 3, 3, 5), down, relu=0)
    call("SparseSumPool", features, down, average=1)
    call("ToDense", features, sites, bounds=[1, 16, 16, 16], order=[0, 4, 3, 2, 1])
    call("GatherRows", features, own)
    call("ReduceSegments", features, sites[:, 1].copy(), np.array(16), reduction="max")

    call("Largest", reals(2, count), np.array(count // 8))
    call("Atan2", reals(count, 2), reals(count, 2))
    call("Assert", np.arange(count), np.ones(count, bool), message="never")
    size = min(count, 300)
    found = 4 * reals(2, size, 7), reals(2, size), generator.integers(3, size=(2, size))
    limits = dict(score_threshold=0.1, max_in_group=20, max_boxes=30, not_finite="not finite")
    call("Suppress", *found, results=3, iou=[0.1], radii=[], **limits)
    call("Suppress", *found, reals(2, size, 2), results=4, iou=[], radii=[0.5] * 3, **limits)
    return nodes


def as_array(value):
    if not isinstance(value, torch.Tensor):
        return value
    lacking = value.is_complex() or value.dtype == torch.bfloat16  # in ONNX Runtime, or in NumPy
    return (value.real.half() if lacking else value).numpy()


def mutated(node, seed):
    tensors = [torch.from_numpy(values) for values in node.inputs]
    mutant = Mutant([*tensors, *node.attributes.values()], seed)
    mutant.layouts.clear()  # ONNX has only one
    arguments = mutant.arguments("cpu")
    inputs = [as_array(value) for value in arguments[: len(tensors)]]
    attributes = dict(zip(node.attributes, map(as_array, arguments[len(tensors) :]), strict=True))
    for name, value in attributes.items():
        if isinstance(value, list):
            numbers = [one for one in value if isinstance(one, int | float)]
            # A grid with such an axis is valid, and takes gigabytes.
            attributes[name] = [257 if one == 2**16 else one for one in numbers]

    outputs, draw = node.outputs, random.Random(seed + " node")
    if draw.random() < 0.05:
        attributes[draw.choice(list(attributes))] = draw.choice(OTHER_ATTRIBUTES)
    if draw.random() < 0.05:
        inputs = (inputs * 2)[: len(inputs) + draw.choice([-1, 1])]
    if draw.random() < 0.05:
        outputs = max(1, outputs + draw.choice([-1, 1]))
    text = f"{mutant.applied}: {describe(arguments)}, {len(inputs)} in, {outputs} out, {attributes}"
    return Node(node.op, inputs, outputs, attributes), text


def halved(node):
    """Each axis of each input cut in turn, which random mutations may miss."""
    for place, values in enumerate(node.inputs):
        for axis, size in enumerate(values.shape):
            inputs = list(node.inputs)
            inputs[place] = values.take(range(size // 2), axis)
            yield node._replace(inputs=inputs), f"half of axis {axis} of input {place}"


@pytest.fixture
def provider(device):
    if f"{device.upper()}ExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("it needs onnxruntime-gpu")
    return device


def assert_same(found, want):
    for one, other in zip(found, want, strict=True):
        np.testing.assert_allclose(one, other, 1e-5, 1e-6)


def test_every_op_has_a_valid_node():
    assert sorted({node.op for node in valid_nodes()}) == OPS


@pytest.mark.parametrize("op", OPS)
def test_mutated_nodes_run_or_are_refused(op, provider, tmp_path_factory):
    nodes, returned = [node for node in valid_nodes() if node.op == op], 0
    numbers = range(math.ceil(CALLS * SCALE))
    mutants = (mutated(nodes[i % len(nodes)], f"{SEED} {op} {i}") for i in numbers)
    with announcer(tmp_path_factory.getbasetemp()) as announce:
        for number, (node, text) in enumerate(itertools.chain(mutants, *map(halved, nodes))):
            announce(text := f"{op}, call {number} of seed {SEED}, {text}")
            try:
                run(node, provider)
                returned += 1
            except REFUSALS as error:
                assert "CUDA error" not in str(error), text
            except Exception as error:
                raise AssertionError(text) from error
    assert returned, "no call reached the kernel"
    run(nodes[0], provider)


def test_no_points_give_a_result(provider):
    for node in valid_nodes(0):
        assert_same(run(node, provider), run(node))


def test_an_empty_input_cannot_ask_for_gigabytes():
    node = next(node for node in valid_nodes() if node.op == "ReachSites")
    with pytest.raises(REFUSALS, match="coords is empty, so its axes may be at most"):
        run(node._replace(inputs=[np.zeros((2**31 - 1, 0), np.int32), *node.inputs[1:]]))


def test_a_newer_domain_is_refused_by_every_op():
    for node in valid_nodes():
        newer = node._replace(attributes=node.attributes | {"version": 2})
        with pytest.raises(REFUSALS, match=r"version 2 of the domain.*knows 1"):
            run(newer, domain_version=2)


def test_a_missing_attribute_is_named():
    for node in valid_nodes():
        for name in node.attributes:
            with pytest.raises(REFUSALS, match=f"{node.op}: the attribute {name} must be"):
                run(node._replace(attributes=node.attributes | {name: None}))


def test_threads_share_each_op_with_failing_calls(provider):
    for small, large in zip(valid_nodes(), valid_nodes(3000), strict=True):
        if small.op == "IndexSites":
            continue  # threads race for its entries, so only lookups in it are repeatable
        session = session_of(small, provider, threads=3)
        wrong = small._replace(inputs=[small.inputs[0].reshape(*[1] * 11, -1), *small.inputs[1:]])
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(session.run, None, feeds(one)) for one in [large, wrong, small] * 4]
        assert all(isinstance(job.exception(), REFUSALS) for job in jobs[1::3])
        for node, own in (large, jobs[::3]), (small, jobs[2::3]):
            want = run(node, provider)
            for job in own:
                assert_same(job.result(), want)
