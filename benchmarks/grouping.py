"""The grouping ops beside plain torch, in float32, with the neighbours of points in a scan."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmsparse import ops
from mmsparse.ops.reference import grouping as reference

from .setting import Setting
from .timing import Row, Step, gpu_ms, peak_mib, require_close, training_step, wall_ms

CLOUDS, POINTS, CENTRES, FAN, MATRICES, CHANNELS = 8, 4096, 1024, 32, 16, 64
RADIUS = 1.0
PACKED_POINTS, PACKED_FAN, GROUPS = 80_000, 16, 8


class Case(NamedTuple):
    name: str
    ours: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    shapes: Sequence[tuple[int, ...]]  # of the first arguments, which take gradients
    tables: tuple[Tensor, ...]  # the other arguments


def _batched_cases(scan: Tensor) -> Iterator[Case]:
    xyz = torch.stack([scan[torch.randperm(len(scan))[:POINTS]] for _ in range(CLOUDS)])
    picks = ops.furthest_point_sample(xyz, CENTRES)
    centres = xyz.gather(1, picks.long()[..., None].expand(-1, -1, 3))
    nearest = ops.knn(FAN, xyz, centres).transpose(1, 2).contiguous()
    in_ball = ops.ball_query(0, RADIUS, FAN, xyz, centres)
    distances, three = ops.three_nn(xyz, centres)
    features, bank = (CLOUDS, CHANNELS, POINTS), (CLOUDS, POINTS, MATRICES, CHANNELS)
    for name, shapes, tables in (
        ("assign_score_withk", [(*nearest.shape, MATRICES), bank, bank], (nearest,)),
        ("grouping_operation", [features], (nearest,)),
        ("gather_points", [features], (picks,)),
        ("three_interpolate", [(CLOUDS, 4 * CHANNELS, CENTRES)], (three, (-distances).softmax(2))),
    ):
        yield Case(name, getattr(ops, name), getattr(reference, name), shapes, tables)
    counts = [torch.full((CLOUDS,), size, device=scan.device) for size in (POINTS, CENTRES)]
    yield Case(
        "grouping_operation, stacked",
        ops.grouping_operation,
        reference.stacked_grouping_operation,
        [(CLOUDS * POINTS, CHANNELS)],
        (in_ball.flatten(0, 1), *counts),
    )
    # Both sides search with our ball query.
    yield Case(
        "QueryAndGroup",
        functools.partial(ops.QueryAndGroup(RADIUS, FAN), xyz, centres),
        lambda given: reference.group_around(
            xyz, centres, given, ops.ball_query(0, RADIUS, FAN, xyz, centres)
        ),
        [features],
        (),
    )


def _packed_cases(scan: Tensor) -> Iterator[Case]:
    size = min(PACKED_POINTS // 2, len(scan))
    xyz = torch.cat([scan[torch.randperm(len(scan))[:size].sort().values] for _ in range(2)])
    idx = ops.packed_knn(PACKED_FAN, xyz, torch.tensor([size, 2 * size], device=scan.device))[0]
    rows = (len(xyz), CHANNELS)
    attention = [rows, (*idx.shape, CHANNELS), (*idx.shape, GROUPS)]
    for name, shapes in (
        ("gather_rows", [rows]),
        ("vector_subtract", [rows, rows]),
        ("vector_aggregate", attention),
    ):
        yield Case(name, getattr(ops, name), getattr(reference, name), shapes, (idx,))
    ours, plain = (
        functools.partial(way.vector_aggregate, softmax=True) for way in (ops, reference)
    )
    yield Case("vector_aggregate, softmax", ours, plain, attention, (idx,))


def cases(setting: Setting, device: str) -> Iterator[Case]:
    torch.manual_seed(0)
    scan = torch.from_numpy(setting.scans.points["full"][:, :3].copy()).float().to(device)
    yield from _batched_cases(scan)
    yield from _packed_cases(scan)


def steps(case: Case, device: str) -> dict[str, Step]:
    """Forward + backward for each side, once their results are known to agree."""
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in case.shapes]
    grad = torch.randn_like(case.ours(*leaves, *case.tables))
    wide = tuple(table if table.is_floating_point() else table.long() for table in case.tables)
    ours = training_step(case.ours, grad, *leaves, constants=case.tables)
    plain = training_step(case.plain, grad, *leaves, constants=wide)
    for got, want in zip(ours(0), plain(0), strict=True):
        require_close(case.name, got, want, 1e-5)
    return {"mmsparse": ours, "torch": plain}


def _times(case: Case, ways: dict[str, Step], device: str, repeats: int) -> Row:
    times = wall_ms(ways, device, repeats)
    row = {"case": case.name, **{f"{name} ms": ms for name, ms in times.items()}}
    return row | {"times as fast": times["torch"] / times["mmsparse"]}


def gpu_grouping(setting: Setting) -> Iterator[Row]:
    for case in cases(setting, "cuda"):
        ways = steps(case, "cuda")
        row = _times(case, ways, "cuda", setting.repeats) | {"GPU ms": gpu_ms(ways["mmsparse"])}
        yield row | {f"{name} MiB": peak_mib(step) for name, step in ways.items()}


def cpu_grouping(setting: Setting) -> Iterator[Row]:
    with setting.threads(setting.cores):
        for case in cases(setting, "cpu"):
            yield _times(case, steps(case, "cpu"), "cpu", max(3, setting.repeats // 4))


GPU_SUITES = {"gpu-grouping": gpu_grouping}
CPU_SUITES = {"cpu-grouping": cpu_grouping}
