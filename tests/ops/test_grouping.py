import functools

import pytest
import torch
from comparisons import fixed_cotangent, unaligned
from torch_settings import on_thread_counts

from mmsparse import ops
from mmsparse.ops.ext_loader import ext
from mmsparse.ops.reference import grouping as reference

TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def assign_case(batch=2, points=9, centres=5, fan=4, matrices=3, channels=6):
    idx = torch.randint(-1, points + 1, (batch, centres, fan))
    idx[..., :1] = torch.randint(points, (batch, centres, 1))
    features = [torch.randn(batch, points, matrices, channels) for _ in range(2)]
    return torch.randn(batch, centres, fan, matrices), *features, idx


def grouping_case(batch=2, points=9, centres=5, fan=4, channels=6):
    return torch.randn(batch, channels, points), torch.randint(points, (batch, centres, fan))


def stacked_case(points=(5, 0, 7, 3), centres=(4, 2, 3, 0), fan=4, channels=6):
    indices = torch.randint(-1, max(points) + 1, (sum(centres), fan))
    return torch.randn(sum(points), channels), indices, torch.tensor(points), torch.tensor(centres)


def gather_case(**sizes):
    features, indices = grouping_case(**sizes)
    return features, indices.flatten(1)


def interpolate_case(fan=3, **sizes):
    features, indices = grouping_case(fan=fan, **sizes)
    return features, indices, torch.rand(indices.shape)


def rows_case(points=9, centres=5, fan=4, channels=6):
    return torch.randn(points, channels), torch.randint(points, (centres, fan))


def subtract_case(**sizes):
    source, idx = rows_case(**sizes)
    return torch.randn(len(idx), source.shape[1]), source, idx


def aggregate_case(groups=2, **sizes):
    value, idx = rows_case(**sizes)
    return value, torch.randn(*idx.shape, value.shape[1]), torch.randn(*idx.shape, groups), idx


def with_softmax(op):
    return functools.partial(op, softmax=True)


# The op, its reference, its arguments, and how many of those take a gradient.
OPS = {
    "assign": (ops.assign_score_withk, reference.assign_score_withk, assign_case, 3),
    "grouping": (ops.grouping_operation, reference.grouping_operation, grouping_case, 1),
    "stacked": (ops.grouping_operation, reference.stacked_grouping_operation, stacked_case, 1),
    "gather": (ops.gather_points, reference.gather_points, gather_case, 1),
    "interpolate": (ops.three_interpolate, reference.three_interpolate, interpolate_case, 1),
    "rows": (ops.gather_rows, reference.gather_rows, rows_case, 1),
    "subtract": (ops.vector_subtract, reference.vector_subtract, subtract_case, 2),
    "aggregate": (ops.vector_aggregate, reference.vector_aggregate, aggregate_case, 3),
    "softmax": (
        *map(with_softmax, (ops.vector_aggregate, reference.vector_aggregate)),
        aggregate_case,
        3,
    ),
}
COLUMN_SIZES = [
    {"points": 70, "centres": 37, "channels": 35},
    {"batch": 3, "points": 32, "centres": 16, "fan": 16, "channels": 32},
    {"batch": 1, "points": 1, "centres": 300, "channels": 1},
    {"points": 900, "centres": 2, "channels": 19},
    {"batch": 1, "points": 13000, "centres": 90, "channels": 2},  # on CUDA, in several ranges
    {"points": 12000, "centres": 2100, "fan": 32, "channels": 2},  # and through a sort
]
ROW_SIZES = [
    {"points": 70, "centres": 37, "fan": 5, "channels": 35},
    {"points": 40, "centres": 50, "fan": 16, "channels": 64},
    {"points": 1, "centres": 150, "fan": 3, "channels": 3},
]
AGGREGATE_SIZES = [
    {"points": 30, "centres": 21, "fan": fan, "channels": channels, "groups": groups}
    for fan, channels, groups in [
        (16, 32, 4), (8, 128, 16), (5, 48, 6), (3, 7, 3), (1, 8, 8), (19, 44, 4), (4, 20, 8),
        (3, 9, 1), (4, 160, 4),
    ]
]  # fmt: skip
SIZES = {
    "assign": [
        {"points": 40, "centres": 9, "fan": 32, "matrices": 16, "channels": 64},
        {"points": 30, "centres": 7, "fan": 5, "matrices": 19, "channels": 83},
        {"batch": 3, "points": 2, "centres": 40, "fan": 15, "matrices": 6, "channels": 12},
        {"batch": 1, "fan": 1, "matrices": 1, "channels": 1},
        {"fan": 35, "matrices": 8, "channels": 160},
    ],
    "stacked": [{"fan": 19, "channels": 35}, {"points": (40,), "centres": (30,), "fan": 16}],
    **dict.fromkeys(("grouping", "gather", "interpolate"), COLUMN_SIZES),
    **dict.fromkeys(("rows", "subtract"), ROW_SIZES),
    **dict.fromkeys(("aggregate", "softmax"), AGGREGATE_SIZES),
}
every_op = pytest.mark.parametrize("name", OPS)


def moved(arguments, device, dtype):
    return [a.detach().to(device, dtype if a.is_floating_point() else None) for a in arguments]


def results(op, arguments, wanted, grad=None):
    """The output, and the gradients of the arguments numbered in `wanted`."""
    leaves = [arguments[i].requires_grad_() for i in wanted]
    out = op(*arguments)
    if grad is None:
        grad = fixed_cotangent(out).bfloat16()
    return out, *torch.autograd.grad(out, leaves, grad.to(out))


def check(name, arguments, device, dtype, wanted=None):
    op, twin, _, inputs = OPS[name]
    wanted = wanted or range(inputs)
    arguments = moved(arguments, "cpu", dtype)
    expected = results(twin, moved(arguments, "cpu", torch.float64), wanted)
    found = results(op, moved(arguments, device, dtype), wanted)
    for got, want in zip(found, expected, strict=True):
        assert got.dtype == dtype and got.is_contiguous()
        scale = 1 + want.abs().max().item() if want.numel() else 1
        torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=TOLERANCE[dtype] * scale)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_ops_match_their_references(name, dtype, kernel_device):
    for sizes in SIZES[name]:
        check(name, OPS[name][2](**sizes), kernel_device, dtype)


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_types(name, dtype, device):
    cases = list(SIZES[name])
    del cases[4:-1]  # the first four and the last have odd widths as well as aligned ones
    for sizes in cases:
        check(name, OPS[name][2](**sizes), device, dtype)


@every_op
def test_random_sizes(name, device):
    for _ in range(12 if device == "cpu" else 3):
        fan, channels, centres, groups = torch.randint(1, 40, (4,)).tolist()
        sizes = {"fan": fan, "channels": channels}
        sizes["centres"] = (centres, 0, 1, 2) if name == "stacked" else centres
        if name in ("aggregate", "softmax"):
            sizes["groups"] = min(groups, channels)
        check(name, OPS[name][2](**sizes), device, torch.float32)


@every_op
def test_gradcheck(name, device):
    op, _, case, inputs = OPS[name]
    arguments = moved(case(), device, torch.float64)
    leaves = [argument.requires_grad_() for argument in arguments[:inputs]]
    assert torch.autograd.gradcheck(
        lambda *given: op(*given, *arguments[inputs:]), leaves, fast_mode=device == "cuda"
    )


@pytest.mark.parametrize("name", ["assign", "subtract", "aggregate", "softmax"])
def test_each_gradient_alone(name, device):
    for alone in range(OPS[name][3]):
        check(name, OPS[name][2](), device, torch.float32, [alone])


@every_op
def test_no_centres_neighbours_or_channels(name, device):
    op, _, case, inputs = OPS[name]
    empties = [{"centres": (0, 0, 0, 0) if name == "stacked" else 0}, {"fan": 0}, {"channels": 0}]
    if name in ("aggregate", "softmax"):
        empties[2]["groups"] = 0
    if name in ("assign", "grouping", "gather", "interpolate"):
        empties += [{"batch": 0}] + [{"matrices": 0}] * (name == "assign")
    for sizes in empties:
        arguments = moved(case(**sizes), device, torch.float32)
        out, *grads = results(op, arguments, range(inputs))
        assert not out.any() and not any(grad.any() for grad in grads)
        assert [grad.shape for grad in grads] == [given.shape for given in arguments[:inputs]]


@every_op
def test_strides_alignment_and_index_type_change_nothing(name, device):
    def strided(tensor):
        return torch.stack((tensor, tensor), -1)[..., 0]

    op, _, case, inputs = OPS[name]
    arguments = moved(case(**SIZES[name][0]), device, torch.float32)
    grad = torch.randn_like(op(*arguments))
    want = results(op, arguments, range(inputs), grad)
    for change in (strided, unaligned):
        others = [change(a.detach() if a.is_floating_point() else a.int()) for a in arguments]
        got = results(op, others, range(inputs), change(grad))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@every_op
def test_results_repeat_bit_for_bit_on_any_count_of_threads(name, device):
    op, _, case, inputs = OPS[name]
    centres = (300, 0, 300, 0) if name == "stacked" else 600
    arguments = moved(case(centres=centres, fan=8, channels=40), device, torch.float32)
    runs = on_thread_counts((1, 3), lambda: results(op, arguments, range(inputs)))
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("name", [name for name in OPS if name not in ("assign", "stacked")])
def test_an_index_out_of_range_stands_for_zeros(name, device):
    op, twin, case, inputs = OPS[name]
    arguments = list(case())
    source = int(name == "subtract")
    axis = 2 if arguments[source].dim() == 3 else 0
    points, idx = arguments[source].shape[axis], arguments[inputs].view(-1)
    wild = torch.tensor([-1, points, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, -(2**40)])

    def padded(*given):
        given = list(given)
        zeros = torch.zeros_like(given[source].narrow(axis, 0, 1))
        given[source] = torch.cat((given[source], zeros), axis)
        return twin(*given)

    idx[: len(wild)] = points
    want = results(padded, moved(arguments, "cpu", torch.float64), range(inputs))
    idx[: len(wild)] = wild
    got = results(op, moved(arguments, device, torch.float64), range(inputs))
    torch.testing.assert_close(got, want, check_device=False)


def test_an_absent_centre_is_zeros_and_absent_neighbours_ignore_their_scores(device):
    scores, points, centres, idx = assign_case()
    idx[0, 0, 0] = idx[0, 1] = -1
    scores[0, 1] = torch.nan
    arguments = moved((scores, points, centres, idx), device, torch.float32)
    out, *grads = results(ops.assign_score_withk, arguments, range(3))
    alone = reference.assign_score_withk(scores, points, 0 * centres, idx)
    torch.testing.assert_close(out[0, :, 0].cpu(), alone[0, :, 0])
    assert not out[0, :, 1].any() and not grads[0][0, 1].any()
    assert all(grad.isfinite().all() for grad in grads)


def test_softmax_takes_large_and_masked_logits(kernel_device):
    value, position, weight, idx = aggregate_case(channels=16, groups=8, fan=6)
    weight = 20 * weight + 1e4
    weight[:, 0] = -torch.inf
    check("softmax", (value, position, weight, idx), kernel_device, torch.float32)
    weight[0, 1, 2] = torch.nan
    arguments = moved((value, position, weight, idx), kernel_device, torch.float32)
    assert ops.vector_aggregate(*arguments, True).isnan().nonzero().tolist() == [[0, 2], [0, 10]]


@every_op
def test_autocast_narrows_products_and_leaves_copies(name, device):
    op, _, case, inputs = OPS[name]
    arguments = moved(case(), device, torch.float32)
    want = results(op, arguments, range(inputs))
    with torch.autocast(device, torch.bfloat16):
        out, *grads = results(op, arguments, range(inputs))
        assert op(*moved(arguments, device, torch.float64)).dtype == torch.float64
    narrows = name in ("assign", "aggregate", "softmax")
    assert out.dtype == (torch.bfloat16 if narrows else torch.float32)
    torch.testing.assert_close((out.float(), *grads), want, rtol=0.1 * narrows, atol=0.1 * narrows)


def test_mixed_types_are_promoted(device):
    a, b, idx = moved(subtract_case(), device, torch.float32)
    assert torch.equal(ops.vector_subtract(a.half(), b, idx), a.half()[:, None] - b[idx])


def test_wrong_counts_stay_in_bounds_on_a_gpu(gpu):
    features, indices, *_ = moved(stacked_case(), gpu, torch.float32)
    counts = torch.tensor([-5, 2**31 - 1, 9], device=gpu), torch.tensor([1, 3, 2], device=gpu)
    out, grad = results(ops.grouping_operation, [features, indices.clamp(0), *counts], [0])
    assert torch.equal(out[1:4], features[indices[1:4].clamp(0)].transpose(1, 2))
    assert not out[0].any() and not out[4:].any() and grad.isfinite().all()


def test_bad_arguments_are_named():
    scores, points, centres, idx = assign_case()
    features, indices, *counts = stacked_case()
    value, position, weight, rows = aggregate_case()
    for message, op, *arguments in [
        ("aggregate must be", ops.assign_score_withk, scores, points, centres, idx, "min"),
        ("center_features must have", ops.assign_score_withk, scores, points, centres[:, 1:], idx),
        ("knn_idx must be int32", ops.assign_score_withk, scores, points, centres, idx.float()),
        ("needs both", ops.grouping_operation, features, indices, counts[0]),
        (
            "adds up to 9, but there are 15",
            ops.grouping_operation,
            features,
            indices,
            *counts[::-1],
        ),
        (r"features must have shape \(B, C, N\)", ops.grouping_operation, features, indices),
        ("input must be floating", ops.gather_rows, rows, rows),
        (r"b must have shape \(n, 6\)", ops.vector_subtract, value[:5], value[:, :2], rows),
        ("1 to 6 channels", ops.vector_aggregate, value, position, weight.repeat(1, 1, 4), rows),
        ("1 to 6 channels", ops.vector_aggregate, value, position, weight[..., :0], rows),
        ("out must have shape", ext.neighbour_rows, None, value, rows.int(), position[1:]),
        ("at most", ops.gather_points, torch.empty(2, 0, 2**40), idx[..., 0]),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            op(*arguments)
