"""Comparisons of values and gradients, and the forms of a tensor that they are made on."""

import torch
from torch.testing import assert_close

# Limits on |got - want| over the largest |want|.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_equal(got, want):
    assert_close(got, want, rtol=0, atol=0, check_device=False, equal_nan=True)


def assert_near(got, want, tolerance):
    assert got.shape == want.shape
    if want.numel():
        error = (got.double() - want.double()).abs().max().item()
        assert error <= tolerance * max(want.abs().max().item(), 1e-3)


def assert_same_function(got, got_inputs, want, want_inputs, tolerance):
    """Compares two results, and their gradients for one random cotangent."""
    assert_near(got, want, tolerance)
    cotangent = torch.randn(got.shape).to(got)
    got_grads = torch.autograd.grad(got, got_inputs, cotangent)
    want_grads = torch.autograd.grad(want, want_inputs, cotangent.to(want))
    for tensor, got_grad, want_grad in zip(got_inputs, got_grads, want_grads, strict=True):
        assert got_grad.dtype == tensor.dtype
        assert_near(got_grad, want_grad, tolerance)


def doubles(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def fixed_cotangent(out):
    """The same float32 values, on the CPU, for every result of one shape."""
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(1))


def unaligned(x):
    """A copy that starts one element past an aligned address."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
