"""The stock configs against mmdetection3d's outputs for the same weights."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from mmsparse.engine import load_config
from mmsparse.models import Batch
from mmsparse.registry import MODELS

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


@pytest.fixture
def load(shared, device):
    def load(name, config):
        golden = np.load(shared(f"zoo/{name}.npz"))
        make_checkpoint = runpy.run_path(str(shared("zoo/make_checkpoint.py")))["make_checkpoint"]
        weights = make_checkpoint(name, int(golden["seed"]))["state_dict"]
        for key, weight in weights.items():
            if weight.shape[1:-1] == (1, 1, 1):  # spconv reads these as (in, out)
                weights[key] = weight.reshape(-1, len(weight)).T.reshape(weight.shape)
        model = MODELS.build(load_config(CONFIGS / config).model)
        assert list(model.state_dict()) == list(weights)
        model.load_state_dict(weights)
        scan = shared("data/kitti/training/velodyne_reduced/000008.bin")
        batch = Batch.pack([{"points": np.fromfile(scan, np.float32).reshape(-1, 4)}])
        return model.to(device).eval(), batch, golden

    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield load


def close(tensor, expected):
    np.testing.assert_allclose(tensor.cpu(), expected, rtol=0, atol=2e-3)


def test_second(load):
    model, batch, golden = load("second", "second/second_kitti.py")
    voxels = model.prepare(batch).voxels
    assert len(voxels.features) == golden["num_voxels"]
    bev = model.middle_encoder(voxels)
    neck = model.neck(model.backbone(bev))
    for name, tensor in (("bev", bev), ("neck", neck)):
        assert tensor.shape[1:] == tuple(golden[f"{name}_shape"])
        close(tensor.cpu().flatten()[golden[f"{name}_index"]], golden[f"{name}_value"])

    outputs = model.bbox_head(neck)
    cells = outputs.cpu().view(200, 176, 6, 12)[tuple(golden["cells"].T.astype(int))]
    for name, part in zip(("cls", "reg", "dir"), cells.split([3, 7, 2], 2), strict=True):
        close(part.flatten(1), golden[name])

    (found,) = model.bbox_head.decode(outputs)
    got, want = (np.c_[rows["boxes"], rows["scores"], rows["labels"]] for rows in (found, golden))
    assert got.shape == want.shape
    assert (np.abs(got[:, None] - want).max(2).min(0) < 5e-3).mean() >= 0.98


def test_minkunet34(load):
    model, batch, golden = load("minkunet", "minkunet/minkunet34_semantickitti.py")
    inputs = model.prepare(batch)
    assert len(inputs.voxels.features) == golden["num_voxels"]
    close(model(inputs.voxels)[inputs.point_voxel].cpu()[golden["point_index"]], golden["logits"])
    clear = golden["margin"] > 0.01
    np.testing.assert_array_equal(
        model.predict(inputs)[0]["labels"][clear], golden["labels"][clear]
    )
