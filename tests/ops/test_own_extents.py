"""Sites whose samples each have a grid of their own, on the device."""

import pytest
import torch
from sparse_cases import random_coords

from mmsparse.sparse import CoordSet, KernelSpec

SHAPES = [(9, 12, 7), (16, 7, 10), (8, 8, 15)]


@pytest.mark.parametrize("kind", ["regular", "transposed"])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), ((3, 1, 2), 3, 0)])
def test_each_sample_reaches_what_it_would_alone(device, kind, size, stride, padding):
    spec = KernelSpec.make(kind, 3, size, stride, padding)
    alone = [CoordSet(random_coords(shape, 1, 200, device), shape, 1) for shape in SHAPES]
    coords = torch.cat([one.coords for one in alone])
    coords[:, 0] = torch.arange(len(coords), device=device) // 200
    together = CoordSet(coords, None, len(SHAPES))
    together.extents = coords.new_tensor(SHAPES)
    reached = together.reach(spec)
    for sample, one in enumerate(alone):
        want = one.reach(spec)
        assert tuple(reached.extents[sample].tolist()) == want.spatial_shape
        assert torch.equal(reached.coords[reached.coords[:, 0] == sample, 1:], want.coords[:, 1:])
