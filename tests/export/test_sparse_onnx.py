"""Sparse models in ONNX Runtime, against `predict`."""

import functools
import os
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from processes import run_python
from project_files import ROOT, doc_examples
from toy_checkpoints import WITH_SHAPES, cloud, odd_clouds, save_lively
from toy_configs import (
    NARROW,
    SHALLOW,
    centerpoint,
    detector,
    scaled_by,
    segmentor,
    transfusion,
    voxelnext,
)

from mmsparse import load_model, ops
from mmsparse.__main__ import main
from mmsparse.config.schema import build_section
from mmsparse.datasets import simulate_scene
from mmsparse.export import onnx_file, ort_library
from mmsparse.export.programs import GroupedCandidates
from mmsparse.io import read_scan

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
try:
    LIBRARY = ort_library()
except ImportError as error:
    pytest.skip(str(error), allow_module_level=True)

CLASSES = detector().resolved()["classes"]
MANUAL = ROOT / "docs/deployment.md"
TASKS = dict(tasks=[CLASSES[1:], CLASSES[:1]], velocity=True, nms_radii=dict.fromkeys(CLASSES, 1))
CONFIGS = {
    "second": lambda: detector(**NARROW, model__middle_encoder=SHALLOW),
    "centerpoint": lambda: centerpoint(TASKS, model__middle_encoder=SHALLOW),
    "voxelnext": voxelnext,
    "transfusion": lambda: transfusion(
        dict(score_threshold=0.001), model__middle_encoder=SHALLOW, voxel_size=[0.2] * 3
    ),
    "minkunet": lambda: segmentor(**WITH_SHAPES, **scaled_by("cloud")),  # as `init` writes it
}

# Stored files hold these nodes: the numbers of inputs and outputs, and the attributes besides
# `version`. An optional port may be added at the end; nothing may change.
NODES = """
Assert 2 1 message:string
Atan2 2 1
GatherRows 2 1
IndexSites 1 1
Largest 2 1
NearestPoints 1 2 k:int
NeighbourTable 4 1 divide:int mode:int stride:ints
OrderRows 1 2 channels:int half:int outputs:int symmetric:int
ReachSites 2 2 divide:int fan_out:int stride:ints
ReachSites 3 1 divide:int fan_out:int stride:ints
ReduceSegments 3 1 reduction:string
SparseConv 8 1 relu:int
SparseSumPool 2 1 average:int
Suppress 3 3 iou:floats max_boxes:int max_in_group:int not_finite:string radii:floats
    score_threshold:float
Suppress 4 4 iou:floats max_boxes:int max_in_group:int not_finite:string radii:floats
    score_threshold:float
ToDense 2 1 bounds:ints order:ints
TransposeTable 2 1
Voxelize 1 3 extents:ints low:floats max_points:int pad:int size:floats
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx")


@pytest.fixture(scope="module")
def exported(folder):
    """The ONNX file of a model, beside its checkpoint."""

    @functools.cache
    def export(name):
        source, output = folder / f"{name}.pth", folder / f"{name}.onnx"
        save_lively(CONFIGS[name](), source, simulate_scene(0)["points"][::9])
        assert main(["export", str(source), str(output)]) == 0
        return output

    return export


@pytest.fixture(scope="module")
def predictor(exported):
    return functools.cache(lambda name: load_model(exported(name).with_suffix(".pth"), None, "cpu"))


def runner(contents, threads=1, provider="CPUExecutionProvider"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.register_custom_ops_library(LIBRARY)
    settings = {"use_tf32": 0} if provider.startswith("CUDA") else {}
    session = onnxruntime.InferenceSession(contents, options, [(provider, settings)])
    assert session.get_providers()[0] == provider
    names = [output.name for output in session.get_outputs()]
    return lambda points: dict(zip(names, session.run(None, {"points": points}), strict=True))


def assert_predicted(found, want):
    found = dict(found)
    if want.confidence is not None:
        best = found.pop("shares").max(1, initial=0)
        np.testing.assert_allclose(best, np.nan_to_num(want.confidence), atol=1e-3)
    fields = ("boxes", "scores", "labels", "velocities")
    assert list(found) == [name for name in fields if getattr(want, name) is not None]
    if want.boxes is None:  # rounding may decide between two classes
        assert np.count_nonzero(found["labels"] != want.labels) <= len(want.labels) // 2000
        return
    for name, values in found.items():
        np.testing.assert_allclose(values, getattr(want, name), 1e-3, 1e-3)


def assert_nearly(found, want):
    """As far as float16 allows."""
    if want.boxes is None:
        assert np.mean(found["labels"] == want.labels) > 0.98
        return
    assert found["boxes"].dtype == np.float32
    distances = np.abs(found["boxes"][:, None, :3] - want.boxes[:, :3]).max(2).min(0)
    assert np.mean(distances < 0.05) > 0.8
    np.testing.assert_allclose(found["scores"][0], want.scores[0], atol=0.01)


@pytest.mark.parametrize("name", CONFIGS)
def test_any_cloud_gives_what_predict_does(exported, predictor, name):
    run = runner(exported(name))
    assert len(set(run(cloud(4001))["labels"])) > 1
    for points in odd_clouds():
        assert_predicted(run(points), predictor(name).predict(points))
    assert os.fsencode(ROOT) not in exported(name).read_bytes()


WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = None
clouds, results = pickle.load(open("clouds.pickle", "rb")), {}
for model in sys.argv[2:]:
    clouds[0].tofile("scan.bin")
    exec(sys.argv[1].replace("second.onnx", f"{model}.onnx"))
    results[model] = [found]
    for points in clouds[1:]:
        results[model].append(dict(zip(found, session.run(None, {"points": points}))))
pickle.dump(results, open("results.pickle", "wb"))
"""


@pytest.fixture
def scans(shared):
    files = sorted(shared("data/kitti/training/velodyne").glob("*.bin"))
    return [read_scan(file)[::step].copy() for file, step in zip(files, (9, 13, 7), strict=True)]


def test_real_scans_in_a_process_that_cannot_import_torch(exported, predictor, folder, scans):
    (folder / "clouds.pickle").write_bytes(pickle.dumps(scans))
    names = [exported(name).stem for name in CONFIGS]
    (example,) = (text for text in doc_examples(MANUAL) if "ort_library" in text)
    run_python("-c", WITHOUT_TORCH, example, *names, cwd=folder)
    for name, results in pickle.loads((folder / "results.pickle").read_bytes()).items():
        for found, scan in zip(results, scans, strict=True):
            assert len(found["labels"])
            assert_predicted(found, predictor(name).predict(scan))


@pytest.fixture(scope="module")
def cpp_example(folder):
    if not os.environ.get("ONNXRUNTIME_ROOT"):
        pytest.skip("ONNXRUNTIME_ROOT does not name ONNX Runtime's headers and library")
    subprocess.run(["cmake", "-S", ROOT / "examples/cpp", "-B", folder / "cpp"], check=True)
    subprocess.run(["cmake", "--build", folder / "cpp"], check=True)
    command = [folder / "cpp/predict", LIBRARY]
    return lambda *files: subprocess.run([*command, *files], capture_output=True, text=True)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_cpp_example_prints_what_predict_does(cpp_example, exported, predictor, scans, name):
    scans = [*scans[:2], cloud(0), scans[2]]
    files = [exported(name).with_name(f"{number}.bin") for number in range(len(scans))]
    for scan, file in zip(scans, files, strict=True):
        scan.tofile(file)
    done = cpp_example(exported(name), *files)
    assert done.returncode == 0, done.stderr
    for printed, scan in zip(done.stdout.split("# ")[1:], scans, strict=True):
        found = np.float64([line.split() for line in printed.splitlines()[1:]])
        want = predictor(name).predict(scan)
        assert len(found) == len(want.labels) and (len(found) or not len(scan))
        if want.boxes is None:
            assert np.count_nonzero(found.ravel() != want.labels) <= len(scan) // 2000
        else:
            fields = want.labels, want.scores, want.boxes, want.velocities
            rows = np.column_stack([field for field in fields if field is not None])
            np.testing.assert_allclose(found.ravel(), rows.ravel(), 1e-3, 1e-3)


def test_the_cpp_example_names_a_scan_that_it_cannot_read(cpp_example, exported, tmp_path):
    (tmp_path / "short.bin").write_bytes(bytes(20))
    for scan, cause in ("short.bin", "is not rows of 4 float32"), ("absent.bin", "No such file"):
        done = cpp_example(exported("second"), tmp_path / scan)
        assert (done.returncode, done.stdout) == (1, "")
        assert scan in done.stderr and cause in done.stderr


def test_the_cpp_example_refuses_a_model_with_steps_left(cpp_example, exported, tmp_path):
    model = onnx.load(exported("second"))
    (about,) = (entry for entry in model.metadata_props if entry.key == "mmsparse.json")
    about.value = about.value.replace('"steps": []', '"steps": ["Subtract the floor."]')
    onnx.save(model, tmp_path / "floor.onnx")
    cloud(100).tofile(tmp_path / "scan.bin")
    done = cpp_example(tmp_path / "floor.onnx", tmp_path / "scan.bin")
    assert (done.returncode, done.stdout) == (1, "") and "Subtract the floor." in done.stderr


@pytest.mark.parametrize("name", ["centerpoint", "minkunet"])
def test_threads_share_a_session_and_its_pool(exported, name):
    clouds = [cloud(count) for count in (5000, 10, 3000, 0)] * 3
    alone, shared = runner(exported(name)), runner(exported(name), threads=3)
    with ThreadPoolExecutor(4) as pool:
        for found, points in zip(pool.map(shared, clouds), clouds, strict=True):
            for field, values in alone(points).items():
                np.testing.assert_allclose(found[field], values, 1e-4, 1e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_float16(exported, predictor, name):
    contents = onnx_file.in_float16(exported(name).read_bytes())
    graph = onnx.load_from_string(contents).graph
    types = {weight.name: weight.data_type for weight in graph.initializer}
    convs = [node for node in graph.node if "Conv" in node.op_type]
    assert {types[node.input[1]] for node in convs} == {onnx.TensorProto.FLOAT16}
    if name == "centerpoint":  # the head's twelve branches are one
        assert sum(node.op_type == "Conv" for node in convs) == 5
    assert_nearly(runner(contents)(cloud(4001)), predictor(name).predict(cloud(4001)))


def test_branches_without_a_bias_are_joined_too(exported):
    model = onnx.load(exported("centerpoint"))
    del [node for node in model.graph.node if node.op_type == "Conv"][-1].input[2]
    joined = onnx.load_from_string(onnx_file.in_float16(model.SerializeToString()))
    assert sum(node.op_type == "Conv" for node in joined.graph.node) == 5


@pytest.mark.parametrize("name", CONFIGS)
def test_the_cuda_provider(gpu, exported, predictor, name):
    provider, contents = "CUDAExecutionProvider", exported(name).read_bytes()
    if provider not in onnxruntime.get_available_providers():
        pytest.skip("it needs onnxruntime-gpu")
    run, clouds = runner(contents, provider=provider), odd_clouds() * 3
    with ThreadPoolExecutor(4) as pool:
        for found, points in zip(pool.map(run, clouds), clouds, strict=True):
            assert_predicted(found, predictor(name).predict(points))
    halved = runner(onnx_file.in_float16(contents), provider=provider)
    assert_nearly(halved(clouds[0]), predictor(name).predict(clouds[0]))


@pytest.mark.parametrize("name", CONFIGS)
def test_an_overflow_in_the_first_layer_is_an_error(exported, name):
    model = onnx.load(exported(name))
    next(node for node in model.graph.node if node.op_type == "SparseConv").input[4] = "shift"
    shift = onnx.numpy_helper.from_array(np.full(16, np.inf, np.float32), "shift")
    model.graph.initializer.append(shift)
    with pytest.raises(Exception, match="outputs are not finite"):
        runner(model.SerializeToString())(cloud(500))


def test_a_segmentor_refuses_too_wide_a_cloud(exported):
    with pytest.raises(Exception, match="spans over 16777216 voxels"):
        runner(exported("minkunet"))(np.float32([[0, 0, 0, 0], [1e9, 0, 0, 0]]))


@pytest.mark.parametrize("name", CONFIGS)
def test_files_avoid_what_the_cuda_provider_lacks_or_is_slow_at(exported, name):
    graph = onnx.load(exported(name)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    held = {(node.op_type, types.get(node.output[0])) for node in graph.node}
    assert not held & {(kind, onnx.TensorProto.INT32) for kind in ("Pad", "GatherND")}
    assert not {kind for kind, _ in held} & {"Atan", "Loop", "Range", "ReduceMax", "ReduceMin"}


@pytest.mark.parametrize(("shape", "count"), [((500, 3), 1), ((3, 999), 1), ((2, 3, 400), 77)])
def test_largest_equals_a_stable_sort(shape, count):
    values = np.random.default_rng(0).choice(
        np.float32([-np.inf, -2, -0.0, 0, 1e-40, 3, np.inf, np.nan]), shape
    )
    graph = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18, "mmsparse": 1]>
        largest (float{list(shape)} points) => (int64{[*shape[:-1], count]} places)
        <int64 count = {{{count}}}> {{ places = mmsparse.Largest <version = 1> (points, count) }}"""
    )
    want = torch.from_numpy(values).argsort(dim=-1, descending=True, stable=True)[..., :count]
    np.testing.assert_array_equal(runner(graph.SerializeToString())(values)["places"], want)


def test_files_hold_the_pinned_nodes(exported):
    held, kind = set(), onnx.AttributeProto.AttributeType.Name
    for name in CONFIGS:
        model = onnx.load(exported(name))
        assert {one.domain: one.version for one in model.opset_import} == {"": 18, "mmsparse": 1}
        for node in filter(lambda node: node.domain, model.graph.node):
            attributes = sorted(f"{one.name}:{kind(one.type).lower()}" for one in node.attribute)
            attributes.remove("version:int")
            held.add(" ".join([node.op_type, f"{len(node.input)} {len(node.output)}", *attributes]))
    assert sorted(held) == NODES.replace("\n    ", " ").strip().splitlines()
    assert all(f"| `{line.split()[0]}` |" in MANUAL.read_text() for line in held)


def test_what_onnx_cannot_take_is_named(predictor, monkeypatch):
    def own_forward(self, points):
        return {"codes": ops.serialize(points[:, :3].int(), "z", 8)}

    monkeypatch.setattr(GroupedCandidates, "forward", own_forward)
    with pytest.raises(ValueError, match=r"which lacks mmsparse::serialize. Write a .pt2"):
        onnx_file.serialise(predictor("second").module, {})
    config = segmentor(model__backbone=dict(type="PointTransformer"))
    with pytest.raises(ValueError, match="PointTransformer cannot be exported to ONNX"):
        onnx_file.check_supported(build_section("model", config.model))
