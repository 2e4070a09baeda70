"""`mmsparse export`, and its files against `predict`."""

import functools
import json
import os
import sys
import zipfile

import numpy as np
import pytest
import torch
from exported_operators import PINNED, assert_operators_pinned
from processes import run_python
from project_files import ROOT, doc_examples
from torch.export.passes import move_to_device_pass
from toy_checkpoints import WITH_SHAPES, cloud, odd_clouds, save_lively
from toy_configs import NARROW, SHALLOW, centerpoint, detector, pointpillars, scaled_by, segmentor

from mmsparse import load_model
from mmsparse.__main__ import main
from mmsparse.export import pt2_file

CLASSES = detector().resolved()["classes"]
CONFIGS = {
    "second": lambda: detector(**NARROW, model__middle_encoder=SHALLOW),
    "minkunet": lambda: segmentor(model__centred=True),
    "point_branch": lambda: segmentor(**WITH_SHAPES, **scaled_by("cloud")),
    "pointpillars": lambda: pointpillars(model__max_voxels=[400, 400], **scaled_by("cloud")),
    "centerpoint": lambda: centerpoint(
        dict(tasks=[CLASSES[1:], CLASSES[:1]], velocity=True, nms_radii=dict.fromkeys(CLASSES, 1)),
        **scaled_by(2),
    ),
}
MANUAL = ROOT / "docs/deployment.md"
PROGRAMS = ["second", "minkunet", "point_branch", "centerpoint"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    for name, config in CONFIGS.items():
        save_lively(config(), folder / f"{name}.pth")
    return folder


@pytest.fixture(scope="module")
def exported(folder):
    @functools.cache
    def export(file):
        assert main(["export", str((folder / file).with_suffix(".pth")), str(folder / file)]) == 0
        return folder / file

    return export


@pytest.fixture(scope="module")
def program(exported):
    return functools.cache(lambda name: torch.export.load(exported(f"{name}.pt2")).module())


def assert_predicted(found, want):
    found = dict(found)
    if want.confidence is not None:
        best = found.pop("shares").amax(1).cpu()
        np.testing.assert_allclose(best, np.nan_to_num(want.confidence), atol=1e-3)
    assert set(found) == {
        key for key in ("boxes", "scores", "labels", "velocities") if getattr(want, key) is not None
    }
    for key, values in found.items():
        np.testing.assert_allclose(torch.as_tensor(values).cpu(), getattr(want, key), 1e-3, 1e-3)


def assert_equals_predict(run, checkpoint, device):
    model = load_model(checkpoint, device=device, dtype="float32")
    assert len(set(model.predict(odd_clouds()[0]).labels)) > 1
    for points in odd_clouds():
        assert_predicted(run(torch.from_numpy(points).to(device)), model.predict(points))


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_equal_predict(program, folder, name):
    assert_equals_predict(program(name), folder / f"{name}.pth", "cpu")
    assert not any(weight.requires_grad for weight in program(name).parameters())


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_move_to_a_gpu(gpu, exported, folder, name):
    moved = move_to_device_pass(torch.export.load(exported(f"{name}.pt2")), gpu)
    assert_equals_predict(moved.module(), folder / f"{name}.pth", gpu)


@pytest.mark.parametrize("name", ["minkunet", "pointpillars"])
def test_programs_made_on_a_gpu(gpu, folder, tmp_path, name):
    source, output = folder / f"{name}.pth", tmp_path / "gpu.pt2"
    assert main(["export", str(source), str(output), "--device", gpu]) == 0
    assert_equals_predict(torch.export.load(output).module(), source, gpu)


def test_the_segmentors_grid_follows_the_cloud(program, folder):
    model = load_model(folder / "minkunet.pth", device="cpu")
    for scale, shift, count in ((1, 0, 1), (1, 0, 2), (0.02, 0, 50), (0.3, -70, 600), (9, 5, 600)):
        points = cloud(count) * np.float32(scale) + np.float32([shift, shift, shift, 0])
        assert_predicted(program("minkunet")(torch.from_numpy(points)), model.predict(points))
    with pytest.raises(ValueError, match="spans over 16777216 voxels"):
        program("minkunet")(torch.tensor([[0.0, 0, 0, 0], [1e9, 0, 0, 0]]))


@pytest.mark.parametrize("name", ["second", "minkunet"])
def test_outputs_that_are_not_finite_are_an_error(program, name):
    points = torch.from_numpy(cloud(500))
    points[:, 3] = 3e38
    with pytest.raises(ValueError, match="outputs are not finite"):
        program(name)(points)


def test_the_operators_in_files_keep_their_schemas(program):
    for name in PROGRAMS:
        assert_operators_pinned(program(name))
    for old in PINNED:
        new = getattr(torch.ops.mmsparse, old.name.split("::")[1]).default._schema
        assert new.is_backward_compatible_with(old), f"{old} became {new}"


FRESH_PROCESS = """
import sys
results = []
for example in sys.argv[1:]:
    exec(example)
    results.append(dict(boxes=boxes, scores=scores, labels=labels) if results else found)
results.append(torch.export.load("minkunet.pt2").module()(torch.from_numpy(points)))
torch.save([{k: torch.as_tensor(v) for k, v in one.items()} for one in results], "results.pt")
assert hasattr(torch.ops.mmsparse, "checked_coords")  # users' own exports hold it
loaded = {"mmengine", "mmsparse.models", "mmsparse.nn", "mmsparse.sparse"} & set(sys.modules)
assert not loaded, loaded
"""


def test_the_manuals_examples_in_a_process_without_mmengine(exported, folder):
    pytest.importorskip("onnxscript")
    files = [exported(file) for file in ("second.pt2", "pointpillars.onnx", "minkunet.pt2")]
    cloud(2345).tofile(folder / "scan.bin")
    done = run_python("-c", FRESH_PROCESS, *doc_examples(MANUAL)[1:3], cwd=folder)
    assert any(name in done.stdout for name in CLASSES)
    for file, found in zip(files, torch.load(folder / "results.pt"), strict=True):
        want = load_model(file.with_suffix(".pth"), device="cpu").predict(folder / "scan.bin")
        assert len(set(want.labels)) > 1
        assert_predicted(found, want)
        assert os.fsencode(ROOT) not in file.read_bytes()


def test_the_manuals_own_network():
    names = {}
    exec(doc_examples(MANUAL)[3], names)
    arguments = names["sites"](321)
    torch.testing.assert_close(names["exported"].module()(*arguments), names["net"](*arguments))


def test_onnx_is_standard_and_takes_any_cloud(exported, folder):
    pytest.importorskip("onnxscript")
    import onnx

    from mmsparse.export.onnx_file import runner

    contents = exported("pointpillars.onnx").read_bytes()
    model = onnx.load_from_string(contents)
    assert [(one.domain, one.version) for one in model.opset_import] == [("", 18)]
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "P"
    every_box = runner(contents)

    def run(points):
        found = every_box(points)
        return {name: rows[found["scores"] > 0.1] for name, rows in found.items()}

    assert_equals_predict(run, folder / "pointpillars.pth", "cpu")


def test_the_description(exported, folder):
    with zipfile.ZipFile(exported("minkunet.pt2")) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/mmsparse.json"))
        about = json.loads(archive.read(name))
    assert about.pop("mmsparse_version") and about == {
        "format": "mmsparse.export",
        "version": 1,
        "task": "segmentation",
        "classes": ["Ground", "Building", "Car"],
        "values": [0, 1, 2],
        "columns": ["x", "y", "z", "intensity"],
        "divisors": {"intensity": 1},
        "typical_tops": {},
        "origin": "sensor",
        "block_size": None,
        "steps": [],
    }


def test_refusals(folder, tmp_path, capsys, monkeypatch):
    def refused(message, source, output, *options):
        assert main(["export", str(source), str(tmp_path / output), *map(str, options)]) == 1
        assert message in capsys.readouterr().err

    second, kept = folder / "second.pth", tmp_path / "kept.pt2"
    kept.write_bytes(second.read_bytes())
    refused("is an input", kept, "absent/../kept.pt2", "--force")
    refused("is an input", second, "kept.pt2", "--force", "--config", kept)
    refused("add --force", second, "kept.pt2")
    refused("must end in .pt2 or .onnx", second, "a.pt")
    refused("no such", folder / "absent.pth", "a.pt2")
    refused("--dtype is for .onnx", second, "a.pt2", "--dtype", "float16")
    refused("--device is for .pt2", folder / "pointpillars.pth", "a.onnx", "--device", "cuda")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    refused("pip install 'mmsparse[onnx]'", folder / "pointpillars.pth", "a.ONNX")
    assert list(tmp_path.iterdir()) == [kept] and kept.read_bytes() == second.read_bytes()


def test_a_file_that_differs_is_not_written(program, folder, tmp_path, capsys, monkeypatch):
    other = torch.load(folder / "minkunet.pth")
    other["state_dict"]["decode_head.conv_seg.weight"] *= -1
    torch.save(other, tmp_path / "other.pth")
    run, output = program("minkunet"), tmp_path / "old.pt2"
    monkeypatch.setattr(pt2_file, "serialise", lambda *_: b"new")
    monkeypatch.setattr(pt2_file, "runner", lambda _: run)
    output.write_text("old")
    assert main(["export", str(tmp_path / "other.pth"), str(output), "--force"]) == 1
    assert "labels differ" in capsys.readouterr().err and output.read_text() == "old"
