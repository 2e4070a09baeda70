"""The stand-ins for OpenPCDet's and BEVFusion's extensions, called as their own Python does."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mmsparse.compat.openpcdet import (
    bev_pool,
    ingroup_inds,
    iou3d_nms,
    roiaware_pool3d,
    roipoint_pool3d,
    rotate_iou,
)
from mmsparse.compat.openpcdet import pointnet2_batch as batched
from mmsparse.compat.openpcdet import pointnet2_stack as stacked
from mmsparse.ops.reference import boxes as box_reference
from mmsparse.ops.reference import rois as roi_reference
from mmsparse.ops.reference import search

FOOTPRINT = [0, 1, 3, 4, 6]


@pytest.fixture(autouse=True)
def on_the_device(device):
    with torch.device(device):
        yield


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def counts(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_boxes(*shape):
    return torch.rand(*shape, 7) * torch.tensor([3, 3, 3, 2, 2, 2, 7])


def lowered(boxes):
    return boxes - boxes[..., 5:6] * torch.tensor([0, 0, 0.5, 0, 0, 0, 0])


def filled(out, function, *arguments):
    function(*arguments, out)
    return out


def gradient(out, features):
    grad = torch.randn_like(out).contiguous()
    return grad, torch.autograd.grad(out, features, grad)[0]


def test_overlaps():
    a, b = random_boxes(20), random_boxes(20)
    areas = box_reference.boxes_overlap_bev(a, b)
    ious = box_reference.box_iou_rotated(a[:, FOOTPRINT], b[:, FOOTPRINT])
    for function, want in (
        (iou3d_nms.boxes_overlap_bev_gpu, areas),
        (iou3d_nms.boxes_aligned_overlap_bev_gpu, areas.diag()[:, None]),
        (iou3d_nms.paired_boxes_overlap_bev_gpu, areas.diag()[:, None]),
        (iou3d_nms.boxes_iou_bev_gpu, ious),
        (iou3d_nms.boxes_iou_bev_cpu, ious),
        (iou3d_nms.boxes_aligned_iou_bev_cpu, ious.diag()[:, None]),
    ):
        assert_close(filled(torch.empty_like(want), function, a, b), want)


@pytest.mark.parametrize("count", [0, 40])
def test_nms_takes_sorted_boxes_and_writes_to_the_cpu(count):
    boxes, scores = random_boxes(count), -torch.arange(float(count))
    for function, reference in (
        (iou3d_nms.nms_gpu, box_reference.nms3d),
        (iou3d_nms.nms_normal_gpu, box_reference.nms3d_normal),
    ):
        keep = torch.empty(count, dtype=torch.int64, device="cpu")
        kept = function(boxes, keep, 0.1)
        assert keep[:kept].tolist() == reference(boxes, scores, 0.1).tolist()


@pytest.mark.parametrize(("criterion", "want"), [(-1, 2 / 24), (0, 2 / 2), (1, 2 / 24), (2, 2)])
def test_the_overlaps_of_the_kitti_evaluation(criterion, want):
    boxes = np.array([[0, 0, 12, 2, np.pi / 4]])
    queries = np.array(
        [[2, -2, 2, 1, np.pi / 4], [2, 2, 2, 1, np.pi / 4], [0, 0, 24, 2, np.pi / 4]]
    )
    larger = {-1: 0.5, 0: 0.5, 1: 1, 2: 24}[criterion]
    got = rotate_iou.rotate_iou_gpu_eval(boxes, queries, criterion)
    np.testing.assert_allclose(got, [[want, 0, larger]], rtol=1e-5)


def test_a_box_is_centred_and_its_sides_have_a_margin():
    box = torch.tensor([[0, 0, 5, 2, 4, 2, 0.0]])
    points = torch.tensor([[0, 0, 4], [0, 0, 6.005], [1, 0, 5], [1.005, 0, 5], [0, 2.02, 5]])
    first = filled(ints(1, 5), roiaware_pool3d.points_in_boxes_gpu, box[None], points[None])
    assert first.tolist() == [[0, -1, 0, -1, -1]]
    flags = filled(ints(1, 5), roiaware_pool3d.points_in_boxes_cpu, box, points)
    assert flags.tolist() == [[1, 0, 1, 1, 0]]


@pytest.mark.parametrize(("code", "mode"), [(0, "max"), (1, "avg")])
def test_roi_aware_pooling(code, mode):
    rois, points = random_boxes(4), torch.rand(300, 3) * 3
    features = torch.randn(300, 5, requires_grad=True)
    want = roi_reference.roiaware_pool3d(lowered(rois), points, features, (2, 1, 3), 4, mode)
    argmax, lists, pooled = ints(*want.shape), ints(4, 2, 1, 3, 4), torch.zeros(want.shape)
    roiaware_pool3d.forward(rois, points, features, argmax, lists, pooled, code)
    assert_close(pooled, want)
    (grad, want_grad), got_grad = gradient(want, features), torch.zeros(300, 5)
    roiaware_pool3d.backward(lists, argmax, grad, got_grad, code)
    assert_close(got_grad, want_grad)


def test_roi_point_pooling():
    boxes, points, features = random_boxes(2, 6), torch.rand(2, 60, 3) * 3, torch.randn(2, 60, 2)
    got = torch.zeros(2, 6, 8, 5), ints(2, 6)
    roipoint_pool3d.forward(points, boxes, features, *got)
    assert_close(got, roi_reference.roipoint_pool3d(points, features, lowered(boxes), 8))


def test_batched_searches():
    xyz, centres = torch.rand(2, 50, 3), torch.rand(2, 9, 3)
    balls = filled(ints(2, 9, 4), batched.ball_query_wrapper, 2, 50, 9, 0.2, 4, centres, xyz)
    picks = filled(ints(2, 7), batched.farthest_point_sampling_wrapper, 2, 50, 7, xyz, None)
    squares, nearest = torch.zeros(2, 9, 3), ints(2, 9, 3)
    batched.three_nn_wrapper(2, 9, 50, centres, xyz, squares, nearest)
    for b in range(2):
        assert_close(balls[b], search.in_ball(0, 0.2, 4, xyz[b], centres[b]).clamp(min=0))
        assert_close(picks[b], search.furthest_points(xyz[b], 7))
        assert_close((nearest[b], squares[b].sqrt()), search.nearest(3, xyz[b], centres[b]))


@pytest.mark.parametrize("name", ["gather_points", "group_points", "three_interpolate"])
def test_batched_gathers(name):
    features = torch.randn(2, 4, 9, requires_grad=True)
    tables = [torch.randint(9, (2, 5) if name == "gather_points" else (2, 5, 3)).int()]
    want = torch.stack([cloud[:, rows] for cloud, rows in zip(features, tables[0], strict=True)])
    if name == "three_interpolate":
        tables.append(torch.rand(2, 5, 3))
        want = (want * tables[1][:, None]).sum(3)
    forward, backward = (getattr(batched, f"{name}{end}_wrapper") for end in ("", "_grad"))
    assert_close(filled(torch.zeros(want.shape), forward, 2, 4, 9, 5, features, *tables), want)
    grad, want_grad = gradient(want, features)
    assert_close(filled(torch.zeros(2, 4, 9), backward, 2, 4, 9, 5, grad, *tables), want_grad)


def test_stacked_searches():
    xyz, centres = torch.rand(50, 3), torch.rand(9, 3)
    clouds = centres, counts(6, 3), xyz, counts(20, 30)
    balls = filled(ints(9, 4), stacked.ball_query_wrapper, 2, 9, 0.3, 4, *clouds)
    squares, nearest, picks = torch.zeros(9, 3), ints(9, 3), ints(9)
    stacked.three_nn_wrapper(*clouds, squares, nearest)
    stacked.stack_farthest_point_sampling_wrapper(xyz, None, counts(20, 30), picks, counts(6, 3))
    for rows, own in ((slice(0, 20), slice(0, 6)), (slice(20, 50), slice(6, 9))):
        want = search.in_ball(0, 0.3, 4, xyz[rows], centres[own])
        want[:, 1:].clamp_(min=0)
        assert_close(balls[own], want)
        got = nearest[own] - rows.start, squares[own].sqrt()
        assert_close(got, search.nearest(3, xyz[rows], centres[own]))
        assert_close(picks[own] - rows.start, search.furthest_points(xyz[rows], len(want)))


def test_voxel_query():
    xyz, centres, coords = torch.rand(50, 3), torch.rand(9, 3), torch.randint(2, (9, 4)).int()
    table = torch.randint(-20, 50, (2, 3, 4, 5)).int().clamp(min=-1)
    sizes = 9, 3, 4, 5, 6, 0.6, 0, 1, 2
    got = filled(ints(9, 6), stacked.voxel_query_wrapper, *sizes, centres, xyz, coords, table)
    assert_close(got, roi_reference.voxel_query((0, 1, 2), 0.6, 6, xyz, centres, coords, table))


def test_stacked_gathers():
    features, local = torch.randn(9, 2, requires_grad=True), torch.randint(4, (7, 3)).int()
    points, centres, weight = counts(4, 5), counts(2, 5), torch.rand(7, 3)
    rows = local + counts(0, 0, 4, 4, 4, 4, 4)[:, None]

    want = features[rows].transpose(1, 2)
    given = 2, 7, 2, 3, features, points, local, centres
    assert_close(filled(torch.zeros(7, 2, 3), stacked.group_points_wrapper, *given), want)
    grad, want_grad = gradient(want, features)
    given = 2, 7, 2, 9, 3, grad, local, centres, points
    assert_close(filled(torch.zeros(9, 2), stacked.group_points_grad_wrapper, *given), want_grad)

    want = (features[rows] * weight[..., None]).sum(1)
    got = filled(torch.zeros(7, 2), stacked.three_interpolate_wrapper, features, rows, weight)
    assert_close(got, want)
    grad, want_grad = gradient(want, features)
    got = filled(torch.zeros(9, 2), stacked.three_interpolate_grad_wrapper, grad, rows, weight)
    assert_close(got, want_grad)


def test_members_are_numbered_within_their_group():
    groups = torch.tensor([7, 2, 7, 7, 0, 2])
    ranks = filled(torch.empty_like(groups), ingroup_inds.forward, groups)
    assert ranks.tolist() == [0, 0, 1, 2, 0, 1]


def test_bev_pool():
    batch, depth, height, width = sizes = 2, torch.tensor(3), torch.tensor(4), torch.tensor(5)
    drawn = torch.stack([torch.randint(int(n), (90,)) for n in (height, width, depth, batch)], 1)
    cells, lengths = drawn.unique(dim=0, return_counts=True)
    cells, x = cells.repeat_interleave(lengths, 0), torch.randn(90, 6, requires_grad=True)
    h, w, d, b = cells.T
    want = torch.zeros(2, 3, 4, 5, 6).index_put((b, d, h, w), x, accumulate=True)
    runs = cells.int(), lengths.int(), (lengths.cumsum(0) - lengths).int(), *sizes
    assert_close(bev_pool.bev_pool_forward(x, *runs), want)
    grad, want_grad = gradient(want, x)
    assert_close(bev_pool.bev_pool_backward(grad, *runs), want_grad)


def test_vector_pooling_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="has no vector_pool_wrapper"):
        stacked.vector_pool_wrapper()
