"""Single layers and kernel maps, and how close each kernel comes to the hardware's limit."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mmsparse import ops
from mmsparse.compat import spconv as face
from mmsparse.sparse import CoordSet, KernelSpec

from .scans import Batch, cubic_grid
from .setting import Setting
from .timing import Row, Step, copy_bytes_a_ms, gpu_ms, kernel_ms, require_close, wall_ms

VOXEL_OF_CHANNELS = {32: 0.05, 64: 0.1, 128: 0.2, 256: 0.2}
SUBMANIFOLD = KernelSpec.make("submanifold", 3, 3)


class Layer:
    """A 3x3x3 submanifold convolution whose map is already built."""

    def __init__(self, api: Any, batch: Batch, channels: int, half: bool = True) -> None:
        torch.manual_seed(0)
        dtype = torch.float16 if half and batch.coords.is_cuda else torch.float32
        self.features, self.grad = torch.randn(2, len(batch.coords), channels).to(
            batch.coords.device, dtype
        )
        self.features = self.features.clone().requires_grad_()
        weight = torch.randn(channels, 3, 3, 3, channels) / channels
        self.conv = api.SubMConv3d(channels, channels, 3, bias=False, indice_key="map").to(
            self.grad
        )
        self.conv.weight.data.copy_(weight)
        self.x = self.conv(api.SparseConvTensor(self.features, *batch)).replace_feature(
            self.features
        )

    def forward(self, _: int = 0) -> torch.Tensor:
        with torch.no_grad():
            return self.conv(self.x).features

    def both_ways(self, _: int = 0) -> tuple[torch.Tensor, ...]:
        out = self.conv(self.x).features
        return out, *torch.autograd.grad(out, (self.features, self.conv.weight), self.grad)

    def pairs(self) -> int:
        return int((self.x.sites.kernel_map(SUBMANIFOLD)[0].table >= 0).sum())


def _batch(setting: Setting, channels: int, device: str) -> Batch:
    grid = cubic_grid(VOXEL_OF_CHANNELS[channels])
    return setting.scans.batch(grid, 6 if device == "cuda" else 1, 0, device)


def gpu_layers(setting: Setting) -> Iterator[Row]:
    """Forward and backward, in the GPU's own time."""
    for channels in VOXEL_OF_CHANNELS:
        batch = _batch(setting, channels, "cuda")
        ours = Layer(face, batch, channels)
        row: Row = {
            "case": f"{channels} channels",
            "voxels": len(batch.coords),
            "pairs": ours.pairs(),
        }
        row["mmsparse ms"] = gpu_ms(ours.both_ways)
        with ops.force_kernels(cuda="mma"):
            row["mma.sync ms"] = gpu_ms(ours.both_ways)
        if setting.peer is not None:
            peer = Layer(setting.peer, batch, channels)
            results = zip(ours.both_ways(), peer.both_ways(), strict=True)
            row["error"] = max(require_close(row["case"], *two, 0.02) for two in results)
            row["spconv ms"] = gpu_ms(peer.both_ways)
        yield row


def float32_layers(setting: Setting) -> Iterator[Row]:
    """Forward and backward at full precision: this card's way, and that of GeForce cards."""
    square = torch.randn(4096, 4096, device="cuda")
    flops_a_ms = 2 * 4096**3 / gpu_ms(lambda _: square @ square, 2)
    for channels in VOXEL_OF_CHANNELS:
        layer = Layer(face, _batch(setting, channels, "cuda"), channels, half=False)
        with ops.force_kernels(cuda="geforce"):
            plain = gpu_ms(layer.both_ways, 2)
        yield {
            "case": f"{channels} channels",
            "default ms": gpu_ms(layer.both_ways, 2),
            "geforce ms": plain,
            "geforce, % of torch.mm": 100 * 6 * layer.pairs() * channels**2 / plain / flops_a_ms,
        }


def _our_map(batch: Batch, spec: KernelSpec, _: int = 0) -> torch.Tensor:
    kernel_map, _outputs = CoordSet(*batch).kernel_map(spec)
    kernel_map.row_order(channels=1 << 20)  # always, since spconv sorts too
    return kernel_map.table


def _peer_map(peer: Any, batch: Batch, spec: KernelSpec, _: int = 0) -> torch.Tensor:
    return peer.ops.get_indice_pairs_implicit_gemm(
        batch.coords, batch.size, batch.shape, peer.ConvAlgo.MaskImplicitGemm,
        *map(list, spec[1:6]), subm=spec.kind == "submanifold", is_train=False,
    )[2].T  # fmt: skip


def maps(setting: Setting) -> Iterator[Row]:
    """From unchecked coordinates to a sorted neighbour table."""
    for size in (1, 6):
        batch = setting.scans.batch(cubic_grid(0.05), size, 0, "cuda")
        for spec in (SUBMANIFOLD, KernelSpec.make("regular", 3, 3, 2, 1)):
            row: Row = {
                "case": spec.kind.replace("regular", "stride 2"),
                "voxels": len(batch.coords),
            }
            steps: dict[str, Step] = {"mmsparse": functools.partial(_our_map, batch, spec)}
            if setting.peer is not None:
                steps["spconv"] = functools.partial(_peer_map, setting.peer, batch, spec)
                tables = [step(0).unique(dim=0) for step in steps.values()]  # in one row order
                row["error"] = require_close(row["case"], tables[0], tables[1], 0)
            times = wall_ms(steps, "cuda", setting.repeats)
            yield row | {f"{name} ms": ms for name, ms in times.items()}


def kernel_limits(setting: Setting) -> Iterator[Row]:
    """A kernel's floor is its useful arithmetic at `torch.mm`'s rate, or its inputs and outputs
    moved once at the rate of a large copy, whichever takes longer."""
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    flops_a_ms = 2 * 8192**3 / gpu_ms(lambda _: square @ square)
    bytes_a_ms = copy_bytes_a_ms()
    yield {"case": "torch.mm, float16", "TFLOP/s": flops_a_ms / 1e9}
    yield {"case": "copy", "GB/s": bytes_a_ms / 1e6}

    def row(case: str, ms: float, flops: float, moved: float) -> Row:
        floor = max(flops / flops_a_ms, moved / bytes_a_ms)
        rates = {"TFLOP/s": flops / ms / 1e9} if flops else {}
        return {
            "case": case,
            "ms": ms,
            **rates,
            "GB/s": moved / ms / 1e6,
            "% of limit": 100 * floor / ms,
        }

    for channels in VOXEL_OF_CHANNELS:
        batch = _batch(setting, channels, "cuda")
        layer = Layer(face, batch, channels)
        flops, matrix = 2 * layer.pairs() * channels**2, layer.grad.nbytes
        table = 27 * 4 * len(batch.coords)
        kernels = kernel_ms(layer.both_ways).items()
        weight_grad = sum(ms for name, ms in kernels if "pair_gemm" in name or "partials" in name)
        yield row(f"convolution, {channels}", gpu_ms(layer.forward), flops, 2 * matrix + table)
        yield row(
            f"weight gradient, {channels}", weight_grad, flops, 2 * matrix + 8 * layer.pairs()
        )
    batch = _batch(setting, 32, "cuda")
    ms = gpu_ms(functools.partial(_our_map, batch, SUBMANIFOLD))
    yield row("submanifold map", ms, 0, len(batch.coords) * (4 + 27 + 1) * 4)


def cpu_layers(setting: Setting) -> Iterator[Row]:
    """Useful arithmetic a second, beside a large square `torch.mm` on the same threads."""
    square = torch.randn(3072, 3072)
    for channels in (64, 128, 256):
        layer, alone = Layer(face, _batch(setting, channels, "cpu"), channels), 0.0
        for threads in sorted({1, min(2, setting.cores), setting.cores}):
            with setting.threads(threads):
                steps: dict[str, Step] = {"layer": layer.forward, "mm": lambda _: square @ square}
                times = wall_ms(steps, "cpu", 3 if threads < 3 else 15)
            rate = 2 * layer.pairs() * channels**2 / times["layer"] / 1e6
            alone = alone or rate
            yield {
                "case": f"{channels} channels",
                "threads": threads,
                "GFLOP/s": rate,
                "% of torch.mm": 100 * rate / (2 * 3072**3 / times["mm"] / 1e6),
                "over one thread": rate / alone,
            }


_FIRST_CALL = """
import sys, time, torch
from mmsparse import nn, sparse
device = sys.argv[1]
coords = torch.randint(40, (20_000, 4)).unique(dim=0).int().to(device)
features = torch.randn(len(coords), 64).to(device)
layer = nn.SparseConvModule(64, 64, 3, 2, conv_type="SparseConv3d").to(device)
torch.ones(1, device=device, requires_grad=True).sum().backward()  # torch's own first call
start = time.perf_counter()
with torch.autocast(device, enabled=device == "cuda"):
    layer(sparse.SparseTensor(features, coords, (40, 40, 40), 40)).features.sum().backward()
layer[0].weight.grad.cpu()
print(time.perf_counter() - start)
"""


def first_call(_: Setting) -> Iterator[Row]:
    """Loading the extension, building a map, and a forward and backward pass, in a new process."""
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        command = [sys.executable, "-c", _FIRST_CALL, device]
        seconds = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
        yield {"case": device, "seconds": float(seconds)}
