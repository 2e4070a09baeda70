"""mmdetection3d's and Pointcept's own models, unedited, and beside the real spconv."""

import os
from pathlib import Path

import pytest
import torch
from processes import run_python
from project_files import ROOT

MMDET3D_ON_A_GPU = (
    "second pointpillars centerpoint pv_rcnn parta2 cylinder3d spvcnn paconv paconv_cuda "
    "minkunet_spconv minkunet_minkowski minkunet_torchsparse"
)
MODELS = {
    ("mmdet3d", "cpu"): "second cylinder3d spvcnn paconv_cuda minkunet_minkowski",
    ("mmdet3d", "cuda"): MMDET3D_ON_A_GPU,
    ("pointcept", "cpu"): "spunet minkunet ptv2 ptv3",  # the others ask for CUDA themselves
    ("pointcept", "cuda"): "spunet minkunet spvcnn ptv1 ptv2 ptv3",
}


def folders(*variables):
    for name in variables:
        if not os.environ.get(name):
            pytest.skip(f"{name} names no folder: see docs/projects.md")
    return [folder for name in variables for folder in os.environ[name].split(os.pathsep)]


def drive(project, options, arguments):
    needed = ["MMSPARSE_POINTCEPT"] * (project == "pointcept")
    needed += ["MMSPARSE_PROJECTS"] * (project == "mmdet3d" or "--no-training" in arguments)
    script = Path(__file__).with_name("projects") / f"drive_{project}.py"
    command = ["-m", "mmsparse", "run", "--list", *options, script, *arguments]
    return run_python(*command, paths=[ROOT, *folders(*needed)], OMP_NUM_THREADS="1")


@pytest.mark.parametrize("project", ["mmdet3d", "pointcept"])
def test_their_models_predict_and_train(device, project):
    models = MODELS[project, device].split()
    done = drive(project, [], [*models, "--device", device])
    assert [line.split()[0] for line in done.stdout.splitlines() if " ran in " in line] == models
    assert "mmsparse: spconv is ours" in done.stderr


@pytest.mark.parametrize(
    ("project", "models"), [("mmdet3d", ["second", "minkunet_spconv"]), ("pointcept", ["spunet"])]
)
def test_outputs_are_those_on_the_real_spconv(tmp_path, project, models):
    outputs = []
    for options in ([], ["--keep", "spconv"]):
        done = drive(project, options, [*models, "--no-training", "--out", tmp_path / "out.pt"])
        assert ("spconv is ours" in done.stderr) == (not options)
        outputs.append(torch.load(tmp_path / "out.pt"))
    for name in models:
        ours, theirs = (one[name] for one in outputs)
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()
