"""Whole networks, with their kernel maps rebuilt at every step."""

from collections.abc import Iterator
from typing import Any

import torch

from mmsparse.compat import spconv as face
from mmsparse.nn import GraphedInference, prefetch_maps

from .models import NETWORKS, Layers, Network, OwnLayers, SpconvLayers, with_seeded_weights
from .scans import Batch
from .setting import Setting
from .timing import Row, gpu_ms, peak_mib, require_close, wall_ms


class NetworkStep:
    """One step of inference or training, on each of a few batches in turn."""

    def __init__(
        self, network: Network, layers: Layers, batches: list[Batch], training: bool
    ) -> None:
        self.layers, self.batches, self.training = layers, batches, training
        self.device = batches[0].coords.device
        half = self.device.type == "cuda" and not training
        dtype = torch.float16 if half else torch.float32
        self.model = with_seeded_weights(network.build(layers)).to(self.device, dtype)
        self.model.train(training)
        generator = torch.Generator().manual_seed(1)
        inputs = [torch.randn(len(batch.coords), 4, generator=generator) for batch in batches]
        self.features = [features.to(self.device, dtype) for features in inputs]

    def graphed(self) -> "NetworkStep":
        self.model = GraphedInference(self.model)
        return self

    def __call__(self, repetition: int) -> Any:
        turn = repetition % len(self.batches)
        x = self.layers.tensor(self.features[turn], self.batches[turn])
        if not self.training:
            with torch.no_grad():
                return self.model(x)
        self.model.zero_grad()
        if isinstance(self.layers, OwnLayers):
            prefetch_maps(self.model, x.sites)
        with torch.autocast("cuda", torch.float16):
            features = self.model(x).features
        features.float().square().mean().backward()
        return None

    def result(self) -> torch.Tensor:
        """The output by ascending site, or in training the gradients of the convolutions."""
        if not self.training:
            out = self(0)
            coords = out.indices if hasattr(out, "indices") else out.coords
            return out.features[coords.unique(dim=0, return_inverse=True)[1].argsort()]
        return torch.cat([grad.flatten() for grad in self.weight_gradients()])

    def weight_gradients(self) -> list[torch.Tensor]:
        self.model.zero_grad()
        with torch.autocast("cuda", torch.float16):
            out = self.model(self.layers.tensor(self.features[0], self.batches[0])).features
        # A sum, since the gradients of the mean would be lost below float16's range.
        (out.float().square().sum() / 1e3).backward()
        grads = [parameter.grad for parameter in self.model.parameters()]
        return [grad for grad in grads if grad is not None and grad.dim() > 1]


def _compare(setting: Setting, name: str, device: str, training: bool, check: bool = True) -> Row:
    network = NETWORKS[name]
    size = network.training_batch if training else 1
    batches = [setting.scans.batch(network.grid, size, seed, device) for seed in range(4)]

    def step(layers: Layers) -> NetworkStep:
        return NetworkStep(network, layers, batches, training)

    steps = {"mmsparse": step(OwnLayers())}
    if device == "cuda":
        steps["face"] = step(SpconvLayers(face))
    if device == "cuda" and not training:
        steps.update(eager=steps["mmsparse"], mmsparse=step(OwnLayers()).graphed())
    row: Row = {"case": name, "voxels": len(batches[0].coords)}
    if setting.peer is not None:
        # spconv's CUDA build must be told to use the one algorithm that it has for the CPU.
        options = {"algo": setting.peer.ConvAlgo.Native} if device == "cpu" else {}
        steps["spconv"] = step(SpconvLayers(setting.peer, **options))
        if check:
            with setting.threads(1):  # the check then does not depend on how either is threaded
                results = {key: one.result() for key, one in steps.items()}
            want, limit = (
                results.pop("spconv"),
                1e-4 if device == "cpu" else 0.1 if training else 0.01,
            )
            row["error"] = max(
                require_close(f"{name} ({key})", got, want, limit) for key, got in results.items()
            )
    repeats = setting.repeats if device == "cuda" else max(3, setting.repeats // 10)
    row.update({f"{key} ms": ms for key, ms in wall_ms(steps, device, repeats).items()})
    if device != "cuda":
        return row
    for key in ("mmsparse", "spconv") if "spconv" in steps else ("mmsparse",):
        row[f"{key} GPU ms"] = gpu_ms(steps[key], 4)
        if training:
            row[f"{key} MiB"] = peak_mib(steps[key])
    return row


def gpu_inference(setting: Setting) -> Iterator[Row]:
    return (_compare(setting, name, "cuda", training=False) for name in NETWORKS)


def gpu_training(setting: Setting) -> Iterator[Row]:
    return (_compare(setting, name, "cuda", training=True) for name in NETWORKS)


def cpu_inference(setting: Setting) -> Iterator[Row]:
    for threads in sorted({min(2, setting.cores), setting.cores}):
        with setting.threads(threads):
            for name in NETWORKS:
                row = _compare(setting, name, "cpu", training=False, check=threads <= 2)
                yield {"case": name, "threads": threads} | row


def scaling(setting: Setting) -> Iterator[Row]:
    """Ten times the voxels, as ten times the batch."""
    for name, network in NETWORKS.items():
        for training in (False, True):
            steps = {
                str(size): NetworkStep(
                    network,
                    OwnLayers(),
                    [setting.scans.batch(network.grid, size, 0, "cuda")],
                    training,
                )
                for size in (1, 10)
            }
            times = wall_ms(steps, "cuda", 8)
            yield {
                "case": f"{name}, {'training' if training else 'inference'}",
                "time ratio": times["10"] / times["1"],
                "GPU time ratio": gpu_ms(steps["10"], 2) / gpu_ms(steps["1"], 2),
                "memory ratio": _memory(steps["10"]) / _memory(steps["1"]),
            }


def _memory(step: NetworkStep) -> float:
    step.model.zero_grad()
    return peak_mib(step, 1)
