"""The stock configs against mmdetection3d's outputs, for checkpoints in its format."""

import runpy

import numpy as np
import pytest
import torch
from project_files import ROOT

from mmsparse import load_model
from mmsparse.__main__ import main
from mmsparse.models import Batch

CONFIGS = {
    "second": "second/second_kitti.py",
    "pointpillars": "pointpillars/pointpillars_kitti.py",
    "centerpoint": "centerpoint/centerpoint_nuscenes.py",
    "minkunet": "minkunet/minkunet34_semantickitti.py",
}


@pytest.fixture
def load(shared, kitti_scan, device, tmp_path):
    def load(name, old_layout):
        golden = np.load(shared(f"zoo/{name}.npz"))
        make_checkpoint = runpy.run_path(str(shared("zoo/make_checkpoint.py")))["make_checkpoint"]
        checkpoint = make_checkpoint(name, int(golden["seed"]), old_layout)
        for key, weight in checkpoint["state_dict"].items():
            if old_layout and weight.shape[:3] == (1, 1, 1):  # spconv 2 reads memory as (in, out)
                checkpoint["state_dict"][key] = weight.movedim(-1, 0).reshape(weight.shape)
        theirs, ours = tmp_path / "theirs.pth", tmp_path / "ours.pth"
        torch.save(checkpoint, theirs)
        config = ROOT / "configs" / CONFIGS[name]
        assert main(["convert", str(config), str(theirs), str(ours)]) == 0
        model = load_model(ours, device=device).module
        if name == "second":
            direct = load_model(theirs, config, device).module
            assert all(map(torch.equal, direct.state_dict().values(), model.state_dict().values()))
        points = np.pad(kitti_scan, ((0, 0), (0, model.in_channels - 4)))
        return model, model.prepare(Batch.pack([{"points": points}])), golden

    with torch.no_grad():
        yield load


def close(tensor, expected):
    np.testing.assert_allclose(tensor.cpu(), expected, rtol=0, atol=2e-3)


def head_outputs(model, voxels, golden):
    assert len(voxels.coords) == golden["num_voxels"]
    bev = model.middle_encoder(voxels)
    neck = model.neck(model.backbone(bev))
    for name, tensor in (("bev", bev), ("neck", neck)):
        assert tensor.shape[1:] == tuple(golden[f"{name}_shape"])
        close(tensor.cpu().flatten()[golden[f"{name}_index"]], golden[f"{name}_value"])
    outputs = model.bbox_head(neck)
    return outputs, outputs.cpu().view(*neck.shape[2:], -1)[tuple(golden["cells"].T.astype(int))]


def assert_same_boxes(found, golden):
    got = np.c_[found["boxes"], found.get("velocities", found["boxes"][:, :0])]
    got = np.c_[got, found["scores"], found["labels"]]
    want = np.c_[golden["boxes"], golden["scores"], golden["labels"]]
    assert got.shape == want.shape
    assert (np.abs(got[:, None] - want).max(2).min(0) < 5e-3).mean() >= 0.98


@pytest.mark.parametrize(
    ("name", "old_layout"), [("second", False), ("second", True), ("pointpillars", False)]
)
def test_anchor_detectors(load, name, old_layout):
    model, inputs, golden = load(name, old_layout)
    outputs, cells = head_outputs(model, inputs.voxels, golden)
    for key, part in zip(
        ("cls", "reg", "dir"), cells.view(-1, 6, 12).split([3, 7, 2], 2), strict=True
    ):
        close(part.flatten(1), golden[key])
    assert_same_boxes(model.bbox_head.decode(outputs)[0], golden)


def test_centerpoint(load):
    model, inputs, golden = load("centerpoint", False)
    outputs, cells = head_outputs(model, inputs.voxels, golden)
    keys = [f"task{task}_heatmap" for task in range(6)]
    keys += [f"task{t}_{name}" for t in range(6) for name in ("reg", "height", "dim", "rot", "vel")]
    close(cells, np.concatenate([golden[key] for key in keys], 1))
    assert_same_boxes(model.bbox_head.decode(outputs)[0], golden)


@pytest.mark.parametrize("old_layout", [False, True])
def test_minkunet34(load, old_layout):
    model, inputs, golden = load("minkunet", old_layout)
    assert len(inputs.voxels.features) == golden["num_voxels"]
    close(model(inputs.voxels)[inputs.point_voxel].cpu()[golden["point_index"]], golden["logits"])
    clear = golden["margin"] > 0.01
    np.testing.assert_array_equal(
        model.predict(inputs)[0]["labels"][clear], golden["labels"][clear]
    )


def test_centerpoint_in_the_old_layout_on_a_file_with_rings(load, kitti_scan, tmp_path, device):
    golden = load("centerpoint", True)[2]
    rings = np.arange(len(kitti_scan)) % 32
    np.c_[kitti_scan, rings].astype(np.float32).tofile(tmp_path / "a.pcd.bin")
    found = load_model(tmp_path / "ours.pth", device=device).predict(tmp_path / "a.pcd.bin")
    assert_same_boxes(vars(found), golden)
