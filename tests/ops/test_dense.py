import pytest
import torch
from comparisons import TOLERANCE, assert_same_function
from sparse_cases import random_tensor

from mmsparse import ops
from mmsparse.ops.reference import layers as reference


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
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
