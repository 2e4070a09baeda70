import copy

import numpy as np
import pytest
import torch
from toy_configs import pointpillars

from mmsparse.models import Batch
from mmsparse.registry import MODELS


def pillars_of(model, *counts):
    rng = np.random.default_rng(len(counts))
    clouds = [rng.uniform([-3, -9, -2, 0], [3, 0, 0, 1], (count, 4)) for count in counts]
    return model.voxelize(Batch.pack([{"points": cloud} for cloud in clouds]))


def plain_encoder(encoder, pillars):
    """A pillar at a time, and then torch's own norm over every slot."""
    features = torch.zeros(*pillars.points.shape[:2], 10)
    for out, points, (_, _, y, x), count in zip(
        features, *(t.cpu() for t in pillars[:3]), strict=True
    ):
        xyz = points[:count, :3]
        offsets = xyz - torch.tensor([0.8 * x - 12.4, 0.8 * y - 9.2, -1])
        out[:count] = torch.cat([offsets, points[:count, 3:], xyz - xyz.mean(0), offsets], 1)
    rows = encoder.norm(encoder.linear(features).transpose(1, 2)).relu().max(2).values
    maps, (sample, _, y, x) = torch.zeros(2, 16, 24, 32), pillars.coords.cpu().long().T
    maps[sample, :, y, x] = rows
    return maps


@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_statistics_are_a_plain_norms(device, training):
    model = MODELS.build(pointpillars().model).train(training)
    model.middle_encoder.norm.weight.data.normal_()  # negative scales turn the maximum round
    model.middle_encoder.norm.bias.data.normal_()
    plain, weights = copy.deepcopy(model.middle_encoder), torch.randn(2, 16, 24, 32)
    pillars, results = pillars_of(model.to(device), 300, 40), []
    assert {1, 5} <= set(pillars.num_points.tolist())
    for encoder, maps in (
        (model.middle_encoder, model.middle_encoder(pillars).cpu()),
        (plain, plain_encoder(plain, pillars)),
    ):
        gradients = torch.autograd.grad((maps * weights).sum(), list(encoder.parameters()))
        results.append((maps, gradients, encoder.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_device=False)


def test_the_network_exports_as_plain_torch_for_any_number_of_pillars():
    model = MODELS.build(pointpillars().model).eval()
    traced, other = pillars_of(model, 50), pillars_of(model, 200)
    rows = {0: torch.export.Dim("pillars")}
    shapes = (type(traced)(rows, rows, rows, None),)
    program = torch.export.export(model, (traced,), dynamic_shapes=shapes)
    called = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert all(name.startswith(("aten.", "<built-in")) for name in called)
    torch.testing.assert_close(program.module()(other), model(other))


def test_a_pillar_must_span_the_range():
    with pytest.raises(ValueError, match=r"z of voxel_size must be 2\.4, not 0\.2"):
        MODELS.build(pointpillars(voxel_size=[0.8, 0.8, 0.2]).model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("values", [3, 4, 6])
def test_inference_as_one_op_equals_plain_torch(device, dtype, values):
    model = MODELS.build(pointpillars().model | {"in_channels": values}).eval().to(device)
    encoder = model.middle_encoder
    for state in (encoder.norm.weight.data, encoder.norm.bias.data, encoder.norm.running_mean):
        state.normal_()
    encoder.norm.running_var.uniform_(0.1, 2)
    points = torch.rand(340, values, device=device) * 6 - 3
    pillars = model.voxelize_points(points, torch.arange(340, device=device) // 300, 2)
    pillars = pillars._replace(  # with a spare row, whose cell is that of a pillar
        points=torch.cat([pillars.points, 0 * pillars.points[:1]]),
        coords=torch.cat([pillars.coords, pillars.coords[:1]]),
        num_points=torch.cat([pillars.num_points, 0 * pillars.num_points[:1]]),
    )
    assert {0, 1, 5} <= set(pillars.num_points.tolist())
    if values > 3:
        pillars.points[1, 0, 3] = torch.nan
    want = encoder(pillars).detach()
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, dtype is torch.bfloat16):
        got = encoder(pillars)
    torch.testing.assert_close(got, want.to(dtype), equal_nan=True, check_stride=True)


def test_statistics_survive_a_value_far_from_zero(device):
    model = MODELS.build(pointpillars().model).to(device)
    encoder, pillars = model.middle_encoder, pillars_of(model, 20000)
    assert (pillars.num_points == pillars.points.shape[1]).all()
    pillars.points[..., 3] += 3e4
    encoder.norm.momentum = 1
    wide = copy.deepcopy(encoder).double()
    with torch.autocast(device, torch.bfloat16):
        encoder(pillars)
    wide(pillars._replace(points=pillars.points.double()))
    torch.testing.assert_close(
        encoder.norm.running_var, wide.norm.running_var.float(), rtol=1e-3, atol=0
    )
