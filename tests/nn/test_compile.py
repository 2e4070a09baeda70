"""Whole networks under torch.compile, and in the other settings that torch offers."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sparse_cases import random_sites
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from mmsparse import nn
from mmsparse.compat import minkowski as ME
from mmsparse.compat import spconv
from mmsparse.sparse import SparseTensor, cat

SHAPE = (10, 12, 14)


class Native(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.SparseBasicBlock(4, 8)
        self.down_and_up = nn.SparseSequential(
            nn.SparseConvModule(8, 8, 3, 2, 1, conv_type="SparseConv3d"),
            nn.SparseChannelwiseConv(8, 3, submanifold=True),
            torch.nn.GELU(),
            nn.SparseInstanceNorm(8),
            nn.SparseInverseConv3d(8, 8, 3),
        )
        self.pool, self.average = nn.SparseMaxPool3d(2), nn.SparseGlobalAvgPool()

    def forward(self, features, coords):
        x = self.stem(SparseTensor(features, coords, SHAPE, 2))
        x = self.pool(cat([x, self.down_and_up(x)]))
        return x.dense() + self.average(x)[..., None, None, None]


class OnSpconv(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = spconv.SparseSequential(
            spconv.SubMConv3d(4, 8, 3, indice_key="same"), torch.nn.BatchNorm1d(8), torch.nn.ReLU()
        )
        self.down = spconv.SparseConv3d(8, 8, 3, 2, 1, bias=False, indice_key="down")
        self.norm = torch.nn.BatchNorm1d(8)
        self.up = spconv.SparseInverseConv3d(8, 8, 3, indice_key="down")
        self.last = spconv.SubMConv3d(8, 8, 3, indice_key="same")

    def forward(self, features, coords):
        x = self.down(self.first(spconv.SparseConvTensor(features, coords, SHAPE, 2)))
        return self.last(self.up(x.replace_feature(self.norm(x.features).relu()))).dense()


class OnMinkowski(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = ME.MinkowskiConvolution(4, 8, 3, stride=2, dimension=3)
        self.norm = ME.MinkowskiBatchNorm(8)

    def forward(self, features, coords):
        return self.norm(self.conv(ME.SparseTensor(features, coords))).F.tanh()


def inputs(rows, device):
    coords = random_sites(SHAPE, 2, rows, device).coords
    return torch.randn(len(coords), 4, device=device), coords


def outcome(net, run, arguments):
    """The output, the gradients and the state that one step leaves."""
    net.zero_grad()
    out = run(*arguments)
    if out.requires_grad:
        out.sin().sum().backward()
    return out.detach(), [p.grad for p in net.parameters()], copy.deepcopy(net.state_dict())


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "backend", "training"),
    [
        (Native, "inductor", True),
        (Native, "aot_eager", False),
        (OnSpconv, "aot_eager", True),
        (OnSpconv, "aot_eager", False),
        (OnMinkowski, "aot_eager", True),
    ],
)
def test_compiled_networks_equal_eager_ones_at_every_size(
    device, compiler, kind, backend, training
):
    net = kind().to(device).train(training)
    eager, counter = copy.deepcopy(net), CompileCounterWithBackend(backend)
    compiled = torch.compile(net, backend=counter, dynamic=True, fullgraph=kind is Native)
    counts = []
    for rows in (200, 333, 451, 77):
        arguments = inputs(rows, device)
        with torch.set_grad_enabled(training):
            assert_same(outcome(net, compiled, arguments), outcome(eager, eager, arguments))
        counts.append(counter.frame_count)
    # Older compilers break the spconv face's graph, and compile the pieces once more.
    assert counts[-1] == counts[kind is OnSpconv and torch.__version__ < "2.13"]


def test_a_compiled_layer_takes_and_gives_sparse_tensors(device, compiler):
    net = nn.SparseConvModule(4, 8, 3, 2, conv_type="SparseConv3d").to(device).eval()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(net, backend=counter)
    for rows in (200, 333, 451, 0, 77):
        arguments = inputs(rows, device)
        got, want = (run(SparseTensor(*arguments, SHAPE, 2)) for run in (compiled, net))
        assert_same((got.coords, got.dense()), (want.coords, want.dense()))
    # The first size, all sizes, and none, which torch sets apart.
    assert counter.frame_count == 3
    features, coords = arguments
    with pytest.raises(ValueError, match="are duplicates"):
        compiled(SparseTensor(features.repeat(2, 1), coords.repeat(2, 1), SHAPE, 2))


def test_compiling_under_autocast(device, compiler):
    net, arguments = Native().to(device).eval(), inputs(200, device)
    with torch.autocast(device, torch.bfloat16):
        got, want = torch.compile(net, backend="aot_eager")(*arguments), net(*arguments)
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("kind", [Native, OnSpconv, OnMinkowski])
class TestTorchsOtherModes:
    @pytest.mark.parametrize("reentrant", [False, True])
    def test_gradient_checkpointing(self, device, kind, reentrant):
        net, (features, coords) = kind().to(device), inputs(200, device)
        arguments = features.requires_grad_(), coords
        want = outcome(net, net, arguments)
        got = outcome(net, lambda *x: checkpoint(net, *x, use_reentrant=reentrant), arguments)
        assert_same(got[:2], want[:2])

    def test_inference_mode_leaves_nothing_that_training_trips_on(self, device, kind):
        net, arguments = kind().to(device).eval(), inputs(200, device)
        with torch.inference_mode():
            got = net(*(tensor.clone() for tensor in arguments))
        want, gradients, _ = outcome(net, net, arguments)
        assert_same(got, want)
        assert all(gradient is not None for gradient in gradients)

    def test_threads(self, device, kind):
        net, batches = kind().to(device).eval(), [inputs(100 + 50 * i, device) for i in range(8)]
        with ThreadPoolExecutor(4) as pool:
            got = list(pool.map(lambda arguments: net(*arguments), batches))
        torch.testing.assert_close(got, [net(*batch) for batch in batches], rtol=0, atol=0)

    def test_a_side_stream(self, gpu, kind):
        net, (features, coords) = kind().to(gpu).eval(), inputs(400, gpu)
        want, late, side = net(features, coords), torch.zeros_like(features), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)  # a kernel on another stream would see the zeros
            got = net(late.copy_(features), coords)
        side.synchronize()
        torch.testing.assert_close(got, want, rtol=0, atol=0)

    def test_copies(self, device, kind):
        net, arguments = kind().to(device).eval(), inputs(200, device)
        want = net(*arguments)
        for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
            torch.testing.assert_close(other(*arguments), want, rtol=0, atol=0)
            assert next(other.parameters()).data_ptr() != next(net.parameters()).data_ptr()


def test_checkpointing_a_block_of_sparse_tensors(device):
    net, arguments = Native().to(device), inputs(200, device)

    def run(call):
        return lambda *x: call(net.stem(SparseTensor(*x, SHAPE, 2))).features

    again = run(lambda x: checkpoint(net.down_and_up, x, use_reentrant=False))
    got, want = (outcome(net, one, arguments) for one in (again, run(net.down_and_up)))
    assert_same(got[:2], want[:2])
