"""Optional parts, and the manual's sparse head and second stage, registered from outside."""

import numpy as np
import pytest
import torch
from project_files import ROOT, doc_examples
from torch_settings import sync_debug_mode
from toy_configs import centerpoint, detector, pointpillars

from mmsparse.export.programs import check_exportable
from mmsparse.graphs.padded_inputs import PaddedInputs
from mmsparse.graphs.parts import Parts
from mmsparse.models import Batch, Encoder, Scale
from mmsparse.registry import MODELS

CARS = np.array([[4, 3, -1.5, 4, 2, 1.5, 0], [-6, -4, -1.5, 4, 2, 1.5, 0]])
NO_MAP = dict(backbone=None, neck=None)


@pytest.fixture(scope="module")
def manual():
    names = {}
    for example in doc_examples(ROOT / "docs/detectors.md")[:2]:
        exec(example, names)
    yield names
    for name in ("SiteHead", "Rescorer"):
        del MODELS.module_dict[name]


def build(config=centerpoint, **parts):
    return MODELS.build({**config().model, **parts})


def cars(*clouds):
    """A batch whose clouds are filled boxes: each argument lists the rows of CARS in one."""
    rng, samples = np.random.default_rng(0), []
    for rows in clouds:
        boxes = CARS[rows]
        inside = rng.uniform([-0.5, -0.5, 0], [0.5, 0.5, 1], (len(rows), 200, 3))
        xyz = (boxes[:, None, :3] + inside * boxes[:, None, 3:6]).reshape(-1, 3)
        points = np.c_[xyz, np.ones(len(xyz))]
        samples.append({"points": points, "boxes": boxes, "labels": [0] * len(rows)})
    return Batch.pack(samples)


def fit(model, batch, steps):
    """The terms of the first and last steps. It leaves the model ready to predict."""
    for module in model.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    optimizer, inputs, log = torch.optim.Adam(model.parameters(), 0.01), model.prepare(batch), []
    for _ in range(steps):
        terms = model.loss(inputs)
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()
        log.append({name: term.item() for name, term in terms.items()})
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.eval()
    return log[0], log[-1]


def assert_finds_the_cars(model):
    first, second, empty = model.predict(model.prepare(cars([0], [1], [])))
    for found, car in zip((first, second), CARS, strict=True):
        assert found["labels"][0] == 0 and np.hypot(*(found["boxes"][0, :2] - car[:2])) < 1
    return empty


@pytest.mark.parametrize(
    ("parts", "stride"),
    [
        (dict(neck=None), 2),
        (NO_MAP, 1),
        (dict(backbone=None, neck=dict(type="BEVNeck", channels=[8])), 1),
    ],
)
def test_the_backbone_and_the_neck_are_optional(parts, stride):
    model, batch = build(pointpillars, **parts), cars([0], [1])
    assert model(model.voxelize(batch)).shape == (2, 24 * 32 // stride**2 * 6, 12)
    first, last = fit(model, batch, 10)
    assert last["class"] < first["class"] and len(model.predict(model.prepare(batch))) == 2


@pytest.mark.parametrize("config", [detector, centerpoint])  # plain and residual blocks
def test_an_encoders_scales_are_as_it_states(config):
    model = build(config).eval()
    encoder, voxels = model.middle_encoder, model.voxelize(cars([0, 1]))
    sites, scales = encoder.prepare(voxels), encoder.sparse_features(voxels)
    for stated, own, scale in zip(encoder.scales, sites, scales, strict=True):
        assert scale.sites is own and scale.features.shape[1] == stated.channels
        reach = torch.tensor([stated.z_stride, stated.stride, stated.stride])
        gaps = scale.coords[:, None, 1:] * reach - voxels.coords[:, 1:]
        assert (gaps.abs() < 2 * reach).all(2).any(1).all()  # every site lies by some voxel
    assert torch.equal(encoder.to_map(scales), encoder(voxels))


def test_a_sparse_head_learns_on_a_range_too_wide_for_a_map(manual):
    wide = dict(NO_MAP, point_range=[-4000, -4000, -2.2, 4000, 4000, 0.2])
    with pytest.raises(ValueError, match="dense map of 20000 x 20000"):
        build(**wide)
    model = build(**wide, bbox_head=dict(type="SiteHead"))
    first, last = fit(model, cars([0], [1]), 60)
    assert last["class"] < first["class"] / 10 and last["box"] < first["box"] / 2
    assert len(assert_finds_the_cars(model)["labels"]) == 0
    assert model.predict(model.prepare(cars([])))[0]["boxes"].shape == (0, 7)


def test_a_second_stage_learns_and_gives_the_final_boxes(manual):
    model = build(roi_head=dict(type="Rescorer"))
    first, last = fit(model, cars([0], [1]), 40)
    assert list(last) == ["heatmap", "box", "roi_score"]
    assert last["roi_score"] < first["roi_score"] / 2
    assert_finds_the_cars(model)
    torch.nn.init.constant_(model.roi_head.score.bias, -1000)
    inputs = model.prepare(cars([0]))
    assert len(model.bbox_head.decode(model(inputs.voxels))[0]["labels"]) > 0
    assert len(model.predict(inputs)[0]["labels"]) == 0

    torch.nn.init.constant_(model.bbox_head.task_heads[0]["heatmap"][1].bias, torch.nan)
    with pytest.raises(FloatingPointError):
        model.predict(inputs)


@pytest.mark.parametrize("config", [detector, pointpillars])
def test_a_second_stage_gets_all_that_it_was_promised(manual, config):
    seen = {}

    class Spy(manual["Rescorer"]):
        def __init__(self, **derived):
            super().__init__(**derived)
            seen.update(derived)

        def loss(self, stage, targets):
            seen.update(stage=stage, targets=targets)
            return super().loss(stage, targets)

    model, batch = build(config, roi_head=dict(type=Spy)), cars([0, 1], [1])
    model.loss(model.prepare(batch))
    (proposals, features, points), layout = seen["stage"], seen["layout"]
    assert proposals.boxes.shape == (2, 32, 7) and not proposals.boxes.requires_grad
    assert (proposals.labels >= 0).any(1).all()  # though every score is below the head's threshold
    assert len(features.scales) == len(layout.scales) == len(model.middle_encoder.scales)
    assert all(scale.features.requires_grad for scale in features.scales)
    for stated, tensor in zip(layout[1:], features[1:], strict=True):
        assert stated == Scale(tensor.shape[1], model.grid_shape[2] // tensor.shape[3])
    assert torch.equal(points.raw_points, batch["points"]) and seen["point_channels"] == 4
    assert torch.equal(points.batch_index, batch["batch_index"])
    assert torch.equal(seen["targets"].boxes, batch["boxes"])
    assert torch.equal(seen["targets"].labels, batch["labels"])


def test_a_second_stages_inputs_can_be_padded(manual):
    model = build(roi_head=dict(type="Rescorer"))
    inputs = [model.prepare(cars(*clouds)) for clouds in ([[0, 1], [1]], [[0], [1]])]
    earlier, later = (Parts(one, model.padding, with_maps=True) for one in inputs)
    buffers = PaddedInputs(earlier, 1.25)
    padded = buffers.mirror(earlier)
    assert buffers.fits(later)
    buffers.load(later)
    torch.testing.assert_close(model.loss(padded), model.loss(inputs[1]), rtol=1e-3, atol=1e-3)


def test_parts_that_do_not_fit_are_refused(manual):
    class Clashing(manual["Rescorer"]):
        padding = dict(places=1)  # noqa: RUF012

    class MapOnly(Encoder):
        def __init__(self, in_channels, grid_shape):
            super().__init__()

    sparse = dict(bbox_head=dict(type="SiteHead"))
    for config, parts, message in (
        (centerpoint, sparse, "set backbone=None and neck=None"),
        (centerpoint, sparse | NO_MAP | dict(middle_encoder=dict(type=MapOnly)), "gives none"),
        (centerpoint, dict(bbox_head=None), "bbox_head must be a dict"),
        (centerpoint, dict(roi_head=dict(type="CenterHead")), "derive from RoIHead.*Rescorer"),
        (centerpoint, dict(roi_head=dict(type=Clashing)), "pads its field places with 1"),
    ):
        with pytest.raises(ValueError, match=message):
            build(config, **parts)
    with pytest.raises(ValueError, match="cannot be exported"):
        check_exportable(build(roi_head=dict(type="Rescorer")))


def test_a_second_stage_never_waits_for_the_gpu(manual, gpu):
    model = build(roi_head=dict(type="Rescorer")).to(gpu)
    inputs = model.prepare(cars([0], [1]))
    with sync_debug_mode("error"):
        terms, found = model.loss(inputs), model.eval().detect(inputs)
    assert terms["roi_score"] > 0 and found.finite.all()
