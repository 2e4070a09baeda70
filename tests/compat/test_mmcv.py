"""mmcv-lite's own Python, on our stand-in for its compiled module."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from sparse_cases import random_coords
from torch.nn import functional as F
from torch.testing import assert_close

from mmsparse import ops
from mmsparse.compat import spconv
from mmsparse.compat.mmcv import ext

MMCV = importlib.util.find_spec("mmcv")
pytestmark = pytest.mark.skipif(not MMCV, reason="mmcv-lite is not installed")


@pytest.fixture
def wrapper(monkeypatch):
    """Runs one file of `mmcv.ops`. The whole package would register its layers for good."""
    monkeypatch.setitem(sys.modules, "mmcv._ext", ext)

    def load(name):
        path = Path(MMCV.origin).with_name("ops") / f"{name}.py"
        spec = importlib.util.spec_from_file_location(f"mmcv.ops.{name}", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


def assert_same_op(theirs, ours, *arguments):
    results = []
    for op in (theirs, ours):
        out = op(*arguments)
        out = out if isinstance(out, tuple) else (out,)
        leaves = [one for one in arguments if torch.is_tensor(one) and one.requires_grad]
        weight = torch.arange(out[0].numel()).view(out[0].shape).to(out[0]).sin()
        results.append((*out, *(torch.autograd.grad(out[0], leaves, weight) if leaves else ())))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def boxes_in(count, device):
    boxes = torch.rand(count, 7, device=device) * 3
    return boxes + torch.tensor([0, 0, -1, 0.5, 0.5, 0.5, -1], device=device)


def test_points_and_groups(wrapper, device):
    xyz, centres = torch.rand(2, 60, 3, device=device), torch.rand(2, 9, 3, device=device)
    features = torch.randn(2, 5, 60, device=device, requires_grad=True)
    near = ops.knn(3, xyz, centres).transpose(1, 2).contiguous()
    counts = torch.tensor([[60, 60], [9, 9]], dtype=torch.int32, device=device)
    stacked = torch.randn(120, 5, device=device, requires_grad=True)
    mixed = [torch.randn(2, 60, 4, 6, device=device, requires_grad=True) for _ in range(2)]
    scores = torch.rand(2, 9, 3, 4, device=device, requires_grad=True)
    for file, name, *arguments in [
        ("ball_query", "ball_query", 0.1, 0.3, 4, xyz, centres),
        ("ball_query", "ball_query", 0, 0.2, 4, xyz.view(-1, 3), centres.view(-1, 3), *counts),
        ("three_nn", "three_nn", centres, xyz),
        ("three_interpolate", "three_interpolate", features, near, torch.rand_like(centres)),
        ("gather_points", "gather_points", features, near[..., 1].contiguous()),
        ("assign_score_withk", "assign_score_withk", scores, *mixed, near.long()),
    ]:
        assert_same_op(getattr(wrapper(file), name), getattr(ops, name), *arguments)

    for arguments in [(features, near), (stacked, near.view(-1, 3), *counts)]:
        want = ops.grouping_operation(*arguments)
        out, grad = torch.empty_like(want), torch.empty_like(arguments[0])
        if len(arguments) == 2:
            ext.group_points_forward(features.detach(), near, out, b=2)
            ext.group_points_backward(out, near, grad, b=2)
        else:
            ext.stack_group_points_forward(
                stacked.detach(), counts[0], arguments[1], counts[1], out
            )
            ext.stack_group_points_backward(out, arguments[1], counts[1], counts[0], grad)
        assert_close((out, grad), (want, *torch.autograd.grad(want, arguments[0], out)))

    squares, found = torch.empty_like(centres), torch.empty_like(near)
    ext.knn_forward(xyz, centres, found, squares, b=2)
    assert_close((found, squares), (near, torch.cdist(centres, xyz).sort().values[..., :3] ** 2))
    by_distances = wrapper("furthest_point_sample").furthest_point_sample_with_dist
    distances = (xyz[:, None] - xyz[:, :, None]).square().sum(3)
    assert_close(by_distances(distances, 12), ops.furthest_point_sample(xyz, 12))


@pytest.mark.parametrize("reduction", ["max", "mean", "sum"])
def test_voxels(wrapper, device, reduction):
    points, grid = torch.rand(300, 4, device=device) * 5, ([1.0, 1, 2], [0.0, 0, 0, 4, 4, 4])
    for caps in [(3, 20), (-1, -1)]:
        assert_same_op(wrapper("voxelize").voxelization, ops.voxelization, points, *grid, *caps)
    cells = ops.voxelization(points, *grid, -1, -1)
    features = points.round().requires_grad_()  # with ties
    scatter = wrapper("scatter_points").dynamic_scatter
    assert_same_op(scatter, ops.dynamic_scatter, features, cells, reduction)
    _, coords, rows, counts = ext.dynamic_point_to_voxel_forward(points, cells, reduction)
    assert_close(F.pad(coords, (0, 0, 0, 1), value=-1)[rows], cells)
    assert counts.tolist() == rows[rows >= 0].bincount().tolist()


def test_boxes(wrapper, device):
    first, second, scores = (
        boxes_in(30, device),
        boxes_in(30, device),
        torch.rand(30, device=device),
    )
    flat = [one[:, [0, 1, 3, 4, 6]] for one in (first, second)]
    points = torch.rand(200, 3, device=device) * 3
    features = torch.randn(200, 4, device=device, requires_grad=True)
    for file, name, *arguments in [
        ("box_iou_rotated", "box_iou_rotated", *flat, "iof", False, False),
        ("box_iou_rotated", "box_iou_rotated", *flat, "iou", True),
        ("iou3d", "boxes_overlap_bev", first, second),
        ("iou3d", "nms3d", first, scores, 0.3),
        ("iou3d", "nms3d_normal", first, scores, 0.3),
        ("nms", "nms_rotated", flat[0], scores, 0.3, torch.arange(30, device=device) % 2),
        ("points_in_boxes", "points_in_boxes_cpu", points[None].cpu(), first[None].cpu()),
    ]:
        assert_same_op(getattr(wrapper(file), name), getattr(ops, name), *arguments)
    for mode in ("max", "avg"):
        pools = (one.RoIAwarePool3d(2, 16, mode) for one in (wrapper("roiaware_pool3d"), ops))
        pools = list(pools)
        assert_same_op(*pools, first, points, features)
        assert_same_op(*pools, first.half(), points.half(), features.half())
    pools = (one.RoIPointPool3d(8) for one in (wrapper("roipoint_pool3d"), ops))
    theirs, ours = (pool(points[None], features.detach()[None], first[None]) for pool in pools)
    assert_close(theirs, ours, check_dtype=False)


def test_upright_nms_counts_the_offset(wrapper, device):
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 10, 10]], device=device)
    nms, scores = wrapper("nms").nms, boxes.new_tensor([0.5, 0.9, 0.7])
    assert nms(boxes, scores, 0.4)[1].tolist() == [1, 2, 0]  # they overlap by a third
    assert nms(boxes, scores, 0.4, offset=1)[1].tolist() == [1, 2]  # and now by half


def test_the_differentiable_iou(wrapper, device):
    first, second = (boxes_in(200, device)[:, [0, 1, 3, 4, 6]] for _ in range(2))
    second[:20] = first[:20]
    second[20:30, :2] += 50
    got = wrapper("diff_iou_rotated").diff_iou_rotated_2d(first[None], second[None])[0]
    assert_close(got, ops.box_iou_rotated(first, second, aligned=True), rtol=0, atol=1e-3)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_focal_loss(wrapper, device, weighted):
    logits = (torch.randn(40, 3, device=device) * 5).requires_grad_()
    labels = torch.arange(40, device=device) % (3 if weighted else 4)
    weight = torch.rand(3, device=device) if weighted else None

    def plain(logits, labels, gamma, alpha, weight, _):
        true = F.one_hot(labels, 4)[:, :3].to(logits)
        entropy = F.binary_cross_entropy_with_logits(logits, true, reduction="none")
        loss = (
            entropy
            * (true - logits.sigmoid()).abs() ** gamma
            * torch.where(true > 0, alpha, 1 - alpha)
        )
        return loss if weight is None else loss * weight[labels, None]

    focal = wrapper("focal_loss").sigmoid_focal_loss
    assert_same_op(focal, plain, logits, labels, 1.5, 0.3, weight, "none")


def test_a_kernel_on_a_smaller_ones_pairs_uses_its_first_slices(wrapper, device):
    coords, functions = random_coords((5, 6, 7), 2, 150, device), wrapper("sparse_ops")
    features = torch.randn(150, 4, device=device, requires_grad=True)
    filters = torch.randn(3, 3, 3, 4, 5, device=device)
    _, *pairs = functions.get_indice_pairs(coords, 2, [5, 6, 7], [1, 3, 3], subm=True)
    layer = spconv.SubMConv3d(4, 5, (1, 3, 3), bias=False).to(device)
    layer.weight.data = filters[:1].permute(4, 0, 1, 2, 3).contiguous()
    want = layer(spconv.SparseConvTensor(features, coords, [5, 6, 7], 2)).features
    assert_close(functions.indice_conv(features, filters, *pairs, 150, subm=True), want)
    d_features, d_weight = torch.autograd.grad(want, [features, layer.weight], want)
    got = functions.indice_conv_backward(features, filters, want, *pairs, subm=True)
    d_filters = F.pad(d_weight.permute(1, 2, 3, 4, 0), (0,) * 9 + (2,))
    assert_close(got, [d_features, d_filters], rtol=1e-4, atol=1e-3)
    with pytest.raises(ValueError, match="9 kernel offsets"):
        functions.indice_conv(features, filters[:1, :1], *pairs, 150, subm=True)


def test_a_function_that_we_lack_says_so_when_called(wrapper):
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext, and has no softnms"):
        wrapper("nms").soft_nms(torch.rand(2, 4), torch.rand(2))
