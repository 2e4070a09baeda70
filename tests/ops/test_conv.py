import pytest
import torch
from comparisons import TOLERANCE, assert_near, assert_same_function, doubles, unaligned
from sparse_cases import random_sites
from torch_settings import on_thread_counts

from mmsparse.ops import KernelMap, Norm, force_kernels, sparse_conv
from mmsparse.ops.ext_loader import ext
from mmsparse.ops.reference import layers as reference
from mmsparse.ops.sparse import kernel_map as kernel_map_module
from mmsparse.sparse import KernelSpec

SUBM = KernelSpec.make("submanifold", 3, 3)
DOWN = KernelSpec.make("regular", 3, 3, 2, 1)
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
CHANNELS = [(1, 1), (4, 16), (5, 7), (16, 16), (16, 32), (32, 32), (24, 40), (32, 64), (64, 64)]
CHANNELS += [(96, 96), (64, 128), (128, 96), (192, 128), (130, 70), (256, 256), (384, 264)]


def make_map(device, spec=SUBM, rows=333, shape=(7, 9, 10)):
    return random_sites(shape, 2, rows, device).kernel_map(spec)[0]


def operands(kernel_map, inputs, outputs, dtype):
    shapes = (kernel_map.num_inputs, inputs), (outputs, kernel_map.volume, inputs), (outputs,)
    scales = 1, (kernel_map.volume * inputs) ** -0.5, 0.2
    tensors = [torch.randn(shape) * scale for shape, scale in zip(shapes, scales, strict=True)]
    return [tensor.to(kernel_map.table.device, dtype).requires_grad_() for tensor in tensors]


def check(kernel_map, inputs, outputs, dtype, tolerance=None):
    ours = operands(kernel_map, inputs, outputs, dtype)
    exact = doubles(ours)
    got = sparse_conv(ours[0], ours[1], kernel_map, ours[2])
    assert got.dtype == dtype
    want = reference.sparse_conv(exact[0], exact[1], kernel_map, exact[2])
    assert_same_function(got, ours, want, exact, tolerance or TOLERANCE[dtype])


@pytest.fixture
def always_sorted(monkeypatch):
    monkeypatch.setattr(kernel_map_module, "_LEAST_WORK_TO_SORT", 0)
    monkeypatch.setattr(kernel_map_module, "_LEAST_OUTPUT_TO_LIST", 0)
    monkeypatch.setattr(kernel_map_module, "_SEGMENT_ROWS", 1024)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_every_width_and_type(kernel_device, channels, dtype):
    if kernel_device == "cpu" and dtype.itemsize == 2 and channels[0] > 16:
        pytest.skip("these run the float32 kernels")
    check(make_map(kernel_device, rows=150 if kernel_device == "cpu" else 700), *channels, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "spec",
    [
        DOWN,
        KernelSpec.make("submanifold", 3, 1),
        KernelSpec.make("submanifold", 3, 2),
        KernelSpec.make("submanifold", 3, 5),
        KernelSpec.make("submanifold", 3, (7, 7, 6)),
        KernelSpec.make("regular", 3, 2, 2),
        KernelSpec.make("transposed", 3, 4, 2, 1),
    ],
    ids=lambda spec: f"{spec.kind}{spec.size}",
)
def test_every_kernel_volume_both_ways(kernel_device, always_sorted, spec, dtype):
    kernel_map = make_map(kernel_device, spec)
    check(kernel_map, 8, 24, dtype)
    check(kernel_map.transposed(), 40, 8, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_many_blocks_of_uneven_rows(kernel_device, always_sorted, dtype):
    check(make_map(kernel_device, rows=9001, shape=(20, 40, 40)), 16, 16, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_every_width_from_tile_lists(gpu, always_sorted, channels, dtype):
    check(make_map(gpu, rows=700), *channels, dtype)


def test_tile_lists_with_spare_rows_empty_rows_and_an_epilogue(gpu, always_sorted):
    table = make_map(gpu, rows=900).table.clone()
    table[:300] = -1
    count = table.new_tensor([777])
    padded, exact = (
        KernelMap(table, 900, symmetric=True, output_count=count),
        KernelMap(table[:777], 900),
    )
    features, weight, bias = (x.detach() for x in operands(exact, 24, 40, torch.float16))
    residual = torch.randn(900, 40).to(features)
    got = sparse_conv(features, weight, padded, bias, residual=residual, relu=True)
    want = reference.sparse_conv(features.double(), weight.double(), exact, bias.double())
    assert_near(got[:777], (want + residual[:777]).relu(), TOLERANCE[torch.float16])


def test_geforce_cards_multiply_float32_as_it_is(gpu):
    # The low bits of both factors matter here, and three TF32 products leave their product out.
    value = 1 + 2.0**-11
    features, weight = (torch.full(shape, value, device=gpu) for shape in ((1, 1), (1, 1, 1)))
    kernel_map = KernelMap(torch.zeros(1, 1, dtype=torch.int32, device=gpu), 1)
    with force_kernels(cuda="geforce"):
        out = sparse_conv(features, weight.requires_grad_(), kernel_map)
        out.backward(features)
    assert out.item() == weight.grad.item() == (features * features).item()


@pytest.mark.parametrize("channels", [96, 128])
def test_the_geforce_tiles_of_large_inputs(gpu, channels):
    with force_kernels(cuda="geforce"):
        check(make_map(gpu, rows=28_000, shape=(20, 100, 70)), channels, channels, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("cuda", ["auto", "mma"])
@pytest.mark.parametrize(
    ("rows", "channels"),
    [
        (110_000, 16),
        (110_000, 32),
        (125_000, 64),
        (125_000, 96),
        (55_000, 128),
        (28_000, 192),
        (28_000, 256),
    ],
)
def test_the_tiles_of_large_inputs(gpu, cuda, rows, channels, dtype):
    kernel_map = make_map(gpu, rows=rows, shape=(20, 100, rows // 400))
    with force_kernels(cuda=cuda):
        check(kernel_map, channels, channels, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("outputs", [7, 16, 72])
@pytest.mark.parametrize("mode", ["no norm", "frozen", "training"])
@pytest.mark.parametrize("residual", [False, True])
def test_epilogue(device, residual, mode, outputs, dtype):
    kernel_map = make_map(device, DOWN)
    wide = torch.promote_types(dtype, torch.float32)
    extras = [torch.randn(kernel_map.num_outputs, outputs).to(dtype)] * residual
    if mode != "no norm":
        extras += [torch.randn(outputs).to(wide), torch.randn(outputs).to(wide)]
    ours = operands(kernel_map, 16, outputs, dtype) + [
        x.to(device).requires_grad_() for x in extras
    ]
    statistics = (torch.rand(2, outputs) + 0.5).to(device)

    def run(op, tensors, relu):
        norm = None
        if mode != "no norm":
            running = statistics.to(tensors[-1].dtype, copy=True)
            norm = Norm(*tensors[-2:], *running, training=mode == "training")
        added = tensors[3] if residual else None
        return op(*tensors[:2], kernel_map, tensors[2], norm=norm, residual=added, relu=relu)

    exact = doubles(ours)
    want, got = run(reference.sparse_conv, exact, False), run(sparse_conv, ours, True)
    with torch.no_grad():
        assert_near(run(sparse_conv, ours, True), want.relu(), TOLERANCE[dtype])
    assert_near(got, want.relu(), TOLERANCE[dtype])
    if mode == "training":  # the bias has no effect, and its gradient is rounding noise
        del ours[2], exact[2]
    assert_same_function(got, ours, want * (got > 0), exact, TOLERANCE[dtype])


def test_tf32_follows_torch(gpu):
    kernel_map = make_map(gpu)
    features, weight, _ = operands(kernel_map, 64, 64, torch.float32)
    exact = sparse_conv(features, weight, kernel_map)
    torch.set_float32_matmul_precision("high")
    try:
        check(kernel_map, 64, 64, torch.float32, 2e-3)
        check(kernel_map, 20, 30, torch.float32, 2e-3)
        rounded = sparse_conv(features, weight, kernel_map)
    finally:
        torch.set_float32_matmul_precision("highest")
    turing_code = torch.cuda.get_device_capability() < (8, 0) or ext.cuda_archs() == "75ptx"
    assert torch.equal(rounded, exact) == turing_code


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("spec", "inputs"), [(SUBM, 4), (SUBM, 64), (DOWN, 72)])
def test_autocast_keeps_float32_parameters(device, spec, inputs, dtype):
    kernel_map = make_map(device, spec)
    ours = operands(kernel_map, inputs, 32, torch.float32)
    exact = doubles(ours)
    with torch.autocast(device, dtype):
        got = sparse_conv(ours[0], ours[1], kernel_map, ours[2])
        with torch.no_grad():
            assert torch.equal(sparse_conv(ours[0], ours[1], kernel_map, ours[2]), got)
        assert sparse_conv(exact[0], exact[1], kernel_map).dtype == torch.float64
    assert got.dtype == dtype
    want = reference.sparse_conv(exact[0], exact[1], kernel_map, exact[2])
    assert_same_function(got, ours, want, exact, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_views_and_unaligned_memory(device, dtype):
    kernel_map = make_map(device)
    features, weight, _ = operands(kernel_map, 8, 16, dtype)
    grad = torch.randn(kernel_map.num_outputs, 16).to(features)

    def results(view):
        inputs = [view(x.detach()).requires_grad_() for x in (features, weight)]
        out = sparse_conv(*inputs, kernel_map, residual=view(grad))
        return [out, *torch.autograd.grad(out, inputs, view(grad))]

    def half_the_channels(x):
        return torch.cat([x, x], -1)[..., : x.shape[-1]]

    for view in (half_the_channels, unaligned):
        assert all(map(torch.equal, results(view), results(torch.clone)))


def test_cpu_results_do_not_depend_on_the_thread_count():
    kernel_map = make_map("cpu", rows=5000, shape=(20, 20, 20))
    inputs = operands(kernel_map, 20, 24, torch.float32)[:2]

    def work():
        out = sparse_conv(*inputs, kernel_map, norm=Norm(training=True), relu=True)
        return out, *torch.autograd.grad(out, inputs, out.detach())

    assert all(map(torch.equal, *on_thread_counts((1, 3), work)))


def test_pair_lists_made_elsewhere(device):
    inputs = torch.tensor([[0, 2, -1], [1, -1, -1]], device=device)
    outputs = torch.tensor([[1, 0, -1], [1, -1, -1]], device=device)
    kernel_map = KernelMap.from_pairs(inputs, outputs, torch.tensor([2, 1]), 3, 3)
    features = torch.tensor([[1.0], [2.0], [3.0]], device=device)
    weight = torch.tensor([[[10.0], [100.0]]], device=device)
    assert sparse_conv(features, weight, kernel_map).tolist() == [[30], [210], [0]]
    check(kernel_map, 3, 5, torch.float64)
    with pytest.raises(ValueError, match="input row 2, of 2"):
        KernelMap.from_pairs(inputs, outputs, torch.tensor([2, 1]), 2, 3)
    with pytest.raises(ValueError, match="output row appears twice"):
        KernelMap.from_pairs(inputs, outputs.abs().clamp(1), torch.tensor([2, 1]), 3, 3)
    with pytest.raises(ValueError, match="counts must be 0 to 3"):
        KernelMap.from_pairs(inputs, outputs, torch.tensor([4, 1]), 3, 3)


def test_rows_out_of_range_are_never_read(device):
    table = torch.tensor([[0, 2**31 - 1], [-7, 1], [2, 2]], dtype=torch.int32, device=device)
    features = torch.ones(2, 8, device=device, requires_grad=True)
    weight = torch.ones(8, 2, 8, device=device, requires_grad=True)
    out = sparse_conv(features, weight, KernelMap(table, 2))
    out.sum().backward()
    assert out[:, 0].tolist() == [8, 8, 0]
    assert features.grad.eq(8).all()


def test_bad_operands_name_the_cause(device):
    kernel_map = make_map(device)
    features, weight, bias = operands(kernel_map, 4, 8, torch.float32)
    for error, message, arguments in [
        (ValueError, r"shape \(333, 4\).*got \(332, 4\)", (features[1:], weight, kernel_map)),
        (ValueError, r"in_channels.*got \(333, 3\)", (features[:, 1:], weight, kernel_map)),
        (
            ValueError,
            "26 kernel offsets, but the map has 27",
            (features, weight[:, 1:], kernel_map),
        ),
        (ValueError, "weight must have shape", (features, weight[0], kernel_map)),
        (ValueError, r"bias must have shape \(8\)", (features, weight, kernel_map, bias[1:])),
        (TypeError, "float64, but the weight", (features.double(), weight, kernel_map)),
        (TypeError, "features must be float.*int32", (features.int(), weight.int(), kernel_map)),
    ]:
        with pytest.raises(error, match=message):
            sparse_conv(*arguments)


def test_mixed_devices_name_the_cause(gpu):
    kernel_map = make_map(gpu)
    features, weight, _ = operands(kernel_map, 4, 8, torch.float32)
    with pytest.raises(ValueError, match=r"weight is on cpu.*cuda:0"):
        sparse_conv(features, weight.cpu(), kernel_map)
    with pytest.raises(ValueError, match=r"table is on cuda:0.*cpu"):
        sparse_conv(features.cpu(), weight.cpu(), kernel_map)
