import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mmsparse import ops
from mmsparse.ops.reference import patches as reference

# Of the error's norm, as a share of the result's.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def layout(sizes, spare, device):
    """A random order, whose entries for spare rows are nonsense, and the clouds' starts."""
    order = torch.cat([torch.randperm(sum(sizes)), torch.full((spare,), 1 << 30)])
    return order.to(device), torch.tensor(np.cumsum([0, *sizes]), dtype=torch.int32, device=device)


def with_gradient(attend, qkv, grad, *arguments):
    qkv = qkv.detach().requires_grad_()
    out = attend(qkv, *arguments)
    return out.detach(), *torch.autograd.grad(out, qkv, grad)[0].unbind(1)


def errors(attend, qkv, grad, *arguments):
    """Those of the result, and of the gradients of q, k and v, against float64."""
    wanted = with_gradient(reference.patch_attention, qkv.double(), grad.double(), *arguments)
    found = with_gradient(attend, qkv, grad, *arguments)
    assert all(one.dtype == qkv.dtype for one in found)
    return np.array(
        [
            float((got - want).norm() / want.norm().clamp(min=1))
            for got, want in zip(found, wanted, strict=True)
        ]
    )


def inputs(rows, heads, width, dtype, device):
    qkv, grad = torch.randn(rows, 3, heads, width), torch.randn(rows, heads, width)
    return qkv.to(device, dtype), grad.to(device, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_clouds_match_the_reference(kernel_device, dtype):
    rng = np.random.default_rng(0)
    for width in (16, 16, 16, 32, 32, 5, 24, 40):
        size, spare = int(rng.integers(2, 90)), int(rng.integers(0, 100))
        sizes = [*rng.integers(0, 3 * size, 3).tolist(), 0, size, 1, 2 * size]
        order, starts = layout(rng.permutation(sizes).tolist(), spare, kernel_device)
        order = order.int() if rng.integers(2) else order
        qkv, grad = inputs(len(order), int(rng.integers(1, 4)), width, dtype, kernel_device)
        qkv[sum(sizes) :] = grad[sum(sizes) :] = math.nan
        found = errors(ops.patch_attention, qkv, grad, order, starts, size)
        assert found.max() < TOLERANCES[dtype], (width, size, sizes)
        results = with_gradient(ops.patch_attention, qkv, grad, order, starts, size)
        assert not any(one[sum(sizes) :].any() for one in results)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("size", "width"), [(1024, 16), (600, 32)])
def test_long_patches_match_the_reference_and_repeat(device, dtype, size, width):
    order, starts = layout([size + 333, 301], 300, device)
    arguments = *inputs(len(order), 2, width, dtype, device), order, starts, size
    assert errors(ops.patch_attention, *arguments).max() < TOLERANCES[dtype]
    once, again = (with_gradient(ops.patch_attention, *arguments) for _ in range(2))
    assert all(map(torch.equal, once, again))
    assert torch.equal(ops.patch_attention(arguments[0], *arguments[2:]), once[0])


@pytest.mark.parametrize("kernels", ["auto", "turing"])
@pytest.mark.parametrize(("heads", "width"), [(1, 16), (32, 16), (1, 32), (12, 32), (32, 32)])
def test_gradients_are_right_however_a_gpu_cuts_up_a_patch(gpu, kernels, heads, width):
    """Few heads make several blocks share a patch, and little shared memory makes chunks."""
    order, starts = layout([1100, 100, 1900, 1024], 70, gpu)
    arguments = *inputs(len(order), heads, width, torch.float16, gpu), order, starts, 1024
    with ops.force_kernels(cuda=kernels):
        assert errors(ops.patch_attention, *arguments).max() < TOLERANCES[torch.float16]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scores", ["spread", "rising", "falling", "negative"])
def test_large_scores_are_as_accurate_as_in_torch(device, dtype, scores):
    rows = 500
    qkv, grad = inputs(rows, 2, 16, dtype, device)
    ramp = torch.linspace(-40, 40, rows, device=device)[:, None]
    if scores == "spread":
        qkv[:, :2] *= 6
    else:
        qkv[:, 0, :, 0] = 20
        qkv[:, 1, :, 0] = {"rising": ramp, "falling": -ramp, "negative": -40}[scores]

    def by_torch(qkv, *_):
        return F.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3)[:, None])[0].transpose(0, 1)

    order, starts = torch.arange(rows, device=device), torch.tensor([0, rows], device=device)
    ours = errors(ops.patch_attention, qkv, grad, order, starts, 1024)
    theirs = errors(by_torch, qkv, grad, order, starts, 1024)
    assert (ours < 3 * theirs + TOLERANCES[dtype]).all(), (ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_overflow_in_any_key_shows_in_its_patch_alone(device, dtype, value):
    size, heads = 128, 16
    qkv, _ = inputs(2 * size, heads, 16, dtype, device)
    qkv[:, 0].abs_()
    for head in range(heads):
        qkv[100 + head, 1, head, 3] = value
    order, starts = torch.arange(2 * size), torch.tensor([0, 2 * size])
    out = ops.patch_attention(qkv, order.to(device), starts.to(device), size)
    assert not out[:size].isfinite().any() and out[size:].isfinite().all()


@pytest.mark.parametrize("width", [16, 40])
@pytest.mark.parametrize(("sizes", "spare"), [([], 0), ([0, 0], 0), ([], 5), ([0], 5)])
def test_no_points_give_zeros(device, sizes, spare, width):
    arguments = *inputs(spare, 2, width, torch.float32, device), *layout(sizes, spare, device), 4
    for one in with_gradient(ops.patch_attention, *arguments):
        assert one.shape == (spare, 2, width) and not one.any()


def test_unaligned_rows_are_served(device):
    order, starts = layout([70], 0, device)
    qkv, grad = inputs(70, 2, 16, torch.float16, device)
    shifted = F.pad(grad.flatten(), (1, 0))[1:].view_as(grad)
    assert errors(ops.patch_attention, qkv, shifted, order, starts, 32).max() < 1e-3


def test_autocast_chooses_the_type(device):
    qkv, _ = inputs(9, 2, 16, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        assert ops.patch_attention(qkv, *layout([9], 0, device)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkv": torch.zeros(4, 2, 1, 16)}, r"qkv must have shape \(N, 3, h, d\)"),
        ({"order": torch.arange(3)}, r"order must have shape \(4,\)"),
        ({"order": torch.zeros(4)}, "order must be int32 or int64"),
        ({"starts": torch.arange(0)}, "the length of starts must be at least 1"),
        ({"patch_size": 0}, "patch_size must be at least 1"),
    ],
)
def test_misuse_is_named(change, message):
    given = dict(qkv=torch.zeros(4, 3, 1, 16), order=torch.arange(4), starts=torch.tensor([0, 4]))
    with pytest.raises((TypeError, ValueError), match=message):
        ops.patch_attention(**given | change)
