"""Spline sampling beside `grid_sample` and torch-interpol, and `bev_pool` beside plain torch."""

import functools
import importlib
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample
from torch.profiler import ProfilerActivity, profile

from mmsparse import ops

from .setting import Setting
from .timing import Row, Step, peak_mib, require_close, training_step, wall_ms

SIDE, CHANNELS = 128, 4
CASES = (("pull", 1), ("push", 1), ("pull", 3), ("push", 3))


def make_grids(side: int, device: str) -> dict[str, Tensor]:
    """A warp of up to 4 voxels, in waves as long as the field, and uniformly random points."""
    identity = ops.identity_grid((side,) * 3, device=device)[None]
    phase = identity * (2 * math.pi / side)
    warp = 4 * (phase.roll(1, -1) + 0.3).sin() * (phase.roll(2, -1) + phase + 0.7).cos()
    return {"smooth": identity + warp, "random": torch.rand_like(identity) * (side - 1)}


def _interpol() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module("interpol")
    except ImportError as error:
        print(f"Leaving torch-interpol out, since it cannot be imported: {error}", file=sys.stderr)
        return None


def _peak_mib(step: Step, device: str) -> float:
    if device == "cuda":
        return peak_mib(step, 1)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(0)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(torch.tensor(changes).cumsum(0).max()) / 2**20


def _compare(steps: dict[str, Step], device: str, repeats: int) -> Row:
    """Checks that results and first gradients agree. A CPU step of seconds is timed just once."""
    results, once = steps["mmsparse"](0), {}
    for name in list(steps)[1:]:
        start = time.perf_counter()
        wanted = steps[name](0)
        if (seconds := time.perf_counter() - start) > 5 and device == "cpu":
            once[name] = 1e3 * seconds
        for ours, theirs in zip(results[:2], wanted, strict=False):
            require_close(f"the result beside {name}", ours, theirs, 1e-3)
    times = once | wall_ms({n: step for n, step in steps.items() if n not in once}, device, repeats)
    row = {f"{name} ms": times[name] for name in steps}
    row |= {f"x {name}": ms / times["mmsparse"] for name, ms in times.items() if name != "mmsparse"}
    row["peak MiB"] = _peak_mib(steps["mmsparse"], device)
    return row | {"results MiB": sum(result.nbytes for result in results) / 2**20}


def sampling(device: str, repeats: int, side: int = SIDE) -> Iterator[Row]:
    """Forward + backward, with the gradients of both the input and the grid."""
    libraries = {"mmsparse": ops, "torch-interpol": _interpol()}
    x, grad = torch.randn(2, 1, CHANNELS, *(side,) * 3, device=device).unbind()
    for kind, grid in make_grids(side, device).items():
        for name, order in CASES:
            steps = {}
            for label, library in libraries.items():
                if library is not None:
                    op = getattr(library, f"grid_{name}")
                    op = functools.partial(op, interpolation=order, bound="zero", extrapolate=True)
                    steps[label] = training_step(op, grad, x, grid)
            if (name, order) == ("pull", 1):
                op = functools.partial(grid_sample, align_corners=True)
                steps["grid_sample"] = training_step(
                    op, grad, x, grid.flip(-1) * 2 / (side - 1) - 1
                )
            yield {"case": f"{name}, order {order}, {kind}", **_compare(steps, device, repeats)}


def _frustum_points(batch: int, cameras: int, bins: int, image: tuple[int, int]) -> Tensor:
    """A ring of level cameras that see 70 by 28 degrees, from 1 to 60 m."""
    depth, up, across = torch.meshgrid(
        torch.linspace(1, 60, bins),
        torch.linspace(0.25, -0.25, image[0]),
        torch.linspace(0.7, -0.7, image[1]),
        indexing="ij",
    )
    yaw = torch.arange(cameras).view(-1, 1, 1, 1) * (2 * math.pi / cameras)
    x, y = depth * (yaw.cos() - across * yaw.sin()), depth * (yaw.sin() + across * yaw.cos())
    return torch.stack([x, y, (depth * up).expand_as(x)], -1).expand(batch, *x.shape, 3)


def pooling(device: str, repeats: int) -> Iterator[Row]:
    """Forward + backward with the cells known, beside `index_add` of the frustum's features."""
    cameras, bins, channels, side, reach = 6, 118, 80, 128, 51.2
    for batch, image in ((4, (16, 44)), (1, (32, 88))) if device == "cuda" else ((1, (16, 44)),):
        points = _frustum_points(batch, cameras, bins, image).to(device)
        voxel, bounds = (2 * reach / side,) * 2 + (8,), (-reach, -reach, -5, reach, reach, 3)
        cells = ops.FrustumCells(points, voxel, bounds)
        rows = cells._segments.ids + 1  # row 0 takes the points that are in no cell

        def plain(features: Tensor, depth: Tensor, rows: Tensor = rows) -> Tensor:
            products = depth.movedim(2, -1)[..., None] * features.movedim(2, -1)[..., None, :]
            sums = features.new_zeros(1 + len(depth) * side**2, channels)
            sums = sums.index_add(0, rows, products.reshape(-1, channels))
            return sums[1:].view(-1, side, side, channels).permute(0, 3, 1, 2)

        features = torch.randn(batch, cameras, channels, *image, device=device)
        depth = torch.rand(points.shape[:-1], device=device)
        grad = torch.randn(batch, side, side, channels, device=device).permute(0, 3, 1, 2)
        ours = functools.partial(ops.bev_pool, cells=cells)
        runs: dict[str, Callable[..., Tensor]] = {"mmsparse": ours, "torch": plain}
        steps = {name: training_step(run, grad, features, depth) for name, run in runs.items()}
        yield {
            "case": f"batch {batch}, {image[0]} x {image[1]}",
            **_compare(steps, device, repeats),
            "torch peak MiB": _peak_mib(steps["torch"], device),
        }


def _on_gpu(suite: Callable[[str, int], Iterator[Row]], setting: Setting) -> Iterator[Row]:
    return suite("cuda", min(setting.repeats, 12))


def _on_cpu(suite: Callable[[str, int], Iterator[Row]], setting: Setting) -> Iterator[Row]:
    with setting.threads(setting.cores):
        yield from suite("cpu", min(setting.repeats, 3))


_SUITES: dict[str, Callable[[str, int], Iterator[Row]]] = {"spline": sampling, "bev-pool": pooling}
GPU_SUITES = {f"gpu-{name}": functools.partial(_on_gpu, suite) for name, suite in _SUITES.items()}
CPU_SUITES = {f"cpu-{name}": functools.partial(_on_cpu, suite) for name, suite in _SUITES.items()}
