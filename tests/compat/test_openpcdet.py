"""OpenPCDet's own models, from the checkout that MMSPARSE_OPENPCDET names."""

import importlib.util

import numpy as np
import pytest
import torch

from benchmarks.openpcdet import scenes_of, share_weights
from benchmarks.openpcdet_models import (
    CONFIGS,
    VARIABLE,
    Detector,
    Process,
    by_site,
    checkout,
    share_matched,
)
from mmsparse.datasets import simulate_scene

pytestmark = pytest.mark.skipif(checkout() is None, reason=f"{VARIABLE} names no checkout")
REACH = 12.8  # metres


@pytest.fixture(scope="module")
def ours():
    with Process(checkout(), "mmsparse") as process:
        yield process


@pytest.fixture(scope="module")
def theirs():
    if importlib.util.find_spec("spconv") is None:
        pytest.skip("spconv is not installed")
    with Process(checkout(), "spconv") as process:
        process.submit(exact_dense_convolution).result()
        yield process


def exact_dense_convolution():
    torch.backends.cudnn.allow_tf32 = False


def scenes():
    points = simulate_scene(0, 32, 1024)["points"]
    cars = np.array([[6, 3, -1, 4, 1.7, 1.5, 0.2], [9, -4, -1, 4, 1.7, 1.5, 1.2]], np.float32)
    return [(turned, cars) for turned, _ in scenes_of(points, 2)]


def shrink(config):
    """A small patch of ground, small images and few proposals. Every score counts."""
    data, model = config.DATA_CONFIG, config.MODEL
    grid = next((step.VOXEL_SIZE for step in data.DATA_PROCESSOR if "VOXEL_SIZE" in step), [0.05])
    half = round(REACH / grid[0] / 32) * 32 * grid[0]
    data.POINT_CLOUD_RANGE[:2], data.POINT_CLOUD_RANGE[3:5] = [-half, -half], [half, half]
    for step in data.DATA_PROCESSOR:
        if step.NAME == "sample_points":
            step.NUM_POINTS.train = 4096
    for part in (model, model.get("DENSE_HEAD", {})):
        if "POST_PROCESSING" in part:
            part.POST_PROCESSING.SCORE_THRESH = 0.0
    if "ROI_HEAD" in model:
        model.ROI_HEAD.TARGET_CONFIG.ROI_PER_IMAGE = 8
        model.ROI_HEAD.NMS_CONFIG.TEST.NMS_POST_MAXSIZE = 16
    if "VTRANSFORM" in model:
        lift = model.VTRANSFORM
        lift.IMAGE_SIZE = data.CAMERA_CONFIG.IMAGE.FINAL_DIM = [32, 64]
        lift.FEATURE_SIZE = [4, 8]
        lift.XBOUND = lift.YBOUND = [-half, half + 1e-6, 0.3]


def without_gradient(detector):
    return [
        name
        for name, weight in detector.model.named_parameters()
        if weight.requires_grad and (weight.grad is None or not weight.grad.isfinite().all())
    ]


def sort_as_on_a_gpu(detector):
    """On the CPU, spconv's new sites mix the samples, which no second stage can take."""

    def sort(module, inputs, batch):
        for name, x in batch.get("multi_scale_3d_features", {}).items():
            if name != "x_conv1":
                rows = by_site(x)
                x = type(x)(x.features[rows], x.indices[rows], x.spatial_shape, x.batch_size)
                batch["multi_scale_3d_features"][name] = x

    if not torch.cuda.is_available():
        detector.model.backbone_3d.register_forward_hook(sort)


@pytest.mark.parametrize("name", CONFIGS)
def test_it_trains_and_predicts(ours, name):
    ours.build(name, scenes(), shrink).result()
    assert 0 < ours.call(Detector.train_step).result() < np.inf
    assert ours.call(without_gradient).result() == []
    ours.call(Detector.fit_norms).result()
    for boxes in ours.call(Detector.predict).result()[1]:
        assert len(boxes)
        assert np.isfinite(boxes).all()


@pytest.mark.parametrize("name", [name for name in CONFIGS if not name.startswith("Point")])
def test_it_predicts_what_it_does_on_spconv(ours, theirs, name):
    ours.submit(exact_dense_convolution).result()
    for process in (ours, theirs):
        process.build(name, scenes(), shrink).result()
    ours.call(Detector.fit_norms).result()
    share_weights({"mmsparse": ours, "spconv": theirs})
    theirs.call(sort_as_on_a_gpu).result()
    (features, boxes), (want_features, want_boxes) = (
        process.call(Detector.predict).result() for process in (ours, theirs)
    )
    np.testing.assert_allclose(features, want_features, atol=1e-3, rtol=1e-3)
    for got, want in zip(boxes, want_boxes, strict=True):
        assert share_matched(got, want, 0.005) >= 0.98
