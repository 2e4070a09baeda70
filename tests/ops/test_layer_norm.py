import pytest
import torch
from comparisons import TOLERANCE, assert_equal, assert_near, doubles, unaligned

from mmsparse.graphs.capture import capture
from mmsparse.ops import RowNorm, add_layer_norm
from mmsparse.ops.reference import rows as reference

FORMS = {  # whether there is a branch, a norm and a branch norm; the drop rate
    "norm": (False, True, False, 0.0),
    "add": (True, False, False, 0.0),
    "drop": (True, False, False, 0.3),
    "add, norm": (True, True, False, 0.0),
    "everything": (True, True, True, 0.3),
}


def outcome(function, tensors, cotangents, form, count=None):
    """The results, and the gradients of those `tensors` that the form reads."""
    has_branch, has_norm, has_branch_norm, rate = FORMS[form]
    x, branch, *parameters = tensors
    norm = RowNorm(*parameters[:2], 1e-3) if has_norm else None
    branch_norm = RowNorm(*parameters[2:], 1e-2) if has_branch_norm else None
    torch.manual_seed(1)
    results = function(x, branch if has_branch else None, norm, branch_norm, rate, count)
    used = [x] + [branch] * has_branch + parameters[: 2 * has_norm + 2 * has_branch_norm]
    return *results, *torch.autograd.grad(results, used, [one.to(x) for one in cotangents])


def make(shape, dtype, device):
    wide = torch.promote_types(dtype, torch.float32)
    tensors = [*(torch.randn(2, *shape) * 2 + 1).to(dtype), *torch.randn(4, shape[1]).to(wide)]
    tensors = [tensor.to(device, copy=True).requires_grad_() for tensor in tensors]
    return tensors, torch.randn(2, *shape).to(device, dtype)


def check(tensors, cotangents, form, count=None):
    got = outcome(add_layer_norm, tensors, cotangents, form, count)
    want = outcome(reference.add_layer_norm, doubles(tensors), cotangents, form, count)
    assert got[0].dtype == got[1].dtype == tensors[0].dtype
    for one, exact in zip(got, want, strict=True):
        assert_near(one, exact, TOLERANCE[tensors[0].dtype])
    return got


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@pytest.mark.parametrize("shape", [(300, 7), (2001, 32), (77, 96), (40, 601), (5, 4096)])
@pytest.mark.parametrize("form", FORMS)
def test_equals_the_reference(device, form, shape, dtype):
    check(*make(shape, dtype, device), form)


@pytest.mark.parametrize("live", [0, 1, 700, 1500])
@pytest.mark.parametrize("form", FORMS)
def test_spare_rows_reach_nothing_and_come_out_as_zeros(kernel_device, form, live):
    tensors, cotangents = make((1500, 48), torch.float32, kernel_device)
    for rows in (*tensors[:2], *cotangents):
        rows.detach()[live:] = torch.nan
    count = torch.tensor([live], dtype=torch.int32, device=kernel_device)
    got = check(tensors, cotangents, form, count)
    assert not any(one[live:].any() for one in got if one.dim() == 2)


def test_many_rows_give_the_same_bits_each_time(device):
    tensors, cotangents = make((9000, 136), torch.float32, device)
    first = check(tensors, cotangents, "everything")
    assert_equal(outcome(add_layer_norm, tensors, cotangents, "everything"), first)


def test_unaligned_and_strided_tensors(device):
    tensors, cotangents = make((50, 16), torch.float32, device)
    check([unaligned(one) for one in tensors], cotangents, "everything")
    strided = [torch.stack([one, one], -1)[..., 0] for one in tensors]
    check(strided, cotangents.mT.contiguous().mT, "everything")


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_may_go_unused(device, used):
    (x, branch, weight, *_), (cotangent, _) = make((20, 8), torch.float64, device)
    results = [
        function(x, branch, RowNorm(weight), RowNorm(eps=0.0))[used]
        for function in (add_layer_norm, reference.add_layer_norm)
    ]
    got, want = (
        torch.autograd.grad(one, (x, branch, weight), cotangent, materialize_grads=True)
        for one in results
    )
    torch.testing.assert_close(got, want)


def test_no_rows_give_zero_gradients(device):
    got = outcome(add_layer_norm, *make((0, 8), torch.float32, device), "everything")
    assert_equal(torch.stack(got[4:]), torch.zeros(4, 8))


def test_a_large_mean_costs_no_precision(kernel_device):
    x = (torch.randn(50, 64) + 1e3).to(kernel_device)
    want = reference.add_layer_norm(x.double(), norm=RowNorm())[1]
    assert_near(add_layer_norm(x, norm=RowNorm())[1], want, 1e-4)


def drops(rows, device):
    x = torch.zeros(rows, 1, device=device)
    return add_layer_norm(x, x + 1, drop_rate=0.25)[0].flatten()


def test_rows_drop_at_the_rate_and_independently(device):
    first, second = drops(40_000, device), drops(40_000, device)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    pairs = torch.stack([first[1:], first[:-1], second[1:]]).corrcoef()
    assert pairs.triu(1).abs().max() < 0.02


def test_replays_with_spare_rows_draw_what_eager_calls_do(gpu):
    drops(1, gpu)
    with capture() as graph:
        replayed = drops(400_000, gpu)
    torch.manual_seed(3)
    eager = [drops(100, gpu) for _ in range(3)]
    torch.manual_seed(3)
    for want in eager:
        graph.replay()
        assert_equal(replayed[:100], want)


def test_bad_arguments_name_the_cause(device):
    x = torch.randn(5, 8, device=device)
    for arguments, error, message in [
        ((x, x[1:]), ValueError, r"branch must have shape \(5, 8\)"),
        ((x, None, RowNorm(x[0, 1:])), ValueError, r"weight must have shape \(8\)"),
        ((x, None, torch.nn.LayerNorm(8)), TypeError, "norm must be a RowNorm"),
        ((x, x, None, RowNorm(eps=-1)), ValueError, "eps of branch_norm"),
        ((x, None, None, RowNorm()), ValueError, "there is none"),
        ((x, x, None, None, 1.0), ValueError, "drop_rate must be at least 0 and below 1"),
        ((x.new_zeros(1, 4097),), ValueError, "1 to 4096 channels"),
    ]:
        with pytest.raises(error, match=message):
            add_layer_norm(*arguments)
