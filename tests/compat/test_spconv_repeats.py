"""Rows that share a site, in the spconv face."""

import itertools

import pytest
import torch
from sparse_cases import random_coords
from torch.testing import assert_close

from mmsparse import nn
from mmsparse.compat import spconv

SHAPE = [6, 6, 6]


def repeated(device, channels=3):
    coords = random_coords(SHAPE, 2, 120, device)
    coords = coords[torch.randint(120, (200,), device=device)]  # up to five times each
    features = torch.randn(200, channels, device=device, dtype=torch.float64, requires_grad=True)
    return spconv.SparseConvTensor(features, coords, SHAPE, 2)


def lowest_rows(x):
    return {tuple(site): row for row, site in reversed(list(enumerate(x.indices.tolist())))}


def plain_submanifold(x, layer):
    lowest, size = lowest_rows(x), layer.kernel_size[0]
    steps = list(itertools.product(range(-(size // 2), size - size // 2), repeat=3))
    table = [
        [lowest.get((b, z + i, y + j, w + k), -1) if any((i, j, k)) else row for i, j, k in steps]
        for row, (b, z, y, w) in enumerate(x.indices.tolist())
    ]
    padded = torch.nn.functional.pad(x.features, (0, 0, 0, 1))
    return padded[torch.tensor(table)].flatten(1) @ layer.weight.flatten(1).T + layer.bias


def assert_same_with_gradients(got, want, leaves):
    assert_close(got, want)
    weight = torch.randn_like(want)
    assert_close(*(torch.autograd.grad(one, leaves, weight) for one in (got, want)))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_each_row_is_its_own_centre_and_neighbours_see_the_lowest(device, size):
    x, layer = repeated(device), spconv.SubMConv3d(3, 4, size, indice_key="a").to(device).double()
    norm = torch.nn.BatchNorm1d(4).to(device).double()
    got = spconv.SparseSequential(layer, norm, torch.nn.ReLU())(x)
    want = norm(plain_submanifold(x, layer)).relu()
    assert torch.equal(got.indices, x.indices)
    assert_same_with_gradients(got.features, want, [x.features, layer.weight, norm.weight])
    assert torch.equal(layer(x).features, layer(x).features)


@pytest.mark.parametrize(("size", "padding"), [(2, 0), (3, 1)])
def test_strided_layers_read_the_lowest_and_inverse_ones_fill_all(device, size, padding):
    x = repeated(device)
    down = spconv.SparseConv3d(3, 4, size, 2, padding, indice_key="d")
    net = spconv.SparseSequential(down, spconv.SparseInverseConv3d(4, 2, size, "d"))
    net, lowest = net.to(device).double(), lowest_rows(x)
    rows = sorted(lowest.values())
    distinct = spconv.SparseConvTensor(x.features[rows], x.indices[rows], SHAPE, 2)
    back = [rows.index(lowest[tuple(site)]) for site in x.indices.tolist()]
    pool = spconv.SparseMaxPool3d(size, 2, padding)
    assert_close(pool(x).dense(), pool(distinct).dense())
    assert_close(x.dense(), distinct.dense())
    assert_close(spconv.SparseGlobalAvgPool()(x)[1], x.features[x.indices[:, 0] == 1].mean(0))
    leaves = [x.features, *net.parameters()]
    assert_same_with_gradients(net(x).features, net(distinct).features[back], leaves)


def test_native_layers_and_rows_outside_the_grid_are_still_refused(device):
    x = repeated(device)
    spconv.SubMConv3d(3, 4, 3).to(device).double()(x)
    with pytest.raises(ValueError, match="are duplicates"):
        nn.SubMConv3d(3, 4, 3).to(device).double()(x)
    x.indices[7, 2] = 6
    with pytest.raises(ValueError, match="coordinate row 7"):
        spconv.SubMConv3d(3, 4, 3).to(device).double()(x)
