"""The stand-ins that Pointcept and PAConv call, beside plain loops."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from mmsparse.compat import flash_attn, pointops, torch_cluster, torch_scatter
from mmsparse.compat.paconv import objects, pointops_cuda


def clouds(device):
    """Two clouds of 40 and 3 points, and their squared distances, infinite between clouds."""
    xyz, offset = torch.rand(43, 3, device=device), torch.tensor([40, 43], device=device)
    batch = pointops.offset2batch(offset)
    assert pointops.batch2offset(batch).tolist() == [40, 43]
    distances = (xyz[:, None] - xyz).norm(dim=2).where(batch[:, None] == batch, torch.inf)
    return xyz, offset, distances


def test_neighbours_and_their_groups(device):
    xyz, offset, distances = clouds(device)
    want = distances.sort().indices[:, :5].where(distances.sort().values[:, :5].isfinite(), -1)
    rows, found = pointops.knn_query(5, xyz, offset)
    assert_close((rows.long(), found), (want, distances.sort().values[:, :5].clamp_max(1e5)))
    features = torch.randn(43, 2, device=device)
    groups, again = pointops.knn_query_and_group(features, xyz, offset, nsample=5, with_xyz=True)
    plain = torch.cat([xyz[want] - xyz[:, None], features[want]], 2) * (want >= 0)[..., None]
    assert_close((groups, again), (plain, rows))
    assert_close(pointops.grouping(rows, features, xyz), pointops.grouping(features, rows))
    spaced = pointops.query_and_group(3, xyz, None, features, None, offset, offset, 1, False)
    assert_close(spaced, torch.cat([rows[:40, ::2], rows[40:, :3]]))
    batch = pointops.offset2batch(offset)
    pairs = torch_cluster.knn(xyz, xyz, 5, batch, batch)
    assert pairs.T.tolist() == [
        [i, j] for i, row in enumerate(want.tolist()) for j in row if j >= 0
    ]


@pytest.mark.parametrize("query", [pointops.ball_query, pointops.random_ball_query])
def test_balls_hold_distinct_points_between_the_radii(device, query):
    xyz, offset, _ = clouds(device)
    centres = torch.cat([xyz[:9] + 0.01, xyz[:2] + 5])
    rows, found = query(6, 0.5, 0.2, xyz, offset, centres, offset.new_tensor([10, 11]))
    for centre, row, lengths in zip(centres, rows.tolist(), found, strict=True):
        distances = (xyz[:40] - centre).norm(dim=1)
        inside = [i for i in distances.argsort().tolist() if 0.2 <= distances[i] < 0.5]
        used = row[: min(6, len(inside))]
        assert len(set(used) & set(inside)) == len(used) and set(row[len(used) :]) <= {-1}
        assert_close(lengths[: len(used)], distances[used])
        if query is pointops.ball_query:
            assert used == [inside[i * max(len(inside), 6) // 6] for i in range(len(used))]


def test_attention_steps(device):
    query, key, weight = (
        torch.randn(5, 2, 3, device=device),
        torch.randn(5, 2, 3, device=device),
        torch.randn(3, device=device),
    )
    targets, sources = torch.tensor([[0, 0, 3], [1, 4, 3]], device=device)
    scores = pointops.attention_relation_step(query, key, weight, targets, sources)
    assert_close(scores[1], (query[0] * key[4]) @ weight)
    fused = pointops.attention_fusion_step(scores, key, targets, sources)
    assert_close(fused[0], scores[0, :, None] * key[1] + scores[1, :, None] * key[4])
    assert not fused[1].any()


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max", "mul"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_scatter_and_segments(device, reduce, dtype):
    src = (
        (torch.randn(2, 9, 3, device=device) * 9).to(dtype).requires_grad_(dtype.is_floating_point)
    )
    index, bounds = torch.tensor([0, 0, 0, 2, 2, 3, 3, 3, 3], device=device), [0, 3, 3, 5, 9, 9]

    def merged(rows):
        if not rows.shape[1]:
            return rows.sum(1) + (reduce == "mul")
        if reduce == "mean":
            return rows.sum(1).div(
                rows.shape[1], rounding_mode=None if src.requires_grad else "floor"
            )
        return {"sum": rows.sum, "min": rows.amin, "max": rows.amax, "mul": rows.prod}[reduce](1)

    want = torch.stack([merged(src[:, a:b]) for a, b in pairwise(bounds)], 1)
    for got in [
        torch_scatter.scatter(src, index, 1, dim_size=5, reduce=reduce),
        torch_scatter.scatter(src, index.expand(2, -1), -2, dim_size=5, reduce=reduce),
        torch_scatter.segment_coo(src, index.expand(2, -1), dim_size=5, reduce=reduce),
        torch_scatter.segment_csr(
            F.pad(src, (0, 0, 1, 2)), index.new_tensor([bounds]) + 1, reduce=reduce
        ),
    ]:
        assert_close(got, want)
        if src.requires_grad:
            assert_close(*(torch.autograd.grad(one, src, want, True) for one in (got, want)))
    assert_close(
        torch_scatter.segment_csr(src[0], index.new_tensor(bounds), reduce=reduce), want[0]
    )


def test_winners_softmax_and_gathers(device):
    src, index = (
        torch.tensor([1.0, 4, 4, -2], device=device),
        torch.tensor([0, 0, 0, 2], device=device),
    )
    assert [one.tolist() for one in torch_scatter.scatter_max(src, index)] == [
        [4, 0, -2],
        [1, 4, 3],
    ]
    assert torch_scatter.scatter_add(src, index, out=src.new_ones(3)).tolist() == [10, 1, -1]
    assert_close(
        torch_scatter.scatter_softmax(src, index), F.pad(src[:3].softmax(0), (0, 1), value=1)
    )
    assert torch_scatter.gather_csr(src[:3], index.new_tensor([0, 1, 1, 3])).tolist() == [1, 4, 4]
    with pytest.raises(RuntimeError, match="outside the 2 groups"):
        torch_scatter.scatter(src.cpu(), index.cpu(), dim_size=2)
    cells = torch_cluster.grid_cluster(
        src.new_tensor([[0, 0], [2.5, 0], [0, 2.1]]), src.new_tensor([1, 2])
    )
    assert cells.tolist() == [0, 2, 3]


def test_attention_within_sequences(device):
    qkv = torch.randn(13, 3, 2, 16, device=device)
    got = flash_attn.flash_attn_varlen_qkvpacked_func(
        qkv, qkv.new_tensor([0, 8, 13]).int(), 8, 0, 0.1
    )
    parts = [
        F.scaled_dot_product_attention(*part.permute(1, 2, 0, 3), scale=0.1)
        for part in qkv.split(8)
    ]
    assert_close(got, torch.cat(parts, 1).transpose(0, 1), rtol=1e-4, atol=1e-4)


def test_paconv(device):
    score, near = torch.rand(2, 7, 3, 4, device=device), torch.randint(7, (2, 7, 3), device=device)
    points, centres = torch.randn(2, 2, 7, 4, 5, device=device)
    gathered = torch.stack([cloud[rows] for cloud, rows in zip(points, near, strict=True)])

    def mixed(values):
        return torch.einsum("bnkm,bnkmo->bonk", score, values)

    want = mixed(gathered - centres[:, :, None]).sum(3)
    assert_close(
        objects.assign_score_withk(score, points, centres, near), want, rtol=1e-4, atol=1e-4
    )
    half = mixed(2 * gathered - points[:, :, None])
    for name, want in [("sum", half.sum(3)), ("avg", half.mean(3)), ("max", half.amax(3).relu())]:
        assert_close(
            objects.assign_score_withk_halfkernel(score, points, near, name),
            want,
            rtol=1e-4,
            atol=1e-4,
        )

    features, out = points[..., 0, :].transpose(1, 2), points.new_empty(2, 5, 7, 3)
    pointops_cuda.grouping_forward_cuda(2, 5, 7, 7, 3, features, near.int(), out)
    assert_close(out, gathered[..., 0, :].permute(0, 3, 1, 2))
    with pytest.raises(TypeError, match="another's call"):
        pointops_cuda.grouping_forward_cuda(7, 3, 5, features, near, out)


def test_statistics_of_groups(device):
    src = torch.tensor([1.0, 4, 2, -2], device=device)
    index, bounds = src.new_tensor([0, 0, 0, 2]).long(), src.new_tensor([0, 3, 3, 4]).long()
    assert_close(torch_scatter.scatter_std(src, index), F.pad(src[:3].std()[None], (0, 2)))
    want = src.new_tensor([src[:3].logsumexp(0), 0, -2])
    assert_close(torch_scatter.scatter_logsumexp(src, index), want)
    for found in (
        torch_scatter.segment_min_csr(src, bounds),
        torch_scatter.segment_min_coo(src, index),
    ):
        assert [one.tolist() for one in found] == [[1, 0, -2], [0, 4, 3]]
    assert torch_scatter.scatter_max(src.new_tensor([1, torch.nan]), index[:2])[1].tolist() == [1]
