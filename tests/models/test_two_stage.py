"""Voxel R-CNN and PV-RCNN as whole models."""

import copy
import io

import numpy as np
import pytest
import torch
from exported_operators import assert_operators_pinned
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from toy_checkpoints import cloud, save_lively
from toy_configs import pv_rcnn, voxel_rcnn

from benchmarks.predict import save_seeded
from mmsparse import load_model
from mmsparse.checkpoints.transfer import transfer_weights
from mmsparse.config.stored import write_config
from mmsparse.engine import Trainer, load_config
from mmsparse.export import onnx_file, pt2_file
from mmsparse.export.check import check
from mmsparse.graphs import graph_obstacle
from mmsparse.graphs.padded_call import HostCall
from mmsparse.graphs.padded_inputs import PaddedInputs
from mmsparse.graphs.parts import Parts
from mmsparse.models import Batch, Detections
from mmsparse.models.task_modules.roi_coding import centred
from mmsparse.ops import boxes_iou3d
from mmsparse.registry import MODELS
from mmsparse.sparse import SparseTensor

both = pytest.mark.parametrize("config", [voxel_rcnn, pv_rcnn])
# An untrained first stage meets no higher bar.
LENIENT = dict(sampler=dict(type="ProposalSampler", count=16, positive_iou=0.02, hard_iou=0.01))
SMALL = dict(point_range=[-6.4, -6.4, -2.2, 6.4, 6.4, 0.2])
NO_MAP = {"model.backbone": None, "model.neck": None}
CARS = np.array([[2.1, 3.3, -1.7, 4.4, 1.8, 1.4, 0.3], [-3, -2.5, -1.6, 3.6, 1.6, 1.6, 1.4]])


@pytest.fixture(autouse=True)
def exact_products():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def cars(*clouds):
    """Each argument lists the rows of CARS that one cloud is filled with."""
    rng, samples = np.random.default_rng(0), []
    for rows in clouds:
        boxes = CARS[rows][:, None]
        inside = rng.uniform([-0.5, -0.5, 0], [0.5, 0.5, 1], (len(rows), 150, 3)) * boxes[..., 3:6]
        xy = (inside[..., 0] + 1j * inside[..., 1]) * np.exp(1j * boxes[..., 6])
        xyz = (np.stack([xy.real, xy.imag, inside[..., 2]], 2) + boxes[..., :3]).reshape(-1, 3)
        points = np.c_[xyz, rng.random(len(xyz))]
        samples.append({"points": points, "boxes": CARS[rows], "labels": [0] * len(rows)})
    return samples


def step(model, inputs):
    torch.manual_seed(0)
    terms = model.loss(inputs)
    gradients = torch.autograd.grad(sum(terms.values()), list(model.parameters()))
    return {name: term.detach() for name, term in terms.items()}, gradients


class NothingForTheHost(TorchDispatchMode):
    """Refuses, on any device, the torch ops that a CUDA graph cannot hold."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.partition(".")[0]
        assert name not in ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"), name
        if name in ("index", "index_put", "index_put_"):
            assert all(index is None or index.dtype is not torch.bool for index in args[1])
        return function(*args, **kwargs or {})


@both
def test_it_learns_to_refine_and_score(config):
    def rough_boxes(head, outputs):
        noise = torch.randn(2, 16, 7) * torch.tensor([0.3, 0.3, 0.1, 0.1, 0.1, 0.1, 0.1])
        boxes, labels = true[:, None] + noise, torch.zeros(2, 16, dtype=torch.int64)
        return Detections(boxes, labels + 1.0, labels, torch.ones(2, dtype=torch.bool))

    def overlaps(boxes):
        return torch.cat([boxes_iou3d(*pair) for pair in zip(centred(boxes), middles, strict=True)])

    model = MODELS.build(config(dict(dropout=0), **SMALL, **NO_MAP).model)
    true, model.roi_head.propose = torch.tensor(CARS).float(), rough_boxes
    middles, inputs = centred(true)[:, None], model.prepare(Batch.pack(cars([0], [1])))
    optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    for _ in range(80):
        terms = model.loss(inputs)
        optimizer.zero_grad()
        sum(term for name, term in terms.items() if name.startswith("roi_")).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        stage = model._first_stage(inputs)[1]
        found = model.roi_head.find_boxes(stage)
    before, after = overlaps(stage.proposals.boxes), overlaps(found.boxes[:, 0])
    assert after.mean() > before.mean() + 0.02
    assert np.corrcoef(before[:, 0], found.scores.flatten())[0, 1] > 0.5


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frames_without_objects_or_points_train_and_predict(device, config, dtype):
    model = MODELS.build(config(LENIENT, **SMALL).model).to(device)
    full, empty = cars([0, 1], [])
    unlabelled, outside = full | {"boxes": CARS[:0], "labels": []}, full["points"] + 99
    for samples in [empty], [empty, full, empty], [unlabelled], [full | {"points": outside}]:
        batch = Batch.pack(samples)
        inputs, to_predict = model.train().prepare(batch), model.eval().prepare(batch)
        with torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16):
            assert len(model.predict(to_predict)) == len(samples)
            terms = model.train().loss(inputs)
        gradients = torch.autograd.grad(sum(terms.values()), list(model.parameters()))
        tensors = *terms.values(), *gradients, *model.buffers()
        assert all(tensor.isfinite().all() for tensor in tensors)
        assert terms["roi_box"] == 0 or samples[len(samples) // 2]["labels"]


@both
def test_padding_changes_no_loss_gradient_or_statistic(device, config, new_memory_holds_nan):
    def widened(value):  # in float32, another order of summing flips some ReLUs
        if isinstance(value, SparseTensor):
            return value.replace_features(value.features.double())
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    exact = MODELS.build(config(LENIENT, **SMALL).model).to(device)
    assert graph_obstacle(exact) is None
    inputs = [exact.prepare(Batch.pack(cars(*one))) for one in ([[0, 1], [0, 1]], [[1], [0]])]
    earlier, later = (Parts(tree_map(widened, one), exact.padding, True) for one in inputs)
    padded, buffers = copy.deepcopy(exact.double()), PaddedInputs(earlier, 1.25)
    mirrored = buffers.mirror(earlier)
    assert buffers.fits(later)
    buffers.load(later)
    want = step(exact, later.inputs)
    with NothingForTheHost():
        got = step(padded, mirrored)
    assert want[0]["roi_corner"] > 0
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(padded.state_dict(), exact.state_dict())


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_stage")
    configs = {voxel_rcnn: voxel_rcnn(**NO_MAP), pv_rcnn: pv_rcnn(scales=[1], **NO_MAP)}
    return {key: save_lively(one, folder / f"{key.__name__}.pth") for key, one in configs.items()}


def alone(model, points):
    return model.predict(model.prepare(Batch.pack([{"points": points}])))[0]


def assert_same_boxes(got, want, share=1.0):
    got, want = (np.c_[one["boxes"], one["scores"], one["labels"]] for one in (got, want))
    assert len(want) and abs(len(got) - len(want)) <= (1 - share) * len(want)
    assert (np.abs(got[:, None] - want).max(2).min(0) < 2e-3).mean() >= share


@both
def test_padded_clouds_give_what_each_gives_alone(checkpoints, device, config):
    model = load_model(checkpoints[config], device=device).module
    assert model.predicts_padded() and graph_obstacle(model, gradients=False) is None
    clouds = [cloud(900), cloud(0), cloud(1500)]
    clouds[0][0, 0], clouds[2][0, 2] = np.nan, 99  # keypoints start at the first that counts
    sizes = [len(points) for points in clouds]
    inputs = {
        "points": torch.from_numpy(np.concatenate(clouds)),
        "index": torch.arange(3).int().repeat_interleave(torch.tensor(sizes)),
    }
    parts = Parts(inputs, {"points": np.nan, "index": 3}, with_maps=False)

    def work(padded):
        return model.predict_padded(padded["points"], padded["index"], 4)

    with torch.no_grad():
        call = HostCall(work, parts, 1.25, device=torch.device(device))
        with NothingForTheHost():
            call.run(work)
    got = model.unpadded(call.results(parts, call.read_rows(parts)), sizes)
    for index in (0, 2):
        assert_same_boxes(got[index], alone(model, clouds[index][1:]), share=0.9)


@both
def test_an_exported_program_equals_predict(checkpoints, config):
    model = load_model(checkpoints[config], device="cpu").module
    run = torch.export.load(io.BytesIO(pt2_file.serialise(model, {}))).module()
    assert_operators_pinned(run)
    found = run(torch.from_numpy(cloud(2000)))
    assert_same_boxes(found, alone(model, cloud(2000)), share=0.9)
    assert not len(run(torch.empty(0, 4))["labels"])
    if config is voxel_rcnn:
        run.score_threshold.zero_()
        check(model, run)
        with pytest.raises(ValueError, match="differs from the checkpoint"):
            check(model, lambda points: run(points) | {"scores": run(points)["scores"] / 2})


def test_a_second_stage_is_carried_over_to_other_classes_and_inputs(checkpoints):
    config = pv_rcnn(scales=[1], classes=["Car"], model__in_channels=5, **NO_MAP)
    model = MODELS.build(config.model)
    assert not transfer_weights(model, checkpoints[pv_rcnn], ["ring", "intensity"]).not_loaded
    trained = load_model(checkpoints[pv_rcnn], device="cpu").module
    new, old = (one.roi_head.pooling.sources[0].balls[1].feature.weight for one in (model, trained))
    assert torch.equal(new, torch.nn.functional.pad(old, (1, 0)))


def test_keypoints_suit_pillars_bare_points_and_a_centre_head():
    parts = dict(
        voxel_size=[0.8, 0.8, 2.4],
        model__middle_encoder=dict(type="PillarEncoder", channels=16),
        model__bbox_head=dict(type="CenterHead", channels=8, velocity=True),
        model__in_channels=3,
    )
    model = MODELS.build(pv_rcnn(scales=[], **SMALL, **parts).model)
    (sample,) = cars([0, 1])
    batch = Batch.pack(
        [sample | {"points": sample["points"][:, :3], "velocities": np.ones((2, 2))}]
    )
    assert step(model, model.prepare(batch))[0]["roi_keypoint"] > 0
    (found,) = model.eval().predict(model.prepare(batch))
    assert len(found["velocities"]) == len(found["boxes"]) > 0
    with pytest.raises(ValueError, match=r"second stage .* cannot be exported to ONNX"):
        onnx_file.check_supported(model)
    with pytest.raises(ValueError, match="middle_encoder has the sparse scales 0 to 0"):
        MODELS.build(voxel_rcnn(**parts).model)


@pytest.mark.parametrize(
    ("config", "key", "value", "message"),
    [
        (voxel_rcnn, "pooling.scales", [1, 3], "has the sparse scales 0 to 2"),
        (voxel_rcnn, "pooling.radii", [0.4], "radii must be 2 finite numbers"),
        (voxel_rcnn, "score_iou", [0.5, 0.5], "two rising overlaps"),
        (voxel_rcnn, "sampler.hard_iou", 0.6, "hard_iou must be below"),
        (pv_rcnn, "pooling.scales", [1], "an entry for each of the scales"),
        (pv_rcnn, "pooling.grid_balls", dict(radii=[1]), "grid_balls must be a dict of radii"),
    ],
)
def test_settings_that_do_not_fit_are_refused(config, key, value, message):
    model = config().model
    *parents, last = key.split(".")
    (model["roi_head"][parents[0]] if parents else model["roi_head"])[last] = value
    with pytest.raises(ValueError, match=message):
        MODELS.build(model)


@both
def test_predict_replays_a_graph(checkpoints, gpu, config):
    predictor = load_model(checkpoints[config], device=gpu, dtype="float32")
    clouds = [cloud(count) for count in (900, 4000, 700, 1000)]
    for found in ([predictor.predict(points) for points in clouds], predictor.predict(clouds)):
        for one, points in zip(found, clouds, strict=True):
            assert_same_boxes(vars(one), alone(predictor.module, points), share=0.9)
    assert predictor._passes._graphed._graphs and not len(predictor.predict(cloud(0)).labels)


@both
@pytest.mark.parametrize("amp", [False, "float16"])
def test_graphed_steps_follow_eager_ones(gpu, monkeypatch, config, amp):
    monkeypatch.setattr("mmsparse.models.roi_heads.set_abstraction.PIECE_VALUES", 2**14)
    every_proposal = dict(LENIENT["sampler"], count=40)  # so that chance plays little part
    head, logs = dict(dropout=0, sampler=every_proposal), []
    for graphed in (False, True):
        trainer = Trainer(config(head, device="cuda", amp=amp, cuda_graph=graphed))
        for _ in range(6):
            trainer.step()
        logs.append(trainer.read_log())
    assert trainer.graphed.replays == 4
    for name in ("loss", "roi_score"):
        assert logs[1][name] == pytest.approx(logs[0][name], rel=0.1)


@pytest.mark.parametrize("name", ["voxel_rcnn_kitti", "pv_rcnn_kitti"])
def test_the_stock_models_can_be_graphed(name):
    with torch.device("meta"):
        assert graph_obstacle(MODELS.build(load_config(name).model)) is None


@pytest.mark.parametrize("name", ["candidates", "score_threshold", "nms_iou", "max_boxes"])
def test_overriding_a_limit_of_the_first_stage_names_the_one_that_counts(name):
    with pytest.raises(ValueError, match=f"set model.roi_head.{name}"):
        load_config("voxel_rcnn_kitti", {f"model.bbox_head.{name}": 1})
    assert load_config("second_kitti", {f"model.bbox_head.{name}": 1}).model["bbox_head"][name] == 1


def test_the_benchmarks_can_seed_a_detector_with_two_stages(tmp_path):
    config = write_config(tmp_path, voxel_rcnn())
    save_seeded(config, cloud(2000), tmp_path / "seeded.pth")
    assert load_model(tmp_path / "seeded.pth").module.roi_head is not None
