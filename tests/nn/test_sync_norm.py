"""Batch norm layers equal torch's, and processes that share one equal a single process."""

import copy
import datetime

import pytest
import torch

# Imported later, by DDP, it would keep the group's threads alive, and they can abort the exit.
import torch.distributed.nn
from comparisons import TOLERANCE, assert_near, assert_same_function
from sparse_cases import random_tensor
from torch import distributed, multiprocessing
from torch.nn.parallel import DistributedDataParallel

from mmsparse import nn
from mmsparse.nn.sync_norm import DenseSyncBatchNorm, SparseBatchNorm, SparseSyncBatchNorm, synced
from mmsparse.ops import Norm, batch_norm_act
from mmsparse.ops.sparse import norm as norm_ops
from mmsparse.sparse import SparseTensor

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", [SparseBatchNorm, SparseSyncBatchNorm])
def test_alone_they_are_torchs_batch_norm(device, kind, options):
    layer = kind(6, **options, device=device)
    plain = torch.nn.BatchNorm1d(6, **options, device=device)
    layer.load_state_dict(torch.nn.SyncBatchNorm(6, **options).state_dict())
    for training in (True, True, False):
        x = random_tensor(6, device)
        got, want = layer.train(training)(x).features, plain.train(training)(x.features)
        inputs = [[x.features, *one.parameters()] for one in (layer, plain)]
        assert_same_function(got, inputs[0], want, inputs[1], 1e-5)
        torch.testing.assert_close(layer.state_dict(), plain.state_dict())
    with pytest.raises(TypeError, match="takes a sparse tensor"):
        layer(x.features)


def test_conversion_keeps_the_state_and_the_kind_of_input():
    net = torch.nn.ModuleList([SparseBatchNorm(4, eps=0.1).eval(), torch.nn.BatchNorm2d(4)])
    before = net.state_dict(keep_vars=True)
    net = SparseSyncBatchNorm.convert_sync_batchnorm(net)
    assert [type(one) for one in net] == [SparseSyncBatchNorm, torch.nn.SyncBatchNorm]
    assert all(tensor is before[name] for name, tensor in net.state_dict(keep_vars=True).items())
    assert net[0].eps == 0.1 and not net[0].training


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 700])
@pytest.mark.parametrize("residual", [False, True])
def test_the_two_stages_on_every_kernel(kernel_device, monkeypatch, dtype, rows, residual):
    """The other process's sums are added where the group would add them."""
    x = (torch.randn(rows + 50, 40) + 30).to(kernel_device, dtype).requires_grad_()
    added, grad = torch.randn(x.shape).to(x) * residual, torch.randn(x.shape).to(x)
    layer = torch.nn.BatchNorm1d(40, device=kernel_device, dtype=torch.double)
    plain, exact = copy.deepcopy(layer), x.detach().double().requires_grad_()
    want = (plain(exact) + added).relu()
    (want_grad,) = torch.autograd.grad(want, exact, grad.double())

    theirs, masked = exact.detach()[rows:], (grad.double() * (want > 0))[rows:]
    moment = masked * (theirs - exact.detach().mean(0))
    sums = [(theirs, theirs.square()), (masked, moment)]

    def all_reduce(totals, group):
        totals += torch.cat([*(one.sum(0) for one in sums.pop(0)), totals.new_tensor([50])])

    monkeypatch.setattr(norm_ops.distributed, "all_reduce", all_reduce)
    norm = Norm.of(layer)._replace(group="group")
    got = batch_norm_act(x[:rows], norm, added[:rows] if residual else None, relu=True)
    (got_grad,) = torch.autograd.grad(got, x, grad[:rows])
    tolerance = max(TOLERANCE[dtype], 1e-10)
    assert not sums
    assert_near(got, want[:rows], tolerance)
    assert_near(got_grad[:rows], want_grad[:rows], tolerance)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)


def network(norm, last):
    torch.manual_seed(1)
    return nn.SparseSequential(
        nn.SparseConvModule(4, 8, 3, norm_cfg={"type": norm}),
        nn.SparseBasicBlock(8, 6, norm_cfg={"type": norm}),
        nn.SparseMaxPool3d(2),
        last(6, momentum=None),
    ).double()


def item(x, index):
    rows = x.coords[:, 0] == index
    return SparseTensor(x.features[rows].detach(), x.coords[rows], x.spatial_shape, 2)


def train_step(net, x, scale=1):
    net.zero_grad()
    out = net(x)
    (out.features.sin().sum() * scale).backward()
    return out.dense().detach()


def run_rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    both = random_tensor(4, "cpu", dtype=torch.double)
    for whole in (both, item(both, 0)):  # the second leaves rank 1 with no sites
        alone, shared = network("BN", SparseBatchNorm), network("SyncBN", SparseSyncBatchNorm)
        want, got = train_step(alone, whole), train_step(shared, item(whole, rank))
        torch.testing.assert_close(got[rank], want[rank])
        torch.testing.assert_close(shared.state_dict(), alone.state_dict())
        for mine, single in zip(shared.parameters(), alone.parameters(), strict=True):
            distributed.all_reduce(mine.grad)
            torch.testing.assert_close(mine.grad, single.grad)

        plain = nn.SparseSequential(nn.SubMConv3d(4, 8, 3), SparseBatchNorm(8)).double()
        wrapped = DistributedDataParallel(
            SparseSyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
        )
        train_step(plain, whole)
        train_step(wrapped, item(whole, rank), scale=2)  # gradients are averaged
        for mine, single in zip(wrapped.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, single.grad)
    if rank == 0:  # outside training, nothing waits for the other process
        torch.testing.assert_close(train_step(shared.eval(), both), train_step(alone.eval(), both))
    distributed.destroy_process_group()


def test_two_processes_equal_one_even_if_one_has_no_sites(tmp_path):
    multiprocessing.spawn(run_rank, (f"file://{tmp_path}/store",), nprocs=2)


def test_the_dense_norm_also_stands_in_for_one_that_takes_sparse_tensors(device):
    x, plain = random_tensor(6, device), torch.nn.BatchNorm1d(6, device=device)
    torch.testing.assert_close(
        synced(DenseSyncBatchNorm, plain, None)(x).features, plain(x.features)
    )


@pytest.mark.parametrize("shape", [(7, 5), (2, 5, 7), (2, 5, 3, 4)])
def test_the_dense_norm_is_torchs(device, shape):
    kind = torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d
    plain, ours = kind(5).to(device), synced(DenseSyncBatchNorm, kind(5).to(device), None)
    x, grad = torch.randn(2, *shape, device=device)
    x.requires_grad_()
    for training in (True, False):
        got, want = (norm.train(training)(x).relu_() for norm in (ours, plain))
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (got, want)))
