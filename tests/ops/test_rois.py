"""RoI-aware pooling, RoI point pooling and the voxel query, against their references."""

import math

import pytest
import torch
from torch.testing import assert_close

from mmsparse import ops
from mmsparse.ops.reference import boxes as box_reference
from mmsparse.ops.reference import rois as reference


def scene(device, *batch, points=700, boxes=5, dtype=torch.float32):
    rois = torch.rand(*batch, boxes, 7) * torch.tensor([2, 2, 1, 3, 3, 2, 7.0])
    rois[..., :1, 0] += 50  # holds nothing
    return rois.to(device, dtype), (torch.rand(*batch, points, 3) * 3).to(device, dtype)


def with_gradient(pooled, features):
    weights = torch.arange(pooled.numel(), device=pooled.device).view_as(pooled).sin()
    return pooled, torch.autograd.grad(pooled, features, weights.to(pooled.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize(("cells", "most"), [(1, 128), ((2, 3, 4), 4), (2, 2)])
def test_cells_pool_their_first_points(device, dtype, mode, cells, most):
    rois, points = scene(device, dtype=dtype)
    features = torch.randint(-9, 2, (len(points), 35)).to(points).requires_grad_()  # with ties
    got = ops.RoIAwarePool3d(cells, most, mode)(rois, points, features)
    want = reference.roiaware_pool3d(rois, points, features, cells, most, mode)
    assert want.any()
    assert_close(with_gradient(got, features), with_gradient(want, features))


def test_cells_turn_with_the_box_and_its_top_face_is_inside(device):
    rois = torch.tensor([[10, 0, 1, 4, 2, 2, math.pi / 2]], device=device)
    points = torch.tensor([[10.5, 1.5, 3], [9.5, -1, 1], [10, 0, 0.9], [11.5, 0, 2]], device=device)
    features = torch.tensor([[-1.0], [2], [3], [4]], device=device)
    want = torch.zeros(1, 2, 2, 2, 1, device=device)
    want[0, 1, 0, 1], want[0, 0, 1, 0] = -1, 2
    assert_close(ops.roiaware_pool3d(rois, points, features, 2), want)


def test_nan_wins_a_maximum_and_unusable_boxes_hold_nothing(device):
    rois = torch.tensor([[0, 0, -1, 2, 2, 2, 0.0]], device=device).repeat(3, 1)
    rois[1, 3], rois[2, 6] = 0, math.inf
    features = torch.tensor([[1, -math.inf], [math.nan, -math.inf], [2, -math.inf]], device=device)
    got = ops.roiaware_pool3d(rois, torch.zeros(3, 3, device=device), features, 1).view(3, 2)
    assert_close(got, got.new_tensor([[math.nan, -math.inf], [0, 0], [0, 0]]), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_pooling_keeps_the_type_of_the_features(device, dtype):
    rois, points = scene(device)
    features = torch.randn(len(points), 3).to(device, dtype)
    want = ops.roiaware_pool3d(rois, points, features.float(), 2, mode="avg").to(dtype)
    assert_close(ops.roiaware_pool3d(rois, points, features, 2, mode="avg"), want)


@pytest.mark.parametrize(("points", "boxes"), [(0, 3), (9, 0)])
def test_no_points_or_no_boxes(device, points, boxes):
    rois, xyz = scene(device, points=points, boxes=boxes)
    features = torch.randn(points, 2, device=device, requires_grad=True)
    pooled, (grad,) = with_gradient(ops.roiaware_pool3d(rois, xyz, features, 2), features)
    assert_close((pooled, grad), (xyz.new_zeros(boxes, 2, 2, 2, 2), torch.zeros_like(features)))
    got = ops.roipoint_pool3d(xyz[None], features[None], rois[None], 4)
    assert_close(got, (xyz.new_zeros(1, boxes, 4, 5), xyz.new_ones(1, boxes).int()))


@pytest.mark.parametrize("count", [1, 16, 300])
def test_boxes_take_their_first_points_in_turn(device, count):
    boxes, points = scene(device, 2)
    features = torch.randn(2, points.shape[1], 5, device=device, requires_grad=True)
    got, empty = ops.RoIPointPool3d(count)(points, features, boxes)
    want, want_empty = reference.roipoint_pool3d(points, features, boxes, count)
    assert_close(empty, want_empty)
    assert 0 < empty.sum() < empty.numel()
    assert_close(with_gradient(got, features), with_gradient(want, features), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("reach", "radius", "count"), [((1, 2, 3), 1.0, 4), ((4, 4, 4), 1.5, 40), ((0, 0, 0), 0.0, 2)]
)
def test_voxel_query(device, dtype, reach, radius, count):
    cells = (torch.rand(2, 5, 9, 11) < 0.4).nonzero()
    cells = cells[torch.randperm(len(cells))]
    table = torch.full((2, 5, 9, 11), -1).index_put_(tuple(cells.T), torch.arange(len(cells)))
    coords = torch.stack([torch.randint(-3, high + 3, (300,)) for high in table.shape], 1)
    coords[20:, 0] %= 2
    # Both lie on one lattice, so that many distances equal the radius.
    xyz, centres = (rows[:, 1:].flip(1).to(device, dtype) / 2 for rows in (cells, coords))
    arguments = reach, radius, count, xyz, centres, coords.to(device), table.to(device)
    want = reference.voxel_query(*arguments)
    assert 0 < (want[:, 0] < 0).sum() < len(want)
    assert_close(ops.voxel_query(*arguments), want)


def test_shared_areas_and_unturned_nms(device):
    boxes, others = scene(device, boxes=40)[0], scene(device, boxes=40)[0]
    boxes[1, 3], boxes[2, 4] = -1, math.inf
    for aligned in (False, True):
        want = box_reference.boxes_overlap_bev(boxes.nan_to_num(posinf=0), others, aligned)
        assert_close(ops.boxes_overlap_bev(boxes, others, aligned), want)
    scores = torch.rand(40, device=device)
    kept = ops.nms3d_normal(others, scores, 0.2)
    assert_close(kept, box_reference.nms3d_normal(others, scores, 0.2))
    assert kept.tolist() != ops.nms3d(others, scores, 0.2).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_size": (2, 2)}, "one number or three"),
        ({"out_size": 0}, "out_size must be at least 1"),
        ({"out_size": 2, "mode": "sum"}, "'max' or 'avg'"),
        ({"out_size": 2, "max_pts_per_voxel": 1}, "max_pts_per_voxel must be at least 2"),
    ],
)
def test_bad_options_are_named(options, message):
    rois, points = scene("cpu")
    with pytest.raises(ValueError, match=message):
        ops.roiaware_pool3d(rois, points, points, **options)


def test_a_cuda_graph_captures_them(gpu):
    rois, points = scene("cuda")
    features = torch.randn(len(points), 4, device="cuda", requires_grad=True)
    table = torch.randint(-700, 700, (1, 4, 4, 4), device="cuda")
    coords = torch.nn.functional.pad(points.int(), (1, 0))

    def work():
        return (
            with_gradient(ops.roiaware_pool3d(rois, points, features, 3), features),
            ops.roipoint_pool3d(points[None], features[None], rois[None], 8),
            ops.voxel_query((1, 1, 1), 2.0, 4, points, points, coords, table),
            ops.boxes_overlap_bev(rois, rois),
        )

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        got = work()
    points.copy_(points.flip(0))
    graph.replay()
    assert_close(got, work(), atol=0, rtol=0)
