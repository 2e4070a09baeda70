import pytest
import torch
from comparisons import TOLERANCE, assert_same_function, doubles
from sparse_cases import random_tensor

from mmsparse import ops
from mmsparse.ops.reference import layers as reference
from mmsparse.sparse import KernelSpec

dtypes = pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)


@dtypes
@pytest.mark.parametrize("ties", ["first", "all"])
@pytest.mark.parametrize("channels", [3, 40])
def test_max_pool(kernel_device, channels, ties, dtype):
    x = random_tensor(channels, kernel_device, dtype=dtype)
    features = x.features.detach().round().requires_grad_()  # many ties
    kernel_map, _ = x.sites.kernel_map(KernelSpec.make("regular", 3, 3, 2, 1))
    exact = doubles([features])
    got = ops.sparse_max_pool(features, kernel_map, ties)
    want = reference.sparse_max_pool(*exact, kernel_map, ties)
    assert_same_function(got, [features], want, exact, TOLERANCE[dtype])


def test_max_pool_of_negatives_nan_and_nothing(device):
    features = torch.tensor([[-3.0], [-1.0], [torch.nan]], device=device, requires_grad=True)
    table = torch.tensor([[0, -1, 1], [-1, -1, -1], [2, 0, -1]], dtype=torch.int32, device=device)
    out = ops.sparse_max_pool(features, ops.KernelMap(table, 3))
    assert out[:2].tolist() == [[-1], [0]] and out[2].isnan()
    assert torch.autograd.grad(out[0], features)[0].tolist() == [[0], [1], [0]]


@dtypes
@pytest.mark.parametrize("name", ["to_dense", "channels_last", "to_bev"])
def test_dense_grids(device, name, dtype):
    x = random_tensor(21, device, dtype=dtype)
    arguments = (x.features, x.coords, x.spatial_shape, 2) + (False,) * (name == "channels_last")
    name = name.replace("channels_last", "to_dense")
    got, want = getattr(ops, name)(*arguments), getattr(reference, name)(*arguments)
    layout = torch.channels_last if name == "to_bev" else torch.contiguous_format
    assert got.is_contiguous(memory_format=layout)
    assert_same_function(got, [x.features], want, [x.features], 0)


def test_a_grid_of_terabytes_is_refused(device):
    x = random_tensor(8, device)
    with pytest.raises(ValueError, match="GiB; the limit is"):
        ops.to_dense(x.features, x.coords, (10_000, 10_000, 10_000), 2)
