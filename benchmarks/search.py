"""Neighbour search, furthest point sampling and curve codes on points from a scan."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mmsparse import ops

from .setting import Setting
from .timing import Row, gpu_ms, require_close, wall_ms

SIZES = ((2, 40_000), (2, 100_000), (64, 4096))
NEIGHBOURS = 16


def _clouds(setting: Setting, batch: int, size: int, device: str) -> Tensor:
    """(batch, size, 3): random subsets of the scan, in random order."""
    scan = torch.tensor(setting.scans.points["full"][:, :3])
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randperm(max(size, len(scan)), generator=generator)[:size] for _ in range(batch)]
    return scan[torch.stack(rows) % len(scan)].to(device)


def _cases(xyz: Tensor) -> dict[str, Callable[[], Any]]:
    """Every call builds its own index."""
    batch, size, _ = xyz.shape
    rows, bind = xyz.flatten(0, 1), functools.partial
    offset = size * torch.arange(1, batch + 1, dtype=torch.int32, device=xyz.device)
    quarter = xyz[:, : size // 4].contiguous()
    cells = ((rows - rows.amin(0)) / 0.05).int()
    return {
        f"{NEIGHBOURS} nearest neighbours": bind(ops.packed_knn, NEIGHBOURS, rows, offset),
        "three_nn among a quarter": bind(ops.three_nn, xyz, quarter),
        "32 within 0.8 m of a quarter": bind(ops.ball_query, 0, 0.8, 32, xyz, quarter),
        "sampling a quarter": bind(ops.furthest_point_sample, xyz, size // 4),
        "Hilbert codes": bind(ops.serialize, cells, "hilbert"),
    }


def _ignoring_repetition(run: Callable[[], Any]) -> Callable[[int], Any]:
    return lambda _: run()


def _first_of_voxels(setting: Setting) -> Tensor:
    """(1, V, 3): the scan as the point models see it, with one point of each 10 cm voxel."""
    scan = torch.tensor(setting.scans.points["full"][:, :3], device="cuda")
    cells = torch.nn.functional.pad((scan / 0.1).round().int(), (1, 0))
    return scan[ops.unique_coords(cells)[1]][None]


def gpu_search(setting: Setting) -> Iterator[Row]:
    for xyz in (_first_of_voxels(setting), *(_clouds(setting, *size, "cuda") for size in SIZES)):
        points = f"{xyz.shape[0]} x {xyz.shape[1]:,}"
        for name, run in _cases(xyz).items():
            step = _ignoring_repetition(run)
            times = wall_ms({"mmsparse ms": step}, "cuda", setting.repeats)
            yield {"case": name, "points": points, **times, "GPU ms": gpu_ms(step)}


def _scipy_knn(xyz: Tensor, threads: int) -> Callable[[], Tensor] | None:
    try:
        tree = importlib.import_module("scipy.spatial").cKDTree
    except ImportError:
        return None
    clouds = xyz.double().numpy()
    return lambda: torch.cat(
        [torch.from_numpy(tree(one).query(one, NEIGHBOURS, workers=threads)[0]) for one in clouds]
    )


def cpu_search(setting: Setting) -> Iterator[Row]:
    """Beside SciPy's cKDTree on the same threads, where it is installed."""
    for threads in sorted({1, setting.cores}):
        for batch, size in SIZES:
            xyz = _clouds(setting, batch, size, "cpu")
            for name, run in _cases(xyz).items():
                steps = {"mmsparse ms": _ignoring_repetition(run)}
                with setting.threads(threads):
                    if "nearest" in name and (peer := _scipy_knn(xyz, threads)):
                        require_close("The neighbours' distance", run()[1], peer(), 1e-6)
                        steps["cKDTree ms"] = _ignoring_repetition(peer)
                    times = wall_ms(steps, "cpu", max(1, setting.repeats // 8))
                yield {"case": name, "points": f"{batch} x {size:,}", "threads": threads, **times}


GPU_SUITES = {"gpu-search": gpu_search}
CPU_SUITES = {"cpu-search": cpu_search}
