import math

import pytest
import torch
from comparisons import assert_equal
from op_vectors import check_vectors
from project_files import VECTORS
from torch.testing import assert_close
from torch_settings import on_thread_counts

from mmsparse import ops
from mmsparse.ops.reference import boxes as reference

FOOTPRINT = [0, 1, 3, 4, 6]
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def random_boxes(*shape, spread=10.0, dtype=torch.float32):
    low, span = [0, 0, 0, 0.5, 0.5, 0.5, -7], [spread, spread, 2, 4, 2, 2, 14]
    return torch.rand(*shape, 7, dtype=dtype) * torch.tensor(span) + torch.tensor(low)


@dtypes
@pytest.mark.parametrize(
    "name",
    [
        "box_iou_rotated",
        "boxes_iou3d",
        "nms_rotated",
        "nms3d",
        "points_in_boxes_part",
        "points_in_boxes_all",
    ],
)
def test_stored_vectors(device, dtype, name):
    path = VECTORS / "boxes.npz"
    check_vectors(path, name, getattr(ops, name), device, dtype)
    check_vectors(path, name, getattr(reference, name), "cpu", dtype)


@dtypes
@pytest.mark.parametrize("lattice", [False, True])
def test_overlaps_match_the_reference(device, dtype, lattice):
    a, b = random_boxes(150, dtype=dtype), random_boxes(131, dtype=dtype)
    if lattice:  # many shared edges and corners
        for boxes in (a, b):
            boxes.ceil_()[:, 6] *= math.pi / 4
    got = ops.boxes_iou3d(a.to(device), b.to(device))
    assert_close(got.cpu(), reference.boxes_iou3d(a, b))
    assert (got > 0).sum() > 1000
    a, b = a[:, FOOTPRINT], b[:, FOOTPRINT]
    for first, options in [
        (a, {}),
        (a[:40], {"mode": "iof", "clockwise": False}),
        (a[:131], {"aligned": True}),
    ]:
        got = ops.box_iou_rotated(first.to(device), b.to(device), **options)
        assert_close(got.cpu(), reference.box_iou_rotated(first, b, **options))


@dtypes
def test_a_box_against_itself_gives_one(device, dtype):
    box = torch.tensor([[0, 0, 180.6422271729, 136.3633728027, 0.9559648633]], dtype=dtype)
    wider = box + torch.tensor([0, 0, 1, 0, 0])
    got = ops.box_iou_rotated(box.to(device), torch.cat([box, wider]).to(device))
    assert got[0].tolist() == [1, pytest.approx(180.6422271729 / 181.6422271729)]
    for scale in (1e-4, 1, 1e30):
        boxes = (random_boxes(500, dtype=dtype)[:, FOOTPRINT] * scale).to(device)
        assert (ops.box_iou_rotated(boxes, boxes, aligned=True) == 1).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e300])
def test_unusable_boxes_overlap_nothing(device, value):
    good = torch.tensor([[0, 0, 0, 2, 2, 2, 0.3]], dtype=torch.float64, device=device)
    bad = good.repeat(9, 1)
    bad.diagonal().fill_(value)
    bad[7, 3:5], bad[8, 3] = -2, 0
    both = torch.cat([good, bad])
    assert ops.boxes_iou3d(both, both).nonzero().tolist() == [[0, 0]]
    inside = ops.points_in_boxes_all(good.new_tensor([[[0, 0, 1], [value, 0, 1]]]), both[None])
    assert inside.nonzero().tolist() == [[0, 0, 0]]
    kept = ops.nms3d(both, both.new_ones(10), 0.5)
    assert kept.tolist() == [0, 1, 2, 4, 5, 7, 8, 9]  # z and dz play no part


@dtypes
@pytest.mark.parametrize(("count", "threshold"), [(31, 0.0), (32, 0.1), (65, 0.3), (700, 0.05)])
def test_nms_matches_the_reference(device, dtype, count, threshold):
    boxes = random_boxes(count, spread=count**0.5, dtype=dtype)
    scores = torch.randint(50, (count,)).to(dtype)  # with ties
    rows, keep = reference.nms_rotated(boxes[:, FOOTPRINT], scores, threshold)
    assert 1 < len(keep) < count
    boxes, scores = boxes.to(device), scores.to(device)
    assert_equal(ops.nms_rotated(boxes[:, FOOTPRINT], scores, threshold), (rows, keep))
    assert_equal(ops.nms3d(boxes, scores, threshold), keep)


def test_nms_of_a_long_chain_keeps_every_other_box(device):
    count = 9001
    place = torch.randperm(count)
    boxes = torch.tensor([0, 0, 0, 1.5, 1, 1, 0]).repeat(count, 1)
    boxes[:, 0] = place
    # The even places come first, so each odd one is suppressed from far up the order.
    scores = -(place + place % 2 * count).float()
    keep = ops.nms3d(boxes.to(device), scores.to(device), 0.1)
    assert_equal(place[keep.cpu()], torch.arange(0, count, 2))


def test_nms_keeps_a_box_exactly_at_the_threshold(device):
    boxes = torch.tensor([[0.0, 0, 3, 1, 0], [1, 0, 3, 1, 0]], device=device)
    scores = torch.ones(2, device=device)
    assert ops.nms_rotated(boxes, scores, 0.5)[1].tolist() == [0, 1]
    assert ops.nms_rotated(boxes, scores, 0.499)[1].tolist() == [0]


@dtypes
@pytest.mark.parametrize("kind", ["plain", "thin", "nested", "far", "turned", "tiny", "huge"])
def test_nms_decides_as_float64_however_close_the_threshold(device, dtype, kind):
    """Pairs are judged in float32 where its rounding cannot matter, and only there."""
    first = random_boxes(60, dtype=torch.float64)[:, FOOTPRINT]
    first[:, 3] *= 1e-5 if kind == "thin" else 1
    change = torch.randn_like(first) * first[:, 3:4].clamp_max(1) / 8
    pairs = torch.stack([first, first + change], 1)
    pairs[:, 1, 2:4] *= 1e-4 if kind == "nested" else 1
    pairs[..., :2] += 4e6 if kind == "far" else 0
    pairs[..., 4] += 1e5 if kind == "turned" else 0
    pairs[..., :4] *= {"tiny": 2e-6, "huge": 1e25}.get(kind, 1)
    pairs = pairs.to(dtype)
    overlaps = ops.box_iou_rotated(*pairs.double().unbind(1), aligned=True)
    assert (overlaps > 0).sum() > 40
    pairs, scores = pairs.to(device), torch.ones(60, 2, device=device)
    for overlap in overlaps[overlaps > 0][:12].tolist():
        for factor in (0, 0.999, 1 - 1e-8, 1 + 1e-8, 1.001):
            kept = ops.batched_nms_rotated(pairs, scores, overlap * factor)
            assert_equal(kept[:, 1], overlaps <= overlap * factor)


def test_a_far_point_just_inside_a_box_is_found(device):
    box = torch.tensor([[[4e6 + 0.1, -5e5, 0, 0.06, 0.02, 1, 0]]], dtype=torch.float64)
    points = box[..., :3] + torch.tensor([[0.0299, 0.0099, 0], [0.0301, 0, 0], [-0.0299, 0, 1]])
    assert ops.points_in_boxes_part(points.to(device), box.to(device)).tolist() == [[0, -1, 0]]


def test_nan_scores_come_last_and_pass_no_threshold(device):
    boxes = random_boxes(6, spread=1e4).to(device)
    scores = torch.tensor([math.nan, -math.inf, 0.1, -math.nan, math.inf, 0.2], device=device)
    assert ops.nms3d(boxes, scores, 0.5).tolist() == [4, 5, 2, 1, 0, 3]
    keep = ops.batched_nms_rotated(boxes[None], scores[None], 0.5, 0.1)
    assert keep[0].tolist() == [False, False, False, False, True, True]


@dtypes
@pytest.mark.parametrize(
    ("classes", "labelled", "floor"), [((), False, None), ((), True, 0.2), ((3,), False, 0.5)]
)
def test_batched_nms_matches_the_reference(device, dtype, classes, labelled, floor):
    boxes, scores = random_boxes(3, 70, dtype=dtype), torch.rand(3, 70, *classes, dtype=dtype)
    scores[1] *= 0.1
    labels = torch.randint(-1, 2, (3, 70), dtype=torch.int32) if labelled else None
    want = reference.batched_nms_rotated(boxes, scores, 0.1, floor, labels)
    labels = labels.to(device) if labelled else None
    for form in (boxes, boxes[..., FOOTPRINT]):
        got = ops.batched_nms_rotated(form.to(device), scores.to(device), 0.1, floor, labels)
        assert_equal(got, want)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (2, 0, 3), (2, 4, 0)])
def test_batched_nms_of_nothing(device, shape):
    boxes, scores = random_boxes(*shape[:2]).to(device), torch.rand(shape, device=device)
    assert_equal(ops.batched_nms_rotated(boxes, scores, 0.1), torch.zeros(shape, dtype=torch.bool))


def test_batched_nms_replays_in_a_cuda_graph(gpu):
    boxes, scores = random_boxes(2, 100).to(gpu), torch.rand(2, 100, 3, device=gpu)
    ops.batched_nms_rotated(boxes, scores, 0.1, 0.3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        keep = ops.batched_nms_rotated(boxes, scores, 0.1, 0.3)
    scores.copy_(torch.rand(2, 100, 3))
    graph.replay()
    assert_equal(keep, ops.batched_nms_rotated(boxes.cpu(), scores.cpu(), 0.1, 0.3))


@dtypes
def test_points_in_boxes_match_the_reference(device, dtype):
    boxes = random_boxes(3, 17, dtype=dtype)
    points = torch.rand(3, 1500, 3, dtype=dtype) * torch.tensor([10, 10, 4])
    for name in ("points_in_boxes_all", "points_in_boxes_part"):
        want = getattr(reference, name)(points, boxes)
        assert (want > 0).sum() > 300
        assert_equal(getattr(ops, name)(points.to(device), boxes.to(device)), want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_strided_and_tracked_inputs_under_autocast(device, dtype):
    boxes = random_boxes(40).to(device, dtype).T.contiguous().T.requires_grad_()
    flat, scores, points = boxes[:, FOOTPRINT], boxes[:, 2], boxes[None, :, :3]

    def results(convert):
        return (
            ops.boxes_iou3d(convert(boxes), convert(boxes)),
            ops.box_iou_rotated(convert(flat), convert(flat)),
            *ops.nms_rotated(convert(flat), convert(scores), 0.1),
            ops.points_in_boxes_part(convert(points), convert(boxes[None])),
        )

    with torch.autocast(device, torch.bfloat16):
        got = results(lambda tensor: tensor)
    want = results(lambda tensor: tensor.detach().float().contiguous())
    assert_equal(got, [item.to(dtype) if item.is_floating_point() else item for item in want])
    assert not any(item.requires_grad for item in got)


def test_results_do_not_depend_on_the_thread_count():
    boxes, scores = random_boxes(3, 2100, spread=60), torch.rand(3, 2100)

    def work():
        keep = ops.batched_nms_rotated(boxes, scores, 0.1)
        return keep, ops.boxes_iou3d(boxes[0], boxes[1, :50])

    results = on_thread_counts((1, 2, 4), work)
    assert_equal(results[1:], results[:1] * 2)


def test_bad_arguments_are_named(device):
    solid, flat, scores = (torch.ones(shape, device=device) for shape in [(4, 7), (4, 5), (4,)])
    many = flat.new_ones(2**17 + 1, 7)
    for error, message, op, *args in [
        (ValueError, r"bboxes2 .*\(M, 5\), got \(4, 7\)", ops.box_iou_rotated, flat, solid),
        (ValueError, r"bboxes2 .*\(4, 5\)", ops.box_iou_rotated, flat, flat[:2], "iou", True),
        (ValueError, "mode must be", ops.box_iou_rotated, flat, flat, "giou"),
        (TypeError, "boxes_a must be floating", ops.boxes_iou3d, solid.long(), solid),
        (TypeError, "boxes_b must be a torch.Tensor", ops.boxes_iou3d, solid, solid.tolist()),
        (ValueError, r"scores .*\(4,\)", ops.nms3d, solid, scores[:3], 0.1),
        (ValueError, "iou_threshold", ops.nms3d, solid, scores, math.nan),
        (ValueError, "iou_threshold", ops.nms_rotated, flat, scores, -0.1),
        (ValueError, "limit of 131072", ops.nms3d, many, many[:, 0], 0.1),
        (ValueError, r"\(B, M, 5\) or \(B, M, 7\)", ops.batched_nms_rotated, flat, scores, 0.1),
        (ValueError, "score_thr", ops.batched_nms_rotated, flat[None], scores[None], 0, math.nan),
        (TypeError, "labels", ops.batched_nms_rotated, flat[None], scores[None], 0, 0, flat.T[:1]),
        (ValueError, r"points .*\(B, M, 3\)", ops.points_in_boxes_all, flat[None], solid[None]),
    ]:
        with pytest.raises(error, match=message):
            op(*args)


def test_mixed_devices_are_refused(gpu):
    boxes = random_boxes(3)
    with pytest.raises(ValueError, match="is on cpu"):
        ops.boxes_iou3d(boxes.to(gpu), boxes)
