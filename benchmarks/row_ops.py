"""The parts of a transformer block, beside torch's layers."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from mmsparse import ops

from .setting import Setting
from .timing import Row, gpu_ms, require_close, training_step

SHAPES = [(184_000, 32), (184_000, 64), (80_000, 128), (40_000, 256), (16_000, 512)]


def _our_norm(x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ops.add_layer_norm(x, branch, ops.RowNorm(weight, bias))[1]


def _torch_norm(x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + branch, weight.shape, weight, bias).half()


def _torch_mlp(x: Tensor, *layers: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, *layers[:2])), *layers[2:])


def _layer(inputs: int, outputs: int) -> list[Tensor]:
    return list(torch.nn.Linear(inputs, outputs, device="cuda").parameters())


def training(setting: Setting) -> Iterator[Row]:
    """Both passes under float16 autocast, at the levels of Point Transformer V3 on two scans."""
    for rows, width in SHAPES:
        x, branch, grad = torch.randn(3, rows, width, device="cuda", dtype=torch.float16)
        mlp = *_layer(width, 4 * width), *_layer(4 * width, width)
        cases = {
            "add_layer_norm": ((_our_norm, _torch_norm), (branch, *torch.randn(2, width).cuda())),
            "linear": ((ops.linear, F.linear), _layer(width, width)),
            "gelu_mlp": ((ops.gelu_mlp, _torch_mlp), mlp),
        }
        for name, (functions, inputs) in cases.items():
            mixed = torch.autocast("cuda", torch.float16, cache_enabled=False)
            ours, theirs = (training_step(mixed(one), grad, x, *inputs) for one in functions)
            for got, want in zip(ours(0), theirs(0), strict=True):
                require_close(name, got, want, 5e-3)
            times = {"mmsparse ms": gpu_ms(ours, 4), "torch ms": gpu_ms(theirs, 4)}
            yield {"case": f"{name}, {rows:,} x {width}", **times}


GPU_SUITES = {"row-ops": training}
