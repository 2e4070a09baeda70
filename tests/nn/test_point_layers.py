"""Each layer against its formula, written out with no op of ours but the curve codes."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mmsparse import nn, ops
from mmsparse.nn.paconv import kernel_similarity
from mmsparse.registry import MODELS
from mmsparse.sparse import PointSet

SIZES = [37, 0, 3, 21]
ROWS = sum(SIZES)


def furthest(xyz, sizes, stride):
    picks = []
    for rows in torch.arange(len(xyz)).split(sizes):
        chosen = rows[:1].tolist()
        while len(chosen) < math.ceil(len(rows) / stride):
            chosen.append(int(rows[torch.cdist(xyz[rows], xyz[chosen]).amin(1).argmax()]))
        picks += chosen
    return torch.tensor(picks)


def apart(xyz, queries, keys):
    """Distances between rows, infinite across clouds."""
    cloud = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))
    distances = (xyz[queries, None] - xyz[keys]).norm(dim=2)
    return distances.where(cloud[queries, None] == cloud[keys], math.inf)


def nearest(xyz, centres, count):
    distances = apart(xyz, centres, torch.arange(ROWS))
    found, rows = distances.topk(count, largest=False)
    return rows.where(found.isfinite(), distances.isfinite().int().argmax(1, keepdim=True))


def norm_relu(x, norm):
    flat = F.batch_norm(x.flatten(0, -2), None, None, norm.weight, norm.bias, training=True)
    return flat.view_as(x).relu()


def mlp(x, layers):
    for linear, norm in zip(layers.linears, layers.norms, strict=True):
        x = norm_relu(x @ linear.weight.T, norm)
    return x


def compare(device, config, call, formula, *shapes, dtype=torch.float64):
    """The values and all gradients of `call` on the device and `formula` on the CPU agree."""
    twin = MODELS.build(config).to(dtype)
    for parameter in twin.parameters():
        parameter.data.normal_(std=0.4)
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    results = []
    for layer, where, run in (copy.deepcopy(twin).to(device), device, call), (twin, "cpu", formula):
        given = [one.to(where, copy=True).requires_grad_() for one in inputs]
        out = run(layer, *given)
        weights = torch.arange(out.numel(), dtype=dtype).sin().view(out.shape).to(where)
        grads = torch.autograd.grad(out, [*given, *layer.parameters()], weights)
        results.append([one.cpu() for one in (out, *grads)])
    tolerance = 1e-7 if dtype == torch.float64 else 2e-3
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.fixture
def xyz():
    return torch.rand(ROWS, 3, dtype=torch.float64)


@pytest.fixture
def points(xyz, device):
    return PointSet(xyz.to(device), SIZES)


@pytest.mark.parametrize("strides", [(2, 5), (5, 2), (1, 3)])
def test_samples_are_furthest_points_whichever_came_first(xyz, points, strides):
    for stride in strides:
        assert points.sampled_rows(stride).tolist() == furthest(xyz, SIZES, stride).tolist()
    sample, once = points.sample(2), xyz[furthest(xyz, SIZES, 2)]
    assert sample.sizes == [19, 0, 2, 11] and sample.offset.tolist() == [19, 19, 21, 32]
    assert sample.sample(3).xyz.cpu().equal(once[furthest(once, sample.sizes, 3)])


@pytest.mark.parametrize("spare", [0, 1, 30])
@pytest.mark.parametrize("radius", [None, 0.4])
def test_sizes_on_the_device_leave_spare_rows_out(xyz, points, device, spare, radius):
    longer = torch.cat([xyz, xyz[:spare]]).to(device)
    padded = PointSet(longer, torch.tensor(SIZES, device=device))
    assert padded.clouds().tolist() == points.clouds().tolist() + [len(SIZES)] * spare
    for exact, other in (points, padded), (points.sample(2), padded.sample(2)):
        for stride in (1, 2, 5, 100):
            rows = exact.sampled_rows(stride)
            assert other.sampled_rows(stride)[: len(rows)].equal(rows)
            assert not other.sampled_rows(stride)[len(rows) :].any()
            want = *exact.neighbors(4, stride, radius), *exact.interpolation(stride)
            got = *other.neighbors(4, stride, radius), *other.interpolation(stride)
            assert all(a[: len(b)].equal(b) for a, b in zip(got, want, strict=True))


def test_assign_score_withk(device):
    idx = torch.randint(9, (2, 5, 4))

    def formula(layer, scores, point, centre):
        batch = torch.arange(2)[:, None, None]
        edges = point[batch, idx] - centre[batch, idx[..., :1]]
        return torch.einsum("bpkm,bpkmo->bopk", scores, edges)

    def call(layer, *inputs):
        return layer(*inputs, idx.to(device))

    shapes = (2, 5, 4, 3), (2, 9, 3, 6), (2, 9, 3, 6)
    compare(device, dict(type="AssignScoreWithK"), call, formula, *shapes)


@pytest.mark.parametrize(
    ("stride", "position", "use_xyz"),
    [(1, "center", False), (3, "neighbor", True), (2, None, True)],
)
def test_paconv(device, xyz, points, stride, position, use_xyz):
    centres = torch.arange(ROWS) if stride == 1 else furthest(xyz, SIZES, stride)
    rows = nearest(xyz, centres, 6)

    def formula(layer, features):
        offsets = xyz[rows] - xyz[centres, None]
        where = {"center": [xyz[rows] - offsets], "neighbor": [xyz[rows]], None: []}[position]
        geometry = torch.cat([*where, offsets, offsets.norm(dim=2, keepdim=True)], 2)
        scores = layer.score_net[1](mlp(geometry, layer.score_net[0])).softmax(2)
        f = torch.cat([offsets, features[rows]], 2) if use_xyz else features[rows]
        both = torch.stack([f - f[:, :1], f], 2)
        y = torch.einsum("pkm,pkhc,mohc->pko", scores, both, layer.bank)
        return norm_relu(y, layer.norm).amax(1)

    config = dict(type="PAConv", in_channels=5, out_channels=7, stride=stride, neighbors=6)
    config.update(num_kernels=3, score_position=position, use_xyz=use_xyz)
    compare(device, config, lambda layer, x: layer(x, points), formula, (ROWS, 5))


def test_paconv_keeps_offsets_far_from_the_origin_under_autocast(device):
    layer = nn.PAConv(2, 8, neighbors=6, score_position=None, use_xyz=True).to(device)
    xyz, features = torch.rand(50, 3, device=device), torch.randn(50, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        far = layer(features, PointSet(xyz + 200))
    torch.testing.assert_close(far.float(), layer(features, PointSet(xyz)), rtol=0.05, atol=0.05)


def test_kernel_similarity():
    layers = [nn.PAConv(3, 2, num_kernels=4), nn.PAConv(1, 5, num_kernels=4)]
    want = sum(
        F.cosine_similarity(layer.bank[i].flatten(), layer.bank[j].flatten(), 0) ** 2
        for layer in layers
        for i in range(4)
        for j in range(i)
    )
    torch.testing.assert_close(kernel_similarity(layers), want)


@pytest.mark.parametrize(("radius", "width"), [(None, 4), (0.4, 4), (None, 0)])
def test_set_abstraction(device, xyz, points, radius, width):
    centres = furthest(xyz, SIZES, 4)
    rows = nearest(xyz, centres, 5)
    if radius:
        hits = [row.nonzero()[:, 0].tolist() for row in apart(xyz, centres, slice(None)) < radius]
        rows = torch.tensor([(row + row[:1] * 5)[:5] for row in hits])

    def formula(layer, features):
        edges = torch.cat([xyz[rows] - xyz[centres, None], features[rows]], 2)
        return mlp(edges, layer.mlp).amax(1)

    config = dict(type="SetAbstraction", in_channels=width, channels=[6, 7], neighbors=5)
    config["radius"] = radius
    compare(device, config, lambda layer, x: layer(x, points), formula, (ROWS, width))


@pytest.mark.parametrize("skip_channels", [0, 3])
def test_feature_propagation(device, xyz, points, skip_channels):
    coarse = furthest(xyz, SIZES, 4)
    distances, rows = apart(xyz, torch.arange(ROWS), coarse).topk(3, largest=False)
    weights = F.normalize(1 / (distances + 1e-8), p=1)

    def formula(layer, features, *skip):
        return mlp(torch.cat([(features[rows] * weights[..., None]).sum(1), *skip], 1), layer.mlp)

    config = dict(type="FeaturePropagation", in_channels=4, skip_channels=skip_channels)
    shapes = [(len(coarse), 4), (ROWS, 3)][: 1 + bool(skip_channels)]
    config["channels"] = [6, 5]
    compare(device, config, lambda layer, x, *skip: layer(x, points, *skip), formula, *shapes)


def test_point_transformer_attention(device, xyz, points):
    rows = nearest(xyz, torch.arange(ROWS), 5)

    def formula(layer, x):
        q, k, v = layer.query(x), layer.key(x), layer.value(x)
        delta = layer.position_net[1](mlp(xyz[rows] - xyz[:, None], layer.position_net[0]))
        hidden = norm_relu(k[rows] - q[:, None] + delta, layer.norm)
        weights = layer.weight_net[1](mlp(hidden, layer.weight_net[0])).softmax(1)
        return (weights[..., torch.arange(24) % 3] * (v[rows] + delta)).sum(1)

    config = dict(type="PointTransformerAttention", channels=24, neighbors=5)
    compare(device, config, lambda layer, x: layer(x, points), formula, (ROWS, 24))


@pytest.mark.parametrize(
    ("order", "size", "bias", "depth"),
    [
        ("z", 8, False, 16),
        ("z-trans", 3, True, 5),
        ("hilbert", 7, True, 21),
        ("hilbert-trans", 64, False, 16),
        ("z", 1, False, 20),
    ],
)
def test_serialized_attention(device, order, size, bias, depth):
    coords = torch.randint(20, (ROWS, 3), dtype=torch.int32)
    codes, reach = ops.serialize(coords, order, depth), int(2 * (4 * size) ** (1 / 3))

    def formula(layer, x):
        out = [None] * ROWS
        for cloud in torch.arange(ROWS).split(SIZES):
            ranked = cloud[codes[cloud].argsort(stable=True)]
            for start in range(0, len(cloud), size):
                own, patch = ranked[start : start + size], ranked[: start + size][-size:]
                q, k, v = layer.qkv(x).view(ROWS, 3, 2, 8).unbind(1)
                logits = torch.einsum("ihd,jhd->ijh", q[own], k[patch]) / math.sqrt(8)
                if bias:
                    entry = (coords[own, None] - coords[patch]).clamp(-reach, reach) + reach
                    logits = logits + sum(layer.bias_table[a, entry[..., a]] for a in range(3))
                mixed = torch.einsum("ijh,jhd->ihd", logits.softmax(1), v[patch])
                for row, value in zip(own, mixed, strict=True):
                    out[row] = value.flatten()
        return layer.proj(torch.stack(out))

    patches = nn.SerializedPatches(coords.to(device), SIZES, size, order, depth)
    config = dict(type="SerializedAttention", channels=16, num_heads=2, patch_size=size)
    config["position_bias"] = bias
    compare(device, config, lambda f, x: f(x, patches), formula, (ROWS, 16), dtype=torch.float32)


@pytest.mark.parametrize("bias", [False, True])
def test_serialized_attention_ignores_spare_rows(device, bias):
    rng = np.random.default_rng(0)
    for _ in range(12):
        sizes, size = rng.integers(0, 12, rng.integers(0, 5)).tolist(), int(rng.integers(1, 9))
        count, spare = sum(sizes), int(rng.integers(0, 12))
        layer = nn.SerializedAttention(8, 2, size, position_bias=bias).to(device)
        coords = torch.randint(4, (count + spare, 3), device=device)
        x, grad = torch.randn(2, count + spare, 8, device=device)
        x[count:] = grad[count:] = math.nan
        x.requires_grad_()
        exact = nn.SerializedPatches(coords[:count], sizes, size)
        padded = nn.SerializedPatches(coords, torch.tensor(sizes, device=device).int(), size)
        rows = padded.rows.int()
        rows[count:] = -7
        want, inputs = layer(x[:count], exact), [x, *layer.parameters()]
        wanted = torch.autograd.grad(want, inputs, grad[:count], materialize_grads=True)
        for patches in padded, nn.SerializedPatches.from_order(rows, padded.starts, size, coords):
            got = layer(x, patches)
            torch.testing.assert_close(got[:count], want)
            found = torch.autograd.grad(got, inputs, grad, materialize_grads=True)
            torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PointSet(torch.rand(5, 3), [2, 2]), "add up to 4, but there are 5"),
        (lambda: PointSet(torch.rand(5, 2)), "xyz must have shape"),
        (lambda: PointSet(torch.rand(5, 3)).sample(0), "stride must be"),
        (lambda: nn.AssignScoreWithK("mean"), "aggregate must be"),
        (lambda: nn.PAConv(4, 4, score_position="left"), "score_position must be"),
        (lambda: nn.PAConv(4, 4)(torch.rand(5, 3), PointSet(torch.rand(5, 3))), "takes 4 channels"),
        (lambda: nn.PAConv(4, 4)(torch.rand(6, 4), PointSet(torch.rand(5, 3))), r"shape \(5, C\)"),
        (lambda: nn.PAConv(4, 4)(torch.rand(5, 4), torch.rand(5, 3)), "must be a PointSet"),
        (lambda: nn.SetAbstraction(4, []), "list of widths"),
        (lambda: nn.SetAbstraction(4, [4], radius=0), "radius must be"),
        (lambda: nn.PointTransformerAttention(12), "must divide"),
        (lambda: nn.SerializedAttention(12, 5), "must divide"),
        (
            lambda: nn.SerializedAttention(4, 1, 8)(
                torch.rand(2, 4), nn.SerializedPatches(torch.ones(2, 3).int())
            ),
            "1024 in the patches, in the layer 8",
        ),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
