"""The point backbones as .pt2 files."""

import functools
import io

import numpy as np
import pytest
import torch
from exported_operators import assert_operators_pinned
from torch.export.passes import move_to_device_pass
from toy_checkpoints import cloud, save_lively
from toy_configs import segmentor

from mmsparse import load_model
from mmsparse.export import pt2_file
from mmsparse.export.check import check

V3 = dict(
    type="PointTransformerV3",
    encoder_channels=[16, 16],
    encoder_blocks=[1, 1],
    decoder_channels=[16],
    decoder_blocks=[1],
    patch_size=32,
)
BACKBONES = {
    "paconv": dict(
        type="PAConvNet", encoder_channels=[[8, 8]], decoder_channels=[[8]], neighbors=4
    ),
    "point_transformer": dict(
        type="PointTransformer", channels=[16, 16], blocks=[1, 1], neighbors=[4, 4]
    ),
    "stratified_transformer": dict(
        type="StratifiedTransformer",
        window_size=1.2,
        quant_size=0.2,
        channels=[16, 16],
        blocks=[2, 1],
        num_heads=[1, 1],
        neighbors=4,
    ),
    "pointcepts_v3": dict(V3, variant="pointcept"),
    "v3_with_a_bias": dict(V3, position_bias=True),
}
each_backbone = pytest.mark.parametrize("name", BACKBONES)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives the checkpoint, and the contents of its file."""
    folder = tmp_path_factory.mktemp("point_models")

    @functools.cache
    def export(name, device="cpu"):
        path = save_lively(segmentor(model__backbone=BACKBONES[name]), folder / f"{name}.pth")
        return path, pt2_file.serialise(load_model(path, device=device).module, {})

    return export


def assert_labels_of_predict(run, checkpoint, device):
    model = load_model(checkpoint, device=device, dtype="float32")
    for count in (0, 1, 2, 5, 32, 33, 1500):
        points = cloud(count)
        points[7::50, 1] = np.nan
        want = model.predict(points).labels
        got = run(torch.from_numpy(points).to(device))["labels"].cpu().numpy()
        # A GPU's graph and its eager kernels round differently.
        assert got.shape == want.shape and (got != want).sum() <= (device != "cpu") * count // 200
    assert len(set(want)) > 2


@each_backbone
def test_a_file_gives_the_labels_of_predict(exported, name):
    checkpoint, contents = exported(name)
    run = pt2_file.runner(contents)
    assert_labels_of_predict(run, checkpoint, "cpu")
    assert_operators_pinned(run)
    if name == "pointcepts_v3":
        check(load_model(checkpoint, device="cpu").module, run)
        with pytest.raises(ValueError, match="spans over 65536 voxels"):
            run(torch.tensor([[0.0, 0, 0, 0], [2e4, 0, 0, 0]]))


@each_backbone
@pytest.mark.parametrize("made_on", ["cpu", "cuda"])
def test_a_file_runs_on_a_gpu(gpu, exported, name, made_on):
    checkpoint, contents = exported(name, made_on)
    program = torch.export.load(io.BytesIO(contents))
    program = move_to_device_pass(program, gpu) if made_on == "cpu" else program
    assert_labels_of_predict(program.module(), checkpoint, gpu)
