import io
import itertools
from collections import OrderedDict

import pytest
import torch
from sparse_cases import random_coords
from torch import nn

from mmsparse import nn as native
from mmsparse.compat import minkowski as ME
from mmsparse.compat import spconv
from mmsparse.compat.layouts import LAYOUTS
from mmsparse.compat.weights import convert_state_dict, convert_weight
from mmsparse.nn.conv import SparseChannelwiseConv
from mmsparse.sparse import SparseTensor

SHAPE = (6, 6, 6)


def grid_network(api, channels=3):
    return api.SparseSequential(
        api.SubMConv3d(channels, 4, (3, 1, 5)),
        nn.BatchNorm1d(4),
        api.SubMConv3d(4, 4, 1),
        api.SparseConv3d(4, 5, 2, 2, indice_key="down"),
        api.SubMConv3d(5, 3, 1, bias=False),
        api.SparseInverseConv3d(3, 4, 2, "down"),
        nn.Linear(4, 2),
    )


def minkowski_network(first=(3, 1, 5)):
    def conv(*sizes, bias=True, kind=ME.MinkowskiConvolution):
        return kind(*sizes, bias=bias, dimension=3)

    return nn.Sequential(
        conv(3, 4, first),
        ME.MinkowskiBatchNorm(4),
        conv(4, 4, 1),
        conv(4, 5, 2, 2),
        conv(5, 3, 1, bias=False),
        conv(3, 4, 2, 2, kind=ME.MinkowskiConvolutionTranspose),
        ME.MinkowskiLinear(4, 2),
    )


NETWORKS = {
    "mmsparse": lambda: grid_network(native),
    "spconv2": lambda: grid_network(spconv),
    "minkowski": minkowski_network,
}


def run(layout, model, features, coords):
    model = model.to(features.device)
    if layout == "minkowski":
        return model(ME.SparseTensor(features, coords)).F
    kind = SparseTensor if layout == "mmsparse" else spconv.SparseConvTensor
    return model(kind(features, coords, SHAPE, 2)).features


def inputs(device):
    return torch.randn(150, 3).to(device), random_coords(SHAPE, 2, 150, device)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(NETWORKS, repeat=2)))
def test_a_converted_network_gives_the_same_outputs(device, source, target):
    theirs, ours, x = NETWORKS[source](), NETWORKS[target](), inputs(device)
    want = run(source, theirs, *x)
    ours.load_state_dict(convert_state_dict(theirs.state_dict(), ours, source))
    torch.testing.assert_close(run(target, ours, *x), want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layout", ["spconv1", "spconv2", "mmsparse"])
def test_a_converted_state_dict_records_its_layout(device, layout):
    theirs, x = grid_network(native), inputs(device)
    state = saved_and_loaded(convert_state_dict(theirs.state_dict(), theirs, "mmsparse", layout))
    face, ours = grid_network(spconv), grid_network(native)
    face.load_state_dict(state)
    ours.load_state_dict(convert_state_dict(state, ours))
    want = run("mmsparse", theirs, *x)
    torch.testing.assert_close(run("spconv2", face, *x), want, rtol=1e-4, atol=1e-5)
    assert torch.equal(run("mmsparse", ours, *x), want)


def test_reversed_axes(device):
    theirs, ours, (features, coords) = (
        minkowski_network((5, 1, 3)),
        grid_network(native),
        inputs(device),
    )
    ours.load_state_dict(convert_state_dict(theirs.state_dict(), ours, reverse_axes=True))
    want = run("minkowski", theirs, features, coords[:, [0, 3, 2, 1]])
    torch.testing.assert_close(run("mmsparse", ours, features, coords), want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "shape", "tap"),
    [
        ("spconv1", (3, 3, 3, 2, 4), (2, 1, 0, 1, 3)),
        ("spconv2", (4, 3, 3, 3, 2), (3, 2, 1, 0, 1)),
        ("minkowski", (27, 2, 4), (2 + 1 * 3 + 0 * 9, 1, 3)),
    ],
)
def test_one_tap_off_centre(device, source, shape, tap):
    """In each library, it takes channel 1 of the neighbour at (+1, 0, -1) to channel 3."""
    weight, conv = torch.zeros(shape), native.SubMConv3d(2, 4, 3, bias=False)
    weight[tap] = 1
    conv.weight.data = convert_weight(weight, source, "mmsparse", kernel_size=(3, 3, 3))
    coords = torch.tensor([[0, *site] for site in itertools.product(range(3), repeat=3)]).int()
    features = torch.arange(54.0).reshape(27, 2)
    out = run("mmsparse", conv, features.to(device), coords.to(device))
    neighbour = coords.tolist().index([0, 2, 1, 0])
    assert out[13].tolist() == [0, 0, 0, features[neighbour, 1]]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_kernel_of_one(device, stride):
    features, coords = inputs(device)
    face = spconv.SparseConv3d(3, 3, 1, stride, bias=False)
    ours = native.SparseConv3d(3, 3, 1, stride, bias=False)
    with pytest.raises(ValueError, match="pass stride"):
        convert_weight(face.weight, "spconv2", "mmsparse")
    ours.weight.data = convert_weight(face.weight, "spconv2", "mmsparse", stride=stride)
    assert torch.equal(ours.weight, face.weight) == (stride == 2)
    want = face.to(device)(spconv.SparseConvTensor(features, coords, SHAPE, 2)).dense()
    got = ours.to(device)(SparseTensor(features, coords, SHAPE, 2)).dense()
    torch.testing.assert_close(got, want)  # the face has its rows in another order
    kernel = convert_weight(ours.weight, "mmsparse", "minkowski", stride=stride)
    assert kernel.shape == ME.MinkowskiConvolution(3, 3, 1, stride, dimension=3).kernel.shape


def test_native_layers_refuse_spconvs_kernel_of_one():
    with pytest.raises(RuntimeError, match=r"2\.weight is in spconv 2's layout.*convert_state"):
        grid_network(native).load_state_dict(grid_network(spconv).state_dict())


def test_channelwise_kernels(device):
    theirs = ME.MinkowskiChannelwiseConvolution(3, (3, 1, 5), bias=True, dimension=3)
    ours, x = SparseChannelwiseConv(3, (3, 1, 5), submanifold=True), inputs(device)
    ours.load_state_dict(convert_state_dict(theirs.state_dict(), ours))
    torch.testing.assert_close(run("mmsparse", ours, *x), run("minkowski", theirs, *x))
    back = convert_state_dict(ours.state_dict(), theirs)
    torch.testing.assert_close(dict(back), dict(theirs.state_dict()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_weight_survives_a_round_trip_as_a_copy(layout):
    weight = torch.randn(4, 2, 3, 5)
    other = convert_weight(weight, "mmsparse", layout)
    assert other.is_contiguous() and other.data_ptr() != weight.data_ptr()
    assert torch.equal(convert_weight(other, layout, "mmsparse", kernel_size=(2, 3)), weight)


def test_an_ambiguous_layout_is_never_guessed():
    cube, pointwise = native.SubMConv3d(3, 3, 3), native.SubMConv3d(2, 3, 1)
    with pytest.raises(ValueError, match=r"spconv1 and spconv2.*pass source"):
        convert_state_dict(cube.state_dict(), cube)
    with pytest.raises(ValueError, match=r"mmsparse and spconv2.*pass source"):
        convert_state_dict(pointwise.state_dict(), pointwise)
    with pytest.raises(ValueError, match="pass kernel_size"):
        convert_weight(torch.zeros(27, 3, 3), "minkowski", "mmsparse")
    face = spconv.SubMConv3d(3, 3, 3)
    state = convert_state_dict(face.state_dict(), cube)  # the face records its layout
    assert torch.equal(state["weight"], face.weight)
    with pytest.raises(ValueError, match="was converted to mmsparse, not spconv1"):
        convert_state_dict(state, cube, "spconv1")


def test_windows_that_differ_are_refused():
    def theirs(size, stride=1):
        return ME.MinkowskiConvolution(2, 3, size, stride, dimension=3)

    for source, model in (
        (theirs(2), native.SubMConv3d(2, 3, 2)),
        (native.SubMConv3d(2, 3, 2), theirs(2)),
        (theirs(3, 2), spconv.SparseConv3d(2, 3, 3, 2, padding=0)),
    ):
        with pytest.raises(ValueError, match="take different neighbours"):
            convert_state_dict(source.state_dict(), model)
    with pytest.raises(ValueError, match="the whole cube"):
        cross = native.SubMConv3d(2, 3, 3, region="cross")
        convert_state_dict({"kernel": torch.zeros(7, 2, 3)}, cross)


def test_a_state_dict_of_another_model_is_refused():
    model = grid_network(native)
    prefixed = OrderedDict((f"module.{key}", value) for key, value in model.state_dict().items())
    with pytest.raises(ValueError, match=r"'module\.0\.weight'.*no sparse convolution"):
        convert_state_dict(prefixed, model, "spconv2")
    with pytest.raises(ValueError, match=r"as spconv1: 0\.weight has shape"):
        convert_state_dict(model.state_dict(), model, "spconv1")
    with pytest.raises(ValueError, match="in no layout"):
        convert_state_dict(grid_network(native, 7).state_dict(), model)
    with pytest.raises(ValueError, match="source must be one of"):
        convert_state_dict(model.state_dict(), model, "spconv")
    with pytest.raises(ValueError, match="not the shape of a minkowski weight"):
        convert_weight(torch.zeros(27, 3, 3), "minkowski", "spconv1", kernel_size=(3, 3))
