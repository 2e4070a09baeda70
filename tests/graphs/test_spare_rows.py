"""Every class that is declared or listed as ignoring spare rows, with NaN in those rows."""

import copy
import inspect

import pytest
import torch
from sparse_cases import random_coords
from torch import nn as T

from mmsparse import nn
from mmsparse.compat import minkowski as ME
from mmsparse.compat import spconv
from mmsparse.compat.minkowski.modules import resnet_block
from mmsparse.graphs import graph_obstacle, obstacles
from mmsparse.graphs.padded_inputs import PaddedInputs
from mmsparse.graphs.parts import Parts
from mmsparse.sparse import SparseTensor
from mmsparse.sparse.room import reserving

pytestmark = pytest.mark.usefixtures("new_memory_holds_nan")
C = 4
POINTS = torch.tensor([[0, 0.5, 0.2, 0.7], [1, 2.5, 3.1, 1.2], [0, 3, 3, 3.5]])


class Calls(T.Module):
    """Runs `how(x, *parts)`."""

    ignores_spare_rows = True

    def __init__(self, how, *parts):
        super().__init__()
        self.how, self.parts = how, T.ModuleList(parts)

    def forward(self, x):
        return self.how(x, *self.parts)


def broadcast(pool, spread):
    return Calls(lambda x, pool, spread: spread(x, pool(x)), pool, spread)


def chain(*modules):
    return nn.SparseSequential(nn.SubMConv(C, C, 3), *modules, nn.SubMConv(C, C, 3))


def attend(x, layer):
    patches = nn.SerializedPatches(x.coords[:, 1:], x.sites.count, layer.patch_size)
    return x.replace_features(layer(x.features, patches))


def native():
    for bias in (False, True):
        yield Calls(attend, nn.SerializedAttention(C, 2, 64, position_bias=bias))
    yield nn.SparseSequential(nn.SparseConv(C, C, 3, 2), nn.SparseInverseConv(C, C, 3))
    yield Calls(lambda x, a, b: b(a(x), x), nn.SparseMaxPool(2), nn.SparseConvTranspose(C, C, 2, 2))
    yield from (nn.SparseConvTranspose(C, C, 2, 2), nn.SparseChannelwiseConv(C, 3, 2))
    yield from (nn.SparseSumPool(3, 2), nn.SparseAvgPool(3, submanifold=True))
    yield from (nn.SparseMaxPool(3, submanifold=True), nn.SparsePoolTranspose(2, average=True))
    yield broadcast(nn.SparseGlobalSumPool(), nn.SparseBroadcastAdd())
    yield broadcast(nn.SparseGlobalAvgPool(), nn.SparseBroadcastMultiply())
    yield broadcast(nn.SparseGlobalMaxPool(), nn.SparseBroadcastConcat())
    for layer in (nn.SparseSlice(), nn.SparseInterpolate()):
        yield Calls(lambda x, layer: layer(x, POINTS.to(x.features)), layer)
    yield from (nn.SparseInstanceNorm(C), nn.SparseBatchNorm(C), nn.SparseBasicBlock(C, 6))
    yield Calls(lambda x, norm: norm(x), nn.SparseSyncBatchNorm(C))
    yield nn.SparseBasicBlock(C, 6, {"type": "LN"}, {"type": "PReLU"})
    yield nn.SparseConvModule(C, C, 3, norm_cfg={"type": "LN"}, act_cfg={"type": "GELU"})
    yield from (chain(kind()) for kind in sorted(obstacles._ELEMENTWISE, key=str))
    yield chain(T.Linear(C, C), T.BatchNorm1d(C), T.LayerNorm(C), T.PReLU(C), T.Identity())
    yield chain(T.Softmax(1), T.Sequential(T.LogSoftmax(1)), T.Dropout(0))
    yield from (chain(T.Dropout()), chain(T.SyncBatchNorm(C)))
    dense = T.Conv2d(7 * C, C, 1), T.BatchNorm2d(C), T.ConvTranspose2d(C, C, 2), T.ZeroPad2d(1)
    maps = T.ModuleDict({"maps": T.Sequential(*dense, T.MaxPool2d(2), T.AvgPool2d(2))})
    yield Calls(lambda x, part: part["maps"](x.bev()), maps)


def on_spconv(axes):
    def layer(name, *arguments, **options):
        return getattr(spconv, f"{name}{axes}d")(*arguments, **options)

    yield spconv.SparseSequential(
        layer("SubMConv", C, C, 3),
        layer("SparseConv", C, C, 2, 2, indice_key="down", record_voxel_count=True),
        layer("SubMConv", C, C, 1),
        T.BatchNorm1d(C),
        T.Linear(C, C),
        layer("SparseInverseConv", C, C, 2, "down"),
    )
    yield from (layer("SparseConvTranspose", C, C, 2, 2), layer("SparseMaxPool", 2))
    if axes < 4:
        yield layer("SparseAvgPool", 2)
    if axes == 3:
        yield spconv.conv.SparseConvolution(3, C, C, 1, padding=1)
        yield from (spconv.pool.SparseMaxPool(3), spconv.pool.SparseAvgPool(3))
        yield from (spconv.SparseGlobalAvgPool(), spconv.SparseGlobalMaxPool())
        ends = spconv.SparseReLU(), spconv.SparseIdentity(), spconv.RemoveGrid(), spconv.ToDense()
        yield spconv.SparseSequential(spconv.SparseBatchNorm(C), *ends)
        yield Calls(lambda x, norm: norm(x), spconv.SparseBatchNorm(C))
        for join in (spconv.JoinTable(), spconv.AddTable()):
            both = spconv.ConcatTable().add(spconv.Identity()).add(layer("SubMConv", C, C, 3))
            yield spconv.SparseSequential(both, join)


def on_minkowski():
    def conv(size=3, stride=1, kind=ME.MinkowskiConvolution, **options):
        return kind(C, C, size, stride, bias=True, dimension=3, **options)

    yield T.Sequential(conv(2, 2), conv(1), conv(2, 2, ME.MinkowskiConvolutionTranspose))
    yield T.Sequential(conv(3, 3), conv(3, 3, ME.MinkowskiGenerativeConvolutionTranspose))
    yield conv(3, 2, expand_coordinates=True)
    yield ME.MinkowskiChannelwiseConvolution(C, 3, 2, bias=True, dimension=3)
    for pool, size in (("Sum", 2), ("Avg", 5), ("Max", 2), ("Max", 5)):
        down = getattr(ME, f"Minkowski{pool}Pooling")(size, size, dimension=3)
        yield T.Sequential(down, ME.MinkowskiPoolingTranspose(size, size, dimension=3))
    spreads = "", "Addition", "Multiplication", "Concatenation"
    for pool, spread in zip(("", "Sum", "Avg", "Max"), spreads, strict=True):
        names = f"MinkowskiGlobal{pool}Pooling", f"MinkowskiBroadcast{spread}"
        yield broadcast(*(getattr(ME, name)() for name in names))
    yield T.Sequential(ME.MinkowskiGlobalMaxPooling(), ME.MinkowskiLinear(C, 2))
    for norm in ("Batch", "Instance", "StableInstance"):
        yield getattr(ME, f"Minkowski{norm}Norm")(C)
    for name in "ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Sigmoid Tanh PReLU Dropout".split():  # noqa: SIM905
        yield T.Sequential(conv(), getattr(ME, f"Minkowski{name}")(), conv())
    yield T.Sequential(ME.MinkowskiSoftmax(1), ME.MinkowskiLogSoftmax(1), conv())
    for join in ("Cat", "Sum", "Mean", "Var"):
        yield getattr(ME, f"MinkowskiStack{join}")(conv(), conv(1))
    yield T.Sequential(
        resnet_block.BasicBlock(C, C, dimension=3), resnet_block.Bottleneck(C, 1, dimension=3)
    )


CASES = [
    *((SparseTensor, 3, module) for module in native()),
    *((spconv.SparseConvTensor, d, module) for d in (1, 2, 3, 4) for module in on_spconv(d)),
    *((ME.SparseTensor, 3, module) for module in on_minkowski()),
]


def outcome(module, x, features):
    """The results, gradients and state of one pass, with NaN as the gradient of spare rows."""
    out = module(x)
    values = out if isinstance(out, torch.Tensor) else out.features
    count = None if values is out else out.sites.count
    rows = len(values) if count is None else int(count)
    gradient = torch.full_like(values, torch.nan)
    gradient[:rows] = values[:rows].detach().cos()
    weights = list(module.parameters()) if module.training else []
    *gradients, of_input = torch.autograd.grad(values, [*weights, features], gradient)
    coords = None if values is out else out.sites.coords[:rows]
    return values[:rows], coords, gradients, of_input[:150], module.state_dict()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("kind", "axes", "module"), CASES, ids=[type(case[2]).__name__ for case in CASES]
)
def test_spare_rows_change_no_result_gradient_or_buffer(device, kind, axes, module, training):
    exact, padded = (copy.deepcopy(module).to(device).double().train(training) for _ in range(2))
    if obstacle := graph_obstacle(exact, gradients=training):
        assert training and any(name in obstacle for name in ("Dropout", "Sync", "PReLU"))
        return
    shape = (100,) if axes == 1 else (12, 12) if axes == 2 else (7,) * axes
    coords = random_coords(shape, 2, 150, device)
    features = torch.randn(150, C, device=device).double().requires_grad_()
    grid = () if kind is ME.SparseTensor else (shape, 2)
    parts = Parts(kind(features.detach(), coords, *grid), {}, with_maps=False)
    x = PaddedInputs(parts, 1.25).mirror(parts)
    x.features[150:] = torch.nan
    x.sites.coords[150:] = coords[:106].flip(1) % 2  # as if an earlier input had left them
    with reserving(lambda total: int(total) + 37):
        got = outcome(padded, x, x.features.requires_grad_())
    torch.testing.assert_close(got, outcome(exact, kind(features, coords, *grid), features))


def test_the_cases_cover_every_declared_or_listed_class():
    packages = nn, spconv, spconv.conv, spconv.pool, ME, resnet_block
    classes = {kind for one in packages for _, kind in inspect.getmembers(one, inspect.isclass)}
    declared = {kind for kind in classes if vars(kind).get("ignores_spare_rows") is True}
    listed = obstacles._ALWAYS_SAFE | obstacles._WITH_WEIGHTS | obstacles._ROW_NORMS
    assert declared | listed <= {type(part) for *_, one in CASES for part in one.modules()}
