"""The torchsparse 1.4 face, beside dense layers."""

import numpy as np
import pytest
import torch
from sparse_cases import random_coords
from torch.nn import functional as F
from torch.testing import assert_close

from mmsparse.compat import torchsparse
from mmsparse.compat.torchsparse import nn
from mmsparse.compat.torchsparse.nn import functional as sp
from mmsparse.compat.torchsparse.utils.collate import sparse_collate_fn
from mmsparse.compat.torchsparse.utils.quantize import sparse_quantize


def tensor(device, stride=1):
    coords = random_coords((8, 8, 8), 2, 200, device).roll(-1, 1)
    coords[:, :3] *= stride
    return torchsparse.SparseTensor(torch.randn(200, 3, device=device).double(), coords, stride)


def places(x):
    return x.C[:, 3].long(), *(x.C[:, :3] // x.s[0]).long().T


def dense(x):
    grid = x.F.new_zeros(2, 10, 10, 10, x.F.shape[1])
    grid[places(x)] = x.F
    return grid.movedim(-1, 1)


def dense_weight(layer):  # (in, out, x, y, z)
    cube = layer.kernel.view(*layer.kernel_size, layer.in_channels, -1)
    return cube.permute(3, 4, 2, 1, 0) if layer.kernel_volume % 2 else cube.permute(3, 4, 0, 1, 2)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (2, 2), (3, 2)])
def test_convolutions_and_the_order_of_their_weights(device, size, stride):
    x, padding = tensor(device, 2), (size - 1) // 2
    down = nn.Conv3d(3, 4, size, stride, bias=True).to(device).double()
    y = down(x)
    want = F.conv3d(dense(x), dense_weight(down).transpose(0, 1), down.bias, stride, padding)
    assert_close(y.F, want.movedim(1, -1)[places(y)])
    if stride > 1:
        reached = F.max_pool3d(dense(x).abs().sum(1), size, stride, padding).nonzero()
        assert y.s == (4, 4, 4) and torch.equal(torch.stack(places(y), 1), reached)
        up = nn.Conv3d(4, 2, size, stride, transposed=True).to(device).double()
        want = F.conv_transpose3d(dense(y), dense_weight(up), None, stride, padding)
        back = torchsparse.cat([up(y), x])
        assert back.s == x.s
        assert_close(back.F[:, :2], want.movedim(1, -1)[places(x)])
        with pytest.raises(ValueError, match="no convolution"):
            up(torchsparse.SparseTensor(y.F, y.C, y.s))


def test_hashes_are_fnv(device):
    coords = torch.tensor([[1, -2, 3, 0], [0, 0, 0, 5]], dtype=torch.int32, device=device)
    want = []
    for site in coords.tolist():
        key = 14695981039346656037
        for value in site:
            key = (key ^ value % 2**32) * 1099511628211 % 2**64
        want.append(key >> 60 ^ key % 2**60)
    assert sp.sphash(coords).tolist() == want
    keys = sp.sphash(coords, coords.new_tensor([[0, 0, 0], [-1, 2, -3]]))
    assert sp.sphashquery(keys, sp.sphash(coords.flip(0))).tolist() == [[1, 0], [-1, -1]]


def test_from_points_to_voxels_and_back(device):
    x = tensor(device, 2)
    points = torch.cat([torch.rand(60, 3, device=device) * 14, x.C[:60, 3:]], 1)
    cells = torch.cat([(points[:, :3] // 2 * 2).int(), x.C[:60, 3:]], 1)
    corners = nn.utils.get_kernel_offsets(2, x.s, device=device)
    rows = sp.sphashquery(sp.sphash(cells, corners), sp.sphash(x.C))
    got = sp.spdevoxelize(x.F, rows.T, sp.calc_ti_weights(points, rows, 2).T)
    marked = torchsparse.SparseTensor(F.pad(x.F, (0, 1), value=1), x.C, 2)
    where = (points[:, :3].flip(1) / 9 - 1).double().expand(2, 1, 1, -1, -1)
    sampled = F.grid_sample(dense(marked), where, align_corners=True)[:, :, 0, 0]
    sampled = sampled[points[:, 3].long(), :, torch.arange(60)]
    assert_close(got, sampled[:, :3] / (sampled[:, 3:] + 1e-8), rtol=0, atol=1e-3)

    counts = sp.spcount(rows[0].int(), 200)
    assert counts.tolist() == rows[0][rows[0] >= 0].bincount(minlength=200).tolist()
    means = F.one_hot(rows[0] + 1, 201)[:, 1:].T.float() @ points / counts.clamp_min(1)[:, None]
    assert_close(sp.spvoxelize(points, rows[0], counts), means)


def test_norms_and_pools_go_by_sample(device):
    x = tensor(device)
    own = x.F[x.C[:, 3] == 1]
    assert_close(nn.GlobalAvgPool()(x)[1], own.mean(0))
    assert_close(nn.GlobalMaxPool()(x)[1], own.amax(0))
    normed = nn.GroupNorm(1, 3).to(device).double()(x).F[x.C[:, 3] == 1]
    assert_close(normed, F.layer_norm(own, own.shape))
    assert_close(nn.ReLU()(x + x).F, 2 * x.F.relu())


def test_loading_helpers():
    points = np.array([[2.5, 1, 1], [1.2, 1, 3], [2.1, 1.9, 1]])
    cells, first, inverse = sparse_quantize(points, return_index=True, return_inverse=True)
    assert (cells.tolist(), first.tolist(), inverse.tolist()) == (
        [[0, 0, 2], [1, 0, 0]],
        [1, 0],
        [1, 0, 1],
    )
    sample = {"x": torchsparse.SparseTensor(points[first], cells), "y": first, "name": "a"}
    batch = sparse_collate_fn([sample, sample])
    assert batch["x"].C[:, 3].tolist() == [0, 0, 1, 1] and batch["y"].shape == (2, 2)
    assert batch["name"] == ["a", "a"]
