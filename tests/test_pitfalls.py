"""Small inputs that trip up other sparse libraries, where no op's own tests hold them."""

import pytest
import torch
from comparisons import assert_near
from sparse_cases import random_coords, random_tensor
from torch.nn import functional

from mmsparse import nn
from mmsparse.compat import spconv
from mmsparse.sparse import SparseTensor


def test_max_pooling_a_window_of_negatives_ignores_its_absent_sites(device):
    features = torch.tensor([[-3.0], [-1.0]], device=device, requires_grad=True)
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1]], dtype=torch.int32, device=device)
    for kind, layers in ((SparseTensor, nn), (spconv.SparseConvTensor, spconv)):
        out = layers.SparseMaxPool3d(2, 2)(kind(features, coords, (2, 2, 2), 1)).features
        assert out.tolist() == [[-1]]
        assert torch.autograd.grad(out, features)[0].tolist() == [[0], [1]]


@pytest.mark.parametrize("inputs", [2, 3])
def test_a_kernel_of_one_is_dense_natively_and_transposed_in_spconv(device, inputs):
    x = random_tensor(inputs, device, rows=20)
    weight = torch.arange(3.0 * inputs, device=device).view(3, 1, 1, 1, inputs)
    ours, theirs = (layers.SubMConv3d(inputs, 3, 1, bias=False) for layers in (nn, spconv))
    ours.weight.data = theirs.weight.data = weight
    assert_near(ours(x).dense(), functional.conv3d(x.dense(), weight.movedim(-1, 1)), 1e-5)
    out = theirs(spconv.SparseConvTensor(x.features, x.coords, x.spatial_shape, 2))
    assert_near(out.features, x.features @ weight.view(inputs, 3), 1e-5)


def test_views_of_features_coordinates_and_gradients_equal_their_copies(device):
    net = nn.SparseSequential(nn.SparseConvModule(8, 8, 3), nn.SparseMaxPool3d(2)).to(device)
    wide, coords = torch.randn(50, 16).to(device), random_coords((6, 6, 6), 2, 50, device)
    results = []
    for form in (lambda view: view, torch.Tensor.contiguous):
        features = form(wide[:, :8]).detach().requires_grad_()
        out = net(SparseTensor(features, form(coords.repeat(1, 2)[:, :4]), (6, 6, 6), 2)).features
        grad = form(out.detach().repeat(1, 2)[:, :8])
        results.append([out, *torch.autograd.grad(out, [features, *net.parameters()], grad)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_convolves_alike_in_training_and_evaluation(device, dtype):
    conv, x = nn.SubMConv3d(8, 16, 3).to(device), random_tensor(8, device, rows=50)
    with torch.autocast(device, dtype):
        trained = conv(x).features
        with torch.no_grad():
            evaluated = conv.eval()(x).features
    assert evaluated.dtype == trained.dtype == dtype and torch.equal(evaluated, trained)
