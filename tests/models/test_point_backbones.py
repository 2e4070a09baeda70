import copy

import numpy as np
import pytest
import torch
from project_files import ROOT
from torch_settings import sync_debug_mode
from toy_configs import segmentor

from mmsparse import ops
from mmsparse.datasets.encoding import Encoding
from mmsparse.engine import load_config
from mmsparse.graphs import graph_obstacle
from mmsparse.graphs.padded_call import HostCall
from mmsparse.graphs.parts import Parts
from mmsparse.inference import Predictor
from mmsparse.models import Batch
from mmsparse.registry import DATASETS, MODELS

SMALL = {
    "paconv": dict(
        type="PAConvNet",
        encoder_channels=[[8, 8], [16]],
        decoder_channels=[[16], [16]],
        neighbors=6,
        num_kernels=3,
        score_channels=[4],
        dropout=0.1,
    ),
    "point_transformer": dict(
        type="PointTransformer", channels=[16, 16, 24], blocks=[1, 1, 1], neighbors=[4, 6, 6]
    ),
    "stratified_transformer": dict(
        type="StratifiedTransformer",
        window_size=2.0,
        quant_size=0.5,
        channels=[16, 16, 32],
        blocks=[2, 1, 1],
        num_heads=[1, 2, 2],
        neighbors=6,
    ),
    "point_transformer_v3": dict(
        type="PointTransformerV3",
        encoder_channels=[8, 16, 16],
        encoder_blocks=[1, 2, 1],
        decoder_channels=[16, 16],
        decoder_blocks=[1, 2],
        head_channels=8,
        patch_size=32,
    ),
}
each_backbone = pytest.mark.parametrize("name", SMALL)


def build(name, device="cpu", **settings):
    config = segmentor(voxel_size=[0.6] * 3, model__backbone=SMALL[name] | settings)
    return MODELS.build(config.model).to(device), DATASETS.build(config.val_dataset)


def head(sample, count):
    return {key: sample[key][:count] for key in ("points", "point_labels")}


def logits(model, *samples):
    inputs = model.prepare(Batch.pack(samples))
    return model(inputs.voxels, inputs.geometry).detach()[inputs.point_voxel]


@each_backbone
def test_each_config_builds_and_runs(name):
    config = load_config(ROOT / f"configs/{name}/{name}_semantickitti.py")
    assert config.model["backbone"]["type"] == SMALL[name]["type"]
    model = MODELS.build(config.model).eval()
    assert graph_obstacle(model, gradients=False) is None and model.predicts_padded()
    model.backbone.requires_grad_(False)
    assert (graph_obstacle(model) is None) == (name == "point_transformer_v3")
    assert logits(model, {"points": np.random.default_rng(0).random((40, 4))}).shape == (40, 19)


@each_backbone
def test_a_small_model_learns_a_scene(name):
    model, scenes = build(name)
    scene = scenes[0]
    kept = (scene["point_labels"] != 0) | (np.arange(len(scene["points"])) % 5 == 0)  # less ground
    sample = {key: scene[key][kept] for key in ("points", "point_labels")}
    inputs = model.prepare(Batch.pack([sample]))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        sum(model.loss(inputs).values()).backward()
        optimizer.step()
    assert [key for key, one in model.named_parameters() if not one.grad.any()] == []
    (predicted,) = model.eval().predict(model.prepare(Batch.pack([sample])))
    for label in (0, 2):  # ground and cars
        assert (predicted["labels"][sample["point_labels"] == label] == label).mean() > 0.7


@each_backbone
@pytest.mark.parametrize("counts", [(0,), (1,), (0, 2, 90, 0)])
def test_empty_and_tiny_clouds_train_and_predict(device, name, counts):
    model, scenes = build(name, device)
    batch = Batch.pack([head(scenes[0], count) for count in counts])
    sum(model.loss(model.prepare(batch)).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    predictions = model.eval().predict(model.prepare(batch))
    assert tuple(len(one["labels"]) for one in predictions) == counts


@each_backbone
def test_each_sample_of_a_batch_is_seen_alone(device, name):
    model, scenes = build(name)
    samples = scenes[0], head(scenes[0], 30), scenes[1]
    alone = torch.cat([logits(model.eval(), sample) for sample in samples])
    together = logits(copy.deepcopy(model).to(device), *samples).cpu()
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=1e-3 * alone.std().item())


@each_backbone
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_stays_near_float32(device, name, dtype):
    model, scenes = build(name, device)
    inputs = model.prepare(Batch.pack([head(scenes[0], 600)]))
    with torch.autocast(device, dtype):
        sum(model.loss(inputs).values()).backward()
        half = logits(model.eval(), scenes[1])
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    full = logits(model, scenes[1])
    assert half.dtype == dtype and (half - full).norm() < 0.05 * full.norm()


@each_backbone
def test_all_searches_happen_in_prepare(name, monkeypatch):
    model, scenes = build(name)
    inputs = model.prepare(Batch.pack([scenes[0]]))
    for search in ("packed_knn", "packed_furthest_point_sample", "stratified_pairs"):
        monkeypatch.setattr(ops, search, None)
    monkeypatch.setattr("mmsparse.sparse.CoordSet.map_onto", None)
    assert set(model.loss(inputs)) == ({"class", "similarity"} if name == "paconv" else {"class"})


@each_backbone
def test_a_step_never_waits_for_the_device(gpu, name):
    model, scenes = build(name, gpu)
    inputs = model.prepare(Batch.pack([scenes[0], scenes[1]]))
    with sync_debug_mode("error"):
        loss = sum(model.loss(inputs).values())
        loss.backward()
    assert loss.isfinite()


def padded_outputs(model, clouds, device):
    """The logits of the padded voxels, and what `predict_padded` makes of them."""
    sizes = torch.tensor([len(cloud) for cloud in clouds])
    index = torch.arange(len(clouds)).int().repeat_interleave(sizes)
    inputs = {"points": torch.from_numpy(np.concatenate(clouds)).float(), "index": index}
    parts, seen = Parts(inputs, {"points": np.nan, "index": 0}, with_maps=False), []

    def work(padded):
        return model.predict_padded(padded["points"], padded["index"], len(clouds))

    model.decode_head.register_forward_hook(lambda *given: seen.append(given[2]))
    with torch.no_grad():
        call = HostCall(work, parts, 1.25, device=torch.device(device))
        call.run(work)
    return seen[-1], call.results(parts, call.read_rows(parts))


@each_backbone
@pytest.mark.parametrize("counts", [(900,), (0, 301, 1, 0, 702), (0,)])
def test_padded_voxels_give_the_same_logits(device, name, counts):
    model, scenes = build(name, device)
    clouds = [scenes[0]["points"][::3][:count] for count in counts]
    inputs = model.eval().prepare(Batch.pack([{"points": cloud} for cloud in clouds]))
    want = model(inputs.voxels, inputs.geometry).detach()
    got, _ = padded_outputs(model, clouds, device)
    torch.testing.assert_close(got[: len(want)], want, rtol=1e-3, atol=1e-4)


@each_backbone
def test_predict_replays_a_graph(gpu, name):
    model, scenes = build(name, gpu)
    for module in model.modules():  # these two loops keep the points from all getting one label
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1.0
    logits(model, scenes[0])
    for parameter in model.decode_head.parameters():
        parameter.data.normal_().sub_(parameter.data.mean(-1, keepdim=True))
    graphed, eager = (Predictor(model, Encoding(), cuda_graph=one) for one in (True, False))
    points = scenes[1]["points"]
    for cloud in (points[::4], points[::5], points, points[:1], points[:0], points[::2] / 2):
        got, want = graphed.predict(cloud).labels, eager.predict(cloud).labels
        assert (got == want).sum() >= 0.998 * len(cloud)
    assert len(set(want)) > 1 and graphed._passes._graphed._graphs


def test_windows_that_cannot_be_listed_never_give_labels(device):
    model, _ = build("stratified_transformer", device, window_size=1e-5, quant_size=1e-5)
    far = np.float32([[5e4, 0, 0, 0], [5e4, 1, 0, 0]])
    with pytest.raises(ValueError, match=r"not within 2\^31 windows"):
        Predictor(model, Encoding()).predict(far)
    with pytest.raises(FloatingPointError):
        model.unpadded(padded_outputs(model, [far], device)[1], [2])


def test_a_grid_beyond_the_curves_is_refused():
    model, _ = build("point_transformer_v3")
    with pytest.raises(ValueError, match="the limit is 65536"):
        logits(model.eval(), {"points": np.array([[0, 0, 0, 0], [5e4, 0, 0, 0]])})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("paconv", {"decoder_channels": [[8]]}, "a list for each level"),
        ("paconv", {"encoder_channels": [8, 8]}, "a level of encoder_channels"),
        ("point_transformer", {"blocks": [1]}, "blocks must be a list of 3"),
        ("stratified_transformer", {"num_heads": [3, 2, 2]}, "must divide"),
        ("stratified_transformer", {"drop_path": 1}, "below 1"),
        ("point_transformer_v3", {"orders": ["peano"]}, "orders must list"),
        ("point_transformer_v3", {"head_channels": 16}, "must divide"),
    ],
)
def test_backbone_settings_are_checked(name, settings, message):
    with pytest.raises(ValueError, match=f"backbone: .*{message}"):
        build(name, **settings)
