"""The same MinkUNet34 through the spconv face and through the MinkowskiEngine face."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mmsparse.compat import minkowski as ME
from mmsparse.compat import spconv
from mmsparse.compat.minkowski.modules.resnet_block import BasicBlock

from .models import NETWORKS, SpconvLayers
from .networks import NetworkStep
from .scans import Batch
from .setting import Setting
from .timing import Row, gpu_ms, require_close, wall_ms


class _OwnBlock(BasicBlock):
    """A block that a user wrote out, and which therefore calls its layers one by one."""

    def forward(self, x: Any) -> Any:
        out = self.relu(self.norm1(self.conv1(x)))
        out = self.norm2(self.conv2(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class MinkowskiLayers:
    """The pieces of `models.SpconvLayers`, as MinkowskiEngine's users write them."""

    chain = nn.Sequential
    join = staticmethod(ME.cat)

    def __init__(self, block: type[BasicBlock]) -> None:
        self.block = block

    def tensor(self, features: torch.Tensor, batch: Batch) -> Any:
        return ME.SparseTensor(features, batch.coords)  # which copies them

    def unit(self, kind: str, inputs: int, outputs: int, key: str, size: int, *_: int) -> nn.Module:
        up, stride = kind == "SparseInverseConv3d", 1 if kind == "SubMConv3d" else 2
        layer = ME.MinkowskiConvolutionTranspose if up else ME.MinkowskiConvolution
        conv = layer(inputs, outputs, size, stride, dimension=3)
        return self.chain(conv, ME.MinkowskiBatchNorm(outputs), ME.MinkowskiReLU(inplace=True))

    def residual(self, inputs: int, outputs: int, key: str) -> nn.Module:
        widen = None
        if inputs != outputs:
            conv = ME.MinkowskiConvolution(inputs, outputs, 1, dimension=3)
            widen = self.chain(conv, ME.MinkowskiBatchNorm(outputs))
        return self.block(inputs, outputs, downsample=widen, dimension=3)


def _as_kernel(weight: torch.Tensor) -> torch.Tensor:
    """A convolution's or a linear layer's weight, or its gradient, in MinkowskiEngine's layout."""
    return weight.T if weight.dim() == 2 else weight.permute(3, 2, 1, 4, 0).flatten(0, 2)


class _FaceStep(NetworkStep):
    """A step of MinkUNet34 whose result does not depend on the face that it is written in."""

    def __init__(self, layers: Any, batches: list[Batch], training: bool) -> None:
        super().__init__(NETWORKS["MinkUNet34"], layers, batches, training)
        self.weights = [weight for weight in self.model.parameters() if weight.dim() > 1]

    def result(self) -> torch.Tensor:
        """The output, in the input's order, or in training the gradients of the convolutions."""
        if not self.training:
            return self(0).features
        grads = self.weight_gradients()
        if isinstance(self.layers, SpconvLayers):
            grads = [_as_kernel(grad) for grad in grads]
        return torch.cat([grad.flatten() for grad in grads])


def compare(batches: list[Batch], training: bool, repeats: int) -> Iterator[Row]:
    """A row for MinkowskiEngine's own BasicBlock, and one for a block of the user's."""
    device = batches[0].coords.device.type
    base = _FaceStep(SpconvLayers(spconv), batches, training)
    want, steps, errors = base.result(), {}, {}
    # Rounding flips ReLUs, which moves float16 gradients by about 0.06.
    limit = 0.2 if training else 0.01 if device == "cuda" else 1e-4
    for name, block in (("BasicBlock", BasicBlock), ("layer by layer", _OwnBlock)):
        steps[name] = step = _FaceStep(MinkowskiLayers(block), batches, training)
        for kernel, weight in zip(step.weights, base.weights, strict=True):
            kernel.data.copy_(_as_kernel(weight.data))
        errors[name] = require_close(f"MinkUNet34 ({name})", step.result(), want, limit)
    times = wall_ms({"spconv": base, **steps}, device, repeats)
    base_gpu_ms = gpu_ms(base, 4) if device == "cuda" else None
    for name, step in steps.items():
        row: Row = {
            "case": f"MinkUNet34, {'training' if training else 'inference'}, {name}",
            "voxels": len(batches[0].coords),
            "error": errors[name],
            "Minkowski face ms": times[name],
            "spconv face ms": times["spconv"],
            "time ratio": times[name] / times["spconv"],
        }
        if base_gpu_ms is not None:
            row["GPU time ratio"] = gpu_ms(step, 4) / base_gpu_ms
        yield row


def faces(setting: Setting, device: str = "cuda") -> Iterator[Row]:
    network = NETWORKS["MinkUNet34"]
    repeats = setting.repeats if device == "cuda" else max(3, setting.repeats // 10)
    for training in (False, True):
        size = network.training_batch if training else 1
        batches = [setting.scans.batch(network.grid, size, seed, device) for seed in range(4)]
        yield from compare(batches, training, repeats)
