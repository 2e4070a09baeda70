import pytest
import torch
from comparisons import TOLERANCE, assert_near, assert_same_function, doubles

from mmsparse.ops import Norm, batch_norm_act, force_kernels
from mmsparse.ops.reference import layers as reference


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@pytest.mark.parametrize("shape", [(9, 1), (300, 7), (5001, 16), (777, 96), (11, 4200), (40, 601)])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("residual", "relu"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_equals_torch(device, residual, relu, training, shape, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    tensors = [(torch.randn(shape) * 2 + 1).to(dtype), *torch.randn(2, shape[1]).to(wide)]
    tensors += [torch.randn(shape).to(dtype)] * residual
    ours = [tensor.to(device, copy=True).requires_grad_() for tensor in tensors]
    exact = doubles(ours)
    running = (torch.rand(2, shape[1]) + 0.5).to(device, wide)
    exact_running = running.to(torch.float64, copy=True)
    batches = torch.tensor(4, device=device)
    norm = Norm(*ours[1:3], *running, 1e-3, training, 0.3, batches)
    got = batch_norm_act(ours[0], norm, *ours[3:], relu=bool(relu))
    exact_norm = Norm(*exact[1:3], *exact_running, 1e-3, training, 0.3)
    want = reference.batch_norm_act(exact[0], exact_norm, *exact[3:])
    assert got.dtype == dtype
    assert_near(got, want.relu() if relu else want, TOLERANCE[dtype])
    # Within rounding of zero, the two masks may differ.
    assert_same_function(got, ours, want * (got > 0) if relu else want, exact, TOLERANCE[dtype])
    assert_near(running, exact_running, 1e-5)
    assert batches == 4 + training


@pytest.mark.parametrize("cuda", ["auto", "turing"])
@pytest.mark.parametrize("channels", [96, 99])
@pytest.mark.parametrize("residual", [False, True])
def test_more_rows_than_shared_memory_holds(gpu, residual, channels, cuda):
    rows, used = 200_000, 190_001
    ours = [torch.randn(rows, channels, device=gpu).half() for _ in range(1 + residual)]
    exact = doubles([x.requires_grad_() for x in ours])
    count, norm = torch.tensor([used], dtype=torch.int32, device=gpu), Norm(training=True)
    grad = torch.randn(rows, channels + 8, device=gpu).half()[:, 8:]  # as that of a `cat`
    with force_kernels(cuda=cuda):
        out = batch_norm_act(ours[0], norm, *ours[1:], relu=True, count=count)
        grads = torch.autograd.grad(out, ours, grad)
    want = reference.batch_norm_act(exact[0][:used], norm, *(x[:used] for x in exact[1:]))
    assert_near(out[:used], want.relu(), TOLERANCE[torch.float16])
    wanted = torch.autograd.grad(want * (out[:used] > 0), exact, grad[:used].double())
    for got, one in zip(grads, wanted, strict=True):
        assert_near(got[:used], one[:used], TOLERANCE[torch.float16])


def test_a_large_mean_costs_no_precision(kernel_device):
    x = (torch.randn(50_000, 8) + 1e4).to(kernel_device)
    norm = Norm(training=True)
    assert_near(batch_norm_act(x, norm), reference.batch_norm_act(x.double(), norm), 3e-4)


@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_leave_running_statistics_alone(device, rows):
    x = torch.randn(rows, 8, device=device, requires_grad=True)
    layer = torch.nn.BatchNorm1d(8, device=device)
    norm = Norm(layer.weight, layer.bias, layer.running_mean, layer.running_var, training=True)
    out = batch_norm_act(x, norm)
    out.sum().backward()
    assert torch.equal(out, torch.zeros_like(x))
    assert layer.weight.grad.eq(0).all() and layer.bias.grad.eq(rows).all()
    assert layer.running_mean.eq(0).all() and layer.running_var.eq(1).all()


def test_bad_arguments_name_the_cause(device):
    x = torch.randn(5, 8, device=device)
    with pytest.raises(ValueError, match=r"weight must have shape \(8\), got \(7\)"):
        batch_norm_act(x, Norm(x[0, 1:], training=True))
    with pytest.raises(ValueError, match="running statistics"):
        batch_norm_act(x, Norm())
    with pytest.raises(ValueError, match="residual must have shape"):
        batch_norm_act(x, Norm(training=True), x[1:])
