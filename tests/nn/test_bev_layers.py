import math

import pytest
import torch

from mmsparse import nn, ops
from mmsparse.ops.reference import spline as reference
from mmsparse.registry import MODELS

RANGE, VOXEL = (-8.0, -4.0, -2.0, 8.0, 6.0, 2.0), (0.5, 1.0, 2.0)


def coordinate_map(device):
    """(1, 2, 10, 32), holding the x and y of each cell's centre."""
    y, x = ops.identity_grid((10, 32), device=device).unbind(-1)
    return torch.stack([(x + 0.5) * 0.5 - 8, y + 0.5 - 4])[None]


def frustum(channels, dtype=torch.float32):
    features, depth = torch.randn(2, 3, channels, 4, 5), torch.rand(2, 3, 7, 4, 5)
    points = torch.randn(2, 3, 7, 4, 5, 3) * torch.tensor([6, 3, 1.5])
    points[0, 0, :3, 0, 0, 0] = torch.tensor([math.nan, math.inf, -1e30])
    points[1, 0] /= 50  # a crowded cell
    return features.to(dtype), depth.to(dtype), points


def test_grid_layers_build_from_configs(device):
    options = {"interpolation": [3, "linear"], "bound": "dft", "extrapolate": True}
    field, grid = torch.randn(2, 3, 4, 5, device=device), torch.rand(2, 4, 5, 2, device=device) * 7
    pull = MODELS.build({"type": "GridPull", **options, "prefilter": True})
    assert torch.equal(pull(field, grid), ops.grid_pull(field, grid, **options, prefilter=True))
    push = MODELS.build({"type": "GridPush", "shape": [6, 7], **options})
    torch.testing.assert_close(push(field, grid), ops.grid_push(field, grid, (6, 7), **options))
    assert push(field, grid, (2, 9)).shape == (2, 3, 2, 9)


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_boxes_are_sampled_at_their_centres_and_faces(interpolation, device):
    config = {"type": "BEVBoxSampler", "point_range": RANGE, "interpolation": interpolation}
    boxes = [[1, 2, 0, 4, 2, 1, math.pi / 2], [1, 0, 0, 4, 2, 1, 0], [30, 0, 0, 4, 2, 1, 0]]
    boxes = torch.tensor([boxes], device=device, requires_grad=True)
    out = MODELS.build(config)(coordinate_map(device), boxes)
    want = [
        [[1, 2], [1, 4], [1, 0], [0, 2], [2, 2]],
        [[1, 0], [3, 0], [-1, 0], [1, 1], [1, -1]],
        [[0, 0]] * 5,
    ]
    torch.testing.assert_close(out, torch.tensor([want]).to(out))
    (grad,) = torch.autograd.grad(out[0, 1, 1].sum(), boxes)
    torch.testing.assert_close(grad[0, 1], torch.tensor([1, 1, 0, 0.5, 0, 0, 2]).to(out))
    assert nn.BEVBoxSampler(RANGE)(coordinate_map(device), boxes[:, :0]).shape == (1, 0, 5, 2)


def test_driving_forwards_moves_the_map_backwards(device):
    bev, motion = torch.randn(2, 3, 10, 32, device=device), torch.eye(4).double().repeat(2, 1, 1)
    motion[1, 0, 3] = -1.5
    out = MODELS.build({"type": "BEVWarp", "point_range": RANGE})(bev, motion.to(device))
    torch.testing.assert_close(out[0], bev[0])
    torch.testing.assert_close(out[1], torch.nn.functional.pad(bev[1, ..., 3:], (0, 3)))


def test_a_warped_cell_holds_what_moved_into_it(device):
    cos, sin = math.cos(0.3), math.sin(0.3)
    motion = torch.tensor([[[cos, -sin, 0.7], [sin, cos, -0.4], [0, 0, 1]]], device=device)
    places = coordinate_map(device)
    with torch.autocast(device, torch.bfloat16):
        earlier = nn.BEVWarp(RANGE)(places, motion)
    moved = torch.einsum("ij,bjyx->biyx", motion[0, :2, :2], earlier) + motion[:, :2, 2, None, None]
    torch.testing.assert_close(moved[..., 3:7, 8:24], places[..., 3:7, 8:24])


def test_motion_gets_gradients():
    motion = (torch.eye(3) + 0.03 * torch.randn(1, 3, 3)).double().requires_grad_()
    bev = torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(nn.BEVWarp(RANGE, "cubic"), (bev, motion), fast_mode=True)


@pytest.mark.parametrize("channels", [5, 16, 40])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-9), (torch.float32, 1e-4), (torch.float16, 2e-2), (torch.bfloat16, 1e-1)],
    ids=str,
)
def test_bev_pool_matches_the_reference(channels, dtype, tolerance, kernel_device):
    def results(pool, features, depth, points):
        out = pool(features.requires_grad_(), depth.requires_grad_(), points)
        return out, *torch.autograd.grad(out, (features, depth), grad.to(out))

    features, depth, points = frustum(channels, dtype)
    grad = torch.randn(2, 2 * channels, 10, 32).to(dtype)
    layer = MODELS.build({"type": "BEVPool", "voxel_size": VOXEL, "point_range": RANGE})
    got = results(layer, *(tensor.to(kernel_device) for tensor in (features, depth, points)))
    want = results(
        lambda *given: reference.bev_pool(*given, VOXEL, RANGE),
        *(tensor.detach().double() for tensor in (features, depth, points)),
    )
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype is dtype
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=tolerance, atol=tolerance)


def test_frustum_cells_can_be_kept(device):
    features, depth, points = (tensor.to(device) for tensor in frustum(4))
    layer = nn.BEVPool(VOXEL, RANGE)
    cells = layer.cells(points)
    for scale in (1, 2):
        assert torch.equal(
            layer(features * scale, depth, cells), layer(features, depth, points) * scale
        )
    assert layer(features[:0], depth[:0], points[:0]).shape == (0, 8, 10, 32)


def test_layers_trace_whole_for_any_batch_size(compiler):
    def run(bev, motion, boxes, grid):
        warped = warp(bev, motion)
        return sampler(warped, boxes).sum() + push(pull(warped, grid), grid).square().sum()

    warp, sampler = nn.BEVWarp(RANGE), nn.BEVBoxSampler(RANGE, "cubic", prefilter=True)
    pull, push = nn.GridPull([1, "cubic"]), nn.GridPush((6, 7), 2, "dft", prefilter=True)
    traced = torch.compile(run, backend="eager", fullgraph=True, dynamic=True)
    for batch, stance in ((11, "default"), (9, "fail_on_recompile")):
        bev = torch.randn(batch, 10, 32, 4).permute(0, 3, 1, 2).requires_grad_()
        others = torch.eye(3).repeat(batch, 1, 1), torch.rand(batch, 6, 7), torch.rand(1, 5, 8, 2)
        with torch.compiler.set_stance(stance):
            results = traced(bev, *others), run(bev, *others)
        torch.testing.assert_close(*((out, *torch.autograd.grad(out, bev)) for out in results))


def test_bad_arguments_are_named():
    features, depth, points = frustum(4)
    bev = torch.zeros(2, 3, 4, 5)
    for message, attempt in [
        ("interpolation must be", lambda: nn.GridPull("bicubic")),
        ("point_range must be", lambda: nn.BEVWarp((0, 0, 0, 1, 0, 1))),
        ("sizes must be positive", lambda: nn.BEVPool((1, 0, 1), RANGE)),
        ("motion must have shape", lambda: nn.BEVWarp(RANGE)(bev, torch.eye(4))),
        ("bev must have shape", lambda: nn.BEVWarp(RANGE)(bev[0], torch.eye(4)[None])),
        ("boxes must have shape", lambda: nn.BEVBoxSampler(RANGE)(bev, torch.zeros(2, 1, 5))),
        ("cells need depth", lambda: nn.BEVPool(VOXEL, RANGE)(features[1:], depth, points)),
        ("points must have shape", lambda: nn.BEVPool(VOXEL, RANGE)(features, depth, depth)),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
