"""Attention in patches beside torch's, and on the stratified pairs of a scan."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmsparse import ops
from mmsparse.compat.pointops import attention as pointops
from mmsparse.ops.reference import attention as reference

from .setting import Setting
from .timing import (
    Row,
    Step,
    gpu_ms,
    peak_mib,
    relative_error,
    require_close,
    training_step,
    wall_ms,
)

POINTS, PAIRS, HEADS, CHANNELS, BINS = 81_368, 3_220_000, 6, 16, 64
CPU_SHARE = 8  # the references need gigabytes at full size
PATCH = 1024


class Case(NamedTuple):
    name: str
    op: Callable[..., Tensor]
    twin: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def _builder(setting: Setting, share: int, device: str) -> Callable[..., ops.PairList]:
    """Lists the pairs of a shuffled part of the scan, in windows just large enough for PAIRS."""
    scan, count = torch.tensor(setting.scans.points["full"][:, :3]), POINTS // share
    rows = torch.randperm(max(count, len(scan)), generator=torch.Generator().manual_seed(0))
    xyz, offset = scan[rows[:count] % len(scan)].to(device), torch.tensor([count], device=device)
    sampled, window = ops.furthest_point_sample(xyz[None], count // 8)[0], 0.1

    def build(_: int = 0) -> ops.PairList:
        return ops.stratified_pairs(xyz, offset, sampled, window, 4 * window / BINS)

    while (found := len(build())) < PAIRS // share:
        window *= max(1.002, (PAIRS / share / found) ** 0.25)
    return build


def _cases(pairs: ops.PairList, dtype: torch.dtype = torch.float32) -> Iterator[Case]:
    """Each call sorts the pairs anew. Tables are float32 throughout, as under autocast."""
    i, j, bins, count = pairs.queries, pairs.keys, pairs.rel_idx, pairs.num_queries
    assert bins is not None
    offsets = torch.searchsorted(i, torch.arange(count + 1).to(i), out_int32=True)

    def leaves(*shape: int, dtype: torch.dtype = dtype) -> list[Tensor]:
        return [torch.randn(shape, dtype=dtype, device=i.device).requires_grad_() for _ in range(3)]

    q, k, v = leaves(count, HEADS, CHANNELS)
    tables = leaves(BINS, HEADS, CHANNELS, 3, dtype=torch.float32)
    attn = leaves(len(pairs), HEADS)[0]
    for name, inputs in (("three tables", (q, k, v, *tables)), ("no tables", (q, k, v))):
        yield Case(
            f"pair_attention, {name}",
            lambda q, k, v, *tables: ops.pair_attention(q, k, v, copy.copy(pairs), *tables),
            lambda q, k, v, *tables: reference.pair_attention(q, k, v, i, j, bins, *tables),
            inputs,
        )
    yield Case(
        "attention_step1_v2",
        lambda q, k: pointops.attention_step1_v2(q, k, j, offsets, 0),
        lambda q, k: reference.pair_dot(q, k, i, j),
        (q, k),
    )
    yield Case(
        "attention_step2",
        lambda attn, v: pointops.attention_step2(attn, v, i, j),
        lambda attn, v: reference.pair_sum(attn, v, i, j, count),
        (attn, v),
    )
    yield Case(
        "dot_prod_with_idx",
        lambda q, table: pointops.dot_prod_with_idx(q, i, table, bins),
        lambda q, table: reference.pair_dot(q, None, i, j, bins, table),
        (q, tables[0]),
    )
    yield Case(
        "dot_prod_with_idx_v3",
        lambda q, k, *both: pointops.dot_prod_with_idx_v3(
            q, offsets, 0, k, j, both[0], both[1], bins
        ),
        lambda q, k, *both: reference.pair_dot(q, k, i, j, bins, both[0], both[1], product=False),
        (q, k, *tables[:2]),
    )
    yield Case(
        "attention_step2_with_rel_pos_value_v2",
        lambda attn, v, table: pointops.attention_step2_with_rel_pos_value_v2(
            attn, v, offsets, 0, j, table, bins
        ),
        lambda attn, v, table: reference.pair_sum(attn, v, i, j, count, bins, table),
        (attn, v, tables[2]),
    )


def _steps(case: Case, with_twin: bool) -> dict[str, Step]:
    """Forward and backward, once the op is seen to agree with its reference."""
    grad = torch.randn_like(case.op(*case.inputs))
    steps = {"mmsparse ms": training_step(case.op, grad, *case.inputs)}
    if with_twin:
        steps["reference ms"] = training_step(case.twin, grad, *case.inputs)
        for got, want in zip(*(step(0) for step in steps.values()), strict=True):
            require_close(case.name, got, want, 1e-3)
    return steps


def _gpu_row(steps: dict[str, Step], repeats: int) -> Row:
    ours = steps["mmsparse ms"]
    row = {**wall_ms({"mmsparse ms": ours}, "cuda", repeats), "GPU ms": gpu_ms(ours)}
    row["added MiB"] = peak_mib(ours)
    if twin := steps.get("reference ms"):
        row |= wall_ms({"reference ms": twin}, "cuda", 4)
    return row


def gpu_attention(setting: Setting) -> Iterator[Row]:
    """The references run where the card has the 16 GiB that they need."""
    build = _builder(setting, 1, "cuda")
    pairs, roomy = build(), torch.cuda.mem_get_info()[0] > 16 << 30
    size = {"points": pairs.num_queries, "pairs": len(pairs)}
    yield {"case": "stratified_pairs", **size, **_gpu_row({"mmsparse ms": build}, setting.repeats)}
    for case in _cases(pairs):
        yield {"case": case.name, **size, **_gpu_row(_steps(case, roomy), setting.repeats)}
    case = next(_cases(pairs, torch.float16))
    yield {"case": f"{case.name}, fp16", **size, **_gpu_row(_steps(case, False), setting.repeats)}


def cpu_attention(setting: Setting) -> Iterator[Row]:
    build, repeats = _builder(setting, CPU_SHARE, "cpu"), max(1, setting.repeats // 8)
    pairs = build()
    for threads in sorted({1, setting.cores}):
        size = {"points": pairs.num_queries, "pairs": len(pairs), "threads": threads}
        with setting.threads(threads):
            times = wall_ms({"mmsparse ms": build}, "cpu", repeats)
            rows = [{"case": "stratified_pairs", **size, **times}]
            for case in _cases(pairs):
                times = wall_ms(_steps(case, True), "cpu", repeats)
                ratio = times["reference ms"] / times["mmsparse ms"]
                rows.append({"case": case.name, **size, **times, "times as fast": ratio})
        yield from rows


def _by_torch(qkv: Tensor, order: Tensor, _: Tensor, places: Tensor) -> Tensor:
    """For whole patches. `places` is the inverse of `order`."""
    q, k, v = qkv.index_select(0, order).unflatten(0, (-1, PATCH)).permute(2, 0, 3, 1, 4)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = F.scaled_dot_product_attention(q, k, v)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, places)


def _in_patches(qkv: Tensor, order: Tensor, starts: Tensor, _: Tensor) -> Tensor:
    return ops.patch_attention(qkv, order, starts, PATCH)


def _forward(attend: Callable[..., Tensor], inputs: tuple[Tensor, ...], _: int) -> Tensor:
    return attend(*inputs)


def _patch_rows(qkv: Tensor, time: Callable[[Step], float]) -> Iterator[Row]:
    """Errors are of the result, or of the gradient, against float64."""
    count, _, heads, width = qkv.shape
    order, grad = torch.randperm(count, device=qkv.device), torch.randn_like(qkv[:, 0])
    layout = order, torch.tensor([0, count], device=qkv.device).int(), order.argsort()
    exact = training_step(_in_patches, grad.double(), qkv.double(), constants=layout)(0)
    case = f"{count} points, {heads} heads of {width}, {str(qkv.dtype).removeprefix('torch.')}"
    forward: Row = {"case": f"{case}, forward"}
    both: Row = {"case": f"{case}, and backward"}
    for name, attend in {"mmsparse": _in_patches, "torch": _by_torch}.items():
        step = training_step(attend, grad, qkv, constants=layout)
        forward[f"{name} ms"] = time(partial(_forward, attend, (qkv, *layout)))
        both[f"{name} ms"] = time(step)
        for row, got, want in zip((forward, both), step(0), exact, strict=True):
            row[f"{name} error, ppm"] = 1e6 * relative_error(got, want)
            require_close(case, got, want, 1e-2)
    yield from (forward, both)


def gpu_patches(_: Setting) -> Iterator[Row]:
    """GPU time, with the sizes of Point Transformer V3's first and fourth levels on a scan."""
    for patches, heads, width, dtype in [
        (90, 4, 16, torch.float16),
        (15, 16, 16, torch.float16),
        (90, 4, 16, torch.bfloat16),
        (90, 4, 16, torch.float32),
        (90, 2, 32, torch.float16),
        (90, 1, 64, torch.float16),
    ]:
        qkv = torch.randn(patches * PATCH, 3, heads, width, device="cuda", dtype=dtype)
        yield from _patch_rows(qkv, gpu_ms)


def cpu_patches(setting: Setting) -> Iterator[Row]:
    repeats = max(1, setting.repeats // 8)
    with setting.threads(setting.cores):
        qkv = torch.randn(8 * PATCH, 3, 4, 16)
        yield from _patch_rows(qkv, lambda step: wall_ms({"": step}, "cpu", repeats)[""])


GPU_SUITES = {"gpu-attention": gpu_attention, "gpu-patch-attention": gpu_patches}
CPU_SUITES = {"cpu-attention": cpu_attention, "cpu-patch-attention": cpu_patches}
