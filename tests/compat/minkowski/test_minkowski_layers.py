import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
import torch.nn.utils.prune
from torch import nn
from torch.testing import assert_close

from mmsparse.compat import minkowski as ME
from mmsparse.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck


def cloud(device, channels=4, axes=3, reach=4, rows=200, **options):
    coords = torch.randint(-reach, reach, (rows, 1 + axes), dtype=torch.int32)
    coords[:, 0] = coords[:, 0] % 2 * 3  # batch indices need not be consecutive
    x = ME.SparseTensor(torch.randn(rows, channels), coords, device=device, **options)
    return x.requires_grad_()


def network():
    return nn.Sequential(
        ME.MinkowskiConvolution(4, 8, 3, bias=True, dimension=3),
        ME.MinkowskiBatchNorm(8),
        ME.MinkowskiReLU(inplace=True),
        ME.MinkowskiMaxPooling(2, 2, dimension=3),
        BasicBlock(8, 8, dimension=3),
        ME.MinkowskiChannelwiseConvolution(8, 3, dimension=3),
        ME.MinkowskiAvgPooling(3, 2, dimension=3),
        ME.MinkowskiInstanceNorm(8),
        ME.MinkowskiPoolingTranspose(2, 2, dimension=3),
        ME.MinkowskiConvolutionTranspose(8, 8, 2, 2, dimension=3),
        ME.MinkowskiConvolution(8, 5, 1, dimension=3),
    )


def by_site(x):
    return dict(zip(map(tuple, x.C.tolist()), x.F, strict=True))


def gradients(model, x):
    out = model(x).F
    weights = torch.linspace(-1, 1, out.numel(), device=out.device).view_as(out)
    return out, torch.autograd.grad((out * weights).sum(), [x.F, *model.parameters()])


@pytest.mark.parametrize("axes", [1, 5, 7])
def test_convolution_follows_its_rule_in_any_dimension(axes, device):
    x = cloud(device, axes=axes, reach=2, rows=40)
    conv = ME.MinkowskiConvolution(4, 3, 2, 2, dimension=axes).to(device)
    want = {}
    for (item, *site), row in by_site(x).items():
        offset = sum((value % 2) << axis for axis, value in enumerate(site))
        cell = (item, *(value // 2 * 2 for value in site))
        want[cell] = want.get(cell, 0) + row @ conv.kernel[offset]
    assert_close(by_site(conv(x)), want)


def test_one_off_centre_tap_of_a_checkpoint_reads_the_right_neighbour(device):
    conv = ME.MinkowskiConvolution(1, 1, 3, dimension=3).to(device)
    kernel = torch.zeros(27, 1, 1)
    kernel[14] = 1  # one step along the first axis
    conv.load_state_dict({"kernel": kernel})
    coords = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]], dtype=torch.int32)
    x = ME.SparseTensor(torch.tensor([[1.0], [2], [3]]), coords, device=device)
    assert conv(x).F.flatten().tolist() == [2, 0, 0]


def test_a_kernel_can_be_viewed_flat_and_pruned(device):
    x, conv = cloud(device), ME.MinkowskiConvolution(4, 6, 3, dimension=3)
    conv = pickle.loads(pickle.dumps(copy.deepcopy(conv.double().float()))).to(device)
    conv(x).F.sum().backward()
    assert torch.equal(nn.utils.parameters_to_vector(conv.parameters()), conv.kernel.view(-1))
    assert conv.kernel.grad.view(-1).any()
    torch.nn.utils.prune.custom_from_mask(conv, "kernel", torch.zeros_like(conv.kernel))
    assert not conv(x).F.any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
@pytest.mark.parametrize("stride", [1, 2])
def test_blocks_give_the_same_when_hooks_unfuse_them(stride, block, training, device):
    shortcut = ME.MinkowskiConvolution(4, 2 * block.expansion, 1, stride, dimension=3)
    fused = block(4, 2, stride, downsample=shortcut, dimension=3).to(device).train(training)
    watched, calls = copy.deepcopy(fused), []
    norms = [module for module in watched.modules() if isinstance(module, nn.BatchNorm1d)]
    for norm in norms:
        norm.register_forward_hook(lambda module, *_: calls.append(module))
    x = cloud(device)
    assert_close(gradients(fused, x), gradients(watched, x), atol=2e-4, rtol=2e-4)
    assert_close(fused.state_dict(), watched.state_dict())
    assert calls == norms


def test_sync_batch_norm_takes_over_the_tensors_and_mode(device):
    model, x = network().to(device), cloud(device)
    model[1].eval()
    parameters, want = list(model.parameters()), copy.deepcopy(model)(x).F
    model = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[1]) is type(model[4].norm2) is ME.MinkowskiSyncBatchNorm
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_close(model(x).F, want, atol=1e-4, rtol=1e-4)


def test_max_pooling_ignores_absent_sites(device):
    features = torch.tensor([[-3.0], [-1]], device=device, requires_grad=True)
    x = ME.SparseTensor(features, torch.tensor([[0, -2, 0], [0, -1, 1]], dtype=torch.int32))
    out = ME.MinkowskiMaxPooling(2, 2, dimension=2)(x)
    out.F.sum().backward()
    assert out.F.tolist() == [[-1]] and features.grad.tolist() == [[0], [1]]


@pytest.mark.parametrize("size", [3, 5, 64])
@pytest.mark.parametrize("kind", ["Sum", "Avg", "Max"])
def test_pooling_by_cells_of_any_size(kind, size, device):
    x, cells = cloud(device, reach=7), {}
    corner = {site: (site[0], *(v // size * size for v in site[1:])) for site in by_site(x)}
    for site, row in by_site(x).items():
        cells.setdefault(corner[site], []).append(row)
    reduce = {"Sum": torch.sum, "Avg": torch.mean, "Max": torch.amax}[kind]
    want = {cell: reduce(torch.stack(rows), 0) for cell, rows in cells.items()}
    out = getattr(ME, f"Minkowski{kind}Pooling")(size, size, dimension=3)(x)
    assert_close(by_site(out), want)
    back = ME.MinkowskiPoolingTranspose(size, size, dimension=3)(out)
    assert back.coordinate_map_key == x.coordinate_map_key
    assert_close(by_site(back), {site: want[cell] for site, cell in corner.items()})


def test_the_ends_of_int32_do_not_wrap_around(device):
    coords = torch.tensor([[31, 2**31 - 1], [31, -(2**31)]], dtype=torch.int32)
    x = ME.SparseTensor(torch.tensor([[1.0], [2]]), coords, device=device)
    assert ME.MinkowskiSumPooling(3, dimension=1)(x).F.tolist() == [[1], [2]]
    out = ME.MinkowskiSumPooling(2, 2, dimension=1)(x)
    assert out.C.tolist() == [[31, 2**31 - 2], [31, -(2**31)]] and out.F.tolist() == [[1], [2]]


def test_views_equal_copies_and_runs_repeat_bit_for_bit(device):
    model, coords = network().to(device), cloud(device).C
    wide = torch.randn(len(coords), 8, device=device, requires_grad=True)
    view = ME.SparseTensor(wide[:, ::2], coords.T.contiguous().T)
    want = gradients(model, view)
    for _ in range(3):
        got = gradients(model, ME.SparseTensor(wide[:, ::2].contiguous(), coords))
        assert_close(got, want, atol=0, rtol=0)


def test_no_sites_give_empty_outputs_and_zero_gradients(device):
    model = network().to(device)
    pruned = ME.MinkowskiPruning()(x := cloud(device), torch.zeros(len(x), dtype=torch.bool))
    assert ME.MinkowskiGlobalMaxPooling()(pruned).F.tolist() == [[0] * 4] * 2
    # After pruning, the transposed layers go back to the sites from before it.
    for empty, rows in ((pruned, len(x)), (cloud(device, rows=0), 0)):
        out, grads = gradients(model, empty)
        assert out.shape == (rows, 5) and not any(grad.any() for grad in grads)
        grid = empty.dense(torch.Size([2, 4, 3, 3, 3]))[0]
        assert grid.shape == (2, 4, 3, 3, 3) and not grid.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, device):
    model, x = network().to(device).eval(), cloud(device)
    want = model(x).F
    with torch.autocast(device, dtype):
        out, first = model(x).F, model[0](x).F
        with torch.no_grad():
            assert torch.equal(model[0](x).F, first) and first.dtype is dtype
    out.float().sum().backward()
    assert out.dtype is dtype and (out - want).norm() < 0.05 * want.norm()
    assert all(p.grad.dtype is torch.float32 and p.grad.any() for p in model[0].parameters())


def test_models_and_tensors_survive_deepcopy_and_pickle(device):
    model, x = network().to(device).eval(), cloud(device).detach()
    copies = [copy.deepcopy((model, x)), pickle.loads(pickle.dumps((model, x)))]
    want = model(x).F
    copies += [copy.deepcopy((model, x)), pickle.loads(pickle.dumps((model, x)))]
    nn.init.zeros_(model[0].kernel)
    for other, y in copies:
        assert y.coordinate_manager is not x.coordinate_manager
        assert torch.equal(other(y).F, want)


def test_a_manager_is_freed_without_the_cycle_collector(device):
    gc.disable()
    try:
        field = ME.TensorField(torch.randn(50, 4), torch.rand(50, 4) * 3, device=device)
        out = network().to(device)(field.sparse()).slice(field).F
        manager = weakref.ref(field.coordinate_manager)
        del field
        assert manager() is None and out.requires_grad
    finally:
        gc.enable()


def test_layers_of_one_shape_share_a_map_with_their_transposes(device):
    x = cloud(device)
    down, up = ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose
    layers = [down(4, 4, 3, dimension=3), down(4, 4, 2, 2, dimension=3)]
    layers += [up(4, 4, 2, 2, dimension=3), down(4, 4, 3, dimension=3)]
    assert nn.Sequential(*layers).to(device)(x).coordinate_map_key == x.coordinate_map_key
    assert len(x.coordinate_manager._maps) == 2


def test_kernels_of_equal_volume_get_their_own_maps(device):
    x = cloud(device)
    for size, dilation in itertools.product([(1, 3, 3), (3, 1, 3)], [1, 2]):
        pool = ME.MinkowskiSumPooling(size, dilation=dilation, dimension=3)
        assert torch.equal(pool(x).F, pool(ME.SparseTensor(x.F, x.C)).F)


def test_initial_kernels_have_the_right_spread():
    down = ME.MinkowskiConvolution(16, 64, 3, dimension=2).kernel
    up = ME.MinkowskiConvolutionTranspose(16, 64, 3, dimension=2).kernel
    assert 0.99 < down.abs().max() * 12 <= 1 and 0.99 < up.abs().max() * 24 <= 1
    assert ME.utils.kaiming_normal_(down, mode="fan_out", nonlinearity="relu") is down
    assert down.std().item() == pytest.approx(2**0.5 / 24, rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ME.MinkowskiConvolution(4, 4, 3), "dimension must be 1 to 7"),
        (lambda x: ME.MinkowskiConvolution(4, 4, dimension=3), "kernel_size"),
        (lambda x: ME.MinkowskiConvolution(4, 4, 3, dimension=2)(x), "2-D layer got a 3-D"),
        (lambda x: ME.MinkowskiConvolution(5, 4, 3, dimension=3)(x), "in_channels"),
        (lambda x: ME.MinkowskiConvolution(4, 4, 3, dimension=3)(x.F), "takes a SparseTensor"),
        (lambda x: ME.MinkowskiSumPooling(99, dimension=3)(x), "more than 32768 offsets"),
        (lambda x: ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(x), "must divide"),
        (lambda x: ME.MinkowskiReLU()(x.F), "takes a SparseTensor or a TensorField"),
        (lambda x: ME.KernelGenerator(2, region_type=1, dimension=3), "odd kernel_size"),
        (lambda x: ME.KernelGenerator(region_type=2, dimension=3), "region_offsets"),
        (lambda x: ME.MinkowskiPruning()(x, torch.ones(3) > 0), "mask must have shape"),
        (lambda x: ME.MinkowskiPruning()(x, x.F[:, 0]), "mask must be a bool"),
        (lambda x: ME.MinkowskiBroadcast()(x, x), "origin"),
        (lambda x: ME.MinkowskiUnion()(x, ME.MinkowskiSumPooling(2, 2, 1, None, 3)(x)), "stride"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(cloud("cpu"))


@pytest.mark.parametrize("kind", [ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose])
def test_a_kernel_of_one_gives_the_sites_asked_for(device, kind):
    coords = torch.tensor([[0, 1, 1], [0, 2, 2], [1, 1, 1]], dtype=torch.int32)
    asked = torch.tensor([[1, 1, 1], [0, 5, 5], [0, 1, 1], [1, 2, 2]], dtype=torch.int32)
    x = ME.SparseTensor(torch.randn(3, 2), coords, device=device)
    other = ME.SparseTensor(
        torch.ones(4, 1), asked, coordinate_manager=x.coordinate_manager, device=device
    )
    conv = kind(2, 3, 1, bias=True, dimension=2).to(device)
    present = torch.tensor([[1], [0], [1], [0]], device=device)
    want = (x.F[[2, 0, 0, 0]] * present) @ conv.kernel + conv.bias
    for sites in (asked, other, other.coordinate_map_key):
        out = conv(x, sites)
        assert torch.equal(out.C.cpu(), asked)
        assert_close(out.F, want)
    assert_close(*(torch.autograd.grad(y.sum(), conv.kernel) for y in (out.F, want)))
