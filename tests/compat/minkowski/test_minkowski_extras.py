"""What MinkowskiEngine's own examples and tests lean on."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mmsparse.compat import minkowski as ME

COORDS = torch.tensor([[0, 1, 1], [0, 1, 2], [0, 3, 3]], dtype=torch.int32)


def test_a_function_may_be_overridden(device):
    class Halved(ME.MinkowskiConvolutionFunction):
        @staticmethod
        def backward(ctx, grad):
            return ME.MinkowskiConvolutionFunction.backward(ctx, grad / 2)

    x = ME.SparseTensor(torch.randn(3, 2, device=device, requires_grad=True), COORDS.to(device))
    conv = ME.MinkowskiConvolution(2, 3, 3, dimension=2).to(device)
    arguments = conv.kernel_generator, conv.convolution_mode, x.coordinate_map_key, None
    got, want = Halved.apply(x.F, conv.kernel, *arguments, x.coordinate_manager), conv(x).F
    assert issubclass(Halved, torch.autograd.Function)
    assert_close(got, want)
    grads = (torch.autograd.grad(one.sum(), [x.F, conv.kernel]) for one in (got * 2, want))
    assert_close(*grads)


def test_products_over_pairs(device):
    rows, cols = torch.tensor([[2, 0, 2, 2], [1, 1, 0, 3]], device=device)
    values, mat = (
        torch.randn(4, device=device),
        torch.randn(4, 5, device=device, requires_grad=True),
    )
    dense = mat.new_zeros(3, 4).index_put((rows, cols), values)
    got = ME.MinkowskiSPMMFunction.apply(rows, cols, values, (3, 4), mat)
    assert_close((got, ME.spmm(rows, cols, values, (3, 4), mat)), (dense @ mat,) * 2)
    assert_close(torch.autograd.grad(got, mat, got)[0], dense.T @ got)
    assert_close(
        ME.MinkowskiSPMMAverageFunction.apply(rows, cols, (3, 4), mat)[2], mat[[1, 0, 3]].mean(0)
    )
    assert_close(
        ME.MinkowskiDirectMaxPoolingFunction.apply(cols, rows, mat, 3)[2], mat[[1, 0, 3]].amax(0)
    )
    with pytest.raises(ValueError, match="outside"):
        ME.spmm(rows, cols, values, (2, 4), mat)


def test_small_things():
    with pytest.raises(AssertionError, match="different coordinate managers"):
        ME.SparseTensor(torch.ones(3, 1), COORDS) + ME.SparseTensor(torch.ones(3, 1), COORDS)
    cells = np.array([[1, 5], [1, 5], [2, 3]])
    assert ME.utils.sparse_quantize(cells, labels=np.array([[4], [7], [9]]))[1].tolist() == [
        -100,
        9,
    ]
    assert ME.utils.ravel_hash_vec(cells).tolist() == [2, 2, 3]
    assert ME.utils.fnv_hash_vec(np.array([[97]])).tolist() == [0xAF63BD4C8601B7BE]
    assert ME.utils.unique_coordinate_map(torch.tensor(cells))[1].tolist() == [0, 0, 1]
    assert ME.is_cuda_available() == torch.cuda.is_available()
    assert ME.get_kernel_volume(ME.RegionType.HYPER_CROSS, [3, 5], None, None, 2) == 7
    assert ME.convert_to_int_tensor(3, 2).tolist() == [3, 3]
    layer, x = ME.MinkowskiSinusoidal(1, 2), ME.SparseTensor(torch.ones(3, 1), COORDS)
    assert_close(layer(x).F[:1], (layer.kernel + layer.bias).sin() * layer.coef)
