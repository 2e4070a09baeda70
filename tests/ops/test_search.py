import functools
import itertools

import pytest
import torch
from torch_settings import on_thread_counts

from mmsparse import ops
from mmsparse.ops.ext_loader import ext
from mmsparse.ops.reference import search as reference

DTYPES = [torch.float32, torch.float64]
INF, NAN = torch.inf, torch.nan


def lidar_like(count):
    """A sheet whose density falls steeply with the distance from its centre."""
    ground = torch.polar((4 * torch.rand(count)).exp(), 7 * torch.rand(count))
    return torch.stack([ground.real, ground.imag, 0.05 * torch.randn(count)], 1).double()


def replaced(xyz, rows, values):
    xyz[rows] = torch.tensor(values, dtype=xyz.dtype)
    return xyz


KINDS = {
    "lidar": lidar_like,
    "lattice": lambda n: torch.randint(-3, 4, (n, 3)) * (torch.randint(2, (n, 3)) - 0.5),
    "one position": lambda n: torch.ones(n, 3),
    "plane": lambda n: replaced(torch.randn(n, 3), (..., 1), 2.0),
    "line": lambda n: torch.randn(n, 1) * torch.tensor([1.0, -2.0, 0.0]),
    "far from the origin": lambda n: lidar_like(n) + torch.tensor([5e5, -4e6, 100]),
    "outlier": lambda n: replaced(lidar_like(n), n // 2, 1e6),
    "overflow": lambda n: replaced(torch.randn(n, 3), slice(1, None, 2), -3e38),
    "underflow": lambda n: torch.randn(n, 3) * 10 ** torch.randint(-44, -18, (n, 1)).float(),
    "not finite": lambda n: replaced(
        lidar_like(n), ([0, 5, 6, 9], [0, 2, 1, 0]), [NAN, INF, -INF, NAN]
    ),
    "mostly NaN": lambda n: lidar_like(n).masked_fill(torch.rand(n, 1) < 0.99, NAN),
}


def ends(sizes):
    return torch.tensor(sizes).cumsum(0).int()


def expected_knn(k, xyz, sizes, queries, query_sizes):
    indices, distances, first = [], [], 0
    for cloud, own in zip(xyz.split(sizes), queries.split(query_sizes), strict=True):
        local, distance = reference.nearest(k, cloud, own)
        indices.append(local.clamp(min=0) + first if len(cloud) else local)
        distances.append(distance)
        first += len(cloud)
    return torch.cat(indices), torch.cat(distances)


def expected_picks(xyz, sizes, counts):
    firsts = itertools.accumulate(sizes, initial=0)
    return torch.cat(
        [
            reference.furthest_points(cloud, count) + first
            if len(cloud)
            else torch.full((count,), -1, dtype=torch.int32)
            for cloud, count, first in zip(xyz.split(sizes), counts, firsts, strict=False)
        ]
    )


def expected_stacked_hits(radius, k, xyz, sizes, queries, query_sizes):
    pairs = zip(xyz.split(sizes), queries.split(query_sizes), strict=True)
    hits = torch.cat([reference.in_ball(0, radius, k, *pair) for pair in pairs])
    hits[:, 1:].clamp_(min=0)
    return hits


def assert_same(got, want):
    """Indices are equal, and distances differ only by the rounding of torch's square root."""
    torch.testing.assert_close(got, want, rtol=2e-7, atol=0, check_device=False)


@functools.cache
def awkward_case(kind, dtype):
    """Two clouds, and queries among their points, near them and far outside."""
    torch.manual_seed(0)  # or the cached case would depend on which test asked first
    xyz = torch.stack([KINDS[kind](1500).to(dtype) for _ in range(2)])
    noise = torch.randn(2, 45, 3) * torch.tensor([0, 0.3, 1e4]).repeat(15)[:, None]
    queries = xyz[:, :45] + noise
    pairs = list(zip(xyz, queries, strict=True))
    want = (
        expected_knn(40, xyz.flatten(0, 1), 1500, queries.flatten(0, 1), 45),
        torch.stack([reference.nearest(9, cloud, cloud[::20])[0].T.clamp(min=0) for cloud in xyz]),
        torch.stack([reference.in_ball(0.5, 1.5, 35, *pair).clamp(min=0) for pair in pairs]),
        torch.stack([reference.furthest_points(cloud, 60) for cloud in xyz]),
    )
    return xyz, queries, want


def check_awkward_case(kind, dtype, device):
    xyz, queries, want = awkward_case(kind, dtype)
    xyz, queries = xyz.to(device), queries.to(device)
    offset, query_offset = ends([1500] * 2).to(device), ends([45] * 2).to(device)
    got = (
        ops.packed_knn(40, xyz.flatten(0, 1), offset, queries.flatten(0, 1), query_offset),
        ops.knn(9, xyz)[..., ::20],
        ops.ball_query(0.5, 1.5, 35, xyz, queries),
        ops.furthest_point_sample(xyz, 60),
    )
    assert_same(got, want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_clouds(kind, dtype, device):
    check_awkward_case(kind, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_family(kernel_device, dtype):
    for kind in ("lidar", "lattice", "not finite"):
        check_awkward_case(kind, dtype, kernel_device)


def test_sums_are_not_fused(kernel_device):
    """Points on a sphere around the query are ordered by rounding errors alone."""
    for dtype in DTYPES:
        xyz = torch.nn.functional.normalize(torch.randn(200, 3, dtype=dtype))
        xyz[0] = 0
        given = xyz[None].to(kernel_device)
        want = reference.nearest(200, xyz, xyz[:1])[0].T
        assert_same(ops.knn(200, given, given[:, :1])[0], want)
        assert_same(ops.furthest_point_sample(given, 9)[0], reference.furthest_points(xyz, 9))


@pytest.mark.parametrize(
    "sizes",
    [
        [0, 1, 0, 0, 2, 31, 32, 33, 0],
        [15, 16, 17, 255, 256, 257],
        [1023, 1, 1025, 1024],
        [7, 9000, 0, 300],
        [(7 * cloud) % 13 for cloud in range(300)],
    ],
    ids=["tiny", "nodes", "tiles", "uneven", "many"],
)
def test_ragged_clouds(sizes, device):
    counts = [(5 * cloud + 3) % 11 for cloud in range(len(sizes))]
    xyz, queries = lidar_like(sum(sizes)).float(), lidar_like(sum(counts)).float()
    points, centres = xyz.to(device), queries.to(device)
    offset, new_offset = ends(sizes).to(device), ends(counts).long().to(device)
    got = ops.packed_knn(5, points, offset, centres, new_offset)
    assert_same(got, expected_knn(5, xyz, sizes, queries, counts))
    picks = expected_picks(xyz, sizes, counts)
    for total in (None, sum(counts)):
        assert_same(ops.packed_furthest_point_sample(points, offset, new_offset, total), picks)
    stacks = (torch.tensor(sizes, device=device), torch.tensor(counts, device=device).int())
    got = ops.ball_query(0.5, 1, 6, points, centres, *stacks)
    assert_same(got, expected_stacked_hits(1, 6, xyz, sizes, queries, counts))


def test_large_cloud(device):
    """Reaches the upper levels of both indexes."""
    sizes, counts = [50, 70_000], [2, 14]
    xyz, queries = lidar_like(sum(sizes)).float(), lidar_like(sum(counts)).float()
    points, offset, query_offset = xyz.to(device), ends(sizes).to(device), ends(counts).to(device)
    got = ops.packed_knn(16, points, offset, queries.to(device), query_offset)
    assert_same(got, expected_knn(16, xyz, sizes, queries, counts))
    got = ops.packed_furthest_point_sample(points, offset, ends([3, 80]).to(device))
    assert_same(got, expected_picks(xyz, sizes, [3, 80]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_long_samples_keep_their_order_on_a_gpu(kind, dtype, gpu):
    """It takes many points at once, and out of turn. Some clouds give every point, and more."""
    offset, new_offset = ends([9000, 0, 700, 20_000]), ends([9100, 2, 300, 5000])
    xyz = KINDS[kind](int(offset[-1])).to(dtype)
    xyz[10_000::7] = xyz[-1]
    got = ops.packed_furthest_point_sample(xyz.to(gpu), offset.to(gpu), new_offset.to(gpu))
    assert_same(got, ops.packed_furthest_point_sample(xyz, offset, new_offset))


def test_sampling_a_grid_whose_distances_all_tie(device):
    xyz = torch.cartesian_prod(*map(torch.arange, (30.0, 25.0, 4.0)))
    got = ops.furthest_point_sample(xyz[None].to(device), 900)[0]
    assert_same(got, reference.furthest_points(xyz, 900))


def test_sampling_replays_in_a_cuda_graph(gpu):
    xyz = torch.randn(2, 5000, 3, device=gpu)
    ops.furthest_point_sample(xyz, 700)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        picks = ops.furthest_point_sample(xyz, 700)
    for _ in range(2):
        xyz.normal_()
        graph.replay()
        assert_same(picks, ops.furthest_point_sample(xyz.cpu(), 700))


@pytest.mark.parametrize("k", [0, 1, 31, 32, 33, 64, 128, 129, 400, 450])
def test_any_k(k, device):
    xyz, queries = KINDS["lattice"](400), KINDS["lattice"](6)
    points, centres = xyz[None].to(device), queries[None].to(device)
    assert_same(ops.knn(k, points, centres)[0].T, expected_knn(k, xyz, 400, queries, 6)[0])
    for inner, outer in ((0, INF), (1, 2)):
        want = reference.in_ball(inner, outer, k, xyz, queries)
        assert_same(ops.ball_query(inner, outer, k, points, centres)[0], want)
    assert_same(ops.furthest_point_sample(points, k)[0], reference.furthest_points(xyz, k))


@pytest.mark.parametrize("kind", ["lidar", "lattice", "one position", "not finite"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_ball_query_whose_hits_come_late(kind, dtype, device):
    """After a few early hits and a long gap, reading rows in order gives way to the index."""
    near = KINDS[kind](500).to(dtype)
    xyz, queries = torch.cat([near[:2], 1e3 + lidar_like(2000).to(dtype), near]), near[:12]
    for inner, outer, k in ((0, 900, 20), (1, 2.5, 70), (0.5, 30, 140)):
        got = ops.ball_query(inner, outer, k, xyz[None].to(device), queries[None].to(device))
        assert_same(got[0], reference.in_ball(inner, outer, k, xyz, queries).clamp(min=0))


def test_sampling_every_point(device):
    xyz = lidar_like(1500).float()
    got = ops.furthest_point_sample(xyz[None].to(device), 1503)[0]
    assert_same(got, reference.furthest_points(xyz, 1503))
    assert got[:1500].unique().numel() == 1500 and got[1500:].tolist() == [0, 0, 0]


def test_one_tensor_cut_in_two_ways(device):
    xyz = torch.randn(90, 3)
    points, offset = xyz.to(device), ends([30, 60]).to(device)
    assert_same(ops.packed_knn(4, points, offset), expected_knn(4, xyz, [30, 60], xyz, [30, 60]))
    got = ops.packed_knn(4, points, offset, None, ends([70, 20]).to(device))
    assert_same(got, expected_knn(4, xyz, [30, 60], xyz, [70, 20]))


def test_gpu_equals_cpu(gpu):
    def results(xyz, offset):
        batch = xyz.view(3, -1, 3)
        return (
            *ops.packed_knn(16, xyz, offset),
            ops.ball_query(0.1, 0.4, 32, batch, batch[:, :300]),
            ops.packed_furthest_point_sample(xyz, offset, offset // 30),
        )

    xyz, offset = lidar_like(9000).float(), ends([2500, 6500])
    got = results(xyz.to(gpu), offset.to(gpu))
    assert all(map(torch.equal, (result.cpu() for result in got), results(xyz, offset)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_gpu_equals_cpu_on_huge_clouds(gpu, dtype):
    """These need another level of boxes, and sampling buckets of several leaves."""
    offset, new_offset = ends([1_100_000, 90, 270_000]), ends([150, 10, 140])
    xyz = KINDS["not finite"](int(offset[-1])).to(dtype)

    def results(xyz, offset, new_offset):
        picks = ops.packed_furthest_point_sample(xyz, offset, new_offset)
        return picks, *ops.packed_knn(4, xyz, offset, xyz[picks], new_offset)

    got = results(xyz.to(gpu), offset.to(gpu), new_offset.to(gpu))
    assert_same(got, results(xyz, offset, new_offset))


def test_threads_change_nothing():
    xyz, offset = lidar_like(9000), ends([6000, 3000])

    def work():
        picks = ops.packed_furthest_point_sample(xyz, offset, offset // 8)
        return *ops.packed_knn(8, xyz, offset), picks

    assert all(map(torch.equal, *on_thread_counts((1, 3), work)))


def test_nothing_to_search(device):
    some, none = torch.randn(2, 4, 3, device=device), torch.empty(2, 0, 3, device=device)
    assert ops.knn(3, some, none).shape == (2, 3, 0)
    assert ops.knn(3, some[:0]).shape == (0, 3, 4)
    assert ops.knn(3, none, some).eq(0).all()
    assert ops.ball_query(0, 1, 3, none, some).eq(0).all()
    distances, indices = ops.three_nn(some, none)
    assert distances.isinf().all() and indices.eq(0).all()
    assert ops.furthest_point_sample(none, 0).shape == (2, 0)
    no_clouds = torch.empty(0, dtype=torch.int32, device=device)
    assert ops.packed_knn(3, none[0], no_clouds)[1].shape == (0, 3)
    assert ops.packed_furthest_point_sample(none[0], no_clouds, no_clouds).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_inputs_are_widened(dtype, device):
    source, target = (300 * torch.randn(2, 2, 50, 3)).to(device, dtype)
    distances, indices = ops.three_nn(target.float(), source.float())
    with torch.autocast(device, dtype):
        assert_same(ops.three_nn(target, source), (distances.to(dtype), indices))
        assert_same(ops.three_nn(target.float(), source), (distances, indices))
        picks = ops.furthest_point_sample(source, 20)
    assert_same(picks, ops.furthest_point_sample(source.float(), 20))


def test_views_mixed_types_and_gradients(device):
    wide = torch.randn(2, 60, 6, device=device, requires_grad=True)
    source, target = wide[:, ::2, :3], wide[:, :9, 3:].double()
    got = ops.three_nn(target, source)
    assert not got[0].requires_grad
    assert_same(got, ops.three_nn(target.detach(), source.detach().double().contiguous()))
    assert_same(ops.knn(3, source.mT, target.mT, transposed=True), got[1].mT)


@pytest.mark.parametrize(
    "offset", [[7, 3, 70], [-5, 30, 70], [10, 20, 30], [10, 500, 900], [2**40, 2**41, 70]]
)
def test_bad_offsets(offset, device):
    """The CPU refuses them. A GPU cannot without waiting, and clamps them."""
    xyz, good = torch.randn(70, 3, device=device), ends([20, 20, 30]).to(device)
    bad = torch.tensor(offset, device=device)
    clamped = bad.clamp(0, 70).cummax(0).values
    clamped[-1] = 70
    for run in (
        lambda ends: ops.packed_knn(3, xyz, ends),
        lambda ends: ops.packed_knn(3, xyz, good, xyz, ends),
        lambda ends: ops.packed_furthest_point_sample(xyz, ends, good),
        lambda ends: ops.packed_furthest_point_sample(xyz, good, ends, 70),
    ):
        if device == "cpu":
            with pytest.raises(ValueError, match=r"offset must (not fall|end at)"):
                run(bad)
        else:
            assert_same(run(bad), run(clamped))


def test_bad_arguments():
    xyz, offset = torch.randn(2, 8, 3), ends([3, 5])
    rows, out = xyz[0], torch.empty(2, 8, 3, dtype=torch.int32)
    for error, message, run in (
        (ValueError, "k must be from 0", lambda: ops.knn(-1, xyz)),
        (TypeError, "k must be a whole number", lambda: ops.knn(2.5, xyz)),
        (ValueError, "center_xyz must have shape", lambda: ops.knn(2, xyz, xyz[:1])),
        (ValueError, "xyz must have shape", lambda: ops.knn(2, xyz, transposed=True)),
        (TypeError, "source must be floating", lambda: ops.three_nn(xyz, xyz.int())),
        (TypeError, "offset must be int32 or", lambda: ops.packed_knn(2, rows, offset.float())),
        (ValueError, "offset is empty", lambda: ops.packed_knn(2, rows, offset[:0])),
        (ValueError, "need a query_offset", lambda: ops.packed_knn(2, rows, offset, rows[:2])),
        (ValueError, "min_radius < max_radius", lambda: ops.ball_query(1, 1, 2, xyz, xyz)),
        (ValueError, "min_radius < max_radius", lambda: ops.ball_query(0, NAN, 2, xyz, xyz)),
        (ValueError, "need both", lambda: ops.ball_query(0, 1, 2, rows, rows, offset)),
        (ValueError, "xyz_batch_cnt", lambda: ops.ball_query(0, 1, 2, rows, rows, offset, offset)),
        (ValueError, "no points", lambda: ops.furthest_point_sample(xyz[:, :0], 1)),
        (ValueError, "2 clouds", lambda: ext.furthest_points(xyz, None, None, out[0])),
        (ValueError, "both offsets", lambda: ext.ball_query(xyz, None, rows, offset, 0, 1, out)),
        (ValueError, "indices must", lambda: ext.ball_query(xyz, None, xyz, None, 0, 1, out[0])),
    ):
        with pytest.raises(error, match=message):
            run()
