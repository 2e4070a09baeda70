"""Both passes of Point Transformer V3 on two scans, beside Pointcept's where it is at hand."""

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from mmsparse.engine import load_config
from mmsparse.graphs import GraphedStep
from mmsparse.models import Batch
from mmsparse.registry import MODELS
from mmsparse.structures import turn_sample

from . import pointcept
from .jobs import CONFIGS
from .setting import Setting
from .timing import Row, Step, gpu_ms, wall_ms

CONFIG = CONFIGS / "point_transformer_v3/point_transformer_v3_semantickitti.py"
BATCHES = 4  # each with other counts of voxels


def _batches(setting: Setting, model: Any) -> list[Any]:
    """The voxels of pairs of turned scans, without any kernel maps."""
    rng, prepared = np.random.default_rng(0), []
    for _ in range(BATCHES):
        samples = [{"points": setting.scans.points["full"].copy()} for _ in range(2)]
        for sample in samples:
            turn_sample(sample, rng.uniform(-0.3, 0.3))
            sample["point_labels"] = rng.integers(len(model.classes), size=len(sample["points"]))
        prepared.append(model.prepare(Batch.pack(samples))._replace(geometry=None))
    return prepared


def _ours(setting: Setting, graphed: bool = True, losses: bool = False) -> Step:
    model = MODELS.build(load_config(CONFIG).model).cuda()
    batches = _batches(setting, model)

    def work(inputs: Any) -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.float16):
            if losses:
                loss = torch.stack(list(model.loss(inputs).values())).sum()
            else:
                loss = model.backbone(inputs.voxels, inputs.geometry).features.mean()
        loss.backward()

    replay: GraphedStep[None] = GraphedStep(model.padding, model)

    def step(repetition: int) -> None:
        inputs = batches[repetition % BATCHES]
        inputs = inputs._replace(geometry=model.backbone.prepare(inputs.voxels))
        replay(work, inputs) if graphed else work(inputs)

    return step


def _theirs(setting: Setting, segmentor: Any) -> Step:
    ours = MODELS.build(load_config(CONFIG).model).cuda()
    batches = [inputs.voxels for inputs in _batches(setting, ours)]
    # Its default widths and depths are those of our config.
    settings = dict(type="PT-v3m1", in_channels=4, order=ours.backbone.orders)
    settings |= dict(enc_patch_size=[1024] * 5, dec_patch_size=[1024] * 4)
    backbone = segmentor(len(ours.classes), 64, settings).backbone.cuda()

    def step(repetition: int) -> None:
        voxels = batches[repetition % BATCHES]
        points = {
            "feat": voxels.features,
            "coord": voxels.features[:, :3],
            "grid_coord": voxels.coords[:, 1:],
            "batch": voxels.coords[:, 0].long(),
        }
        backbone.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = backbone(points).feat.mean()
        loss.backward()

    return step


def _measure(build: Callable[[], Step], repeats: int) -> Row:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step = build()
    row = {"wall ms": wall_ms({"": step}, "cuda", repeats)[""], "GPU ms": gpu_ms(step, BATCHES)}
    return row | {"peak GB": (torch.cuda.max_memory_allocated() - held) / 1e9}


def training(setting: Setting) -> Iterator[Row]:
    """In float16, from voxels on the device to gradients. Memory includes the weights."""
    cases: dict[str, Callable[[], Step]] = {
        "backbone": lambda: _ours(setting),
        "backbone, without a CUDA graph": lambda: _ours(setting, graphed=False),
        "with the head and both losses": lambda: _ours(setting, losses=True),
    }
    if (folder := pointcept.checkout()) and setting.peer is not None:
        segmentor = pointcept.segmentor_class(folder, setting.peer)
        cases["Pointcept's backbone"] = lambda: _theirs(setting, segmentor)
    else:
        print(f"Pointcept needs spconv, and its checkout in {pointcept.VARIABLE}", file=sys.stderr)
    for name, build in cases.items():
        yield {"case": name, **_measure(build, min(setting.repeats, 12))}


GPU_SUITES = {"point-transformer-v3": training}
