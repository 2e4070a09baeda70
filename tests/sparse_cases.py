"""Random sparse inputs, and comparisons of values and gradients."""

import math

import torch

from mmsparse.sparse import CoordSet, SparseTensor

# Limits on |got - want| over the largest |want|.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def random_coords(shape, batch_size, rows, device="cpu"):
    bounds = (batch_size, *shape)
    cells = torch.randperm(math.prod(bounds))[:rows]
    return torch.stack(torch.unravel_index(cells, bounds), 1).int().to(device)


def random_sites(shape, batch_size, rows, device="cpu"):
    return CoordSet(random_coords(shape, batch_size, rows, device), shape, batch_size)


def random_tensor(channels, device, shape=(9, 10, 11), rows=300, dtype=torch.float32):
    sites = random_sites(shape, 2, rows, device)
    features = torch.randn(len(sites), channels).to(device, dtype)
    return SparseTensor(features.requires_grad_(), sites)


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
