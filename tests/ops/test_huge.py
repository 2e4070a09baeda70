"""Tensors past 2^31 elements. They are zero but for their far end, which a small call predicts."""

import os

import numpy as np
import pytest
import torch
from comparisons import TOLERANCE, assert_near

from mmsparse import ops
from mmsparse.sparse import CoordSet, KernelSpec

pytestmark = pytest.mark.skipif(
    not os.environ.get("MMSPARSE_TEST_HUGE"), reason="needs some 20 GB: set MMSPARSE_TEST_HUGE=1"
)

CHANNELS, TAIL = 1024, 64
ROWS = 2**31 // CHANNELS + TAIL
COMPARED = 16  # rows, which no window joins to the rows before the tail


def ending_in(tail, length, axis, device, dtype):
    shape = list(tail.shape)
    shape[axis] = length
    if device == "cpu":  # NumPy's zeros take no memory until they are written
        huge = torch.from_numpy(np.zeros(shape, np.float32))
    else:
        huge = torch.zeros(shape, dtype=dtype, device=device)
    last(huge, tail.shape[axis], axis).copy_(tail)
    return huge


def last(x, count, axis):
    return x.narrow(axis, x.shape[axis] - count, count)


def noise(*shape):
    return torch.randn(shape).half().float()


def check(device, op, tail, *weights, reference=None, axis=0, out_axis=0, dtype=torch.float16):
    """Compares the far ends of `op(x, *weights)` and of its gradients with a call on `tail`."""
    dtype = torch.float32 if device == "cpu" else dtype
    small = [x.clone().requires_grad_() for x in (tail, *weights)]
    want = last((reference or op)(*small), COMPARED, out_axis)
    cotangent = noise(*want.shape)
    want_grads = torch.autograd.grad(want, small, cotangent)

    huge = [ending_in(tail, ROWS, axis, device, dtype), *(x.to(device, dtype) for x in weights)]
    got = op(*(x.requires_grad_() for x in huge))
    assert max(got.numel(), huge[0].numel()) > 2**31
    tolerance = 4 * TOLERANCE[dtype]
    assert_near(last(got, COMPARED, out_axis).cpu(), want, tolerance)
    cotangent = ending_in(cotangent, got.shape[out_axis], out_axis, device, got.dtype)
    grad, *weight_grads = torch.autograd.grad(got, huge, cotangent)
    for one, other in zip([last(grad, TAIL, axis), *weight_grads], want_grads, strict=True):
        assert_near(one.cpu(), other, tolerance)


def numbers(x, axis=0):
    return torch.arange(x.shape[axis], dtype=torch.int32, device=x.device)


def line(x):
    """A site for each row."""
    return torch.nn.functional.pad(numbers(x)[:, None], (3, 0))


def windows(x):
    sites = CoordSet(line(x), (1, 1, len(x)), 1)
    return sites.kernel_map(KernelSpec.make("submanifold", 3, (1, 1, 3), 1, (0, 0, 1)))[0]


def twos(x):
    return ops.Segments(numbers(x) // 2, len(x) // 2)


def ones(x):
    return ops.Segments(numbers(x), len(x))


def before(x, axis=0):
    """(N, 1): the row before each."""
    return numbers(x, axis)[:, None] - 1


BY_ROW = {
    "max_pool": lambda x: ops.sparse_max_pool(x, windows(x)),
    "average_pool": lambda x: ops.sparse_sum_pool(x, windows(x), True),
    "segment_sum": lambda x: ops.segment_reduce(x, ones(x), "sum"),
    "segment_max": lambda x: ops.segment_reduce(x, twos(x), "max"),
    "segment_broadcast": lambda x: ops.segment_broadcast(x, ones(x)),
    "instance_norm": lambda x: ops.instance_norm(x, ops.Segments(numbers(x) // 32, len(x) // 32)),
    "gather_rows": lambda x: ops.gather_rows(x, before(x)),
    "weighted_gather": lambda x: ops.weighted_gather(x, before(x), x.new_ones(len(x), 1).float()),
}
BY_COLUMN = {
    "grouping_operation": lambda x: ops.grouping_operation(x, before(x, 2)[None]),
    "three_interpolate": lambda x: ops.three_interpolate(
        x, before(x, 2).repeat(1, 1, 3), x.new_ones(1, x.shape[2], 3)
    ),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_rows(name, device):
    check(device, BY_ROW[name], noise(TAIL, CHANNELS))


@pytest.mark.parametrize("name", BY_COLUMN)
def test_columns(name, device):
    check(device, BY_COLUMN[name], noise(1, CHANNELS, TAIL), axis=2, out_axis=2)


@pytest.mark.parametrize("inputs, outputs", [(CHANNELS, 8), (8, CHANNELS)])
def test_convolution(inputs, outputs, device):
    def convolve(x, weight):
        return ops.sparse_conv(x, weight, windows(x))

    check(device, convolve, noise(TAIL, inputs), noise(outputs, 3, inputs))


def test_channelwise_convolution(device):
    def convolve(x, weight):
        return ops.sparse_channelwise_conv(x, weight, windows(x))

    check(device, convolve, noise(TAIL, CHANNELS), noise(3, CHANNELS))


def test_batch_norm(device):
    def among_zeros(x):
        mean = x.sum(0) / ROWS
        return (x - mean) / (x.square().sum(0) / ROWS - mean.square() + 1e-4).sqrt()

    def normalise(x):
        return ops.batch_norm_act(x, ops.Norm(eps=1e-4, training=True))

    check(device, normalise, noise(TAIL, CHANNELS), reference=among_zeros)


def test_to_dense(device):
    def dense(x):
        return ops.to_dense(x, line(x), (1, 1, len(x)), 1)

    check(device, dense, noise(TAIL, CHANNELS), out_axis=4)


@pytest.mark.parametrize("name", ["grid_pull", "spline_coeff_nd"])
def test_splines(name, device):
    def sample(x):
        if name == "spline_coeff_nd":
            return ops.spline_coeff_nd(x, 2, "dct2", 1)
        return ops.grid_pull(x, numbers(x, 2)[None, :, None] - 0.25, 1, "dct2", True)

    check(device, sample, noise(1, CHANNELS, TAIL), axis=2, out_axis=2, dtype=torch.float32)


def test_voxelization(device):
    """Only the last points are inside the grid, each in a voxel of its own."""
    tail = noise(TAIL, CHANNELS)
    tail[:, :3] = 1.5
    tail[:, 0] += torch.arange(TAIL)
    points, slots = ending_in(tail, ROWS, 0, device, torch.float32), ROWS // (TAIL - 1)
    bounds = [1.0, 1.0, 1.0, TAIL + 1.0, 2.0, 2.0]
    voxels, coords, counts = ops.voxelization(points, [1.0] * 3, bounds, slots, TAIL)
    assert voxels[:-1].numel() > 2**31
    assert torch.equal(voxels[:, 0].cpu(), tail) and not voxels[-1, 1:].any()
    assert coords[:, 2].tolist() == list(range(TAIL)) and counts.tolist() == [1] * TAIL


def test_counts_past_the_limits_are_refused(device):
    x = torch.zeros(4, 1, device=device)
    with pytest.raises(ValueError, match="at most"):
        ops.gather_rows(x[:, :0], torch.empty(2**29, 1, dtype=torch.int32, device=device))
    with pytest.raises(ValueError, match="limit"):
        ops.batch_norm_act(x.new_empty(2**30, 1), ops.Norm(training=True))
    with pytest.raises(ValueError, match="limit"):
        ops.voxelization(x.new_empty(2**29, 3), [1.0] * 3, [0.0] * 3 + [4.0] * 3, 2, 2)
