"""Whether memory stays flat over a long training whose inputs keep changing size."""

import gc
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from mmsparse import nn
from mmsparse.compat import minkowski, spconv
from mmsparse.sparse import SparseTensor

from .recordings import recording_memory
from .setting import Setting
from .timing import Row

STEPS, SETTLED = 2000, 500
WIDTH = 16

Forward = Callable[[Tensor, Tensor, list[int]], Tensor]


def _networks() -> Iterator[tuple[str, torch.nn.Module, Forward]]:
    """A submanifold and a strided convolution, in each of the three interfaces."""
    ours = nn.SparseSequential(nn.SparseConvModule(4, WIDTH, 3), nn.SparseConv3d(WIDTH, 4, 2, 2))
    yield "mmsparse.nn", ours, lambda x, at, grid: ours(SparseTensor(x, at, grid, 1)).features
    first = spconv.SparseSequential(
        spconv.SubMConv3d(4, WIDTH, 3, indice_key="same"),
        spconv.SparseConv3d(WIDTH, 4, 2, 2, indice_key="down"),
    )
    yield (
        "spconv face",
        first,
        lambda x, at, grid: first(spconv.SparseConvTensor(x, at, grid, 1)).features,
    )
    second = torch.nn.Sequential(
        minkowski.MinkowskiConvolution(4, WIDTH, 3, dimension=3),
        minkowski.MinkowskiConvolution(WIDTH, 4, 2, 2, dimension=3),
    )
    yield "Minkowski face", second, lambda *given: second(minkowski.SparseTensor(*given[:2])).F


def _flatness(device: str, measure: Callable[[], dict[str, float]]) -> Iterator[Row]:
    generator = torch.Generator().manual_seed(0)
    cells = torch.randperm(20**3, generator=generator)
    coords = torch.stack(torch.unravel_index(cells, (1, 20, 20, 20)), 1).int().to(device)
    for name, network, forward in _networks():
        network.to(device)
        row: Row = {"case": name}
        for step in range(1, STEPS + 1):
            sites = int(torch.randint(100, 3000, (), generator=generator))
            features, shape = torch.ones(sites, 4, device=device), [20, 20, 20 + step]
            forward(features, coords[:sites].clone(), shape).sum().backward()
            network.zero_grad()
            if step in (SETTLED, STEPS):
                del features
                row |= {f"{what} at {step}": value for what, value in measure().items()}
        yield row


def _on_host() -> dict[str, float]:
    """Garbage is not collected first: tensors that wait for the collector count."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    tensors = sum(issubclass(type(one), Tensor) for one in gc.get_objects())
    return {"resident MiB": pages * resource.getpagesize() / 2**20, "tensors": tensors}


def _on_gpu() -> dict[str, float]:
    return {
        "allocated MiB": torch.cuda.memory_allocated() / 2**20,
        "reserved MiB": torch.cuda.memory_reserved() / 2**20,
    }


def cpu_memory(setting: Setting) -> Iterator[Row]:
    if Path("/proc/self/statm").exists():
        with setting.threads(1):
            yield from _flatness("cpu", _on_host)


def gpu_memory(setting: Setting) -> Iterator[Row]:
    torch.cuda.empty_cache()
    yield from _flatness("cuda", _on_gpu)


CPU_SUITES = {"cpu-memory": cpu_memory, "recording-memory": recording_memory}
GPU_SUITES = {"gpu-memory": gpu_memory}
