"""How times, device work and memory are measured."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Step = Callable[[int], Any]  # takes the number of the repetition
Row = dict[str, Any]


def training_step(
    op: Callable[..., torch.Tensor],
    grad: torch.Tensor,
    *inputs: torch.Tensor,
    constants: tuple[torch.Tensor, ...] = (),
) -> Step:
    """Forward and backward. The step gives the output, then the gradients of `inputs`."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step(_: int) -> tuple[torch.Tensor, ...]:
        out = op(*leaves, *constants)
        return out, *torch.autograd.grad(out, leaves, grad)

    return step


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def wall_ms(steps: Mapping[str, Step], device: str, repeats: int) -> dict[str, float]:
    """Median times. The steps take turns, so that a drift in the machine's speed hits them all."""
    turn = 4 if device == "cuda" else 1
    times: dict[str, list[float]] = {name: [] for name in steps}
    for first in range(-2 * turn if device == "cuda" else -1, repeats, turn):
        for name, step in steps.items():
            for repetition in range(first, first + turn):
                wait(device)
                start = time.perf_counter()
                step(repetition)
                wait(device)
                if repetition >= 0:
                    times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(samples) for name, samples in times.items()}


def kernel_spans(step: Step, repeats: int) -> list[tuple[str, float, float]]:
    """The name, start and end in ms of everything that the GPU did in `repeats` steps."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for repetition in range(repeats):
            step(repetition)
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    return [(e.name, e.time_range.start / 1e3, e.time_range.end / 1e3) for e in events]


def kernel_ms(step: Step, repeats: int = 8) -> dict[str, float]:
    """The GPU's own time in a step, for each kernel."""
    for repetition in range(2):
        step(repetition)
    totals: Counter[str] = Counter()
    for name, start, end in kernel_spans(step, repeats):
        totals[name] += (end - start) / repeats  # type: ignore[assignment]
    return dict(totals.most_common())


def gpu_ms(step: Step, repeats: int = 8) -> float:
    return sum(kernel_ms(step, repeats).values())


def copy_bytes_a_ms() -> float:
    """The GPU's rate on a large copy, counting bytes read and bytes written."""
    large = torch.randn(1 << 27, device="cuda")
    return 2 * large.nbytes / gpu_ms(lambda _: large + 1)


def peak_mib(step: Step, repeats: int = 4) -> float:
    """The most GPU memory that a step adds to what is held between steps."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    for repetition in range(repeats):
        step(repetition)
    return (torch.cuda.max_memory_allocated() - held) / 2**20


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float(
        (got.detach().double() - want.detach().double()).norm() / want.detach().double().norm()
    )


def require_close(what: str, got: torch.Tensor, want: torch.Tensor, limit: float) -> float:
    error = relative_error(got, want) if got.shape == want.shape else float("inf")
    if not error <= limit:
        raise AssertionError(f"{what} differs from the peer's by {error:.3g}; the limit is {limit}")
    return error
