"""The fully sparse detector, and the one with queries. checkpoints/ has their reference."""

import copy

import numpy as np
import pytest
import torch
from exported_operators import assert_operators_pinned
from sparse_cases import random_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch_settings import sync_debug_mode
from toy_checkpoints import cloud, save_lively
from toy_configs import centerpoint, pointpillars, transfusion, voxel_rcnn, voxelnext

from benchmarks.openpcdet_models import share_matched
from mmsparse import load_model
from mmsparse.__main__ import main
from mmsparse.engine import Trainer
from mmsparse.graphs import GraphedStep, graph_obstacle
from mmsparse.graphs.padded_call import HostCall
from mmsparse.graphs.padded_inputs import PaddedInputs
from mmsparse.graphs.parts import Parts
from mmsparse.models import Batch
from mmsparse.models.flattening import flatten
from mmsparse.registry import MODELS
from mmsparse.utils.boxes import bev_iou


def sparse_pillars(head=(), **overrides):
    parts = {"model.middle_encoder": pointpillars().model["middle_encoder"]}
    return voxelnext(dict(head, kernel_size=3), voxel_size=[0.8, 0.8, 2.4], **parts, **overrides)


both = pytest.mark.parametrize("config", [voxelnext, transfusion])
each = pytest.mark.parametrize("config", [voxelnext, transfusion, sparse_pillars])
OBJECTS = np.array([[4, 3, -1.5, 4, 2, 1.5, 0], [-6, -4, -1.5, 2, 1, 1.2, 0]], np.float32)
EVERY_BOX = dict(score_threshold=0, velocity=True)


def scene(*rows):
    """A cloud of filled boxes, some of OBJECTS, whose row is their label."""
    boxes = OBJECTS[list(rows)]
    inside = np.random.default_rng(0).uniform([-0.5, -0.5, 0], [0.5, 0.5, 1], (len(rows), 100, 3))
    xyz = (boxes[:, None, :3] + inside * boxes[:, None, 3:6]).reshape(-1, 3)
    moving = {"labels": np.array(rows, int), "velocities": np.ones((len(rows), 2))}
    return {"points": np.c_[xyz, np.ones(len(xyz))], "boxes": boxes, **moving}


def gradients(model, inputs):
    terms = model.loss(inputs)
    return terms, torch.autograd.grad(sum(terms.values()), list(model.parameters()))


def test_flattening_equals_dense_sums(device):
    shapes = (5, 13, 10), (3, 7, 5), (2, 4, 3)
    levels = [random_tensor(3, device, shape, 20) for shape in shapes]
    want = 0
    for level, x in enumerate(levels):
        columns = x.dense().sum(2)
        spread = columns.new_zeros(2, 3, 13, 10)
        spread[..., :: 2**level, :: 2**level] = columns
        want = want + spread
    flat = flatten(levels)
    assert len(flat.features) == want.any(1).sum()
    torch.testing.assert_close(flat.bev(), want)
    features = [x.features for x in levels]
    got, want = (torch.autograd.grad(x.sin().sum(), features) for x in (flat.bev(), want))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("config", "rate", "steps"),
    [(voxelnext, 0.02, 80), (sparse_pillars, 0.02, 80), (transfusion, 0.007, 100)],
)
def test_it_learns_two_objects_and_finds_each_once(config, rate, steps):
    model = MODELS.build(config().model)
    for module in model.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    batch = Batch.pack([scene(0, 1), scene(1)])
    inputs = model.prepare(batch)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimizer.zero_grad()
        sum(model.loss(inputs).values()).backward()
        optimizer.step()
    for found, rows in zip(model.eval().predict(model.prepare(batch)), ([0, 1], [1]), strict=True):
        sure = found["scores"] > 0.3
        assert sorted(found["labels"][sure]) == rows
        assert bev_iou(found["boxes"][sure], OBJECTS[found["labels"][sure]], True).min() > 0.7


@each
@pytest.mark.parametrize("amp", [False, True])
def test_frames_without_objects_or_points_train_and_predict(config, device, amp):
    model = MODELS.build(config(EVERY_BOX).model).to(device)
    no_objects, no_points = scene() | {"points": cloud(50)}, scene(0) | {"points": cloud(0)}
    dtype = torch.bfloat16 if device == "cpu" else torch.float16
    for samples in ([no_objects], [no_points], [scene(), no_objects, no_points, scene(0, 1)]):
        batch = Batch.pack(samples)
        inputs = model.train().prepare(batch)
        with torch.autocast(device, dtype, amp):
            terms, grads = gradients(model, inputs)
            found = model.eval().predict(model.prepare(batch))
        assert all(one.isfinite().all() for one in (*terms.values(), *grads))
        assert len(found) == len(samples)
    assert terms["box"] > 0 and terms["velocity"] > 0
    assert len(found[3]["velocities"]) > 0
    assert config is transfusion or len(found[0]["labels"]) == len(found[2]["labels"]) == 0


class NeverWaits(TorchDispatchMode):
    """Refuses, on the CPU, the operators that a CUDA graph could not capture."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        by_mask = "index" in str(func) and any(
            torch.is_tensor(one) and one.dtype == torch.bool
            for one in (args[1] if isinstance(args[1], list | tuple) else ())
        )
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        assert not by_mask and (not waits or func is torch.ops.aten.index.Tensor), func
        assert func is not torch.ops.aten.lift_fresh.default, "a tensor is made of host values"
        return func(*args, **(kwargs or {}))


@each
@pytest.mark.parametrize("later", [[scene(1), scene(0, 1)], [scene(), scene()]])
def test_a_step_on_padded_inputs_never_waits_and_is_the_same(
    config, later, device, new_memory_holds_nan
):
    exact = MODELS.build(config(EVERY_BOX).model).to(device)
    padded = copy.deepcopy(exact)
    assert graph_obstacle(exact) is None
    earlier, parts = (
        Parts(exact.prepare(Batch.pack(samples)), exact.padding, with_maps=True)
        for samples in ([scene(0, 1), scene(0, 1)], later)
    )
    buffers = PaddedInputs(earlier, 1.25)
    inputs = buffers.mirror(earlier)
    assert buffers.fits(parts)
    buffers.load(parts)
    want = gradients(exact, parts.inputs)
    with NeverWaits() if device == "cpu" else sync_debug_mode("error"):
        got = gradients(padded, inputs)
    torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)


def rows_of(found):
    found = found if isinstance(found, dict) else vars(found)
    return np.c_[found["boxes"], found["scores"], found["labels"], found["velocities"]]


@each
def test_padded_and_replayed_clouds_give_what_each_gives_alone(config, device, tmp_path):
    path = save_lively(config(EVERY_BOX), tmp_path / "model.pth")
    predictor, sizes = load_model(path, device=device, dtype="float32"), [900, 500, 1200]
    model, clouds = predictor.module, [cloud(size) for size in sizes]
    index = torch.arange(3).int().repeat_interleave(torch.tensor(sizes))
    inputs = {"points": torch.from_numpy(np.concatenate(clouds)), "index": index}
    parts = Parts(inputs, {"points": np.nan, "index": 3}, with_maps=False)

    def work(padded):
        return model.predict_padded(padded["points"], padded["index"], 4)

    assert model.predicts_padded() and graph_obstacle(model, gradients=False) is None
    with torch.no_grad():
        call = HostCall(work, parts, 1.25, device=torch.device(device))
        with NeverWaits() if device == "cpu" else sync_debug_mode("error"):
            call.run(work)
        alone = [model.predict(model.prepare(Batch.pack([{"points": one}])))[0] for one in clouds]
    padded = model.unpadded(call.results(parts, call.read_rows(parts)), sizes)
    for results in (padded, predictor.predict(clouds), map(predictor.predict, clouds)):
        for got, want in zip(results, alone, strict=True):
            assert share_matched(rows_of(got), rows_of(want), 0.005) >= 0.9
    assert bool(predictor._passes._graphed._graphs) == (device != "cpu")


@both
def test_an_exported_program_equals_predict(config, tmp_path):
    path, file = save_lively(config(EVERY_BOX), tmp_path / "model.pth"), tmp_path / "model.pt2"
    assert main(["export", str(path), str(file), "--device", "cpu"]) == 0
    run, points = torch.export.load(file).module(), cloud(1500)
    assert_operators_pinned(run)
    got = {key: values.numpy() for key, values in run(torch.from_numpy(points)).items()}
    want = load_model(path, device="cpu").predict(points)
    assert share_matched(rows_of(got), rows_of(want), 0.005) >= 0.98


@each
@pytest.mark.parametrize("amp", [False, "float16", "bfloat16"])
def test_replayed_steps_equal_eager_ones(config, gpu, amp):
    def logs(cuda_graph):
        settings = dict(amp=amp, cuda_graph=cuda_graph, optimizer__lr=0, batch_size=2)
        trainer = Trainer(config(device=gpu, workers=0, **settings))
        for _ in range(10):
            trainer.step()
            yield trainer.read_log()
        assert trainer.graphed.replays == 8 if cuda_graph else trainer.graphed is None
        trainer.close()

    for got, want in zip(list(logs(True)), list(logs(False)), strict=True):
        assert got == pytest.approx(want, rel=0.05)


def test_each_replay_draws_its_own_dropout(gpu):
    model = MODELS.build(transfusion(dict(dropout=0.3)).model).to(gpu)
    graphed, inputs = GraphedStep(model.padding, model), model.prepare(Batch.pack([scene(0, 1)]))

    def work(padded):
        return gradients(model, padded)[0]["class"].detach()

    assert len({graphed(work, inputs).item() for _ in range(6)}) == 6 and graphed.replays == 4


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_no_tensor_of_voxelnext_grows_with_the_range():
    sizes, batch = [], Batch.pack([scene(0, 1)])
    for reach in (12.8, 204.8, 3276.8):
        model = MODELS.build(voxelnext(point_range=[-reach, -reach, -2.2, reach, reach, 0.2]).model)
        with Largest() as largest:
            gradients(model, model.prepare(batch))
            model.eval().predict(model.prepare(batch))
        sizes.append(largest.values)
    assert max(sizes) < 1.2 * sizes[0]


@pytest.mark.parametrize("encoder", [centerpoint, pointpillars, voxelnext])
@pytest.mark.parametrize("head", [pointpillars, centerpoint, transfusion, voxelnext, voxel_rcnn])
def test_any_encoder_goes_with_any_head(encoder, head, device, new_memory_holds_nan):
    settings = head().model | {
        key: encoder().model[key] for key in ("middle_encoder", "voxel_size")
    }
    last = "roi_head" if head is voxel_rcnn else "bbox_head"
    settings[last] = settings[last] | dict(score_threshold=0)
    if head is voxel_rcnn:
        settings[last] |= dict(dropout=0, pooling=dict(type="VoxelPooling", scales=[0], radii=[2]))
    model, batch = MODELS.build(settings).to(device), Batch.pack([scene(0, 1), scene(1)])
    assert graph_obstacle(model) is None
    parts = Parts(model.prepare(batch), model.padding, with_maps=True)
    padded = PaddedInputs(parts, 1.25).mirror(parts)
    with NeverWaits() if device == "cpu" else sync_debug_mode("error"):
        terms, grads = gradients(model, padded)
    assert all(one.isfinite().all() for one in grads)
    assert dict(zip(model.parameters(), grads, strict=True))[
        next(model.middle_encoder.parameters())
    ].any()
    assert terms["box"].item() == pytest.approx(model.loss(parts.inputs)["box"].item(), rel=0.01)
    assert terms["box"] > 0 and len(model.eval().predict(model.prepare(batch))[1]["boxes"])


@both
def test_an_overflow_is_named(config):
    model = MODELS.build(config().model).eval()
    with torch.no_grad():
        list(model.bbox_head.parameters())[-1].fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        model.predict(model.prepare(Batch.pack([scene(0)])))


@pytest.mark.parametrize(
    ("config", "head", "overrides", "message"),
    [
        (voxelnext, dict(kernel_size=2), {}, "kernel_size must be odd"),
        (voxelnext, dict(assigner=dict(type="PeakAssigner")), {}, "NearestSiteAssigner"),
        (voxelnext, dict(kandidates=2), {}, "kandidates"),
        (voxelnext, {}, {"model.middle_encoder.channels": [8, 8, 16]}, "must be equal"),
        (transfusion, dict(heads=3), {}, "multiple of the 3 heads"),
        (transfusion, dict(crowded=["Tram"]), {}, "Tram"),
        (transfusion, dict(queries=5000), {}, "queries"),
    ],
)
def test_settings_are_checked(config, head, overrides, message):
    with pytest.raises(ValueError, match=message):
        MODELS.build(config(head, **overrides).model)
