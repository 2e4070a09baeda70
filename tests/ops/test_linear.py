import pytest
import torch
from comparisons import TOLERANCE, assert_equal, assert_near, doubles, unaligned

from mmsparse import ops
from mmsparse.ops.reference import rows as reference
from mmsparse.ops.sparse.conv import bias_gradient

each_op = pytest.mark.parametrize("name", ["linear", "gelu_mlp"])


def make(name, rows, inputs, outputs, dtype, device):
    """Values that `dtype` holds exactly, in float32 but for the cotangent."""
    tensors = [torch.randn(rows, inputs), torch.randn(outputs, inputs) * 2 / inputs**0.5]
    tensors.append(torch.randn(outputs))
    if name == "gelu_mlp":
        tensors += [torch.randn(inputs, outputs) / outputs**0.5, torch.randn(inputs)]
    cotangent = torch.randn(rows, len(tensors[-1])).to(device, dtype)
    return [one.to(device, dtype).float().requires_grad_() for one in tensors], cotangent


def outcome(function, tensors, cotangent, live=None):
    """The result and the gradients, less their spare rows."""
    count = None if live is None else cotangent.new_tensor([live], dtype=torch.int32)
    with torch.autocast(cotangent.device.type, cotangent.dtype, cotangent.itemsize == 2):
        out = function(*tensors, count)
    learnt = [one for one in tensors if one is not None and one.requires_grad]
    grad_x, *grads = torch.autograd.grad(out, learnt, cotangent)
    return out[:live], grad_x[:live], *grads


def check(name, tensors, cotangent, live=None):
    got = outcome(getattr(ops, name), tensors, cotangent, live)
    exact = [
        None if one is None else doubles([one])[0].requires_grad_(one.requires_grad)
        for one in tensors
    ]
    want = outcome(getattr(reference, name), exact, cotangent.double(), live)
    assert got[0].dtype == cotangent.dtype
    for one, wanted in zip(got, want, strict=True):
        assert_near(one, wanted, TOLERANCE[cotangent.dtype])
    return got


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(0, 8, 8), (1, 8, 8), (40, 7, 20), (300, 48, 136)])
def test_equals_the_reference(device, name, shape, dtype):
    check(name, *make(name, *shape, dtype, device))


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(70_001, 32, 128), (19_000, 200, 520), (2500, 512, 2048)])
@pytest.mark.parametrize("family", ["auto", "turing"])
def test_large_layers_give_the_same_bits_each_time(gpu, family, name, shape, dtype):
    tensors, cotangent = make(name, *shape, dtype, gpu)
    with ops.force_kernels(cuda=family):
        first = check(name, tensors, cotangent, shape[0] - 70)
        assert_equal(outcome(getattr(ops, name), tensors, cotangent, shape[0] - 70), first)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("live", [0, 1, 257, 600])
def test_spare_rows_reach_nothing(device, name, live, dtype):
    tensors, cotangent = make(name, 600, 16, 40, dtype, device)
    tensors[0].detach()[live:] = cotangent[live:] = torch.nan
    check(name, tensors, cotangent, live)


@each_op
def test_unaligned_tensors_frozen_weights_and_no_bias(device, name):
    tensors, cotangent = make(name, 50, 16, 24, torch.float16, device)
    check(name, [unaligned(one.half()) for one in tensors], unaligned(cotangent))
    tensors[1].requires_grad_(False)
    check(name, tensors, cotangent)
    check(name, [one if one.dim() == 2 else None for one in tensors], cotangent)


def test_the_gelu_is_within_rounding_for_every_float16(gpu):
    x = torch.arange(-(2**15), 2**15, device=gpu).short().view(torch.float16)
    x = x[x.isfinite()].view(-1, 8).requires_grad_()
    same = torch.eye(8).to(x)
    got, want = ops.gelu_mlp(x, same, None, same, None), torch.nn.functional.gelu(x.double())
    torch.testing.assert_close(got, want.half(), rtol=1e-3, atol=1e-6)
    slopes = [torch.autograd.grad(one.sum(), x)[0] for one in (got, want)]
    torch.testing.assert_close(*slopes, rtol=1e-3, atol=1e-5)


def test_the_mlp_keeps_no_hidden_layer(gpu):
    tensors, _ = make("gelu_mlp", 100, 16, 64, torch.float16, gpu)
    with torch.autocast(gpu):
        out = ops.gelu_mlp(*tensors)
    kept = out.grad_fn.saved_tensors
    assert max(one.numel() for one in kept if one is not None) == tensors[0].numel()


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@pytest.mark.parametrize("shape", [(0, 8), (5, 0), (3000, 7), (9000, 48), (70, 601), (90, 4200)])
def test_a_bias_gradient_sums_the_rows_in_use(device, shape, dtype):
    grad, live = torch.randn(shape).to(device, dtype), shape[0] * 9 // 10
    grad[live:] = torch.nan
    got = bias_gradient(grad, torch.tensor([live], dtype=torch.int32, device=device))
    assert_near(got, grad[:live].double().sum(0), TOLERANCE[got.dtype])


def test_bad_arguments_name_the_cause():
    x, weight = torch.zeros(5, 8), torch.zeros(16, 8)
    with pytest.raises(ValueError, match=r"weight must have shape \(D, 8\)"):
        ops.linear(x, weight.T)
    with pytest.raises(ValueError, match=r"bias must have shape"):
        ops.linear(x, weight, x[0])
    with pytest.raises(ValueError, match=r"next_weight must have shape \(8, 16\)"):
        ops.gelu_mlp(x, weight, None, weight, None)
