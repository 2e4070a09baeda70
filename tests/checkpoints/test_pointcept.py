"""Pointcept's checkpoints, against results recorded from its code, and against that code itself.

The second needs MMSPARSE_POINTCEPT to name a checkout. With MMSPARSE_RECORD=1 it records anew.
"""

import importlib
import json
import os
import zlib

import numpy as np
import pytest
import torch
from comparisons import assert_near
from project_files import ROOT
from toy_checkpoints import Calls

from benchmarks import pointcept
from mmsparse import load_model
from mmsparse.__main__ import main
from mmsparse.checkpoints.restore import convert_checkpoint, restore_foreign_model
from mmsparse.checkpoints.transfer import transfer_weights
from mmsparse.engine import load_config
from mmsparse.models import Batch
from mmsparse.ops.points.curves import ORDERS
from mmsparse.registry import MODELS

RECORDED = ROOT / "tests/vectors/pointcept.npz"
SHIPPED = ROOT / "configs/point_transformer_v3/point_transformer_v3_semantickitti.py"
CLASSES, VOXEL = ["car", "road", "pole"], 0.1
THEIRS = dict(
    type="PT-v3m1",
    in_channels=4,
    order=ORDERS,
    stride=(2, 2),
    enc_depths=(3, 5, 1),
    enc_channels=(8, 16, 24),
    enc_num_head=(1, 2, 3),
    enc_patch_size=(32, 32, 32),
    dec_depths=(2, 4),
    dec_channels=(16, 8),
    dec_num_head=(2, 1),
    dec_patch_size=(32, 32),
    enable_flash=False,
)
OURS = dict(
    type="PointTransformerV3",
    encoder_blocks=[3, 5, 1],
    encoder_channels=[8, 16, 24],
    decoder_blocks=[4, 2],
    decoder_channels=[8, 16],
    head_channels=8,
    patch_size=32,
)
# Their settings and ours. Without x, y and z, they read only the last column.
CASES = {
    "plain": ({}, {}),
    "position_bias": ({"enable_rpe": True}, {"position_bias": True}),
    "without_xyz": ({"in_channels": 1}, {}),
}
# A Hilbert curve turns with its depth, in a cycle of three. The last cloud is under one patch.
CLOUDS = {"depth_4": (10, 200), "depth_5": (16, 200), "depth_6": (40, 300), "few": (5, 20)}
cases = pytest.mark.parametrize("case", CASES)


def cloud(extent, count):
    """One point in each of `count` cells, anywhere within it."""
    rng = np.random.RandomState(extent)  # whose draws never change
    ground = np.unravel_index(
        rng.choice(extent * extent * 3 - 2, count - 2, False) + 1, (extent,) * 2 + (3,)
    )
    cells = np.vstack([np.stack(ground, 1), [0, 0, 0], [extent - 1, extent - 1, 2]])
    xyz = (cells - 7 + rng.uniform(0.05, 0.95, cells.shape)) * VOXEL
    return np.c_[xyz, rng.rand(count)].astype(np.float32)


def seeded(shapes):
    weights = {}
    for key, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
        if len(shape) > 1 and "rpe" not in key:
            values *= 2.5 / np.prod(shape[1:]) ** 0.5
        elif key.endswith(("running_var", "weight")):
            values = 0.6 + values / 2
        weights[key] = torch.tensor(values).to(torch.float32 if shape else torch.int64)
    return weights


def recorded_weights(case="plain"):
    return seeded(json.loads(str(np.load(RECORDED)["shapes"]))[case])


def config(**backbone):
    overrides = {"classes": CLASSES, "voxel_size": [VOXEL] * 3, "model.backbone": OURS | backbone}
    return load_config(SHIPPED, overrides)


def save(folder, weights, **backbone):
    """As their trainer does, with a config.py if any of the backbone's settings is given."""
    (folder / "model").mkdir(exist_ok=True)
    stored = {f"module.{key}": tensor for key, tensor in weights.items()}
    contents = {"epoch": 50, "state_dict": stored, "best_metric_value": np.float64(0.8)}
    torch.save(contents, folder / "model/model_best.pth")
    if backbone:
        steps = [
            dict(type="GridSample", grid_size=backbone.pop("grid_size", VOXEL)),
            dict(type="Collect", feat_keys=backbone.pop("feat_keys", ("coord", "strength"))),
        ]
        data = dict(names=backbone.pop("names", CLASSES), train=dict(transform=steps))
        model = dict(type="DefaultSegmentorV2", backbone=THEIRS | backbone)
        (folder / "config.py").write_text(f"enable_amp = True\nmodel = {model}\ndata = {data}\n")
    return folder / "model/model_best.pth"


@torch.no_grad()
def our_logits(model, *clouds):
    inputs = model.eval().prepare(Batch.pack([{"points": points} for points in clouds]))
    return model(inputs.voxels, inputs.geometry)[inputs.point_voxel].cpu().split(inputs.sizes)


@cases
def test_logits_are_the_recorded_ones(tmp_path, device, case):
    path, output = save(tmp_path, recorded_weights(case)), tmp_path / "ours.pth"
    convert_checkpoint(config(**CASES[case][1]), path, output)
    model = load_model(output, device=device).module
    got = our_logits(model, *(cloud(*size) for size in CLOUDS.values()))
    for name, logits in zip(CLOUDS, got, strict=True):
        assert_near(logits, torch.from_numpy(np.load(RECORDED)[f"{case}/{name}"]), 1e-4)


@pytest.fixture(scope="module")
def their_segmentor():
    if pointcept.checkout() is None:
        pytest.skip(f"{pointcept.VARIABLE} names no checkout of Pointcept")
    name = "spconv.pytorch" if importlib.util.find_spec("spconv") else "mmsparse.compat.spconv"
    return pointcept.segmentor_class(pointcept.checkout(), importlib.import_module(name))


@torch.no_grad()
def their_logits(model, points):
    cells = np.floor(points[:, :3] / np.float64(VOXEL)).astype(int)
    inputs = {
        "coord": points[:, :3],
        "grid_coord": cells - cells.min(0),
        "feat": points[:, -model.backbone.embedding.in_channels :],
        "offset": [len(points)],
    }
    for module in model.modules():  # on the CPU, spconv adds a bias only in training mode
        module.training = hasattr(module, "indice_key")
    return model({key: torch.tensor(value) for key, value in inputs.items()})["seg_logits"]


def test_logits_are_those_of_pointcepts_own_code(tmp_path, their_segmentor, monkeypatch):
    monkeypatch.setattr(torch, "randperm", torch.arange)  # it shuffles its curves in tests too
    shapes, results = {}, {}
    for case, (their_settings, our_settings) in {
        **CASES,
        "flash": ({"enable_flash": True}, {}),
    }.items():
        theirs = their_segmentor(len(CLASSES), 16, THEIRS | their_settings)
        shapes[case] = {key: list(tensor.shape) for key, tensor in theirs.state_dict().items()}
        theirs.load_state_dict(seeded(shapes[case]))
        ours = load_model(save(tmp_path, theirs.state_dict()), config(**our_settings), "cpu").module
        for name, size in CLOUDS.items():
            want = results[f"{case}/{name}"] = their_logits(theirs, cloud(*size))
            # Its flash attention rounds to bfloat16.
            assert_near(*our_logits(ours, cloud(*size)), want, 3e-2 if case == "flash" else 1e-4)
    if os.environ.get("MMSPARSE_RECORD"):
        kept = {key: logits for key, logits in results.items() if "flash" not in key}
        np.savez_compressed(RECORDED, shapes=json.dumps({c: shapes[c] for c in CASES}), **kept)


def test_the_command_matches_classes_by_their_config_and_runs_no_code(tmp_path, capsys):
    path = save(tmp_path, recorded_weights(), names=["Pole", "car", "road"])
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))])
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, 10)
    # Older versions of torch save a method of the scheduler, and with it the whole optimizer.
    extras = {"scheduler": cycle.get_last_lr, "trap": Calls(open, (str(tmp_path / "ran"), "w"))}
    torch.save(torch.load(path, weights_only=False) | extras, path)
    options = [f"classes={CLASSES}", f"voxel_size={[VOXEL] * 3}", f"model.backbone={OURS}"]
    output = tmp_path / "ours.pth"
    assert main(["convert", *map(str, (SHIPPED, path, output)), "--cfg-options", *options]) == 0
    assert not (tmp_path / "ran").exists()
    theirs = np.load(RECORDED)["plain/depth_4"].argmax(1)
    labels = load_model(output, device="cpu").predict(cloud(*CLOUDS["depth_4"])).labels
    assert len(set(theirs)) > 1 and labels.tolist() == np.take([2, 0, 1], theirs).tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "PT-v3m2"}, "has type=PT-v3m2"),
        ({"pre_norm": False}, "has pre_norm=False"),
        ({"qk_scale": 1.0}, "has qk_scale=1.0"),
        ({"stride": (2, 4)}, "has the stride 2, 4"),
        ({"dec_patch_size": (32, 64)}, "has the patch_size 32, 64"),
        ({"enc_num_head": (2, 4, 6), "dec_num_head": (4, 2)}, "head_channels=4, not 8"),
        ({"enc_num_head": "many"}, "cannot be read"),
        ({"order": "z"}, r"orders=\['z'\], not"),
        ({"grid_size": 0.05}, r"voxel_size=\[0.05, 0.05, 0.05\], not"),
        ({"names": ["car", "road", "tree"]}, "its classes are car, road, tree"),
        ({"feat_keys": ("color", "normal")}, "must count x, y, z and its inputs"),
        ({"feat_keys": ("strength", "coord")}, "coord after other feat_keys"),
    ],
)
def test_what_only_their_config_shows_is_checked(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load_model(save(tmp_path, recorded_weights(), **settings), config())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stem.conv.", "stem.linear.", "PT-v3m2"),
        ("norm1.0.", "norm1.0.norm.0.", "Point Prompt Training"),
        ("seg_head.", "cls_head.", "other than DefaultSegmentorV2"),
        ("backbone.dec.", None, "enc_mode"),
        ("qkv.bias", None, "qkv_bias=False"),
        ("enc1.block4.", None, r"lacks backbone\.enc\.enc1\.block4\.cpe\.0\.weight and"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, old, new, message):
    weights = {
        key.replace(old, new or ""): tensor
        for key, tensor in recorded_weights().items()
        if new or old not in key
    }
    with pytest.raises(ValueError, match=message):
        load_model(save(tmp_path, weights), config())


def test_a_config_of_another_model_is_refused(tmp_path):
    path = save(tmp_path, recorded_weights("position_bias"))
    with pytest.raises(ValueError, match=r"set model\.backbone\.position_bias=True"):
        load_model(path, config())
    with pytest.raises(ValueError, match="backbone is MinkUNet"):
        load_model(path, ROOT / "configs/minkunet/minkunet34_semantickitti.py")


def test_converted_weights_go_only_into_their_variant(tmp_path):
    path, output = save(tmp_path, recorded_weights()), tmp_path / "ours.pth"
    convert_checkpoint(config(), path, output)
    same, other = (MODELS.build(config(variant=one).model) for one in ("pointcept", "mmsparse"))
    assert not transfer_weights(same, output, ["intensity"]).not_loaded
    with pytest.raises(ValueError, match=r"set model\.backbone\.variant=pointcept"):
        transfer_weights(other, output, ["intensity"])
    with pytest.raises(ValueError, match="mmsparse convert"):
        transfer_weights(same, path, ["intensity"])
    with pytest.raises(ValueError, match=r"trained with model\..*(floor|pointcept)"):
        load_model(output, config())


def test_cells_on_a_border_are_those_that_numpy_gives_pointcept(device):
    points = np.zeros((2000, 4), np.float32)
    points[:, 0] = np.arange(-1000, 1000) / 100
    model = MODELS.build(load_config(config().source, {"model.rounding": "floor"}).model)
    inputs = model.to(device).eval().prepare(Batch.pack([{"points": points}]))
    want = np.floor(points[:, 0].astype(np.float64) / VOXEL)
    assert inputs.voxels.coords[inputs.point_voxel, 1].tolist() == (want - want.min()).tolist()


def test_the_type_of_the_training_is_kept_where_their_config_gives_it(tmp_path):
    for settings, dtype in ({}, "float32"), ({"names": CLASSES}, "float16"):
        path = save(tmp_path, recorded_weights(), **settings)
        assert restore_foreign_model(config(), path)[1]["dtype"] == dtype
